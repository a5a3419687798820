import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imblearn.metrics import sensitivity_specificity_support
from sklearn import metrics as sk

from dltoolkit.metrics import AverageMeter, ConfusionMeter, TimingMeter, TopKMeter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the oracles warn about absent classes


@st.composite
def scored_samples(draw):
    """Logits and targets in which some classes are never true and others never predicted."""
    classes, count = draw(st.integers(3, 8)), draw(st.integers(1, 60))
    subsets = st.lists(st.integers(0, classes - 1), min_size=1, unique=True)
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    logits = generator.normal(size=(count, classes))
    logits[:, draw(subsets)] += 20
    return torch.tensor(logits), torch.tensor(generator.choice(draw(subsets), count))


def fed(make, columns, batch_size, parts=3):
    """Deal the batches to several meters and merge them, as ranks would."""
    meters = [make() for _ in range(parts)]
    for number, batch in enumerate(zip(*(column.split(batch_size) for column in columns), strict=True)):
        meters[number % parts].update(*batch)
    merged = make()
    for meter in meters:
        merged.merge(meter.state())
    return merged


@given(scored_samples(), st.integers(1, 20))
def test_confusion_scores_match_scikit_learn_and_imbalanced_learn(samples, batch_size):
    logits, targets = samples
    everything, present = list(range(logits.shape[1])), targets.unique().tolist()
    true, predicted = targets.numpy(), logits.argmax(1).numpy()
    meter = fed(lambda: ConfusionMeter(len(everything)), samples, batch_size)
    scores = meter.compute()

    expected = {"n": len(true), "accuracy": sk.accuracy_score(true, predicted)}
    expected["balanced_accuracy"] = sk.balanced_accuracy_score(true, predicted)
    for mean in ("macro", "weighted"):
        settings = {"labels": present, "average": mean}
        precision, recall, f1, _ = sk.precision_recall_fscore_support(true, predicted, zero_division=0, **settings)
        specificity = sensitivity_specificity_support(true, predicted, **settings)[1] if len(present) > 1 else math.nan
        expected |= {f"precision_{mean}": precision, f"sensitivity_{mean}": recall, f"f1_{mean}": f1}
        expected[f"specificity_{mean}"] = specificity
    per_class = scores.pop("per_class")
    assert scores == pytest.approx(expected, nan_ok=True, abs=1e-12)
    assert meter.matrix.tolist() == sk.confusion_matrix(true, predicted, labels=everything).tolist()

    _, recall, f1, support = sk.precision_recall_fscore_support(
        true, predicted, labels=everything, zero_division=np.nan
    )
    precision = sk.precision_score(true, predicted, labels=everything, average=None, zero_division=0)
    specificity = [sk.recall_score(true != label, predicted != label, zero_division=np.nan) for label in everything]
    columns = {"n": support, "precision": precision, "f1": f1, "sensitivity": recall, "specificity": specificity}
    for name, values in columns.items():
        assert [row[name] for row in per_class.values()] == pytest.approx(list(values), nan_ok=True)


@given(scored_samples(), st.integers(1, 10), st.integers(1, 20))
def test_top_k_matches_scikit_learn(samples, k, batch_size):
    logits, targets = samples
    expected = sk.top_k_accuracy_score(targets.numpy(), logits.numpy(), k=k, labels=range(logits.shape[1]))
    assert fed(lambda: TopKMeter(k), samples, batch_size).compute() == pytest.approx(expected)


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.floats(0.01, 100)), min_size=1), st.integers(1, 9))
def test_average_matches_numpy(pairs, batch_size):
    values, weights = torch.tensor(pairs, dtype=torch.float64).T
    expected = np.average(values.numpy(), weights=weights.numpy())
    assert fed(AverageMeter, (values, weights), batch_size).compute() == pytest.approx(expected, abs=1e-6)
    assert fed(AverageMeter, (values,), batch_size).compute() == pytest.approx(values.numpy().mean(), abs=1e-6)


def test_average_of_half_precision_losses_does_not_stall_or_keep_a_graph():
    meter = AverageMeter()
    meter.update(torch.full((70_000,), 1.0, dtype=torch.float16, requires_grad=True))
    meter.update(torch.tensor([math.nan]), weights=torch.zeros(1))
    assert meter.compute() == 1.0
    assert not meter.state()["sums"].requires_grad


def test_unused_classes_change_no_score():
    targets, predicted = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 1, 1, 2])
    few, many = (fed(lambda n=n: ConfusionMeter(n), (predicted, targets), 2).compute() for n in (3, 50))
    assert few | {"per_class": None} == many | {"per_class": None}


def test_ties_and_nans_earn_nothing_extra():
    targets = torch.arange(10)
    assert fed(lambda: TopKMeter(5), (torch.zeros(10, 10), targets), 4).compute() == 0.5
    assert fed(lambda: TopKMeter(5), (torch.full((10, 10), math.nan), targets), 4).compute() == 0


def test_meters_that_saw_nothing_are_undefined():
    values = [AverageMeter().compute(), TopKMeter().compute(), *TimingMeter().compute().values()]
    scores = ConfusionMeter(3).compute()
    assert all(map(math.isnan, [*values, scores["accuracy"], scores["f1_macro"]]))
    assert scores["n"] == 0


@pytest.mark.parametrize("target", [-100, -1, 3, 4, 999])
def test_a_label_out_of_range_is_reported_and_never_counted_as_another(target):
    meter = ConfusionMeter(3)
    meter.update(torch.eye(3), torch.tensor([0, 1, target]))
    with pytest.raises(ValueError, match="1 samples had a class outside 0 to 2"):
        meter.compute()


@pytest.mark.parametrize(
    ("logits", "targets"),
    [
        (torch.zeros(2, 4), torch.tensor([0, 1])),
        (torch.zeros(2), torch.tensor([0, 1])),
        (torch.zeros(2, 3), torch.tensor([[0], [1]])),
        (torch.zeros(2, 3), torch.tensor([0.0, 1.0])),
    ],
)
def test_ambiguous_shapes_are_refused(logits, targets):
    with pytest.raises(ValueError, match="Expected"):
        ConfusionMeter(3).update(logits, targets)


def test_updates_never_wait_for_the_device():
    # Meta tensors have no values, so anything that reads one back raises.
    logits, targets = torch.zeros(4, 3, device="meta"), torch.zeros(4, dtype=torch.long, device="meta")
    feeds = [(ConfusionMeter(3), logits, targets), (TopKMeter(2), logits, targets), (AverageMeter(), logits[:, 0], 2)]
    for meter, *batch in feeds:
        meter.update(*batch)
        assert meter._sums.is_meta


def test_a_meter_reset_in_inference_mode_works_outside_it():
    meter = AverageMeter()
    with torch.inference_mode():
        meter.reset()
        meter.update(torch.tensor([1.0]))
    meter.update(torch.tensor([3.0]))
    assert meter.compute() == 2


def test_timing_splits_waiting_from_working(monkeypatch):
    clock = iter([0, 1, 4, 5, 8])  # a second to fetch each batch, and three to use it
    monkeypatch.setattr("dltoolkit.metrics.meters.time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    meter = TimingMeter()
    assert list(meter.watch([[0] * 10, [0] * 6], size=len)) == [[0] * 10, [0] * 6]
    assert meter.compute() == {"step_seconds": 4, "images_per_second": 2, "data_wait": 0.25}
