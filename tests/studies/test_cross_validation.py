"""Out-of-fold predictions, their report, and tests between runs and cross-validations."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from clinic import CLASSES, clinic_recipe, fitted_folds, make_clinic
from helpers import brier_of_classes, cli
from scipy import optimize, special, stats
from sklearn import metrics

import dltoolkit as dl
from benchmarks.significance import equal_models
from dltoolkit.studies.held_out import pooling_warning
from dltoolkit.studies.pairing import paired_table


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_clinic(tmp_path_factory.mktemp("clinic") / "images")


@pytest.fixture(scope="module")
def study(table):
    return fitted_folds(clinic_recipe(table, "class", eval_every=2), table.parents[1] / "study", seeds=(0, 1))


def manifest(run):
    return json.loads((run.path / "manifest.json").read_text())


def test_each_sample_is_predicted_once_a_seed_by_the_last_weights_of_a_model_that_never_saw_its_patient(study, table):
    rows = study.predictions()
    training = pd.read_csv(table).query("split == 'train'")
    assert sorted(zip(rows["id"], rows["seed"], strict=True)) == sorted(
        (p, s) for p in training["path"] for s in (0, 1)
    )
    assert len(study.best) == 6 and rows.attrs["checkpoint"] == "last"
    for run in study.best:
        options = run.config["options"]
        own = rows[(rows["fold"] == options["fold"]) & (rows["seed"] == options["seed"])]
        assert not set(own["group"]) & set(manifest(run)["train"]["groups"])
        again = dl.load(run, checkpoint="last").predict([table.parent / name for name in own["id"]])
        assert np.allclose(again.filter(like="prob_"), own.filter(like="prob_"), atol=1e-5)


def test_pooled_and_per_fold_scores_are_scikit_learn_s_and_the_leaderboard_s(study):
    rows, report = study.predictions(), study.report(bootstrap=50)
    chances = rows.filter(like="prob_")
    assert report.scores["n"] == 72 and report.scores["groups"] == 36 and report.table["n"].sum() == 72
    seeds = [own for _, own in rows.groupby("seed")]
    areas = [metrics.roc_auc_score(own["target"], own.filter(like="prob_"), multi_class="ovr") for own in seeds]
    f1 = [metrics.f1_score(own["target"], own["label"], average="macro") for own in seeds]
    assert (report.scores["auroc"], report.scores["f1_macro"]) == pytest.approx((np.mean(areas), np.mean(f1)))
    assert report.scores["brier"] == pytest.approx(brier_of_classes(rows["target"], chances, CLASSES))
    by_fold = (rows["target"] == rows["label"]).groupby([rows["seed"], rows["fold"]]).mean()
    assert report.folds["accuracy"].tolist() == pytest.approx([*by_fold, by_fold.mean(), by_fold.std()])
    assert study.leaderboard()["mean"].item() == pytest.approx(by_fold.mean())
    low, high = report.scores["intervals"]["accuracy"]
    assert low < report.scores["accuracy"] < high and not report.scores["chose_checkpoint"]
    assert "last checkpoint" in repr(report) and "(std)" in report._repr_html_()
    assert report.per_group().scores["n"] == 36 and report.by("site").scores["north"]["n"] == 48
    assert {"folds.csv", "worst.svg"} <= {file.name for file in report.save("out", figures="svg").iterdir()}


def test_seeds_are_never_ranked_together_and_folds_that_drift_apart_are_said_to():
    model, _ = equal_models(np.random.default_rng(0), "auroc", 1, None)
    twice = dataclasses.replace(model.rows([*range(200)] * 2), repeats=2)
    twice.records["score"][200:] += 5
    tested = paired_table(twice, model, "auroc", 50, 0.95, 0)
    assert tested["difference"].item() == 0 and twice.scores()["auroc"] == pytest.approx(tested["b"].item())
    model = dataclasses.replace(model, fold=np.arange(200) // 100)
    assert pooling_warning(model) is None
    model.records["score"][100:] += 5
    assert "different scales" in pooling_warning(model)


def test_a_label_that_one_fold_lacks_is_not_taken_for_drift():
    model, _ = equal_models(np.random.default_rng(0), "auroc", 2, None, positives=3)
    model = dataclasses.replace(model, fold=np.arange(200) // 100)
    model.records["score"][:3, 0] = -9  # the worst AUROC, and the second fold's mean is spared it
    assert pooling_warning(model) is None


@pytest.mark.filterwarnings("ignore:.*rare")
def test_a_report_says_what_it_cannot_know_of_a_rare_label(table, tmp_path):
    rows = pd.read_csv(table)
    rows["rare"] = rows["patient"].isin(["p0", "p1"]).astype(int)  # one patient to train on, and one to test
    rows.loc[rows["patient"] == "p2", "red"] = None
    rows.to_csv(rare := table.with_name("rare.csv"), index=False)
    study = fitted_folds(clinic_recipe(rare, "red", "rare", steps=2), tmp_path / "rare", folds=2)
    said = repr(study.report(bootstrap=0))
    assert "no negatives of 'rare'" in said and "folds’ means cover different labels" in said

    trained = dl.load(next(run for run in study.runs if "p0" in manifest(run)["train"]["groups"]))
    report = trained.report("test", thresholds="sensitivity=0.95", bootstrap=50)
    assert report.thresholds["rare"] == 0.5 and "no negatives of 'rare'" in repr(report.by("site"))
    assert report.scores["intervals"]["per_class"]["rare"]["auroc"] == [0, 1]
    assert "rare" in report.scores["rare_labels"] and "too narrow" in repr(report)
    with pytest.warns(UserWarning, match="no negatives of 'rare'"):
        trained.predict(table.with_name("0-0.png"), thresholds="youden")
    assert "Labels that were empty counted as negatives." in trained.methods()

    turned = dl.fit(clinic_recipe(rare, "rare", "red", steps=1), out="turned")
    with pytest.raises(dl.InputError, match="different orders"):
        dl.compare(trained.run, turned).test("auroc", split="test")
    with pytest.raises(dl.InputError, match="different orders"):
        dl.load([trained.run, turned])


def test_bands_are_in_the_order_of_their_numbers(study, table):
    rows, report = pd.read_csv(table), study.report(bootstrap=0)
    bands = pd.cut(rows["age"], [-np.inf, 99, 110, np.inf])
    assert list(report.by("band", table=rows.assign(band=bands)).scores) == list(map(str, bands.cat.categories))
    with pytest.raises(dl.InputError, match="cannot divide the report"):
        report.by("path")


def test_too_many_folds_are_named_as_the_cause(table):
    with pytest.raises(dl.InputError, match="fewer folds than 100"):
        dl.cross_validate(clinic_recipe(table, "class"), folds=100)


def test_a_regressor_s_worst_images_are_listed_once_for_all_seeds(table, tmp_path):
    study = fitted_folds(clinic_recipe(table, "age", kind=dl.Regress, steps=1), tmp_path / "cv", (0, 1), folds=2)
    means = study.predictions().groupby("id")[["prediction_age", "target_age"]].mean()
    errors = (means["prediction_age"] - means["target_age"]).abs()
    assert study.report(bootstrap=0).worst(5)["id"].tolist() == errors.nlargest(5).index.tolist()


@pytest.mark.filterwarnings("ignore:init_from")
def test_starting_weights_that_have_seen_the_folds_are_refused(study, table, tmp_path):
    recipe = clinic_recipe(table, "class", steps=1, init_from=study.runs[0])
    with pytest.raises(dl.InputError, match="init_from has weights"):
        dl.cross_validate(recipe, folds=2, out=tmp_path / "seen")
    assert not (tmp_path / "seen").exists()


def test_a_capped_validation_is_made_whole_and_a_missing_fold_is_named(table, tmp_path):
    study = fitted_folds(clinic_recipe(table, "class", steps=2, max_val_steps=1), tmp_path / "capped", folds=2)
    assert len(study.predictions()) == 72
    for run in study.runs:
        config = run.config
        config["options"]["folds"] = 3
        (run.path / "config.json").write_text(json.dumps(config))
    with pytest.raises(dl.InputError, match=r"folds \[0, 1, 2\] must have one finished run"):
        study.report()


def test_wrong_labels_come_first_among_the_label_issues(tmp_path):
    table = make_clinic(tmp_path / "clear", noise=5)
    rows = pd.read_csv(table)
    rows.loc[[0, 13, 40], "class"] = ["R&D", "a_b", "50%"]
    rows.to_csv(table, index=False)
    report = fitted_folds(clinic_recipe(table, "class", steps=12), tmp_path / "study").report(bootstrap=0)
    assert set(report.label_issues(3)["id"]) == set(rows["path"][[0, 13, 40]])
    assert sum(bool(axes.images) for axes in report.plot_label_issues(3).axes) == 3


def test_each_fold_is_judged_at_thresholds_from_the_other_folds(table, tmp_path):
    study = fitted_folds(clinic_recipe(table, "red", "green"), tmp_path / "labels")
    rows, report = study.predictions(), study.report(thresholds="specificity=0.8", bootstrap=20)
    said = pd.Series(False, rows.index)
    for fold, own in rows.groupby("fold"):
        others = rows[rows["fold"] != fold]
        cut = dl.metrics.best_thresholds(others["score_green"], others["target_green"], "specificity=0.8")
        said[own.index] = own["score_green"] > float(cut)
    assert report.table.loc["green", "specificity"] == pytest.approx(1 - said[rows["target_green"] == 0].mean())
    assert "other folds" in repr(report) and set(report.label_issues()["label"]) <= {"red", "green"}
    ensemble = dl.load(study)
    with pytest.raises(dl.InputError, match="different val samples"):
        ensemble.report()
    assert ensemble.report("test", thresholds="specificity=0.8").thresholds == pytest.approx(
        report.thresholds, abs=1e-5
    )
    assert ensemble.report("test", thresholds=report.thresholds).scores["members"] == 3


def test_a_regressor_s_folds_are_pooled_and_compared(table, tmp_path):
    studies = [
        fitted_folds(clinic_recipe(table, "age", kind=dl.Regress, steps=steps), tmp_path / str(steps), folds=2)
        for steps in (12, 1)
    ]
    rows, report = studies[0].predictions(), studies[0].report(bootstrap=50)
    assert report.scores["r2"] == pytest.approx(metrics.r2_score(rows["target_age"], rows["prediction_age"]))
    assert report.table["mae_low"].item() < report.scores["mae"] < report.table["mae_high"].item()
    assert "MAE" in report.to_latex() and "(std)" in repr(report)
    tested = dl.compare(*studies).test("mae").loc["age"]
    assert tested["a"] == pytest.approx(report.scores["mae"]) and tested["low"] < tested["difference"] < tested["high"]
    assert tested["difference"] == pytest.approx(report.scores["mae"] - studies[1].report(bootstrap=0).scores["mae"])


@pytest.mark.filterwarnings("ignore:For .. The pooled AUROC")
def test_cross_validations_pair_their_samples_over_groups_and_correct_for_the_labels(study, table, tmp_path):
    other = fitted_folds(clinic_recipe(table, "class", steps=1), tmp_path / "other", folds=2)
    comparison = dl.compare(study, other)
    tested = comparison.test("auroc")
    assert list(tested.index) == [*CLASSES, "(mean)"] and set(tested["method"]) == {"bootstrap of groups"}
    for side, each in {"a": study, "b": other}.items():
        assert tested[side].tolist() == pytest.approx(each.report(bootstrap=0).table["auroc"].tolist())
    assert tested["p"][:3].min() == pytest.approx(min(1, 3 * tested["p_uncorrected"][:3].min()))
    assert comparison.test("auroc").equals(tested)
    assert comparison.test("accuracy", split="test").attrs["n"] == 24


def test_two_runs_get_delong_and_mcnemar_and_other_samples_are_refused(table):
    recipe = clinic_recipe(table, "sick", group_column="none")
    a, b = dl.fit(recipe, out="a"), dl.fit(recipe.replace(steps=1), out="b")
    auroc, accuracy = (dl.compare(a, b).test(metric, split="test").iloc[0] for metric in ("auroc", "accuracy"))
    rows = [run.predictions("test") for run in (a, b)]
    odds, truth = [each["score_yes"] - each["score_no"] for each in rows], rows[0]["target"] == "yes"
    areas = [metrics.roc_auc_score(truth, each) for each in odds]
    assert auroc["method"].startswith("DeLong") and auroc["difference"] == pytest.approx(areas[0] - areas[1])
    right = [(each > 0) == truth for each in odds]
    wins, losses = int((right[0] & ~right[1]).sum()), int((right[1] & ~right[0]).sum())
    assert accuracy["method"] == "McNemar" and accuracy["difference"] == pytest.approx((wins - losses) / 24)
    assert accuracy["p"] <= stats.binomtest(wins, wins + losses).pvalue

    recut = dl.fit(recipe.replace(steps=1, split_seed=1), out="recut")
    relabelled = dl.fit(clinic_recipe(table, "class", steps=1, group_column="none"), out="relabelled")
    for comparison, metric, cause in [
        (dl.compare(a, recut), "auroc", "same samples on both sides, but they have"),
        (dl.compare(a, relabelled), "auroc", "one has the labels"),
        (dl.compare(a, b, recut), "auroc", "for two models"),
        (dl.compare([a, b], recut), "auroc", "differ in 'steps'"),
        (dl.compare(a, b), "auc", "Did you mean 'auroc'"),
    ]:
        with pytest.raises(dl.InputError, match=cause):
            comparison.test(metric)


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({"patience": 2}, {}, "influence the training"),
        ({"scheduler": "ReduceLROnPlateau"}, {}, "influence the training"),
        ({}, {"folds": 1}, "folds"),
        ({}, {"seeds": 0}, "seeds cannot be 0"),
        ({}, {"folds": 150, "seeds": 2}, "up to 200 runs"),
        ({"val_data": "digits"}, {}, "folds or val_data"),
    ],
)
def test_what_would_not_be_a_fair_cross_validation_is_refused(options, arguments, cause, tmp_path):
    with pytest.raises(dl.InputError, match=cause):
        dl.cross_validate(dl.Classify(data="digits", **options), **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_cross_validate_launches_its_folds_and_a_second_call_only_adds_what_is_new(table):
    recipe = clinic_recipe(table, "class")
    study = dl.cross_validate(recipe, folds=2, out="cv", devices="cpu", max_jobs=2)
    assert study.predictions()["id"].is_unique and study.status == "finished"
    first = {run.config["id"] for run in study.runs}
    again = dl.cross_validate(recipe, folds=2, seeds=2, out="cv", devices="cpu", max_jobs=2)
    assert len(again.predictions()) == 144 and first < {run.config["id"] for run in again.runs}
    assert again.leaderboard()["mean"].item() == pytest.approx(again.report().folds.loc["(mean)", "accuracy"])
    assert json.loads(cli("evaluate", "cv", "--split", "test", "--json").stdout)["members"] == 4


@pytest.mark.slow
def test_a_study_s_ensemble_is_calibrated_and_cut_on_out_of_fold_predictions_and_exports_both(table, tmp_path):
    import onnxruntime

    study = fitted_folds(clinic_recipe(table, "sick"), tmp_path / "study")
    rows = study.predictions()
    odds, is_sick = rows["score_yes"] - rows["score_no"], rows["target"] == "yes"
    best = optimize.minimize_scalar(
        lambda scale: metrics.log_loss(is_sick, special.expit(odds / scale)), bounds=(0.05, 20)
    )
    ensemble = dl.load(study).calibrate().choose_thresholds("sensitivity=0.9")
    assert ensemble.temperature == pytest.approx(best.x, rel=0.01) and "out-of-fold" in ensemble.methods()

    session = onnxruntime.InferenceSession(ensemble.export("model.onnx"))
    cut = json.loads(session.get_modelmeta().custom_metadata_map["dltoolkit"])["thresholds"]["yes"]
    assert (special.expit(odds / ensemble.temperature) > cut)[is_sick].mean() == pytest.approx(0.9, abs=0.04)
    files = sorted(table.parent.glob("*.png"))
    pixels = np.stack([ensemble.preprocess(file, normalize=False) for file in files])
    (probabilities,) = session.run(None, {"images": pixels})
    predicted = ensemble.predict(files)
    assert probabilities[:, 1] == pytest.approx(predicted["prob_yes"], abs=1e-4)
    assert ((probabilities[:, 1] > cut) == (predicted["label"] == "yes")).all()


def test_models_with_no_validation_have_no_best_and_give_no_thresholds(table, tmp_path):
    recipe = clinic_recipe(table, "red", "green", steps=1)
    entries = [{"name": str(lr), "values": {"lr": lr}} for lr in (0.1, 0.01)]
    whole, _ = (
        dl.fit(recipe.replace(val_fraction=0, **each["values"]), out=f"sweep/{each['name']}") for each in entries
    )
    (tmp_path / "sweep/sweep.json").write_text(json.dumps({"format": 1, "runs": entries, "options": {}}))
    with pytest.raises(dl.InputError, match="none is best"):
        dl.load("sweep")
    assert dl.load([dl.fit(recipe), whole]).report("test").thresholds is None
