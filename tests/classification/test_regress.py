"""Predicting numbers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cli
from scenes import save
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import dltoolkit as dl

SMALL = {"model_args": {"width": 8}, "steps": 80, "eval_every": 80}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each image's red follows an age, and its green a price."""
    folder = tmp_path_factory.mktemp("numbers")
    generator = np.random.default_rng(0)
    ages, prices = generator.integers(10, 90, 80), generator.uniform(1e5, 9e5, 80).round(2)
    for number, colour in enumerate(zip(2 * ages, prices / 5000, 0 * ages, strict=True)):
        save(
            (generator.uniform(0, 40, (8, 8, 3)) + colour).astype(np.uint8),
            folder / f"images/{ages[number]}_{number}.png",
        )
    rows = pd.DataFrame(
        {"file": [f"{age}_{number}.png" for number, age in enumerate(ages)], "age": ages, "price": prices}
    )
    rows.assign(split=["train"] * 60 + ["val"] * 13 + ["test"] * 7).to_csv(folder / "numbers.csv", index=False)
    return folder / "numbers.csv"


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return dl.fit(
        dl.Regress(data=table, label_columns="age,price", **SMALL), out=tmp_path_factory.mktemp("run") / "run"
    )


def test_it_learns_both_numbers_and_its_scores_are_scikit_learn_s(run, table):
    rows = pd.read_csv(table).query("split == 'val'")
    said = dl.load(run).predict([table.parent / "images" / name for name in rows["file"]])[["age", "price"]]
    scores = json.loads(cli("evaluate", run.path, "--json").stdout)
    for name, oracle in {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}.items():
        assert scores[name] == pytest.approx(oracle(rows[["age", "price"]], said), rel=1e-5)
        assert scores["per_target"][0][name] == pytest.approx(oracle(rows["age"], said["age"]), rel=1e-5)
    assert min(each["r2"] for each in scores["per_target"]) > 0.8
    assert run.predictions("val")["prediction_age"].tolist() == pytest.approx(said["age"].tolist(), rel=1e-5)


def test_targets_are_scaled_on_training_alone(run, table):
    train = pd.read_csv(table).query("split == 'train'")[["age", "price"]]
    assert run.config["target_mean"] == pytest.approx(train.mean().tolist())
    assert run.config["target_std"] == pytest.approx(train.std(ddof=0).tolist())


def test_a_head_that_is_taken_over_keeps_its_scale(run, table):
    older = pd.read_csv(table).query("age > 50").drop(columns="split")
    again = dl.fit(
        dl.Regress(
            data=older[2:],
            val_data=older[:2],
            data_root=table.parent,
            label_columns="age,price",
            init_from=run,
            eval_only=True,
        )
    )
    assert dl.load(again).predict(table.parent / "images").equals(dl.load(run).predict(table.parent / "images"))


def test_the_report_plots_predicted_against_true(run, table):
    report = dl.load(run).report("test", data=table)
    points = report.plot_predictions().axes[0].collections[0].get_offsets()
    assert points[:, 0].tolist() == pd.read_csv(table)["age"].tolist()[-7:] and len(report.worst(3)) == 3
    assert cli("report", run.path, "--out", "report").returncode == 0 and Path("report/predictions.png").exists()
    assert "Worst predictions" in dl.save_html(run, "page.html").read_text()
    assert cli("predict", run.path, table.parent / "images").stdout.startswith("path,age,price\n")
    assert "100 bootstrap draws" in cli("report", run.path, "--bootstrap", 100).stdout
    assert "--thresholds is for other runs" in cli("report", run.path, "--thresholds", "f1").stderr


def targets(data, **options):
    manifest = dl.Regress(data=data, **options).plan().manifest
    return sorted(row for split in manifest.values() for row in split["targets"])


def test_the_numbers_may_come_in_other_ways(table):
    rows, root = pd.read_csv(table), table.parent
    prices, ages = ([[value] for value in sorted(rows[name])] for name in ("price", "age"))
    rows[["file", "price"]].to_csv("german.csv", sep=";", decimal=",", index=False)
    assert targets("german.csv", data_root=root) == targets(root, label_columns="price") == prices
    assert targets(rows[["file", "age"]], data_root=root) == targets(root / "images", label_pattern=r"^(\d+)_") == ages
    assert targets((torch.zeros(80, 1, 8, 8, dtype=torch.uint8), rows["age"].to_numpy(copy=True))) == ages


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "Row 5 .* has nothing under 'age'"),
        ("41 years", "Row 5 .* has '41 years'"),
        ("1,250", "thousands separator"),
        ("inf", "should be a number"),
    ],
)
def test_a_cell_that_is_no_number_is_named(table, cell, message):
    rows = pd.read_csv(table, dtype=str)
    rows.loc[3, "age"] = cell
    rows.to_csv("bad.csv", index=False)
    with pytest.raises(dl.InputError, match=message):
        targets("bad.csv", data_root=table.parent, label_columns="age")


def test_what_cannot_be_learnt_or_told_is_refused(table):
    with pytest.raises(dl.InputError, match="Set label_columns"):
        targets(table)
    with pytest.raises(dl.InputError, match="'age' is the same for every training image"):
        targets(pd.read_csv(table).assign(age=3), data_root=table.parent, label_columns="age")
    with pytest.raises(dl.InputError, match="Regress has no option 'mixup'"):
        dl.Regress(data=table, mixup=0.2)


def test_it_fine_tunes_a_classifier_with_a_loss_and_a_metric_of_your_own(table, run):
    def largest(predictions, truths):
        return (predictions - truths).abs().max()

    options = {"loss": torch.nn.L1Loss(reduction="none"), "metrics": {"largest": largest}, "monitor": "mae"}
    tuned = dl.fit(dl.Regress(data=table, label_columns="age", init_from=run, freeze="^features.0", steps=2, **options))
    last = tuned.history().iloc[-1]
    assert last["val/largest"] > last["val/mae"] == pytest.approx(last["val/loss"] * tuned.config["target_std"][0])
