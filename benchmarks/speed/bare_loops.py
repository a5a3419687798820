"""Two whole jobs, each beside a bare loop that has every trick. They are sized for a GPU, and need no download."""

import functools
import itertools
import math
import shutil
import time
from collections.abc import Iterable, Iterator
from typing import Any

import timm
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.classification.task import ClassifyTask
from dltoolkit.models.convnets import FastNet
from dltoolkit.runs.devices import core_count
from dltoolkit.training.observers import Observer
from dltoolkit.training.optim import make_optimizer
from dltoolkit.utils.files import cache_folder

from .accuracy import linear_share
from .loader import make_photos
from .timing import OURS, Settings, Workload, seconds


def _normalised(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.channels_last) / 64 - 2


def _train(
    model: nn.Module, optimizer: Any, batches: Iterable[Any], device: torch.device, schedule: Any = None
) -> None:
    model.train()
    for batch in batches:
        pixels, classes = (each.to(device, non_blocking=True) for each in batch)
        with torch.autocast(device.type, torch.bfloat16):
            loss = functional.cross_entropy(model(_normalised(pixels)).float(), classes)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()


def on_photos(settings: Settings) -> Iterator[Workload]:
    device = settings.device
    count, size, side = (8, 4, 72) if settings.small else (3072, 128, 224)
    folder = settings.photos or make_photos(settings.scratch / "large", count)
    options: dict[str, Any] = {"image_size": side, "augment": "crop", "flip": True, "batch_size": size, "epochs": 3}
    plan = dl.Classify(
        data=folder, model="resnet50", pretrained=False, precision="bf16", val_fraction=0, **options
    ).plan()
    random = v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(side, scale=(0.35, 1)), v2.RandomHorizontalFlip()])
    photos = datasets.ImageFolder(folder, random)
    seen = options["epochs"] * len(photos)

    def ours() -> float:
        shutil.rmtree(cache_folder("images"), ignore_errors=True)
        return 1e6 * seconds(lambda: build_trainer(plan, device, [], validates=False).fit()) / seen

    def bare() -> None:
        model = timm.create_model("resnet50", num_classes=len(photos.classes))
        model.to(device, memory_format=torch.channels_last)
        loading = {"num_workers": core_count(), "persistent_workers": True, "pin_memory": device.type == "cuda"}
        epochs = itertools.repeat(DataLoader(photos, size, shuffle=True, **loading), options["epochs"])
        _train(model, torch.optim.AdamW(model.parameters(), fused=True), itertools.chain(*epochs), device)

    entries = {OURS: ours, "bare loop, tuned": lambda: 1e6 * seconds(bare) / seen}
    yield Workload(f"ResNet-50 at {side} px, three epochs from JPEG files", "µs an image", entries, rounds=3)


def _noisy_digits(rows: slice, count: int) -> tuple[Tensor, Tensor]:
    """scikit-learn's digits at 32 px, each drawn many times with noise of its own."""
    digits, generator = load_digits(), torch.Generator().manual_seed(count)
    images = functional.interpolate(torch.tensor(digits.images[rows]).float()[:, None], 32, mode="bilinear")
    drawn = torch.randint(len(images), (count,), generator=generator)
    noise = torch.randint(128, (count, 3, 32, 32), generator=generator, dtype=torch.uint8)
    return (images * 127 / 16).byte()[drawn] + noise, torch.tensor(digits.target[rows])[drawn]


class _StopAt(Observer):
    def __init__(self, accuracy: float) -> None:
        self.accuracy = accuracy
        self.is_reached = False

    def evaluated(self, row: dict[str, Any], *_: Any) -> None:
        self.is_reached = self.is_reached or row["val/accuracy"] >= self.accuracy

    def wants_stop(self) -> bool:
        return self.is_reached


def to_accuracy(settings: Settings) -> Iterator[Workload]:
    device = settings.device
    count, target = (512, 0.1) if settings.small else (50_000, 0.96)
    train, val = _noisy_digits(slice(1400), count), _noisy_digits(slice(1400, None), count // 10)
    plan = dl.Classify(data=train, val_data=val, model="fastnet", augment="none", precision="bf16", epochs=3).plan()
    recipe = plan.recipe

    def ours() -> float:
        stop = _StopAt(target)
        taken = seconds(lambda: build_trainer(plan, device, [stop]).fit())
        return taken if stop.is_reached else math.inf

    def bare() -> float:
        began = time.perf_counter()
        pixels, classes, val_pixels, val_classes = (each.to(device) for each in (*train, *val))
        model = FastNet(10, **recipe.model_args).to(device, memory_format=torch.channels_last)
        optimizer = make_optimizer(ClassifyTask(model, plan.facts["classes"]).parameter_groups(), recipe)
        total = recipe.epochs * math.ceil(count / recipe.batch_size)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(linear_share, total=total))
        for _ in range(recipe.epochs):
            order = torch.randperm(count, device=device).split(recipe.batch_size)
            _train(model, optimizer, ((pixels[rows], classes[rows]) for rows in order), device, schedule)
            with torch.no_grad():
                said = torch.cat([model.eval()(_normalised(some)).argmax(1) for some in val_pixels.split(1024)])
            if (said == val_classes).float().mean() >= target:
                return time.perf_counter() - began
        return math.inf

    yield Workload(f"fastnet to {target:.0%} on noisy digits", "s", {OURS: ours, "bare eager loop": bare}, rounds=3)
