"""Workloads, and how their entries take turns."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

OURS = "dltoolkit"
PEERS = {
    "Accelerate": "accelerate",
    "diffusers": "diffusers",
    "Ignite": "ignite",
    "Lightning": "lightning",
    "torchmetrics": "torchmetrics",
}


@dataclass
class Settings:
    """What the command line chose. `small` shrinks the work, to check that it runs."""

    device: torch.device
    scratch: Path
    data_root: str | None
    photos: str | None
    small: bool


@dataclass
class Workload:
    """Each of the `entries` does the same work once, and returns its cost in `unit`. Less is better."""

    title: str
    unit: str
    entries: dict[str, Callable[[], float]]
    rounds: int = 5


def seconds(work: Callable[[], object]) -> float:
    """How long `work` takes, with all that it queues on a GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def _is_installed(entry: str) -> bool:
    return all(find_spec(module) for peer, module in PEERS.items() if peer in entry)


def measure(workload: Workload, rounds: int | None, deadline: float) -> dict[str, Any]:
    """Medians, and their ratios to ours. Each round starts one entry later, so that drift favours none."""
    names = [name for name in workload.entries if _is_installed(name)]
    costs: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds or workload.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            gc.collect()
            costs[name].append(workload.entries[name]())
            print(f"  {name}: {costs[name][-1]:.4g}", file=sys.stderr, flush=True)
        if time.monotonic() > deadline:
            break
    medians = {name: statistics.median(each) for name, each in costs.items()}
    entries = {
        name: {"median": median, "ratio": median / medians[names[0]], "rounds": costs[name]}
        for name, median in medians.items()
    }
    absent = [name for name in workload.entries if name not in names]
    return {"title": workload.title, "unit": workload.unit, "entries": entries, "not_installed": absent}


def as_text(result: dict[str, Any]) -> str:
    lines = [f"{result['title']} ({result['unit']})"]
    for name, entry in result["entries"].items():
        spread = f"{min(entry['rounds']):.4g} to {max(entry['rounds']):.4g}"
        lines.append(f"  {name:<42}{entry['median']:>10.4g}{entry['ratio']:>8.2f}×   {spread}")
    return "\n".join(lines + [f"  {name:<42}not installed" for name in result["not_installed"]])
