"""The paired tests, against their definitions, SciPy and scikit-learn, and on equally good models."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from benchmarks.significance import CASES, equal_models, false_alarms
from dltoolkit.metrics.regression import number_scores
from dltoolkit.studies.pairing import paired_table
from dltoolkit.studies.significance import delong, holm, mcnemar
from dltoolkit.targets.classes import Labels


@pytest.mark.parametrize("seed", range(3))
def test_delong_is_the_paper_s_sum_over_all_pairs_with_ties_and_unknown_labels(seed):
    generator = np.random.default_rng(seed)
    truths = generator.integers(-1, 2, 120)
    scores = (truths + generator.normal(size=(2, 120))).round()
    wins = np.heaviside(scores[:, truths == 1, None] - scores[:, None, truths == 0], 0.5)
    covariance = np.cov(wins.mean(2)) / wins.shape[1] + np.cov(wins.mean(1)) / wins.shape[2]
    error = np.sqrt(covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1])
    a, b = (metrics.roc_auc_score(truths[truths >= 0], each[truths >= 0]) for each in scores)
    expected = (*stats.norm.interval(0.9, a - b, error), 2 * stats.norm.sf(abs(a - b) / error))
    assert delong(scores[0, :, None], scores[1, :, None], truths[:, None], 0.9) == pytest.approx(expected)


def test_mcnemar_gives_the_worked_example_of_fagerland_and_lies_between_the_exact_tails():
    before, after = np.array([(1, 1)] + [(1, 0)] + [(0, 1)] * 7 + [(0, 0)] * 12, bool).T
    assert mcnemar(before, after) == pytest.approx((-0.508, -0.013, 0.0391), abs=5e-4)
    assert mcnemar(after, before).p == pytest.approx((stats.binomtest(1, 8).pvalue + stats.binomtest(0, 8).pvalue) / 2)


def test_holm_never_falls_as_p_rises_and_passes_over_what_is_undefined():
    assert holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6])) == pytest.approx(
        [0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True
    )


def test_weighted_scores_are_scikit_learn_s_with_sample_weights():
    generator = np.random.default_rng(0)
    logits, truths = generator.normal(size=(50, 2)).round(1), generator.integers(-1, 2, (50, 2))
    weights = generator.integers(0, 4, (3, 50)).astype(float)
    scores = Labels(["a", "b"]).weighted({"score": torch.tensor(logits), "target": torch.tensor(truths)}, weights)
    known = truths[:, 1] >= 0
    said, chances = logits[known, 1] > 0, 1 / (1 + np.exp(-logits[known, 1]))
    for name, oracle, given in [
        ("auroc", metrics.roc_auc_score, chances),
        ("average_precision", metrics.average_precision_score, chances),
        ("brier", metrics.brier_score_loss, chances),
        ("accuracy", metrics.accuracy_score, said),
        ("balanced_accuracy", metrics.balanced_accuracy_score, said),
        ("sensitivity", metrics.recall_score, said),
        ("precision", metrics.precision_score, said),
        ("f1", metrics.f1_score, said),
    ]:
        expected = [oracle(truths[known, 1], given, sample_weight=each[known]) for each in weights]
        assert scores[name][:, 1] == pytest.approx(expected), name
    errors = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    for name, oracle in errors.items():
        expected = [oracle(truths, logits, sample_weight=each) for each in weights]
        assert number_scores(logits, truths, weights)[name][:, -1] == pytest.approx(expected), name


@pytest.mark.parametrize(("metric", "labels", "groups"), CASES)
def test_a_model_does_not_differ_from_itself(metric, labels, groups):
    model, _ = equal_models(np.random.default_rng(0), metric, labels, groups)
    table = paired_table(model, model, metric, 50, 0.95, 0)
    assert (table["difference"] == 0).all() and (table["p"] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "labels", "groups"), [case for case in CASES if case[0] in ("auroc", "accuracy")])
def test_equally_good_models_are_told_apart_one_time_in_twenty(metric, labels, groups):
    assert 0.03 <= false_alarms(metric, labels, groups)[1] <= 0.07


@pytest.mark.parametrize(("metric", "groups"), [("auroc", None), ("auroc", 40), ("sensitivity", 40), ("f1", 40)])
def test_a_label_with_one_positive_group_has_no_p(metric, groups):
    models = equal_models(np.random.default_rng(0), metric, 2, groups, positives=1)
    with pytest.warns(UserWarning, match="no p-value for 'a'"):
        table = paired_table(*models, metric, 200, 0.95, 0)
    assert table.loc["a", ["low", "high", "p"]].isna().all()
    assert table.loc["b", "p"] == table.loc["b", "p_uncorrected"] > 0


@pytest.mark.filterwarnings("ignore:There is no p")
@pytest.mark.parametrize("positives", [1, 2, 6])
def test_two_classes_are_tested_as_the_same_scores_of_one_label_are(positives):
    tables = [
        paired_table(*equal_models(np.random.default_rng(0), "auroc", labels, 40, positives), "auroc", 100, 0.95, 0)
        for labels in (0, 1)
    ]
    assert tables[0]["p"].item() == pytest.approx(tables[1]["p"].item(), nan_ok=True)


def test_the_sensitivity_of_a_rare_label_gets_the_t_test_of_its_positives():
    models = equal_models(np.random.default_rng(3), "sensitivity", 1, None, positives=8)
    found = [(each.records["score"][:8, 0] > 0).double().numpy() for each in models]
    assert (found[0] != found[1]).any()
    tested = paired_table(*models, "sensitivity", 20_000, 0.95, 0).loc["a"]
    low, high = stats.ttest_rel(*found).confidence_interval()
    assert tested["high"] - tested["low"] == pytest.approx(high - low, rel=0.12)  # a draw may have more or fewer


@pytest.mark.parametrize("positives", [2, 3, 5, 10])
def test_delong_holds_its_level_with_few_positives(positives):
    generator, truths = np.random.default_rng(0), (np.arange(100) < positives)[:, None].astype(int)
    p = [delong(*(truths + generator.normal(size=(2, 100, 1))), truths).p for _ in range(400)]
    assert np.mean(np.array(p) < 0.05) <= 0.065


def test_no_interval_passes_what_is_possible():
    table = paired_table(*equal_models(np.random.default_rng(0), "f1", 1, 40, positives=2), "f1", 200, 0.999, 0)
    assert table.loc["a", ["low", "high"]].tolist() == [-1, 1]


@pytest.mark.parametrize("positives", [2, 3])
def test_rare_labels_raise_no_more_false_alarms_than_common_ones(positives):
    assert false_alarms("auroc", 0, 40, pairs=100, positives=positives)[1] <= 0.1
