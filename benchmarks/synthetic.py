"""Do synthetic images help a classifier of Fashion-MNIST that has ten labels for each class?

A teacher labels the unlabelled images, a conditional model learns those in pixels, and students learn from its samples.
Each seed has its own labels, teacher and generator. All classifiers take equal steps, and are scored at their last.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.datasets import FashionMNIST

import dltoolkit as dl

UNLABELLED, VALIDATION, SAMPLES = 20_000, 5000, 4000
PER_CLASS, STEPS = 10, 600


class SoftClasses(dl.Target):
    """A share for each class."""

    names = FashionMNIST.classes
    depends_on_position = False
    higher_is_better = {"accuracy": True}  # noqa: RUF012

    def loss(self, raw: Tensor, truth: Tensor) -> Tensor:
        return functional.cross_entropy(raw, truth, reduction="none")

    def activate(self, raw: Tensor) -> Tensor:
        return raw.softmax(1)

    def records(self, output: Tensor, truth: Tensor) -> dict[str, Tensor]:
        return {"right": (output.argmax(1) == truth.argmax(1)).float()}

    def score(self, records: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"accuracy": weights @ records["right"] / weights.sum(1)}


def certain(labels: Tensor) -> Tensor:
    return functional.one_hot(labels, 10).float()


def shares(model: Any, images: Tensor, tta: bool = False) -> Tensor:
    return torch.tensor(model.predict(images, tta=tta)[SoftClasses.names].to_numpy()).float()


class Trial:
    """One seed's labelled images, and the teacher that is trained on those."""

    def __init__(self, train: FashionMNIST, seed: int, folder: str) -> None:
        images, labels = train.data[:-VALIDATION, None], train.targets[:-VALIDATION]
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
        few = torch.cat([order[labels[order] == label][:PER_CLASS] for label in range(10)])
        self.seed, self.folder = seed, folder
        self.labelled = images[few], certain(labels[few])
        self.watched = train.data[-64:, None], certain(train.targets[-64:])
        self.unlabelled = images[order[~torch.isin(order, few)][:UNLABELLED]]
        self.members = [self.classifier(f"real-{member}", member=member) for member in range(3)]
        self.teacher = dl.load(self.members)
        if not (kept := Path(folder, "taught.pt")).exists():  # another device might round a label the other way
            torch.save(shares(self.teacher, self.unlabelled, tta=True), kept)
        self.taught = torch.load(kept)

    def classifier(self, name: str, *extra: tuple[Tensor, Tensor], member: int = 0) -> dl.Run:
        data = tuple(map(torch.cat, zip(self.labelled, *extra, strict=True)))
        network = {"model": "convnet", "augment": "shift", "flip": True, "seed": 3 * self.seed + member}
        length = {"batch_size": 64, "steps": STEPS, "eval_every": STEPS}
        recipe = dl.Supervised(data=data, val_data=self.watched, target=SoftClasses, **network, **length)
        return dl.fit(recipe, out=f"{self.folder}/{name}")

    def diffusion(self, **options: Any) -> dl.Diffusion:
        data = self.unlabelled, self.taught.argmax(1)
        return dl.Diffusion(data=data, conditional=True, flip=True, seed=self.seed, preview_samples=0, **options)

    def accuracies(self, generator: Any, images: Tensor, labels: Tensor) -> dict[str, float]:
        def accuracy(model: Any, tta: bool = False) -> float:
            return (shares(model, images[:, None], tta).argmax(1) == labels).double().mean().item()

        samples = generator.sample(SAMPLES, sampling_steps=10, seed=self.seed)
        extras = {
            f"samples-as-asked-{generator.step}": (samples, certain(torch.arange(SAMPLES) % 10)),
            f"samples-soft-{generator.step}": (samples, shares(self.teacher, samples, tta=True)),
            "unlabelled-hard": (self.unlabelled[:SAMPLES], certain(self.taught[:SAMPLES].argmax(1))),
            "unlabelled-soft": (self.unlabelled[:SAMPLES], self.taught[:SAMPLES]),
        }
        scores = {"real": accuracy(dl.load(self.members[0])), "teacher": accuracy(self.teacher, tta=True)}
        return scores | {name: accuracy(dl.load(self.classifier(name, extra))) for name, extra in extras.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root")
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    train, test = (FashionMNIST(given.data_root, train=each, download=True) for each in (True, False))
    held_out = {"val": (train.data[-VALIDATION:], train.targets[-VALIDATION:]), "test": (test.data, test.targets)}
    table = pd.DataFrame()
    for seed in given.seeds:
        trial = Trial(train, seed, f"runs/{PER_CLASS}-{seed}")
        run = dl.fit(trial.diffusion(preset="quick", steps=2000, eval_every=2000), out=f"{trial.folder}/diffusion")
        table[seed] = pd.Series(trial.accuracies(dl.load(run), *held_out[given.split]))
        print(table.assign(mean=table.mean(axis=1)).round(4), flush=True)
