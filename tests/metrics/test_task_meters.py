"""The meters of masks, numbers and calibration, against MONAI, scikit-learn and torchmetrics."""

import math

import numpy as np
import pytest
import torch
from helpers import brier_of_classes
from scipy import ndimage
from sklearn import metrics as sk
from torch.nn import functional

from dltoolkit.metrics import (
    CalibrationMeter,
    ConfusionMeter,
    MultiLabelMeter,
    RegressionMeter,
    SegmentationMeter,
    auroc,
)


def blobs(seed, count=5, classes=3):
    noise = np.random.default_rng(seed).normal(size=(count, classes, 30, 41))
    return torch.from_numpy(ndimage.gaussian_filter(noise, (0, 0, 3, 3)).argmax(1))


def in_parts(make, *columns):
    """The scores of two meters that shared the samples, as two ranks would."""
    first, second = make(), make()
    first.update(*(column[:2] for column in columns))
    second.update(*(column[2:] for column in columns))
    first.merge(second.state())
    return first.compute()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_each_image_s_dice_and_distances_are_monai_s(seed):
    from monai import metrics as monai

    predicted, true = blobs(seed), blobs(seed + 10)
    scores = in_parts(lambda: SegmentationMeter(3, distances=True), predicted, true)
    pair = [functional.one_hot(each, 3).movedim(3, 1) for each in (predicted, true)]
    expected = {
        "image_dice": monai.compute_dice(*pair, include_background=False),
        "image_iou": monai.compute_iou(*pair, include_background=False),
        "hd95": monai.compute_hausdorff_distance(*pair, percentile=95),
        "assd": monai.compute_average_surface_distance(*pair, symmetric=True),
    }
    for name, values in expected.items():
        assert [scores["per_class"][each][name] for each in (1, 2)] == pytest.approx(values.mean(0).tolist(), rel=1e-5)
    assert scores["image_dice_foreground"] == pytest.approx(float(expected["image_dice"].mean()))


def test_pooled_scores_are_scikit_learn_s_and_leave_out_ignored_pixels():
    predicted, true = blobs(0), blobs(1)
    true[:, :7] = 255
    scores = in_parts(
        lambda: SegmentationMeter(3, ignore_index=255), functional.one_hot(predicted).movedim(3, 1).float(), true
    )
    known = true[true != 255], predicted[true != 255]
    assert scores["miou"] == pytest.approx(sk.jaccard_score(*known, average="macro"))
    assert scores["dice_foreground"] == pytest.approx(sk.f1_score(*known, labels=[1, 2], average="macro"))
    confusion = ConfusionMeter(3, ignore_index=255)
    confusion.update(functional.one_hot(predicted).movedim(3, 1).float(), true)
    assert np.array_equal(confusion.matrix, sk.confusion_matrix(*known))
    with pytest.raises(ValueError, match="Set ignore_index"):
        in_parts(lambda: SegmentationMeter(3), predicted, true)


def test_an_empty_mask_counts_only_if_the_other_is_not():
    predicted, true = torch.zeros(2, 4, 30, 40, dtype=torch.int64)
    predicted[1, 5, 5] = true[2, 5, 5] = 1  # a false alarm, and a miss
    predicted[3, :9] = true[3, :9] = 1
    own = in_parts(lambda: SegmentationMeter(2, distances=True), predicted, true)["per_class"][1]
    assert own["image_dice"] == pytest.approx(1 / 3) and own["hd95"] == pytest.approx(2 * 50 / 3)
    assert math.isnan(SegmentationMeter(2).compute()["miou"])


def test_errors_are_scikit_learn_s_and_a_column_is_not_broadcast():
    predictions, targets = torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0)).double()
    scores = in_parts(RegressionMeter, predictions, targets)
    assert scores["r2"] == pytest.approx(sk.r2_score(targets, predictions))
    assert scores["rmse"] == pytest.approx(sk.root_mean_squared_error(targets, predictions))
    one = in_parts(RegressionMeter, predictions[:, :1], targets[:, 0])
    assert one["mae"] == pytest.approx(sk.mean_absolute_error(targets[:, 0], predictions[:, 0]))


def test_calibration_is_the_same_from_logits_and_from_probabilities():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 3, generator=generator).double()
    classes = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    scores = in_parts(CalibrationMeter, 2 * logits, classes)
    assert scores["temperature"] == pytest.approx(2, abs=0.15)
    assert scores["brier"] == pytest.approx(brier_of_classes(classes, (2 * logits).softmax(1)))
    assert in_parts(lambda: CalibrationMeter(probabilities=True), (2 * logits).softmax(1), classes) == pytest.approx(
        scores
    )


def test_probabilities_are_not_taken_for_logits():
    logits, truths = (
        torch.randn(50, 2, generator=torch.Generator().manual_seed(0)),
        torch.arange(100).view(50, 2) % 3 % 2,
    )
    expected = in_parts(lambda: MultiLabelMeter(2), logits, truths)
    told = in_parts(lambda: MultiLabelMeter(2, probabilities=True), logits.sigmoid(), truths)
    assert told["accuracy"] == expected["accuracy"]
    with pytest.warns(UserWarning, match="probabilities"):
        unsure = in_parts(lambda: MultiLabelMeter(2), logits.sigmoid(), truths)
    assert math.isnan(unsure["accuracy"]) and unsure["auroc"] == pytest.approx(expected["auroc"])


def test_auroc_takes_class_numbers():
    logits, classes = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).double(), torch.arange(60) % 3
    expected = sk.roc_auc_score(classes, logits.softmax(1), multi_class="ovr", average=None)
    for given in (logits, logits.softmax(1)):
        assert auroc(given, classes).tolist() == pytest.approx(expected)
