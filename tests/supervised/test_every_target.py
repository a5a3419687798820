"""The four built-in kinds of target and the tutorial's own go through one list of what a user does."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from clinic import fitted_folds
from helpers import PROJECT, cli, weights
from PIL import Image
from scenes import save, scene
from sklearn import metrics
from torch import nn

import dltoolkit as dl
from dltoolkit.training.evaluation import cpu_has_bf16

KINDS = ["classes", "labels", "numbers", "masks", "keypoints"]


def whole_image_net(num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(64, num_classes))


def pixel_net(num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, num_classes, 1))


def write_table(folder, numbers):
    """Each image has a truth of every kind, and two images are of one patient."""
    rows = []
    for number in numbers:
        pixels, mask = scene(number, (16, 16))
        save(pixels, folder / f"images/{number}.png")
        save(mask, folder / f"masks/{number}.png")
        patient = number // 2
        (down, across) = np.argwhere(mask == 2).mean(0)
        row = {"path": f"images/{number}.png", "mask": f"masks/{number}.png", "patient": f"p{patient}"}
        row |= {
            "site": "ab"[patient // 2 % 2],
            "class": "xyz"[patient % 3],
            "odd": patient % 2,
            "third": int(patient % 3 == 0),
        }
        row |= {"age": 20.0 + patient % 7, "tip_x": across, "tip_y": down}
        rows.append(row | {"tail_x": 8 if number % 5 else None, "tail_y": 4 if number % 5 else None})
    pd.DataFrame(rows).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


@pytest.fixture(scope="module")
def keypoints(tmp_path_factory):
    """The class that the tutorial defines, as it stands there."""
    cells = json.loads((PROJECT / "nbs/tutorials/own_target.ipynb").read_text())["cells"]
    (source,) = [text for cell in cells if "class Keypoints" in (text := "".join(cell["source"]))]
    assert len(source.splitlines()) <= 80
    folder = tmp_path_factory.mktemp("code")
    (folder / "tutorial_target.py").write_text(
        f"import numpy as np\nfrom PIL import ImageDraw\nimport dltoolkit as dl\n{source}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("tutorial_target").Keypoints
    del sys.modules["tutorial_target"]


class Case(NamedTuple):
    kind: str
    recipe: Any
    metric: str
    later: Path
    study: Any


@pytest.fixture(scope="module", params=KINDS)
def case(request, keypoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    usual = {"data": write_table(folder / "first", range(36)), "path_column": "path", "group_column": "patient"}
    usual |= {"model": whole_image_net, "image_size": 16, "steps": 4, "batch_size": 8, "lr": 0.01, "flip": True}
    recipe, metric = {
        "classes": lambda: (dl.Classify(label_columns="class", **usual), "accuracy"),
        "labels": lambda: (dl.Classify(label_columns=["odd", "third"], **usual), "auroc"),
        "numbers": lambda: (dl.Regress(label_columns="age", **usual), "mae"),
        "masks": lambda: (dl.Segment(mask_column="mask", **usual | {"model": pixel_net}), "miou"),
        "keypoints": lambda: (dl.Supervised(target=keypoints, **usual), "distance"),
    }[request.param]()
    later = write_table(folder / "later", range(100, 116))
    return Case(request.param, recipe, metric, later, fitted_folds(recipe, folder / "study", folds=2))


def oracle(case, predicted, table):
    """The case's metric, by scikit-learn or by hand, from what `predict` says of the images of `table`."""
    rows = pd.read_csv(table)
    if case.kind == "classes":
        return metrics.accuracy_score(rows["class"], predicted["label"])
    if case.kind == "labels":
        return metrics.roc_auc_score(rows[["odd", "third"]], predicted[["prob_odd", "prob_third"]])
    if case.kind == "numbers":
        return metrics.mean_absolute_error(rows["age"], predicted["age"])
    if case.kind == "masks":
        true = np.stack([Image.open(table.parent / name) for name in rows["mask"]])
        return metrics.jaccard_score(true.ravel(), np.stack(predicted["mask"]).ravel(), average="macro")
    gaps = [
        np.hypot(*(rows[f"{point}_{axis}"] / 16 - predicted[f"{point}_{axis}"] for axis in "xy"))
        for point in ("tip", "tail")
    ]
    return np.mean([each.mean() for each in gaps])


def images_of(table):
    return [str(table.parent / name) for name in pd.read_csv(table)["path"]]


def test_the_data_check_counts_draws_and_finds_a_copy(case):
    table = shutil.copytree(Path(case.recipe.data).parent, Path("copied")) / "table.csv"
    shutil.copy("copied/images/0.png", "copied/images/7.png")
    Path("copied/images/3.png").write_text("no image")
    found = dl.inspect_data(case.recipe.replace(data=table))
    assert [Path(each).name for each in found.problems["path"]] == ["3.png"]
    assert set(found.duplicates[["id", "other"]].iloc[0]) == {"images/0.png", "images/7.png"}
    assert sum(each["n"] for each in json.loads(found.to_json())["splits"].values()) == 35
    assert found._repr_html_().count("<img") > 12 and "(images)" in repr(found) and found.plot_counts().axes


def test_a_report_has_intervals_subgroups_latex_and_methods(case):
    trained = dl.load(case.study.runs[0])
    report = trained.report(bootstrap=50)
    low, high = report.scores["intervals"][case.metric]
    assert low <= report.scores[case.metric] <= high and low < high
    assert report.scores[case.metric] == pytest.approx(case.study.runs[0].history()[f"val/{case.metric}"].iloc[-1])
    assert sum(each["n"] for each in report.by("site").scores.values()) == report.scores["n"]
    assert report.per_group().scores["n"] == report.scores["groups"] == report.scores["n"] / 2
    assert "tabular" in (report.save("report") / "report.tex").read_text() and len(report.worst(3)) == 3
    assert "_net" in trained.methods() and "The loss was" in trained.methods()
    assert "Worst" in dl.save_html(trained.run, "page.html").read_text()


def test_a_study_pools_its_folds_and_is_one_paragraph(case):
    rows, report = case.study.predictions(), case.study.report(bootstrap=20)
    assert sorted(rows["id"]) == sorted(pd.read_csv(case.recipe.data)["path"])
    assert rows.groupby("group")["fold"].nunique().max() == 1 and list(report.folds.index)[:2] == [0, 1]
    table = Path(case.recipe.data)
    fold_of = rows.set_index("id")["fold"][pd.read_csv(table)["path"]].to_numpy()
    by_fold = [dl.load(run).predict(images_of(table)) for run in case.study.runs]
    out_of_fold = pd.DataFrame([by_fold[fold].iloc[row] for row, fold in enumerate(fold_of)])
    assert report.scores[case.metric] == pytest.approx(oracle(case, out_of_fold, table), abs=1e-5)
    assert report._repr_html_() and sum(each["n"] for each in report.by("site").scores.values()) == 36
    for text in (case.study.methods(), dl.load(case.study).methods()):
        assert text.count("We trained") == 1 and "each of 2 folds" in text and "\n" not in text


def test_data_that_came_later_is_scored_tested_and_given_to_the_ensemble(case):
    first, second = case.study.runs
    scores = [oracle(case, dl.load(run).predict(images_of(case.later)), case.later) for run in (first, second)]
    tested = dl.compare(first, second).test(case.metric, data=case.later, bootstrap=50).iloc[-1]
    assert [tested["a"], tested["b"]] == pytest.approx(scores, abs=1e-5) and tested["method"] == "bootstrap of groups"
    assert case.study.report(data=case.later, bootstrap=0).scores[case.metric] == pytest.approx(
        np.mean(scores), abs=1e-5
    )
    ensemble = dl.load(case.study)
    expected = oracle(case, ensemble.predict(images_of(case.later)), case.later)
    assert ensemble.report(data=case.later, bootstrap=20).scores[case.metric] == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*pooled AUROC")
def test_two_studies_are_tested_on_their_out_of_fold_predictions(case):
    other = fitted_folds(case.recipe.replace(lr=1e-6, steps=1), Path("other"), folds=2)
    tested = dl.compare(case.study, other).test(case.metric, bootstrap=50).iloc[-1]
    expected = [study.report(bootstrap=0).scores[case.metric] for study in (case.study, other)]
    assert [tested["a"], tested["b"]] == pytest.approx(expected) and tested["low"] <= tested["difference"] <= tested[
        "high"
    ]


def test_tta_gives_a_mirrored_image_the_mirrored_answer(case):
    ensemble, pixels = dl.load(case.study), scene(200, (16, 16))[0]
    plain, mirrored = (ensemble.predict(each, tta=True).iloc[0] for each in (pixels, pixels[:, ::-1].copy()))
    if case.kind == "masks":
        assert np.array_equal(plain["mask"], mirrored["mask"][:, ::-1])
        return
    for name in plain.index.drop(["path", "label"], errors="ignore"):
        assert plain[name] == pytest.approx(
            1 - mirrored[name] if name.endswith("_x") and case.kind == "keypoints" else mirrored[name], abs=1e-4
        )


def test_bulk_prediction_names_a_bad_file_and_goes_on(case):
    shutil.copytree(case.later.parent / "images", "new")
    Path("new/103.png").write_text("no image")
    ensemble = dl.load(case.study)
    with pytest.warns(UserWarning, match="1 of 16 files"):
        made = ensemble.predict("new", out="out" if case.kind == "masks" else "out.csv")
    rows = made if case.kind == "masks" else pd.read_csv(made).fillna({"error": ""})
    assert [Path(each).name for each in rows["path"][rows["error"] != ""]] == ["103.png"] and len(rows) == 16
    alone = ensemble.predict("new/100.png").select_dtypes("number")
    assert rows[list(alone)].iloc[0].tolist() == pytest.approx(alone.iloc[0].tolist(), abs=1e-4)


@pytest.mark.slow
def test_two_processes_predict_and_score_as_one_does(case):
    trained = dl.load(case.study.runs[0], device="cpu")
    one, two = (trained.predict(images_of(case.later), nproc=nproc).select_dtypes("number") for nproc in (1, 2))
    assert np.allclose(one, two, atol=1e-5)
    assert trained.evaluate(nproc=2)[case.metric] == pytest.approx(trained.evaluate()[case.metric], abs=1e-6)


@pytest.mark.slow
def test_onnx_gives_the_ensemble_s_answers(case):
    import onnxruntime

    ensemble, image = dl.load(case.study), images_of(case.later)[0]
    session = onnxruntime.InferenceSession(ensemble.export("model.onnx"))
    (answers,) = session.run(None, {"images": ensemble.preprocess(image, normalize=False)[None].numpy()})
    predicted = ensemble.predict(image)
    if case.kind == "masks":
        assert np.array_equal(answers[0].argmax(0), predicted["mask"][0])
    else:
        assert answers.ravel() == pytest.approx(predicted.select_dtypes("number").iloc[0].to_numpy(), abs=1e-4)


def test_a_dataset_trains_whole_with_a_frozen_layer_and_then_with_a_metric(case):
    truths = {
        "classes": lambda number, mask: number % 3,
        "labels": lambda number, mask: torch.tensor([number % 2, number % 3 == 0]).float(),
        "numbers": lambda number, mask: float(number),
        "masks": lambda number, mask: mask,
        "keypoints": lambda number, mask: torch.full((2, 2), number / 24),
    }[case.kind]
    scenes = [scene(number, (16, 16)) for number in range(24)]
    items = [(Image.fromarray(pixels), truths(number, mask)) for number, (pixels, mask) in enumerate(scenes)]
    of_tables = ("path_column", "group_column", "label_columns", "mask_column")
    options = {name: value for name, value in case.recipe if name not in of_tables}
    recipe = type(case.recipe)(**options | {"data": items, "freeze": r"^0\.", "lr_rules": {"bias": 0.5}})

    table = dl.parameter_table(recipe)
    assert table["trains"].tolist() == [False, False, True, True] and table["lr"].iloc[-1] == 0.5
    whole = dl.fit(recipe.replace(val_fraction=0), devices="cpu")
    assert list(json.loads((whole.path / "manifest.json").read_text())) == ["train"]
    assert "24 training samples" in dl.load(whole).methods() and len(dl.load(whole).predict(items[0][0])) == 1

    counted = dl.fit(recipe.replace(metrics={"sizes": equal_lengths}, steps=2), devices="cpu")
    assert counted.history()["val/sizes"].iloc[-1] == 1
    assert torch.equal(weights(whole)["0.weight"], weights(counted)["0.weight"])
    assert dl.load(counted).report()._repr_html_()


def equal_lengths(predictions, targets):
    return float(len(predictions) == len(targets))


def test_the_command_line_checks_numbers_and_masks(tmp_path):
    table = write_table(tmp_path, range(20))
    numbers = cli("data", table, "--recipe", "regress", "--label-columns", "age", "--path-column", "path", "--json")
    assert json.loads(numbers.stdout)["splits"]["train"]["classes"]["age min"] == 20
    table.unlink()
    assert "images with masks" in cli("data", tmp_path).stdout
    assert "disc" in cli("data", tmp_path, "--classes", "none,disc,box").stdout


def test_in_bf16_the_loss_moves_a_little_and_scores_are_still_those_of_predict(case):
    runs = [dl.fit(case.recipe.replace(eval_precision=each), out=each) for each in ("fp32", "bf16")]
    exact, rounded = (run.history()["val/loss"].iloc[-1] for run in runs)
    trained = dl.load(runs[1])
    assert (exact != rounded) == cpu_has_bf16() and rounded == trained.evaluate()["loss"] == pytest.approx(
        exact, rel=0.05
    )
    expected = oracle(case, trained.predict(images_of(case.later)), case.later)
    assert trained.evaluate(data=case.later)[case.metric] == pytest.approx(expected, rel=1e-4)
