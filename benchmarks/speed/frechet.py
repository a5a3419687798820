"""The Fréchet score on Fashion-MNIST of the first release's tutorial, and the quick preset's in half that time."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import dltoolkit as dl

from .release import PROJECT, RELEASE, released_source
from .timing import OURS, Settings, Workload, seconds

TUTORIAL = ["--width", "16", "--multipliers", "1,2,4", "--steps", "2000"]
SHARE = 0.45  # of the release's time; start-up takes what is left of a half


def _train(source: Path, options: list[str], out: Path, settings: Settings) -> float:
    command = [sys.executable, "-m", "dltoolkit", "train", "diffusion", "--data", "fashion-mnist", "--conditional"]
    command += ["--sampling-steps", "15", "--devices", settings.device.type, "--out", str(out), *options]
    if settings.data_root:
        command += ["--data-root", str(Path(settings.data_root).resolve())]
    environment = os.environ | {"PYTHONPATH": str(source), "DLTOOLKIT_CACHE": f"{out}-cache"}
    return seconds(lambda: subprocess.run(command, cwd=out.parent, env=environment, stdout=sys.stderr, check=True))


def workloads(settings: Settings) -> Iterator[Workload]:
    old, new, release = settings.scratch / "old", settings.scratch / "new", f"release {RELEASE}"

    @functools.cache
    def released() -> float:
        return _train(released_source(settings.scratch), TUTORIAL, old, settings)

    @functools.cache
    def ours() -> float:
        return _train(PROJECT, ["--preset", "quick", "--minutes", str(SHARE * released() / 60)], new, settings)

    yield Workload("Diffusion on Fashion-MNIST: the time given", "s", {OURS: ours, release: released}, rounds=1)

    @functools.cache
    def judge() -> dl.Run:
        recipe = dl.Classify(data="fashion-mnist", data_root=settings.data_root, model="convnet", steps=400)
        return dl.fit(recipe, out=settings.scratch / "judge")

    def score(run: Path, **sampling: str) -> float:
        return dl.fid(run, old / "train", extractor=judge(), n=2000, **sampling)["frechet_distance"]

    entries = {
        OURS: lambda: score(new),
        release: lambda: score(old),
        f"{release}, karras spacing": lambda: score(old, spacing="karras"),
    }
    yield Workload("Diffusion on Fashion-MNIST: what it bought", "Fréchet distance", entries, rounds=1)
