"""The Fréchet score of the first release's tutorial, and the quick preset's in under half that time."""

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
SHARE = 0.35  # of the release's time; start-up and overruns take what is left of a half


def _train(source: Path, options: list[str], out: Path, settings: Settings) -> float:
    command = [sys.executable, "-m", "dltoolkit", "train", "diffusion", "--conditional", "--sampling-steps", "15"]
    command += ["--devices", settings.device.type, "--out", str(out), *options]
    environment = os.environ | {"PYTHONPATH": str(source), "DLTOOLKIT_CACHE": f"{out}-cache"}
    return seconds(lambda: subprocess.run(command, cwd=out.parent, env=environment, stdout=sys.stderr, check=True))


def _on_set(name: str, data: dict[str, str], source: Path, settings: Settings) -> Iterator[Workload]:
    old, new, release = settings.scratch / f"{name}-old", settings.scratch / f"{name}-new", f"release {RELEASE}"
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in data.items()]

    @functools.cache
    def released() -> float:
        return _train(source, [*flags, *TUTORIAL], old, settings)

    @functools.cache
    def ours() -> float:
        return _train(PROJECT, [*flags, "--preset", "quick", "--minutes", str(SHARE * released() / 60)], new, settings)

    yield Workload(f"Diffusion on {name}: the time given", "s", {OURS: ours, release: released}, rounds=1)

    @functools.cache
    def judge() -> dl.Run:
        return dl.fit(dl.Classify(**data, model="convnet", steps=400), out=settings.scratch / f"{name}-judge")

    def score(run: Path, **sampling: str) -> float:
        return dl.fid(run, old / "train", extractor=judge(), n=2000, **sampling)["frechet_distance"]

    entries = {
        OURS: lambda: score(new),
        release: lambda: score(old),
        f"{release}, karras spacing": lambda: score(old, spacing="karras"),
    }
    yield Workload(f"Diffusion on {name}: what it bought", "Fréchet distance", entries, rounds=1)


def workloads(settings: Settings) -> Iterator[Workload]:
    source = released_source(settings.scratch)
    root = {"data_root": str(Path(settings.data_root).resolve())} if settings.data_root else {}
    yield from _on_set("Fashion-MNIST", {"data": "fashion-mnist"} | root, source, settings)
    if settings.small_photos:
        yield from _on_set("small photos", {"data": str(Path(settings.small_photos).resolve())}, source, settings)
