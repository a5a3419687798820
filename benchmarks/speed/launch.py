"""How long a user waits: for the first step of two processes, for `launch`, and for the command line."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import dltoolkit as dl

from .timing import OURS, Settings, Workload, seconds


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The job took no step in two minutes.")
        time.sleep(0.02)


def _torchrun(scratch: Path) -> float:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    # Its usual meeting place listens on every interface.
    meeting = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={folder}/agents",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
    ]
    quiet = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, Path(__file__).with_name("bare_rank.py"), folder], env=os.environ | quiet, stderr=subprocess.DEVNULL
    ):
        _wait_for((folder / "stepped").exists)
        return time.perf_counter() - began


def workloads(settings: Settings) -> Iterator[Workload]:
    recipe, runs = dl.Classify(data="digits", steps=2, log_every=1), settings.scratch / "launched"
    recipe.plan()  # a warm kernel has its imports behind it

    def launch(until_step: bool) -> float:
        began = time.perf_counter()
        run = dl.launch(recipe, nproc=2, devices="cpu", out=runs / "run", if_exists="new")
        events = run.path / "events.jsonl"
        _wait_for(lambda: not until_step or (events.exists() and "train/loss" in events.read_text()))
        taken = time.perf_counter() - began
        run.wait()
        return taken

    def python(*arguments: str) -> float:
        return seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True))

    entries = {OURS: lambda: launch(True), "bare torchrun script": lambda: _torchrun(settings.scratch)}
    yield Workload("Launch to first step, two processes", "s", entries, rounds=3)
    entries = {
        "launch, in a warm kernel": lambda: launch(False),
        "dltoolkit ls": lambda: python("-m", "dltoolkit", "ls", str(runs)),
        "dltoolkit --help": lambda: python("-m", "dltoolkit", "--help"),
        "bare Python": lambda: python("-c", ""),
    }
    yield Workload("Time to return", "s", entries, rounds=3)
