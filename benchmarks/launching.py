"""How long a small job takes to start, beside bare torchrun. Run as `python -m benchmarks.launching`.

Every figure is the median of `--rounds`, each in a new interpreter, and the two take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]

SCRIPT = Path(__file__).with_name("bare_rank.py")

# A kernel that has imported torch and launched nothing. It pauses as a user would, before each warm launch.
KERNEL = """
import json, pathlib, sys, time
import dltoolkit as dl

def script(folder):
    folder.mkdir()
    started = time.time()
    dl.launch(dl.Script(path=sys.argv[1], args=[str(folder)]), nproc=2, devices="cpu").wait()
    return (folder / "stepped").stat().st_mtime - started

def first_step(recipe):
    started = time.time()
    run = dl.launch(recipe, nproc=2, devices="cpu")
    events = run.path / "events.jsonl"
    while run.status == "running" and not (events.exists() and "train/loss" in events.read_text()):
        time.sleep(0.01)
    taken = time.time() - started
    run.wait()
    return taken

def whole(start):
    started = time.time()
    start().wait()
    return time.time() - started

digits = dl.Classify(data="digits", epochs=1, log_every=1)
digits.plan()
found = {"first step of a script, cold": script(pathlib.Path.cwd() / "a")}
time.sleep(5)
found["first step of a script, warm"] = script(pathlib.Path.cwd() / "b")
found["first step of digits, warm"] = first_step(digits)
found["a digits job, cold"] = whole(lambda: dl.launch(digits, devices="cpu"))
time.sleep(5)
found["a digits job, warm"] = whole(lambda: dl.launch(digits, devices="cpu"))
found["a sweep of eight, warm"] = whole(lambda: dl.sweep(digits, {"seed": range(8)}, devices="cpu"))
print(json.dumps(found))
"""


def _python(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(PROJECT), "XDG_DATA_HOME": str(folder)}
    environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}  # torchrun's loopback
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout


def time_torchrun(folder: Path) -> dict[str, float]:
    started = time.time()
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/store", "--rdzv-conf=store_type=file"]
    arguments = [*meeting, "--local-addr=127.0.0.1", "--nproc-per-node=2", str(SCRIPT), str(folder)]
    _python(folder, "-m", "torch.distributed.run", *arguments)
    return {"first step of a script, cold": (folder / "stepped").stat().st_mtime - started}


def time_dltoolkit(folder: Path) -> dict[str, float]:
    found = json.loads(_python(folder, "-c", KERNEL, str(SCRIPT)))
    started = time.time()
    _python(folder, "-m", "dltoolkit", "train", "classify", "--data=digits", "--epochs=1", "--devices=cpu")
    return found | {"dltoolkit train": time.time() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    timers = {"dltoolkit": time_dltoolkit, "torchrun": time_torchrun}
    times = defaultdict[tuple[str, str], list[float]](list)
    for _ in range(flags.rounds):
        for name, timer in timers.items():
            with tempfile.TemporaryDirectory() as scratch:
                found = timer(Path(scratch))
            for case, seconds in found.items():
                times[case, name].append(seconds)
    print(f"{'Seconds':36}" + "".join(f"{name:>11}" for name in timers))
    for case in dict.fromkeys(case for case, _ in times):
        cells = [f"{statistics.median(times[case, name]):.2f}" if (case, name) in times else "" for name in timers]
        print(f"{case:36}" + "".join(f"{cell:>11}" for cell in cells))


if __name__ == "__main__":
    main()
