"""The papers' methods at a size that two cores can train. Each prints its figures."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits, load_sample_images
from sklearn.svm import SVC

import dltoolkit as dl
from dltoolkit.cli.main import main as command


def _draw_scene(generator: np.random.Generator, photo: np.ndarray) -> tuple[Image.Image, Image.Image]:
    """A disc, a square and a triangle of any colour and size, on a piece of a photo."""
    top, left = generator.integers(360, size=2)
    image, mask = Image.fromarray(photo[top : top + 64, left : left + 64]), Image.new("L", (64, 64))
    for kind in generator.permutation(3).tolist():
        circle = (*generator.integers(10, 54, 2).tolist(), int(generator.integers(8, 15)))
        turn = int(generator.integers(360))
        for picture, fill in [(image, tuple(generator.integers(256, size=3).tolist())), (mask, kind + 1)]:
            ImageDraw.Draw(picture).regular_polygon(circle, [40, 4, 3][kind], turn, fill=fill)
    return image, mask


def shapes(scratch: Path, photos: str | None) -> None:
    """The default `train segment`, timed from the command line."""
    generator, backgrounds = np.random.default_rng(0), load_sample_images().images
    for split, count in [("train", 1000), ("test", 200)]:
        for number in range(count):
            for kind, picture in zip(["images", "masks"], _draw_scene(generator, backgrounds[number % 2]), strict=True):
                (scratch / "shapes" / split / kind).mkdir(parents=True, exist_ok=True)
                picture.save(scratch / "shapes" / split / kind / f"{number}.png")
    began = time.perf_counter()
    command(["train", "segment", "--data", str(scratch / "shapes"), "--out", str(scratch / "run")])
    print(f"{time.perf_counter() - began:.0f} s; test mean IoU {dl.load(scratch / 'run').evaluate('test')['miou']:.3f}")


def spiking(scratch: Path, photos: str | None) -> None:
    """How often an SVC agrees with the label of a conditional spiking sample."""
    judge = SVC().fit(*load_digits(return_X_y=True))
    for seed in range(3):
        recipe = dl.SpikingDiffusion(data="digits", conditional=True, steps=600, preview_samples=0, seed=seed)
        samples = dl.load(dl.fit(recipe, out=scratch / f"spiking-{seed}")).sample(300)
        print(
            f"seed {seed}: {judge.score(samples.flatten(1).numpy() * (16 / 255), np.arange(300) % 10):.3f}", flush=True
        )


def exits(scratch: Path, photos: str | None) -> None:
    """Exit heads on the published DeiT-Tiny."""
    recipe = dl.ExitHeads(backbone="deit_tiny_patch16_224.fb_in1k", data=photos, epochs=5, eval_every=1000)
    print(dl.load(dl.fit(recipe, out=scratch / "exits")).report().exits[["accuracy", "unrefined_accuracy"]].round(3))


def barriers(scratch: Path, photos: str | None) -> None:
    """The line between two seeds of a ResNet-18, fine-tuned and from scratch."""
    for pretrained in (True, False):
        recipe = dl.Classify(
            data=photos, model="resnet18", pretrained=pretrained, image_size=96, epochs=8, eval_every=1000
        )
        runs = [dl.fit(recipe.replace(seed=seed), out=scratch / f"{pretrained}-{seed}") for seed in (0, 1)]
        line = dl.interpolate(*runs, points=5)
        print(f"pretrained={pretrained}: a barrier of {line.barrier:.3f}\n{line}", flush=True)


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (shapes, spiking, exits, barriers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--photos", help="class folders under train/ and val/, for exits and barriers")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials[given.trial](Path(folder), given.photos)
