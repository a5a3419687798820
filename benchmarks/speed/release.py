"""Time to an accuracy with default options, from the command to the score: this tree, and the first release."""

import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dltoolkit as dl
from dltoolkit.training.evaluation import cpu_has_bf16

from .timing import OURS, Settings, Workload

RELEASE = "fe94030"
PROJECT = Path(__file__).resolve().parents[2]


def released_source(scratch: Path) -> Path:
    """A folder with the first release's package, to put on the path."""
    archive = scratch / "release.tar"
    subprocess.run(["git", "archive", f"--output={archive}", RELEASE, "dltoolkit"], cwd=PROJECT, check=True)
    shutil.unpack_archive(archive, scratch / "release")
    return scratch / "release"


def _best_accuracy(out: Path) -> float:
    if not (out / "events.jsonl").exists():
        return 0
    history = dl.Run(out).history()
    return history["val/accuracy"].max() if "val/accuracy" in history else 0


def _seconds_to(target: float, source: Path, options: list[str], settings: Settings) -> float:
    folder = Path(tempfile.mkdtemp(dir=settings.scratch))
    out = folder / "run"
    environment = os.environ | {"PYTHONPATH": str(source), "DLTOOLKIT_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "dltoolkit", "train", "classify", *options]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, "--devices", settings.device.type, "--out", out], cwd=folder, env=environment, stdout=sys.stderr
    ) as job:
        try:
            while True:
                is_over = job.poll() is not None
                if _best_accuracy(out) >= target:
                    return time.perf_counter() - began
                if is_over:
                    return math.inf
                time.sleep(1)
        finally:
            if (out / "status.json").exists():
                dl.Run(out).stop()


def workloads(settings: Settings) -> Iterator[Workload]:
    release = released_source(settings.scratch)
    root = ["--data-root", str(Path(settings.data_root).resolve())] if settings.data_root else []
    fashion = ["--data", "fashion-mnist", *root]
    cases = {"Fashion-MNIST to 92.5%": (0.925, [*fashion, "--precision", "fp32"])}
    if settings.device.type == "cpu" and cpu_has_bf16():
        cases["Fashion-MNIST to 92.5%, with this processor's bf16"] = 0.925, fashion
    for title, (target, options) in cases.items():
        entries = {
            name: functools.partial(_seconds_to, target - 1e-9, source, options, settings)
            for name, source in [(OURS, PROJECT), (f"release {RELEASE}", release)]
        }
        yield Workload(f"{title} on validation, beside the release", "s", entries, rounds=1)
