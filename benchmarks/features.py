"""Seconds that a classifier's features take through Python, the command line and the panels.

Each argument is a set of class folders. Python and the panels share a kernel that has done its imports and has a
standby. Each command is a new process. Every row starts with empty caches, but for those that use a trained run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path

import dltoolkit as dl
from dltoolkit.panels.live import RunPanel
from dltoolkit.panels.report_tab import ReportTab


def seconds(action: Callable[[], object] | None, has_cache: bool) -> str:
    if action is None:
        return ""
    os.environ["DLTOOLKIT_CACHE"] = str(Path.cwd() / ("cache" if has_cache else f"cache-{time.monotonic_ns()}"))
    began = time.perf_counter()
    action()
    return f"{time.perf_counter() - began:.1f}"


def command(*words: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-m", "dltoolkit", *words], check=True, capture_output=True)


def rows(data: str, epochs: int | None) -> Iterator[tuple[str, bool, list[Callable[[], object] | None]]]:
    recipe = dl.Classify(data=data, **({"epochs": epochs} if epochs else {}))
    train = command("train", "classify", "--data", data, *(["--epochs", str(epochs)] if epochs else []))
    form = dl.LaunchPanel(recipe)
    yield "Check the data", False, [lambda: dl.inspect_data(data), command("data", data), lambda: form._picked(data)]
    yield "Train", False, [lambda: dl.launch(recipe, out="run").wait(), train, lambda: form.launch().wait()]
    yield "Show the run", True, [lambda: dl.Run("run").plot(), command("watch", "run"), lambda: RunPanel(dl.Run("run"))]
    yield "Evaluate", True, [lambda: dl.load("run").evaluate(), command("evaluate", "run"), None]
    yield "Report", True, [lambda: dl.load("run").report(), command("report", "run"), lambda: ReportTab(dl.Run("run"))]
    yield "Predict the folder", True, [lambda: dl.load("run").predict(data), command("predict", "run", data), None]
    export = command("export", "run", "--out", "b.onnx")
    yield "Export to ONNX", True, [lambda: dl.load("run").export("a.onnx"), export, None]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--epochs", type=int, help="By default the recipe's own.")
    given = parser.parse_args()
    for data in given.sets:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            dl.launch(dl.Classify(data="digits", steps=1)).wait()
            print(f"| {Path(data).name} | Python | Command line | Panel |\n|---|---|---|---|")
            for name, has_cache, actions in rows(data, given.epochs):
                print(f"| {name} | {' | '.join(seconds(action, has_cache) for action in actions)} |", flush=True)
