"""How long a user waits for `launch` to return, and for the command line."""

import subprocess
import sys
import time
from collections.abc import Iterator

import dltoolkit as dl

from .timing import Settings, Workload, seconds


def workloads(settings: Settings) -> Iterator[Workload]:
    recipe, runs = dl.Classify(data="digits", steps=2, log_every=1), settings.scratch / "launched"
    recipe.plan()  # a warm kernel has its imports behind it

    def launch() -> float:
        began = time.perf_counter()
        run = dl.launch(recipe, nproc=2, devices="cpu", out=runs / "run", if_exists="new")
        taken = time.perf_counter() - began
        run.wait()
        return taken

    def python(*arguments: str) -> float:
        return seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True))

    entries = {
        "launch, in a warm kernel": launch,
        "dltoolkit ls": lambda: python("-m", "dltoolkit", "ls", str(runs)),
        "dltoolkit --help": lambda: python("-m", "dltoolkit", "--help"),
        "bare Python": lambda: python("-c", ""),
    }
    yield Workload("Time to return", "s", entries, rounds=3)
