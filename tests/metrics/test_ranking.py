"""AUROC, average precision and thresholds, against scikit-learn."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from dltoolkit.metrics import MultiLabelMeter, auroc, average_precision, best_thresholds


@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([torch.float32, torch.bfloat16, torch.int64]))
def test_ranking_matches_scikit_learn_with_ties_masks_and_huge_logits(seed, count, dtype):
    generator = torch.Generator().manual_seed(seed)
    scores = (100 + 3 * torch.randn(count, 3, generator=generator)).round().to(dtype)
    targets = torch.randint(-1, 2, (count, 3), generator=generator)
    found = zip(
        auroc(scores, targets),
        average_precision(scores, targets),
        best_thresholds(scores, targets),
        best_thresholds(scores, targets, "f1"),
        strict=True,
    )
    for values, truths, (area, precision, youden, f1) in zip(scores.double().T, targets.T, found, strict=True):
        values, truths = values[truths >= 0], truths[truths >= 0]
        assert precision.isnan() == (not truths.any())
        if len(truths.unique()) < 2:
            assert area.isnan() and youden.isnan()
            continue
        assert area == pytest.approx(sk.roc_auc_score(truths, values))
        assert precision == pytest.approx(sk.average_precision_score(truths, values))
        false_rates, true_rates, _ = sk.roc_curve(truths, values)
        assert 2 * sk.balanced_accuracy_score(truths, values > youden) - 1 == pytest.approx(
            max(true_rates - false_rates)
        )
        assert sk.f1_score(truths, values > f1) == pytest.approx(
            max(sk.f1_score(truths, values >= cut) for cut in values.unique())
        )


def test_ranking_takes_one_label_and_refuses_what_it_cannot_rank():
    assert auroc(torch.tensor([0.1, 0.9], requires_grad=True), torch.tensor([False, True])).item() == 1
    assert auroc(torch.tensor([[math.nan], [0.9]]), torch.tensor([[0], [1]])).isnan().all()
    for targets in ([0, 2], [0.5, 1], [[0], [1]], [0, 257], [0, math.nan]):
        with pytest.raises(ValueError, match="argets"):
            auroc(torch.tensor([0.1, 0.9]), torch.tensor(targets))
    assert MultiLabelMeter(2).compute()["undefined"] == [0, 1]
