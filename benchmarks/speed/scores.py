"""Meters and metric functions, on the CPU."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
import sklearn.metrics
import torch
from torch import Tensor

from dltoolkit.metrics import ConfusionMeter, auroc, frechet_distance

from .timing import OURS, Settings, Workload, seconds


def _timed(scale: float, works: dict[str, Callable[[], object]]) -> dict[str, Callable[[], float]]:
    return {name: lambda work=work: scale * seconds(work) for name, work in works.items()}


def _confusion(count: int) -> Workload:
    batches = [(torch.randn(256, 10), torch.randint(10, (256,))) for _ in range(count)]

    def feed(meter: ConfusionMeter) -> object:
        for batch in batches:
            meter.update(*batch)
        return meter.compute()

    def torchmetrics(checks: bool) -> object:
        from torchmetrics import F1Score, MetricCollection, Recall, Specificity

        options = {"task": "multiclass", "num_classes": 10, "average": "macro", "validate_args": checks}
        return feed(MetricCollection([kind(**options) for kind in (F1Score, Recall, Specificity)]))

    def bare() -> Tensor:
        return sum(torch.bincount(10 * truth + scores.argmax(1), minlength=100) for scores, truth in batches)

    works = {OURS: lambda: feed(ConfusionMeter(10)), "bare count": bare}
    works |= {"torchmetrics": lambda: torchmetrics(True), "torchmetrics, tuned": lambda: torchmetrics(False)}
    return Workload("F1, sensitivity and specificity: 256 × 10", "µs a batch", _timed(1e6 / count, works))


def _ranking(count: int) -> Workload:
    scores = torch.rand(count, 14)
    truth = (torch.rand(count, 14) < scores / 2).long()

    def torchmetrics(checks: bool) -> Tensor:
        from torchmetrics.functional.classification import multilabel_auroc

        return multilabel_auroc(scores, truth, 14, average=None, validate_args=checks)

    works = {OURS: lambda: auroc(scores, truth), "bare sort": lambda: np.sort(scores.T.contiguous().numpy())}
    works |= {"torchmetrics": lambda: torchmetrics(True), "torchmetrics, tuned": lambda: torchmetrics(False)}
    works["scikit-learn"] = lambda: sklearn.metrics.roc_auc_score(truth, scores, average=None)
    return Workload(f"AUROC: {count:,} × 14", "ms", _timed(1e3, works))


def _frechet(size: int) -> Workload:
    sets = [torch.randn(2 * size, size, dtype=torch.float64) + shift for shift in (0, 0.1)]
    means, (first, second) = [each.mean(0) for each in sets], [each.T.cov() for each in sets]
    works = {
        OURS: functools.partial(frechet_distance, means[0], first, means[1], second),
        "bare symmetric eigenvalues": lambda: torch.linalg.eigvalsh(first),
        "general eigenvalues": lambda: torch.linalg.eigvals(first @ second).sqrt().real.sum(),
        "SciPy's sqrtm": lambda: scipy.linalg.sqrtm((first @ second).numpy()).trace(),
    }
    return Workload(f"Fréchet distance: {size:,} features", "s", _timed(1, works), rounds=3)


def workloads(settings: Settings) -> Iterator[Workload]:
    yield _confusion(5 if settings.small else 1000)
    yield _ranking(500 if settings.small else 200_000)
    yield _frechet(16 if settings.small else 2048)
