"""Test score and time of the defaults on small real sets, beside another checkout and beside a bare probe.

Each set has train/ and test/, or train/ and val/. Those hold class folders, which are scored by accuracy, or images/
and masks/, which are scored by mean IoU. Each figure is from a new interpreter that has done its imports, with
empty caches and the weights on disk. The time is from the folder to a trained model, without scoring the test set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import segmentation_models_pytorch  # noqa: F401  (so that its import is not timed)
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torchvision import datasets
from torchvision.transforms import v2

import dltoolkit as dl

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


def probe(folder: Path) -> tuple[float, float]:
    """Logistic regression on DINOv2's class token and mean patch, fitted to all of train/."""
    began = time.perf_counter()
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    scaling = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = v2.Compose([v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), scaling])

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
    def features(split: Path) -> tuple[torch.Tensor, list[int]]:
        images = datasets.ImageFolder(split, prepare)
        tokens = (model.forward_features(batch).float() for batch, _ in torch.utils.data.DataLoader(images, 8))
        return torch.cat([torch.cat([each[:, 0], each[:, 1:].mean(1)], 1) for each in tokens]), images.targets

    train, classes = features(folder / "train")
    mean, spread = train.mean(0), train.var(0).mean().sqrt()
    head = LogisticRegression(C=0.1, max_iter=1000).fit((train - mean) / spread, classes)
    seconds = time.perf_counter() - began
    test, classes = features(held_out(folder))
    return seconds, head.score((test - mean) / spread, classes)


WAYS = {
    "default": default,
    "earlier": default,
    "probe": probe,
    "launched": launched,
    "folds": five_folds,
    "minutes": lambda folder: default(folder, minutes=5),
}


def measured(way: str, folder: Path, source: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(source), "DLTOOLKIT_CACHE": f"{scratch}/cache"}
        command = [sys.executable, __file__, str(folder), "--inside", way]
        printed = subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seconds, accuracy = json.loads(printed.splitlines()[-1])
    return f"{seconds:.1f} s" if accuracy is None else f"{accuracy:.1%} in {seconds:.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--earlier", type=Path, help="A checkout of an earlier release.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["default", "earlier", "probe", "launched", "folds"])
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        print(json.dumps(WAYS[given.inside](given.sets[0])))
        sys.exit()
    for each in given.sets:
        for name in given.ways:
            if (name == "earlier" and not given.earlier) or (
                has_masks(each) and name in ("probe", "launched", "folds")
            ):
                continue
            source = given.earlier.resolve() if name == "earlier" else PROJECT
            print(f"{each.name}, {name}: {measured(name, each, source)}", flush=True)
