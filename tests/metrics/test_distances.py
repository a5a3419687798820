"""Fréchet and kernel distances, against SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import linalg
from sklearn.metrics.pairwise import polynomial_kernel

from dltoolkit.metrics import MomentsMeter, frechet_distance, kernel_distance


def features(seed, count, size=12):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, size)) @ generator.normal(size=(size, size)) + generator.normal(size=size)


def moments(rows):
    return rows.mean(0), np.cov(rows, rowvar=False)


def by_scipy(first, second):
    (mean1, cov1), (mean2, cov2) = moments(first), moments(second)
    return ((mean1 - mean2) ** 2).sum() + np.trace(cov1 + cov2 - 2 * linalg.sqrtm(cov1 @ cov2).real)


@pytest.mark.parametrize("seed", range(5))
def test_the_frechet_distance_matches_scipy(seed):
    first, second = features(seed, 200), features(seed + 10, 90)
    assert frechet_distance(*moments(first), *moments(second)) == pytest.approx(by_scipy(first, second))


def test_with_fewer_images_than_features_it_is_finite_and_about_zero_for_one_set():
    first, second = features(0, 5, 64), features(1, 7, 64)
    centred = [(rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (first, second)]
    exact = sum((each**2).sum() for each in centred) - 2 * linalg.svdvals(centred[0] @ centred[1].T).sum()
    exact += ((first.mean(0) - second.mean(0)) ** 2).sum()
    assert frechet_distance(*moments(first), *moments(second)) == pytest.approx(exact, rel=1e-6)
    assert frechet_distance(*moments(first), *moments(first)) == pytest.approx(0, abs=1e-3)


def test_streamed_moments_match_numpy_far_from_zero():
    rows, meter = torch.tensor(features(0, 1000) + 1000).float(), MomentsMeter(12)
    for part in rows.split(77):
        meter.update(part)
    found, (mean, cov) = meter.compute(), moments(rows.double().numpy())
    assert found["n"] == 1000 and np.allclose(found["mean"], mean) and np.allclose(found["cov"], cov, atol=1e-6)


def test_the_kernel_distance_is_the_unbiased_mmd():
    x, y, others = features(0, 50), features(1, 50), ~np.eye(50, dtype=bool)
    exact = sum(polynomial_kernel(rows)[others].mean() for rows in (x, y)) - 2 * polynomial_kernel(x, y).mean()
    assert kernel_distance(x, y) == pytest.approx((exact, np.nan), nan_ok=True)
    mean, spread = kernel_distance(x, y, subsets=400, subset_size=25)
    assert abs(mean - exact) < 4 * spread / 400**0.5
