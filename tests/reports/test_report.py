"""The report and multi-label runs, against scikit-learn."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from chest import FIVE, KINDS, make_chest
from helpers import cli, make_images
from sklearn import metrics as sk

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.data.samples import Samples
from dltoolkit.evaluation.bootstrap import bootstrap_intervals
from dltoolkit.evaluation.predictions import Predictions
from dltoolkit.targets.classes import Labels


def test_the_bootstrap_interval_is_the_binomial_one():
    right = torch.arange(400) < 320
    records = {"score": torch.where(right, 1.0, -1.0)[:, None], "target": torch.ones(400, 1)}
    ids = list(map(str, range(400)))
    predictions = Predictions(Labels(["a"]), Samples({}, ids, [0] * 400, groups=ids), records)
    for copies in (1, 3):
        intervals = bootstrap_intervals(predictions.rows(np.arange(400).repeat(copies)), 1000, 0.95, seed=0)
        assert intervals["accuracy"] == pytest.approx([0.8 - 1.96 * 0.02, 0.8 + 1.96 * 0.02], abs=0.006)
        assert np.isnan(intervals["per_class"]["a"]["auroc"]).all()


@pytest.fixture(scope="module")
def chest(tmp_path_factory, fashion_root):
    folder = make_chest(tmp_path_factory.mktemp("chest"), fashion_root, rows=600)
    recipe = dl.Classify(data=folder, label_columns=list(KINDS), epochs=3, model_args={"width": 8})
    return folder, dl.fit(recipe, out=folder.parent / "run", devices="cpu")


@pytest.mark.parametrize("nproc", [1, 2, 3])
def test_234_rows_match_scikit_learn_on_any_number_of_ranks(chest, nproc):
    folder, run = chest
    done = cli("evaluate", run.path, "--nproc", nproc, "--device", "cpu", "--json")
    scores, table = json.loads(done.stdout), pd.read_csv(folder / "valid.csv")
    kept = run.predictions(scores["kept_as"])
    logits = torch.tensor(kept[[f"score_{name}" for name in KINDS]].to_numpy()).double()
    assert scores["n"] == 234 and kept["id"].tolist() == table["Path"].tolist() and scores["chose_checkpoint"]
    assert scores["undefined"] == ["Fracture"] and scores["per_class"]["Fracture"]["auroc"] is None
    truths, five = table[FIVE], logits[:, :5]
    assert [scores["per_class"][name]["auroc"] for name in FIVE] == pytest.approx(
        sk.roc_auc_score(truths, five, average=None)
    )
    assert scores["auroc"] == pytest.approx(sk.roc_auc_score(truths, five))
    assert scores["auroc"] == pytest.approx(run.history()["val/auroc"].max(), abs=1e-4)
    assert scores["average_precision"] == pytest.approx(sk.average_precision_score(truths, five))
    assert scores["f1_weighted"] == pytest.approx(sk.f1_score(truths, five > 0, average="weighted"))
    assert scores["sensitivity_macro"] == pytest.approx(sk.recall_score(truths, five > 0, average="macro"))
    assert scores["accuracy"] == pytest.approx(1 - sk.hamming_loss(table[list(KINDS)], logits > 0))
    assert scores["loss"] == pytest.approx(
        sk.log_loss(table[list(KINDS)].to_numpy().ravel(), logits.sigmoid().ravel()), abs=1e-6
    )


def test_thresholds_come_from_validation_and_predict_agrees_with_the_report(chest):
    folder, run = chest
    trained = dl.load(run)
    val, train = trained.report(bootstrap=50), trained.report("train")
    assert val.thresholds == train.thresholds and val.thresholds["Fracture"] == 0.5
    assert [(each.scores["chose_checkpoint"], each.scores["chose_thresholds"]) for each in (val, train)] == [
        (True, True),
        (False, False),
    ]
    assert "chose the checkpoint and the thresholds" in repr(val) and "draws of groups" in repr(val)
    for given_again in (val.table["threshold"], np.array(list(val.thresholds.values()))):
        assert (
            trained.report(thresholds=given_again)
            .table.drop(columns="threshold")
            .equals(trained.report().table.drop(columns="threshold"))
        )
    table = pd.read_csv(folder / "valid.csv")
    said = trained.predict([folder.parent / path for path in table["Path"]], thresholds=val.thresholds)["label"]
    for name, row in val.table.loc[FIVE].iterrows():
        decided = [name in labels.split("|") for labels in said]
        assert row["sensitivity"] == pytest.approx(sk.recall_score(table[name], decided))
        assert row["specificity"] == pytest.approx(sk.recall_score(table[name], decided, pos_label=0))
        assert row["auroc_low"] < row["auroc"] < row["auroc_high"]
    assert val.table.loc["(mean)", "auroc"] == pytest.approx(val.table.loc[FIVE, "auroc"].mean())
    assert json.loads(val.to_json())["intervals"]["per_class"]["Fracture"]["auroc"] == [None, None]


def test_each_evaluation_keeps_its_scores(chest):
    folder, run = chest
    for step, logged in run.history().set_index("step")["val/auroc"].dropna().items():
        kept = run.predictions("val", step=step)
        truths, logits = (kept[[f"{kind}_{name}" for name in FIVE]] for kind in ("target", "score"))
        assert sk.roc_auc_score(truths, logits) == pytest.approx(logged, abs=1e-4)
    scores = dl.load(run).evaluate("test", data=folder / "valid.csv")
    assert scores["chose_checkpoint"] and run.predictions(scores["kept_as"])["group"][0] == "patient64541"
    assert not dl.load(run, checkpoint="last").evaluate()["chose_checkpoint"]
    with pytest.raises(dl.InputError, match="at step 1, only at"):
        run.predictions(step=1)


def test_a_report_on_classes_matches_scikit_learn(digits_run):
    report = dl.load(digits_run).report("test")
    kept = digits_run.predictions("test")
    true, probabilities = (
        kept["target"].astype(int),
        torch.tensor(kept.filter(like="score").to_numpy()).double().softmax(1),
    )
    assert report.scores["auroc"] == pytest.approx(sk.roc_auc_score(true, probabilities, multi_class="ovr"))
    assert report.table.loc["(mean)", "accuracy"] == sk.accuracy_score(true, probabilities.argmax(1))
    of_truth = probabilities[range(len(true)), true.tolist()]
    assert report.worst(3)["id"].tolist() == kept["id"][of_truth.argsort()[:3].tolist()].tolist()
    shown = sorted(int(text.get_text()) for text in report.plot_confusion().axes[0].texts)
    assert shown == sorted(filter(None, sk.confusion_matrix(true, probabilities.argmax(1)).ravel()))
    with pytest.raises(dl.InputError, match="10 classes"):
        dl.load(digits_run).report(thresholds="youden")


def test_names_stay_text_in_plots_pages_and_csv(tmp_path, capsys):
    names = ["=1+1", r"$\nosuch$ <b>"]
    root = make_images(tmp_path / "d", dict.fromkeys(names, 6), suffix="$^$.png")
    run = dl.fit(dl.Classify(data=root, steps=2, val_fraction=0.5), out="run")
    assert main(["report", "run", "--out", "report", "--thresholds", "f1", "--bootstrap", "20", "--json"]) == 0
    assert sorted(json.loads(capsys.readouterr().out)["per_class"]) == sorted(names)
    assert len(list(tmp_path.glob("report/*.png"))) == 5
    assert pd.read_csv("report/report.csv")["class"].tolist() == [names[1], "'=1+1", "(mean)"]
    for page in (dl.load(run).report()._repr_html_(), dl.inspect_data(root)._repr_html_()):
        assert "<b>" not in page and "&lt;b&gt;" in page


def test_predict_joins_labels_in_its_csv(chest, capsys):
    folder, run = chest
    assert main(["predict", str(run.path), str(folder / "valid/patient64541"), "--thresholds", "0"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table) == ["path", "label", *(f"prob_{name}" for name in KINDS)]
    assert table["label"].tolist() == ["|".join(KINDS)] * 3
