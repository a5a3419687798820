"""Test score and time of the defaults on small real sets, beside peers. Run as `python -m benchmarks.real_data`.

Each set has train/ and test/, or train/ and val/. Those hold class folders, which are scored by accuracy, or images/
and masks/, which are scored by mean IoU. Each figure is from a new interpreter that has done its imports, with
empty caches and the weights on disk. The time is from the folder to a trained model, without scoring the test set.
fastai needs a newer fastcore than our nbdev allows, so install it with dltoolkit in an environment of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dltoolkit as dl

from . import peers

PROJECT = Path(__file__).resolve().parents[1]


def held_out(folder: Path) -> Path:
    return folder / ("test" if (folder / "test").is_dir() else "val")


def has_masks(folder: Path) -> bool:
    return (folder / "train/masks").is_dir()


def default(folder: Path, **options: float) -> tuple[float, float]:
    kind, score = (dl.Segment, "miou") if has_masks(folder) else (dl.Classify, "accuracy")
    val = folder / "val"
    given = {"val_data": str(val)} if val.is_dir() and val != held_out(folder) else {}
    began = time.perf_counter()
    run = dl.fit(kind(data=str(folder / "train"), **given, **options))
    return time.perf_counter() - began, dl.load(run).evaluate(data=str(held_out(folder)))[score]


def launched(folder: Path) -> tuple[float, None]:
    began = time.perf_counter()
    dl.launch(dl.Classify(data=str(folder / "train"))).wait()
    return time.perf_counter() - began, None


def five_folds(folder: Path) -> tuple[float, None]:
    began = time.perf_counter()
    dl.cross_validate(dl.Classify(data=str(folder / "train")), folds=5, out="folds").wait()
    return time.perf_counter() - began, None


WAYS = {
    "default": default,
    "fastai": lambda folder: peers.fine_tune_with_fastai(folder / "train", held_out(folder)),
    "probe": lambda folder: peers.probe(folder / "train", held_out(folder)),
    "unet": lambda folder: peers.unet_in_a_loop(folder / "train", held_out(folder)),
    "launched": launched,
    "folds": five_folds,
    "minutes": lambda folder: default(folder, minutes=5),
}


FOR_CLASSES = ["default", "fastai", "probe", "launched", "folds"]
FOR_MASKS = ["default", "unet"]


def measured(way: str, folder: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join([str(PROJECT), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": path, "DLTOOLKIT_CACHE": f"{scratch}/cache"}
        command = [sys.executable, "-m", "benchmarks.real_data", str(folder), "--inside", way]
        printed = subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seconds, accuracy = json.loads(printed.splitlines()[-1])
    return f"{seconds:.1f} s" if accuracy is None else f"{accuracy:.1%} in {seconds:.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--ways", nargs="+", choices=WAYS)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        print(json.dumps(WAYS[given.inside](given.sets[0])))
        sys.exit()
    for each in given.sets:
        for name in given.ways or (FOR_MASKS if has_masks(each) else FOR_CLASSES):
            print(f"{each.name}, {name}: {measured(name, each)}", flush=True)
