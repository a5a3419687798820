"""The accuracy targets, at full size."""

import json

import pytest
from chest import KINDS, make_chest
from helpers import cli

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_three_default_epochs_reach_91_percent_on_fashion_mnist(fashion_root):
    options = ["--data", "fashion-mnist", "--data-root", fashion_root, "--epochs", 3, "--nproc", 2, "--devices", "cpu"]
    done = cli("train", "classify", *options, "--out", "run")
    assert done.returncode == 0, done.stderr
    scores = json.loads(cli("evaluate", "run", "--split", "test", "--json").stdout)
    assert scores["n"] == 10_000 and scores["accuracy"] >= 0.91


def test_a_chexpert_shaped_set_reaches_a_mean_auroc_of_95_percent(fashion_root, tmp_path):
    options = ["--data", make_chest(tmp_path, fashion_root), "--label-columns", ",".join(KINDS), "--epochs", 5]
    done = cli("train", "classify", *options, "--nproc", 2, "--devices", "cpu", "--out", "run")
    assert done.returncode == 0, done.stderr
    scores = json.loads(cli("evaluate", "run", "--checkpoint", "last", "--json").stdout)
    assert (scores["n"], scores["undefined"]) == (234, ["Fracture"]) and scores["auroc"] >= 0.95


def test_a_fixup_resnet_18_passes_95_percent_on_digits():
    options = ["--model", "fixup_resnet18", "--image-size", 32, "--augment", "shift"]
    done = cli("train", "classify", "--data", "digits", *options, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert json.loads(cli("evaluate", "run", "--split", "test", "--json").stdout)["accuracy"] > 0.95
