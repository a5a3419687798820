"""How often each paired test finds a difference between two equally good models. It should be 5% of the time."""

import argparse

import numpy as np
import torch

from dltoolkit.data.samples import Samples
from dltoolkit.evaluation.predictions import Predictions
from dltoolkit.studies.pairing import paired_table
from dltoolkit.targets.classes import Classes, Labels
from dltoolkit.targets.numbers import Numbers

# The metric, the number of labels (0 for two classes), and the number of groups of five images on average.
CASES = [
    ("auroc", 0, None),
    ("accuracy", 0, None),
    ("f1_macro", 0, None),
    ("mae", 1, None),
    ("auroc", 4, None),
    ("auroc", 0, 40),
    ("accuracy", 0, 40),
    ("f1_macro", 0, 40),
    ("mae", 1, 40),
]
SAMPLES = 200
RARE = (2, 3, 5, 10)  # positive groups or samples


def equal_models(
    generator: np.random.Generator, metric: str, labels: int, groups: int | None, positives: int | None = None
) -> list[Predictions]:
    """Two models that share half of their noise. In groups, the truth and half of all noise are the group's."""
    units = np.arange(groups).repeat(generator.integers(1, 10, groups)) if groups else np.arange(SAMPLES)
    shape = int(units.max()) + 1, max(1, labels)

    def noise() -> np.ndarray:
        return (generator.normal(size=shape)[units] + generator.normal(size=(len(units), shape[1]))) / 2

    truths = (generator.random(shape) < 0.4)[units].astype(int)
    if positives:
        truths[:, 0] = units < positives
    shared = 1.5 * (truths - 0.5) + noise()
    ids = list(map(str, range(len(units))))
    samples = Samples({}, ids, [0] * len(ids), groups=list(map(str, units)) if groups else None)
    kind = Numbers if metric == "mae" else Labels if labels else Classes
    target = kind(list("abcd"[: labels or 2]))
    models = []
    for _ in range(2):
        outputs, targets = torch.from_numpy(shared + noise()), torch.from_numpy(truths)
        if not labels:
            outputs, targets = torch.cat([torch.zeros_like(outputs), outputs], 1), targets[:, 0]
        models.append(Predictions(target, samples, {target.output_name: outputs, "target": targets}))
    return models


def false_alarms(
    metric: str, labels: int, groups: int | None, pairs: int = 1000, positives: int | None = None
) -> tuple[str, float]:
    """The method, and the share of `pairs` in which it gives p < 0.05; with several labels, for any of them."""
    generator = np.random.default_rng(0)
    found = 0
    for seed in range(pairs):
        table = paired_table(*equal_models(generator, metric, labels, groups, positives), metric, 1000, 0.95, seed)
        found += bool((table["p"].iloc[: labels or 1] < 0.05).any())
    return table["method"].iloc[0], found / pairs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    pairs = parser.parse_args().pairs
    for metric, labels, groups in CASES:
        method, share = false_alarms(metric, labels, groups, pairs)
        print(f"{metric:9} {f'{labels} labels' if labels > 1 else '':9} {method:21} {share:.1%}")
    for metric, labels, groups in [("auroc", 0, None), ("auroc", 0, 40), ("sensitivity", 1, 40)]:
        for positives in RARE:
            method, share = false_alarms(metric, labels, groups, pairs, positives)
            print(f"{metric:11} {positives:2} positive {method:21} {share:.1%}")
