"""Plant copies among photos, and see what the audit finds and how long it takes."""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import dltoolkit as dl


def make_photos(folder: Path, count: int, sources: list[Image.Image] | None = None, side: int = 128) -> Path:
    """`count` JPEG files, each of four random parts of `sources`, so that no two are the same picture."""
    sources = sources or list(map(Image.fromarray, load_sample_images().images))
    generator = np.random.default_rng(0)
    for number in range(count):
        photo = Image.new("RGB", (side, side))
        for corner in range(4):
            source = sources[generator.integers(len(sources))]
            span = int(min(source.size) * generator.uniform(0.3, 0.9))
            left, top = (int(generator.integers(length - span + 1)) for length in source.size)
            part = source.resize((side // 2, side // 2), box=(left, top, left + span, top + span), reducing_gap=2)
            photo.paste(part, (corner % 2 * side // 2, corner // 2 * side // 2))
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        photo.save(folder / "ab"[number % 2] / f"{number}.jpg", quality=90)
    return folder


def audit(folder: Path, planted: int = 30) -> dict[str, float]:
    """Add `planted` exact copies to `folder`, and as many at 40% to 90% of the size and a JPEG quality of 60 to 90."""
    generator = np.random.default_rng(1)
    files = sorted(folder.glob("*/*"))
    chosen = [files[number] for number in generator.permutation(len(files))[: 2 * planted]]
    pairs = []
    for number, file in enumerate(chosen):
        copy = file.with_name(f"copy-{number}{file.suffix if number < planted else '.jpg'}")
        if number < planted:
            shutil.copy(file, copy)
        else:
            image, scale = Image.open(file).convert("RGB"), generator.uniform(0.4, 0.9)
            image = image.resize((round(scale * image.width), round(scale * image.height)))
            image.save(copy, quality=int(generator.integers(60, 91)))
        pairs.append(frozenset(each.relative_to(folder).as_posix() for each in (file, copy)))
    began = time.perf_counter()
    table = dl.inspect_data(folder).duplicates
    found = {frozenset([row.id, row.other]): row.exact for row in table.itertuples()}
    return {
        "exact": sum(found.get(pair, False) for pair in pairs[:planted]),
        "near": sum(pair in found for pair in pairs[planted:]),
        "false": len(found.keys() - set(pairs)),
        "seconds": round(time.perf_counter() - began, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[3000, 10_000, 100_000])
    parser.add_argument(
        "--photos", type=Path, help="a folder of JPEG files to cut from; by default, scikit-learn's two"
    )
    given = parser.parse_args()
    photos = given.photos and [Image.open(file).convert("RGB") for file in sorted(given.photos.rglob("*.jpg"))]
    for count in given.counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DLTOOLKIT_CACHE"] = f"{scratch}/cache"
            print(f"{count:,} images:", audit(make_photos(Path(scratch, "photos"), count, photos)), flush=True)
