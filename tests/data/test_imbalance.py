"""Cuts, samplers and losses for rare classes."""

import numpy as np
import pytest
import torch
from helpers import make_images, same_weights, weights
from hypothesis import given
from hypothesis import strategies as st
from imblearn.under_sampling import NearMiss, RandomUnderSampler, TomekLinks
from torch import nn
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

import dltoolkit as dl
from dltoolkit.classification.task import MultiLabelTask, class_loss, label_loss
from dltoolkit.cli.parser import make_parser
from dltoolkit.data import BalancedBatchSampler, Batches, ResampledBatchSampler, WeightedBatchSampler
from dltoolkit.data.samples import Samples, fold_cut, marks_of, stratified_cut

LABELS = np.repeat([0, 1, 2], [900, 90, 10])
FEATURES = np.random.default_rng(0).normal(size=(1000, 2))


def drawn(sampler, epoch=0, start=0):
    sampler.set_epoch(epoch, start)
    return [index for batch in sampler for index in batch]


@given(st.integers(0, 99), st.integers(2, 5), st.booleans())
def test_cuts_keep_groups_whole_and_ignore_the_order_of_rows(seed, folds, multi_label):
    generator = np.random.default_rng(seed)
    labels = marks_of(generator.integers(-1, 2, (60, 3))) if multi_label else generator.integers(0, 3, 60).tolist()
    samples = Samples({}, list(map(str, range(60))), labels, groups=list(map(str, generator.integers(0, 25, 60))))
    shuffled = samples.subset(generator.permutation(60))
    cuts = [fold_cut(samples, folds, fold, seed) for fold in range(folds)]
    assert sorted(name for _, val in cuts for name in val.ids) == sorted(samples.ids)
    for train, val in [*cuts, stratified_cut(samples, 0.2, seed)]:
        assert len(train) + len(val) == 60 and len(val) and not set(train.groups) & set(val.groups)
    assert set(stratified_cut(shuffled, 0.2, seed)[1].ids) == set(val.ids)


def test_each_fold_gets_its_share_of_a_rare_label():
    samples = Samples({}, list(map(str, range(1000))), marks_of(np.column_stack([FEATURES[:, 0] > 0, LABELS == 2])))
    for fold in range(5):
        val = fold_cut(samples, 5, fold, seed=0)[1]
        assert len(val) == 200 and sum(label[1] == "1" for label in val.labels) == 2


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40).filter(any), st.integers(1, 200), st.integers(0, 9))
def test_each_sample_comes_as_often_as_it_is_due_to_within_one(shares, size, epoch):
    counts = np.bincount(drawn(WeightedBatchSampler(shares, 8, size=size), epoch), minlength=len(shares))
    assert counts.sum() == size and (abs(counts - size * np.array(shares) / sum(shares)) < 1).all()


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_balancing_draws_classes_by_a_power_of_their_counts(strength):
    sampler, expected = BalancedBatchSampler(LABELS, 100, strength=strength), np.bincount(LABELS) ** (1.0 - strength)
    counts = np.mean([np.bincount(LABELS[drawn(sampler, epoch)]) for epoch in range(20)], axis=0)
    assert counts == pytest.approx(1000 * expected / expected.sum(), rel=0.03)


def test_with_several_labels_a_sample_goes_by_its_rarest():
    labels = torch.tensor([[1, 0]] * 8 + [[1, 1]] * 2 + [[0, -1]] * 5)
    assert BalancedBatchSampler(labels, 4).weights.tolist() == [1 / 10] * 8 + [1 / 2] * 2 + [1 / 5] * 5


@pytest.mark.parametrize(
    "make",
    [
        lambda **place: BalancedBatchSampler(LABELS, 64, **place),
        lambda **place: ResampledBatchSampler("RandomOverSampler", LABELS, 64, **place),
        lambda **place: ResampledBatchSampler(TomekLinks, LABELS, 64, features=FEATURES, **place),
    ],
)
def test_ranks_share_one_draw_and_resume_it(make):
    whole, ranks = list(make()._shares(3)), [make(rank=rank, world_size=3)._shares(3, start=2) for rank in range(3)]
    for alone, *shares in zip(whole[2:], *ranks, strict=True):
        assert sorted(alone.indices.tolist()) == sorted(torch.cat([share.indices for share in shares]).tolist())
    seeds = torch.cat([share.seeds for share in whole])
    assert len(seeds.unique()) == len(seeds) and drawn(make(), 0) != drawn(make(), 1)


def test_resamplers_choose_what_imbalanced_learn_does_and_leave_theirs_unchanged():
    (theirs := NearMiss()).fit_resample(FEATURES, LABELS)
    assert sorted(drawn(ResampledBatchSampler("nearmiss", LABELS, 8, features=FEATURES))) == sorted(
        theirs.sample_indices_
    )
    sampler = ResampledBatchSampler(mine := RandomUnderSampler(), LABELS, 8)
    assert set(drawn(sampler, 0)) != set(drawn(sampler, 1)) and mine.random_state is None


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"balance": True}, [18, 18]),
        ({"resampler": "RandomUnderSampler", "resampler_args": {"sampling_strategy": {"a": 5}}}, [5, 3]),
        ({"resampler": NearMiss(n_neighbors=1)}, [3, 3]),
        ({"sample_weights": [0] * 37 + [1] * 4}, [0, 36]),
    ],
)
def test_only_training_is_resampled(tmp_path, options, counts):
    plan = dl.Classify(data=make_images(tmp_path / "d", {"a": 37, "b": 4}), **options).plan()
    train, val = (
        torch.cat([batch[1] for batch in plan.recipe.build_batches(plan, split, split == "train").epoch()]).bincount()
        for split in ("train", "val")
    )
    assert train.tolist() == pytest.approx(counts, abs=2 * ("balance" in options)) and val.tolist() == [4, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resampler": "SMOTE"}, "makes up new samples"),
        ({"resampler": "RandomUndersampling"}, "Did you mean 'RandomUnderSampler'"),
        ({"resampler": "RandomUnderSampler", "resampler_args": {"sampling_strategy": {"3": 9999}}}, "cannot resample"),
        ({"resampler": "RandomUnderSampler", "balance": True}, "not both"),
        ({"balance": 2}, "from 0 to 1"),
        ({"sample_weights": [1, 2]}, "2 values, but there are 1,438"),
        ({"sample_weights": [0] * 1438}, "not all 0"),
        ({"pos_weights": "balanced"}, "use class_weights"),
        ({"loss": functional.nll_loss, "focal_gamma": 2}, "built-in loss"),
        ({"fold": 5, "folds": 5}, "count from 0"),
    ],
)
def test_mistakes_are_refused_at_launch(options, message):
    with pytest.raises(dl.InputError, match=message):
        dl.Classify(data="digits", **options).plan()


@pytest.mark.parametrize(("flags", "strength"), [("--balance", 1), ("--balance 0.5", 0.5), ("--no-balance", 0)])
def test_balance_is_a_switch_that_takes_a_strength(flags, strength):
    given = make_parser().parse_args(f"train classify {flags} --data digits".split())
    assert dl.Classify(data=given.data, balance=given.balance).balance == strength


def test_losses_match_torch_and_torchvision():
    generator = torch.Generator().manual_seed(0)
    logits, targets = 5 * torch.randn(9, 4, generator=generator), torch.randint(2, (9, 4), generator=generator).float()
    classes, positive = torch.arange(9) % 4, torch.tensor([1.0, 2, 3, 4])
    torch.testing.assert_close(label_loss(logits, targets, gamma=2), sigmoid_focal_loss(logits, targets, alpha=-1))
    smoothed = nn.BCEWithLogitsLoss(reduction="none", pos_weight=positive)(logits, 0.8 * targets + 0.1)
    torch.testing.assert_close(label_loss(logits, targets, smoothing=0.2, pos_weights=positive), smoothed)
    plain = functional.cross_entropy(logits, classes, reduction="none")
    torch.testing.assert_close(class_loss(logits, classes, gamma=2), plain * (1 - (-plain).exp()) ** 2)
    smoothed = functional.cross_entropy(logits, classes, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(class_loss(logits, classes, smoothing=0.2, gamma=1e-9), smoothed)


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_the_focal_loss_of_a_certain_prediction_has_a_finite_gradient(gamma):
    logits = torch.tensor([[200.0, -200.0]] * 2, requires_grad=True)
    (
        class_loss(logits, torch.arange(2), gamma=gamma).sum() + label_loss(logits, torch.eye(2), gamma=gamma).sum()
    ).backward()
    assert logits.grad.isfinite().all()


def test_mixed_labels_give_bce_against_the_blend_and_a_masked_batch_changes_nothing():
    inputs, first, second = torch.randn(2, 3), torch.tensor([[1, 0], [0, 1]]), torch.tensor([[0, 0], [1, 1]])
    task = MultiLabelTask(nn.Linear(3, 2), ["a", "b"])
    result = task(next(Batches(inputs, first, second, torch.full((2,), 0.3), batch_size=2).epoch()))
    expected = functional.binary_cross_entropy_with_logits(task.model(inputs), 0.3 * first + 0.7 * second)
    torch.testing.assert_close((result.losses * result.weights).sum() / result.weights.sum(), expected)
    before = {name: value.clone() for name, value in task.state_dict().items()}
    assert dl.Trainer(task, Batches(inputs, -torch.ones_like(first), batch_size=2), steps=2, weight_decay=0).fit()
    assert same_weights(before, task.state_dict())
    on_meta = task.to("meta")(next(Batches(inputs, first, batch_size=2).epoch(device="meta")))
    assert on_meta.losses.shape == (2, 2)


def test_shaping_the_loss_changes_training_but_not_the_validation_loss():
    shaped = {"focal_gamma": 2, "label_smoothing": 0.1, "cutmix": 1, "l2_to_0": {".": 0.1}}
    plain, other = (dl.fit(dl.Classify(data="digits", steps=2, **options)) for options in ({}, shaped))
    assert not same_weights(weights(plain), weights(other))
    kept = other.predictions()
    loss = functional.cross_entropy(
        torch.tensor(kept.filter(like="score").to_numpy()), torch.tensor(kept["target"].astype(int))
    )
    assert other.history()["val/loss"].iloc[-1] == pytest.approx(loss.item(), abs=1e-5)


def test_a_dataset_may_have_a_vector_of_labels():
    inputs = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    recipe = dl.Classify(data=(inputs, (inputs > 0).float()), model=nn.Linear(2, 2), lr=0.1, pos_weights="balanced")
    trained = dl.load(dl.fit(recipe))
    assert trained.evaluate()["auroc"] > 0.99
    assert trained.predict(torch.tensor([[2.0, 2], [-2, 2], [-2, -2]]))["label"].tolist() == ["0|1", "1", ""]


def test_class_weights_may_be_given_by_name():
    plan = dl.Classify(data="digits", class_weights="3=5,7=0").plan()
    assert plan.recipe.build_task(plan, True).class_weights.tolist() == [1, 1, 1, 5, 1, 1, 1, 0, 1, 1]
    with pytest.raises(dl.InputError, match="names 'cat'"):
        dl.Classify(data="digits", class_weights={"cat": 2}).plan()
