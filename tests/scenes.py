"""Images of discs and boxes with their masks, saved in the ways that people save them."""

from pathlib import Path

import numpy as np
from PIL import Image

import dltoolkit as dl

COLOURS = np.array([[0, 0, 0], [0, 0, 255], [255, 0, 0]], np.uint8)


def scene(seed, size=(32, 32)):
    """A reddish disc (1) and a greenish box (2) on noise (0), as pixels [H, W, 3] and classes [H, W]."""
    generator = np.random.default_rng(seed)
    rows, columns = np.indices(size)
    mask = np.zeros(size, np.uint8)
    (down, across), (top, left) = generator.uniform(0.25, 0.75, (2, 2)) * size
    mask[np.hypot(rows - down, columns - across) < 9] = 1
    mask[(abs(rows - top) < 4) & (abs(columns - left) < 6)] = 2
    pixels = generator.integers(0, 120, (*size, 3), dtype=np.uint8)
    pixels[mask == 1, 0] += 120
    pixels[mask == 2, 1] += 120
    return pixels, mask


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def make_scenes(folder, numbers=range(12), size=(32, 32), image="images/{}.png", mask="masks/{}.png", coded=None):
    """`size` may be a function of the number, and `coded` turns classes into what is saved."""
    for number in numbers:
        pixels, classes = scene(number, size(number) if callable(size) else size)
        save(pixels, Path(folder, image.format(number)))
        if mask:
            save(coded(classes) if coded else classes, Path(folder, mask.format(number)))
    return Path(folder)


def tiny_segmenter(num_classes):
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, num_classes, 1))


def planned(data="d", **options):
    return dl.Segment(data=data, model=tiny_segmenter, **options).plan()


def masks_of(plan):
    """Each split's masks, by the bytes of their images."""
    return {
        split: {
            each.image.permute(1, 2, 0).numpy().tobytes(): each.mask.numpy()
            for batch in plan.recipe.build_batches(plan, split, training=False).epoch()
            for each in batch["scenes"]
        }
        for split in plan.manifest
    }


def assert_read(plan, numbers=range(12), expected=lambda mask: mask):
    found = {key: mask for each in masks_of(plan).values() for key, mask in each.items()}
    assert len(found) == len(numbers)
    for pixels, mask in map(scene, numbers):
        assert np.array_equal(found[pixels.tobytes()], expected(mask))
