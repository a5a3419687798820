"""The time and the memory that `predict` takes to write a CSV file, for more and more image files."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

import dltoolkit as dl
from dltoolkit.data.named import load_part


def make_files(folder: Path, count: int) -> None:
    """`count` links to the test digits, all in one folder, which is the worst case for a sorted listing."""
    digits = load_part("digits", "test", None).images
    folder.mkdir()
    for number in range(count):
        file = folder / f"{number:07d}.png"
        if number < len(digits):
            Image.fromarray(digits[number, 0].numpy()).save(file)
        else:
            file.hardlink_to(folder / f"{number % len(digits):07d}.png")


def measured(command: list[str]) -> tuple[float, float]:
    """The seconds that `command` takes, and the most megabytes that its own process holds."""
    started, most = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            most = max(most, process.memory_info().rss)
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit("predict failed.")
    return time.perf_counter() - started, most / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--nproc", default="1")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = dl.fit(dl.Classify(data="digits", epochs=1), out=f"{scratch}/run")
        for count in given.files:
            make_files(folder := Path(scratch, str(count)), count)
            flags = ["--out", f"{folder}.csv", "--nproc", given.nproc]
            seconds, megabytes = measured(
                [sys.executable, "-m", "dltoolkit", "predict", str(run.path), str(folder), *flags]
            )
            with Path(f"{folder}.csv").open() as rows:
                print(f"{sum(1 for _ in rows) - 1:,} rows in {seconds:.0f} s, with at most {megabytes:.0f} MB")
