"""An epoch of a three-convolution network, with random shifts and flips, in batches of 128."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.data.named import load_part
from dltoolkit.runs.devices import core_count
from dltoolkit.utils.allocator import keeping_memory
from dltoolkit.utils.distributed import deterministic

from .timing import OURS, Settings, Workload, seconds
from .trainers import plain, with_lightning


class SmallImages(Dataset[tuple[Tensor, int]]):
    """Gives PIL images to a transform, one at a time, as torchvision's sets do."""

    def __init__(self, images: Tensor, classes: Tensor, augments: bool, shifts: bool = True) -> None:
        self.images, self.classes = images.permute(0, 2, 3, 1).squeeze(3).numpy(), classes.tolist()
        side = images.shape[3]
        random = []
        if augments and shifts:
            random.append(transforms.RandomCrop(side, padding=side // 10))
        if augments:
            random.append(transforms.RandomHorizontalFlip())
        self.transform = transforms.Compose([*random, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.classes[index]


def network(channels: int, side: int, is_channels_last: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(channels, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (side // 8) ** 2, 10))
    return model.to(memory_format=torch.channels_last) if is_channels_last else model


def _workload(title: str, images: Tensor, classes: Tensor, device: torch.device) -> Workload:
    count, channels, side, _ = images.shape
    make = functools.partial(network, channels, side)
    options: dict[str, Any] = {"augment": "shift", "flip": True, "batch_size": 128, "epochs": 1, "log_every": 50}
    few = images[:128].flip(2), classes[:128]
    plan = dl.Classify(data=(images, classes), val_data=few, model=functools.partial(make, True), **options).plan()

    def ours() -> float:
        return 1e6 * seconds(build_trainer(plan, device, [], validates=False).fit) / count

    def bare() -> float:
        inputs = (images.to(device) / 64 - 2).contiguous(memory_format=torch.channels_last)
        ready = list(zip(inputs.split(128), classes.to(device).split(128), strict=True))
        with deterministic(enabled=False), keeping_memory(device):
            return 1e6 * plain(make(True), ready, device, is_tuned=True) / count

    def peer(train: Callable[..., float], is_tuned: bool, workers: int) -> float:
        dataset, pins = SmallImages(images, classes, augments=True), is_tuned and device.type == "cuda"
        loader = DataLoader(dataset, 128, shuffle=True, num_workers=workers, pin_memory=pins)
        return 1e6 * train(make(is_tuned), loader, device, is_tuned) / count

    entries = {OURS: ours, "bare loop, no data cost": bare}
    entries["plain loop with torchvision"] = functools.partial(peer, plain, False, 0)
    entries["Lightning"] = functools.partial(peer, with_lightning, False, 0)
    for workers in sorted({0, core_count() // 2}):
        entries[f"Lightning, tuned, num_workers={workers}"] = functools.partial(peer, with_lightning, True, workers)
    return Workload(f"{title}: {count:,} images", "µs an image", entries)


def on_fashion(settings: Settings) -> Iterator[Workload]:
    part, count = load_part("fashion-mnist", "train", settings.data_root), 256 if settings.small else 12_800
    yield _workload(
        "An epoch over part of Fashion-MNIST", part.images[:count], torch.tensor(part.labels[:count]), settings.device
    )


def on_noise(settings: Settings) -> Iterator[Workload]:
    """Needs no download."""
    count = 256 if settings.small else 50_000
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    yield _workload("An epoch of 32 px colour", images, torch.arange(count) % 10, settings.device)
