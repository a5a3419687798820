import io
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from sklearn.metrics import brier_score_loss

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.data import splits
from dltoolkit.options.data import DataOptions
from dltoolkit.runs.detaching import STANDBYS
from dltoolkit.runs.status import read_status
from dltoolkit.training.checkpoints import read_checkpoint
from dltoolkit.training.observers import BarObserver

PROJECT = Path(__file__).resolve().parents[1]
FIXTURES = PROJECT / "tests/fixtures"
TINY_UNET = {"width": 8, "batch_size": 16, "sampling_steps": 3, "preview_samples": 0}
needs_no_downgrade = pytest.mark.skipif(
    np.__version__.startswith("1."), reason="the stored pickles are from a newer NumPy and pydantic than the lowest"
)


def unavailable(reason):
    """Skip for want of a browser or a download; in CI, which must have them, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def job_processes(folder):
    """Our live agents and ranks whose job is in or under `folder`."""
    found, folder = [], Path(folder).resolve()
    for process in psutil.process_iter(["cmdline"]):
        words = set(process.info["cmdline"] or [])
        is_worker = {"dltoolkit.worker.agent", "dltoolkit.worker.rank", "dltoolkit.worker.supervisor"} & words
        if is_worker and any(Path(word).is_relative_to(folder) for word in words):
            found.append(process)
    return found


def warm(nproc=1):
    """Wait until a launch from here would be warm."""
    assert STANDBYS.warm_up(nproc, is_awaited=True).is_ready()


def training(run, step=25):
    """Wait until `run` has passed `step`, and return its agent and its ranks."""
    wait_until(lambda: read_status(run.path).step >= step or run.status != "running")
    assert run.status == "running", run.log()
    processes = job_processes(run.path)
    agent = next(process for process in processes if "dltoolkit.worker.agent" in process.cmdline())
    return agent, sorted(agent.children(), key=lambda rank: rank.pid)


def cli(*arguments):
    """Run the command line in this process, which has torch imported already."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def cli_process(*arguments):
    """Run the command line as a user does, in a process of its own."""
    command = [sys.executable, "-m", "dltoolkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1200)


def weights(run, name="last"):
    return read_checkpoint(Path(run, "checkpoints", f"{name}.pt"))["model"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def everything(run):
    """The last checkpoint's weights: the model's, the rest of the task's, and their averages."""
    checkpoint = read_checkpoint(run.path / "checkpoints/last.pt")
    return {
        (part, name): value for part in ("model", "task", "ema") for name, value in checkpoint.get(part, {}).items()
    }


def stopped_at(step, recipe, out, monkeypatch, devices="cpu"):
    """Fit `recipe`, and interrupt it as Ctrl-C would."""

    def logged(observer, row):
        if row["step"] == step:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BarObserver, "logged", logged)
        dl.fit(recipe, out=out, devices=devices)
    return dl.Run(out)


def make_images(folder, counts, size=(16, 16), seed=0, suffix=".png"):
    """Class folders of noisy images, each class brighter in one colour. `counts` maps a folder to its size."""
    generator = np.random.default_rng(seed)
    classes = sorted({Path(name).name for name in counts})
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = generator.integers(0, 120, (size[1], size[0], 3), dtype=np.uint8)
            pixels[..., classes.index(Path(name).name) % 3] += 120
            Image.fromarray(pixels).save(folder / name / f"{number}{suffix}")
    return folder


def find_splits(data, **options):
    return splits.find_splits(splits.located(DataOptions(data=data, **options)))


def brier_of_classes(classes, probabilities, names=None):
    """scikit-learn's score of each class against the rest, summed. It takes several classes only from 1.7 on."""
    columns = np.asarray(probabilities).T
    names = range(len(columns)) if names is None else names
    return sum(brier_score_loss(np.asarray(classes) == name, each) for name, each in zip(names, columns, strict=True))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def blocks_on(page):
    """The language and the text of each fenced block on a page of the site, such as "how-to/resume"."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (PROJECT / f"nbs/{page}.qmd").read_text())


def code_on(page):
    return [code for language, code in blocks_on(page) if language == "python"]


def run_page(page, smaller=None):
    """Run every block of `page` in order, with each key of `smaller` replaced. Returns its variables.

    A text block quotes what the block before it printed, with … for a gap. Only such a command may fail.
    """
    namespace, printed, blocks = {"__name__": "__main__"}, "", blocks_on(page)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for (language, code), (following, _) in itertools.pairwise([*blocks, ("", "")]):
        for larger, less in (smaller or {}).items():
            code = code.replace(larger, less)
        if language == "python":
            with redirect_stdout(io.StringIO()) as out:
                exec(compile(code, "notebook.py", "exec"), namespace)
            printed = out.getvalue()
        elif language == "sh":
            done = subprocess.run(["bash", "-e", "-c", code], env=environment, capture_output=True, text=True)
            printed = done.stdout + done.stderr
            assert done.returncode == 0 or following == "text", printed
        else:
            assert language == "text"
            assert re.search(".*".join(map(re.escape, code.strip().split("…"))), printed, re.DOTALL), printed
    return namespace


def run_cells(text):
    """The namespace that `text` leaves, as the cells of a fresh kernel would."""
    namespace = {"__name__": "__main__"}
    exec(compile(text, "notebook.py", "exec"), namespace)
    return namespace
