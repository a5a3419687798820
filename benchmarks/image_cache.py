"""Time and memory of the image cache, for folders of 10,000 and 100,000 small JPEG files.

Memory is the most that the process holds of its own. The cache's pages are the system's, and it drops them at need.
"""

import io
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import dltoolkit as dl


def make_folder(folder: Path, count: int) -> None:
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
        pixels = np.random.default_rng(label).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((80, 64)).save(content := io.BytesIO(), "JPEG")
        for number in range(count // 10):
            (folder / str(label) / f"{number}.jpg").write_bytes(content.getvalue())


def own_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def measure(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DLTOOLKIT_CACHE"] = f"{scratch}/cache"
        make_folder(folder := Path(scratch, "images"), count)
        plan, told, most = dl.Classify(data=folder, batch_size=256).plan(), [], 0.0
        for run in ("first run", "later run"):
            began = time.perf_counter()
            for _ in plan.recipe.build_batches(plan, "train", training=True).epoch():
                most = max(most, own_megabytes())
            told.append(f"{run} {time.perf_counter() - began:.1f} s")
        size = sum(file.stat().st_size for file in Path(scratch).glob("cache/images/*.pixels"))
        print(f"{count:,} images: an epoch of the {', '.join(told)}; memory {most:.0f} MB; cache {size / 1e6:.0f} MB")


if __name__ == "__main__":
    for images in (10_000, 100_000):
        (process := multiprocessing.get_context("spawn").Process(target=measure, args=(images,))).start()
        process.join()
