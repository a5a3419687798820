"""What a report gives for a paper: calibration, operating points, subgroups, tables and the methods paragraph."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from clinic import CLASSES, clinic_recipe, make_clinic
from helpers import brier_of_classes, cli, make_images, unavailable
from markdown_it import MarkdownIt
from safetensors import safe_open
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

import dltoolkit as dl
from dltoolkit.metrics.calibration import best_temperature, brier_score, calibration_error
from dltoolkit.recipes.methods import _AUGMENTATIONS
from dltoolkit.reports.typesetting import latex_table, markdown_table
from dltoolkit.runs.status import read_status

ODD_NAMES = ["[x]", "*y", r"\end{tabular}", "$5 #1 ~^{}", "<b>a|b</b>", "`c` &amp; _d_", "two\nlines", "Ödem ≥ 2"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_clinic(tmp_path_factory.mktemp("clinic") / "images", patients=96, noise=70)


@pytest.fixture(scope="module")
def three(table):
    return dl.fit(clinic_recipe(table, "class", val_fraction=0.4, ema=0.5), out=table.parents[1] / "three")


@pytest.fixture(scope="module")
def two(table):
    return dl.fit(clinic_recipe(table, "sick", val_fraction=0.4), out=table.parents[1] / "two")


def test_the_brier_score_and_the_calibration_error_are_those_of_scikit_learn_and_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    logits, classes = 2 * torch.randn(300, 3, generator=generator), torch.randint(3, (300,), generator=generator)
    chances = logits.double().softmax(1)
    assert brier_score(logits, classes) == pytest.approx(brier_of_classes(classes, chances))
    assert np.isclose(calibration_error(logits, classes), multiclass_calibration_error(chances, classes, 3))
    second = logits[:, :2].double().softmax(1)[:, 1]
    assert brier_score(logits[:, :2], classes % 2) == pytest.approx(metrics.brier_score_loss(classes % 2, second))
    labels = torch.randint(-1, 2, (300, 3), generator=generator)
    pairs = [(own[truths >= 0].sigmoid(), truths[truths >= 0]) for own, truths in zip(logits.T, labels.T, strict=True)]
    assert brier_score(logits, labels) == pytest.approx(np.mean([metrics.brier_score_loss(y, p) for p, y in pairs]))
    assert calibration_error(logits, labels) == pytest.approx(
        np.mean([binary_calibration_error(*p) for p in pairs]), 1e-5
    )
    assert best_temperature(logits, logits.argmax(1)) is None


def test_the_reliability_diagram_is_scikit_learn_s_curve(two):
    report = dl.load(two).report("test")
    rows = two.predictions("test")
    seen, said = calibration_curve(rows["target"] == "yes", softmax(rows.filter(like="score_"), 1)[:, 1], n_bins=15)
    assert np.allclose(report.plot_reliability().axes[0].lines[1].get_xydata(), np.c_[said, seen], atol=1e-6)


def test_a_temperature_is_fitted_on_validation_alone_and_goes_into_predict_the_report_and_an_export(three, table):
    trained, image = dl.load(three), table.parent / "1-0.png"
    before = trained.predict(image).filter(like="prob_")
    rows = three.predictions(trained.evaluate()["kept_as"])
    logits = rows.filter(like="score_").to_numpy(float)
    best = minimize_scalar(lambda t: metrics.log_loss(rows["target"], softmax(logits / t, 1)), bounds=(0.05, 20))
    assert trained.calibrate().temperature == pytest.approx(best.x, rel=1e-3) and abs(best.x - 1) > 0.05
    after = trained.predict(image).filter(like="prob_")
    assert np.allclose(after, softmax(np.log(before) / trained.temperature, 1))
    assert trained.calibrate().temperature == pytest.approx(best.x, rel=1e-3) and dl.load(three).temperature == 1
    assert "temperature, which makes its scores" in repr(trained.report()) and "too good" not in repr(
        trained.report("test")
    )
    assert cli("export", three.path, "--calibrate", "--out", "model.safetensors").returncode == 0
    with safe_open("model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["dltoolkit"])["temperature"] == pytest.approx(trained.temperature)


@pytest.mark.parametrize("least", [0.1, 0.7, 0.95, 1])
def test_a_target_s_threshold_is_the_best_point_of_the_roc_curve_that_meets_it(least):
    generator = np.random.default_rng(0)
    truths = np.repeat([0, 1], [30, 20])
    scores = (truths + generator.normal(size=50)).round(1)
    false_alarms, found, _ = metrics.roc_curve(truths, scores, drop_intermediate=False)
    rates = {"sensitivity": found, "specificity": (30 - 30 * false_alarms).round() / 30}
    for fixed, other in [("sensitivity", "specificity"), ("specificity", "sensitivity")]:
        said = scores > float(dl.metrics.best_thresholds(scores, truths, f"{fixed}={least}"))
        reached = {"sensitivity": said[30:].mean(), "specificity": (~said[:30]).mean()}
        assert reached[fixed] >= least and reached[other] == pytest.approx(rates[other][rates[fixed] >= least].max())


def test_a_target_is_met_on_validation_and_carried_to_test_and_predict(two, table):
    trained = dl.load(two)
    val, test = (trained.report(split, thresholds="sensitivity=0.95") for split in ("val", "test"))
    assert val.table.loc["yes", "sensitivity"] >= 0.95 and val.thresholds == test.thresholds
    assert val.scores["chose_thresholds"] and "'yes' as the positive class" in repr(test)
    rows = trained.predict(table.parent, thresholds="sensitivity=0.95")
    assert ((rows["prob_yes"] > val.thresholds["yes"]) == (rows["label"] == "yes")).all()
    printed = cli("report", two.path, "--thresholds", "sensitivity=0.95", "--json").stdout
    assert json.loads(printed)["thresholds"] == val.thresholds
    for wrong in ("sensitivity=95", "sensitivity", "recall=0.9"):
        with pytest.raises(dl.InputError, match=r"such as sensitivity=0\.95"):
            trained.report(thresholds=wrong)


def test_two_thresholds_that_contradict_each_other_are_said_to(two):
    with pytest.warns(UserWarning, match="'no' gets 0.8 and not 0.2"):
        dl.load(two).report(thresholds={"no": 0.2, "yes": 0.2})


def test_scores_by_a_column_and_by_patient_are_scikit_learn_s_on_those_rows(two, table):
    report, labels = dl.load(two).report("test", bootstrap=20), pd.read_csv(table)
    rows = two.predictions("test").merge(labels, left_on="id", right_on="path").fillna({"site": "(blank)"})
    rows["chance"], rows["truth"] = softmax(rows.filter(like="score_"), 1)[:, 1], rows["sick"] == "yes"
    by_site = report.by("site")
    assert list(by_site.scores) == ["(blank)", "=south"] and "auroc_low" in by_site.table
    south = rows[rows["site"] == "=south"]
    assert by_site.scores["=south"]["auroc"] == pytest.approx(metrics.roc_auc_score(south["truth"], south["chance"]))
    assert "'=south" in (by_site.save("sites") / "report.csv").read_text() and "=south" in by_site._repr_html_()
    bands = report.by("band", labels[["path"]].assign(band=np.where(labels["age"] > 113, "old", "young")))
    assert bands.scores["old"]["n"] == (rows["age"] > 113).sum()
    patients = rows.groupby("patient")[["truth", "chance"]].mean()
    scores = report.per_group().scores
    assert scores["n"] == 24 and scores["brier"] == pytest.approx(metrics.brier_score_loss(*patients.T.values))
    assert report.per_group().by("site").scores["=south"]["n"] == 23
    with pytest.raises(dl.InputError, match="differ in 'age'"):
        report.per_group().by("age")
    with pytest.raises(dl.InputError, match=r"by names 'sites'.*Did you mean 'site'"):
        report.by("sites")
    with pytest.raises(dl.InputError, match="No table gives a 'site' for"):
        report.by("site", labels.head(20))


def test_subgroups_that_cannot_be_made_say_why(table, digits_run):
    labels = pd.read_csv(table).assign(patient="all")
    labels.loc[::2, "patient"] = labels["path"]
    recipe = clinic_recipe(labels.drop(columns="split"), "class", steps=1, data_root=table.parent)
    report, digits = dl.load(dl.fit(recipe)).report("train"), dl.load(digits_run).report()
    for making, cause in [
        (lambda: report.by("site"), "was a DataFrame"),
        (report.per_group, "'all' have different labels"),
        (lambda: digits.by("site"), "not files"),
        (digits.per_group, "no groups"),
    ]:
        with pytest.raises(dl.InputError, match=cause):
            making()
    assert "north" in report.by("site", labels).scores


def test_latex_compiles_whatever_the_classes_are_called(three):
    if not shutil.which("pdflatex"):
        unavailable("needs pdflatex: install Debian's texlive-latex-base")
    report = dl.load(three).report("test", bootstrap=20)
    odd = pd.DataFrame({"r2": "1 ± 2"}, pd.Index(ODD_NAMES, name="a_name"))
    tables = "\n\n".join([report.to_latex(), report.by("site").to_latex(["auroc"]), latex_table(odd)])
    assert all(name in tables for name in (r"a\_b", r"50\%", r"R\&D", f"{report.scores['auroc']:.3f} ("))
    Path("paper.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}\n{tables}\\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_markdown_shows_each_name_as_it_is(three):
    def names(text):
        page = BeautifulSoup(MarkdownIt().enable("table").render(text), "html.parser")
        return [row.td.text for row in page.tbody.find_all("tr")]

    assert names(markdown_table(pd.DataFrame({"n": "1"}, ODD_NAMES))) == [" ".join(n.split()) for n in ODD_NAMES]
    report = dl.load(three).report()
    assert names(report.to_markdown("auroc")) == [*CLASSES, "(mean)"]
    with pytest.raises(dl.InputError, match="Did you mean 'auroc'"):
        report.to_markdown(["auc"])


def test_the_command_saves_vector_figures_with_fonts_that_journals_take(three):
    assert cli("report", three.path, "--out", "paper", "--figures", "pdf").returncode == 0
    roc = Path("paper/roc.pdf").read_bytes()
    assert roc.startswith(b"%PDF") and b"/Type3" not in roc and b"/Subtype /Image" not in roc
    assert {"report.tex", "report.md", "reliability.pdf"} <= {file.name for file in Path("paper").iterdir()}


@pytest.mark.filterwarnings("ignore:init_from")
def test_the_methods_paragraph_follows_the_run_and_the_checkpoint(three, table):
    best = dl.load(three)
    for clause in [
        "convnet from scratch to tell 3 classes apart",
        "48 test samples",
        "96 groups, and no group was in two splits",
        "8 steps",
        f"moving average of the weights (decay up to 0.5) at step {best.step}, which had the best validation accuracy",
        "val_fraction=0.4",
    ]:
        assert clause in best.methods()
    assert str(table.parent) not in best.methods()
    assert "kept the weights at the last step" in dl.load(three, checkpoint="last", ema=False).methods()
    assert "where their moving average had the best" in dl.load(three, ema=False).methods()
    start = shutil.copy(three.path / "checkpoints/best.pt", "start.pt")
    recipe = clinic_recipe(table, "age", kind=dl.Regress, init_from=start, optimizer="sgd", flip=True, folds=3, fold=2)
    other = dl.load(dl.fit(recipe.replace(steps=2, scheduler="constant"))).methods()
    for clause in ["earlier weights, to predict age", "fold 3 of 3", "mirroring", "SGD", "constant schedule, in fp32"]:
        assert clause in other


@pytest.mark.slow
def test_the_methods_paragraph_owns_up_to_a_probe_and_a_resume_and_names_no_folder(table, tmp_path):
    extra = make_images(tmp_path / "drawn", dict.fromkeys(CLASSES, 2), size=(8, 8))
    recipe = clinic_recipe(table, "class", steps=2, extra_data=extra, precision="tf32")
    longer = dl.load(dl.fit(recipe, devices="cpu").resume(steps=4)).methods()
    assert all(clause in longer for clause in ["changed on a resume", "extra_data=drawn", "96 groups", "in fp32"])
    probe = dl.load(dl.fit(clinic_recipe(table, "class", head_first=True, eval_only=True))).methods()
    assert "last layer was first fitted" in probe and "No optimiser step" in probe and "lr=" not in probe


@pytest.mark.parametrize("kind", [dl.Classify, dl.Regress, dl.Segment])
def test_the_methods_paragraph_has_words_for_every_augmentation(kind):
    names, _ = get_args(kind.model_fields["augment"].annotation)
    assert {"none"} < set(get_args(names)) <= set(_AUGMENTATIONS)


def test_a_model_that_was_loaded_before_a_better_one_came_no_longer_claims_to_be_the_best(table):
    run = dl.fit(clinic_recipe(table, "class", steps=1))
    earlier, status = dl.load(run), read_status(run.path)
    assert "had the best" in earlier.methods()
    status.step = status.best["step"] = 2  # as a resume would leave it
    status.save(run.path)
    assert "We kept the weights at step 1." in earlier.methods()


def test_no_ema_on_the_command_line_scores_the_weights_themselves(three):
    averaged, plain = (json.loads(cli("evaluate", three.path, "--json", *flag).stdout) for flag in ([], ["--no-ema"]))
    assert plain["loss"] == dl.load(three, ema=False).evaluate()["loss"] != averaged["loss"]
