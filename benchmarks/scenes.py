"""Time and memory of a batch of patches, from 4 and from 40 scenes of 6,000 × 6,000 pixels.

Four scenes fit in memory, and forty are read from the image cache, which takes 6 GB of disk. Patches are cut in the
training process, with no workers. Memory is that process's peak, from the check of the data to the last batch.
"""

import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import dltoolkit as dl

SIDE = 6000


def make_scenes(folder: Path, numbers: range) -> None:
    for number in numbers:
        coarse = np.random.default_rng(number).integers(256, size=(SIDE // 20, SIDE // 20, 3), dtype=np.uint8)
        image = Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        mask = Image.fromarray(coarse[..., 0] // 43).resize((SIDE, SIDE), Image.Resampling.NEAREST)
        for kind, picture in {"images": image, "masks": mask}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            picture.save(folder / kind / f"{number}.png", compress_level=1)


def measure(scratch: str, count: int) -> None:
    os.environ["DLTOOLKIT_CACHE"] = f"{scratch}/cache"
    began = time.perf_counter()
    plan = dl.Segment(data=f"{scratch}/train", val_data=f"{scratch}/val", pretrained=False, workers=0).plan()
    checked = time.perf_counter()
    batches = plan.recipe.build_batches(plan, "train", training=True).epoch()
    times = [time.perf_counter() for _ in itertools.islice(batches, 301)]
    later = statistics.median(after - before for before, after in itertools.pairwise(times[100:]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(
        f"{count} scenes: checked in {checked - began:.0f} s; the first 100 batches take {times[100] - checked:.0f} s, "
        f"and then each takes {1000 * later:.1f} ms; memory {peak:.1f} GB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_scenes(Path(folder, "val"), range(40, 41))
        for scenes in (range(4), range(4, 40)):
            make_scenes(Path(folder, "train"), scenes)
            (
                process := multiprocessing.get_context("spawn").Process(target=measure, args=(folder, scenes.stop))
            ).start()
            process.join()
