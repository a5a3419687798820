"""The loader alone: a folder of JPEG files, to normalised batches of random 224 px crops."""

import collections
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import dltoolkit as dl
from dltoolkit.runs.devices import core_count
from dltoolkit.utils.allocator import keeping_memory
from dltoolkit.utils.files import cache_folder

from .timing import OURS, Settings, Workload, seconds


def make_photos(folder: Path, count: int) -> Path:
    """Parts of scikit-learn's two photos, at 500 × 375."""
    for name in ("china", "flower"):
        (folder / name).mkdir(parents=True)
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for number in range(count // 2):
            left, top = number % 140, number % 52
            photo.crop((left, top, left + 500, top + 375)).save(folder / name / f"{number}.jpg", quality=90)
    return folder


def workloads(settings: Settings) -> Iterator[Workload]:
    folder = settings.photos or make_photos(settings.scratch / "photos", 16 if settings.small else 400)
    plan = dl.Classify(data=folder, pretrained=False, image_size=224, augment="crop", flip=True, batch_size=32).plan()
    count, finish = len(plan.manifest["train"]["ids"]), functools.partial(collections.deque, maxlen=0)
    random = [transforms.RandomResizedCrop(224, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    photos = datasets.ImageFolder(
        folder, transforms.Compose([*random, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    )

    @keeping_memory(settings.device)  # as the trainer does
    def first() -> float:
        shutil.rmtree(cache_folder("images"), ignore_errors=True)
        return 1e6 * seconds(lambda: finish(plan.recipe.build_batches(plan, "train", training=True).epoch())) / count

    @keeping_memory(settings.device)
    def later() -> float:
        finish((batches := plan.recipe.build_batches(plan, "train", training=True)).epoch())
        return 1e6 * seconds(lambda: [finish(batches.epoch(number)) for number in range(1, 6)]) / (5 * count)

    def image_folder(workers: int) -> float:
        return 1e6 * seconds(lambda: finish(DataLoader(photos, 32, shuffle=True, num_workers=workers))) / len(photos)

    @keeping_memory(settings.device)
    def bare() -> float:
        decoded = torch.randint(256, (count, 256, 256, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        resize = functools.partial(torch.nn.functional.interpolate, size=224, mode="bilinear")
        batches = (
            torch.cat([resize(each[:, :, 20:220, 20:220]) for each in some.split(1)]).float()
            for some in decoded.split(32)
        )
        return 1e6 * seconds(lambda: finish(batches)) / count

    entries = {f"{OURS}, later epochs": later, f"{OURS}, first epoch": first, "bare resizing of decoded images": bare}
    entries |= {f"ImageFolder, num_workers={each}": functools.partial(image_folder, each) for each in (0, core_count())}
    yield Workload("Loader alone: JPEG to 224 px crops", "µs an image", entries, rounds=9)
