"""Train spiking diffusion and the synthetic-data pipeline on Fashion-MNIST on a GPU, and print their scores.

It needs no network if the data is there. Both generators have a constant rate and no end. Each call trains them for a
share of its minutes, stops them, and scores their last checkpoints. So calls with the same folder add up.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from torchvision.datasets import FashionMNIST

import dltoolkit as dl

from .synthetic import Trial

ENDLESS = {"steps": 10**7, "eval_every": 2000}


def trained_for(seconds: float, recipe: Any, out: Path) -> Any:
    run = dl.launch(recipe, out=out)
    if run.status in ("stopped", "failed"):
        run.resume()
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline and run.status != "failed":
            time.sleep(1)
    finally:
        run.stop()
    return dl.load(run.wait(), checkpoint="last")


def spiking(given: argparse.Namespace) -> None:
    data = {"data": "fashion-mnist", "data_root": given.data_root}
    judge = dl.fit(dl.Classify(**data, model="convnet", steps=400), out=given.out / "judge")
    network = {"width": given.width, "multipliers": [1, 2, 4], "blocks": 2, "batch_size": given.batch_size}
    recipe = dl.SpikingDiffusion(**data, **network, **ENDLESS, preview_samples=0)
    generator = trained_for(60 * 0.35 * given.minutes, recipe, given.out / "spiking")
    sets = {
        f"spiking samples after {generator.step:,} steps": generator.sample(given.samples, sampling_steps=20),
        "real training images": FashionMNIST(given.data_root).data[: given.samples, None],
    }
    for name, images in sets.items():
        score = dl.fid(images, "fashion-mnist/test", extractor=judge, data_root=given.data_root)["frechet_distance"]
        print(f"Fréchet distance from the test images, of {name}: {score:.1f}", flush=True)


def synthetic(given: argparse.Namespace) -> None:
    train, test = (FashionMNIST(given.data_root, train=each) for each in (True, False))
    trial = Trial(train, 0, str(given.out))
    recipe = trial.diffusion(width=given.width, blocks=2, batch_size=given.batch_size, spacing="karras", **ENDLESS)
    generator = trained_for(60 * 0.2 * given.minutes, recipe, given.out / "diffusion")
    for name, accuracy in trial.accuracies(generator, test.data, test.targets).items():
        print(f"Test accuracy of {name}: {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.at_size", description=__doc__)
    parser.add_argument("data_root", help="where Fashion-MNIST is")
    parser.add_argument("--out", type=Path, default=Path("runs/at-size"))
    parser.add_argument("--minutes", type=float, default=10, help="55%% of these go to the generators' training")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--samples", type=int, default=2000, help="for the spiking model's score")
    arguments = parser.parse_args()
    spiking(arguments)
    synthetic(arguments)
