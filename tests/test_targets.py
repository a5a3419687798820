"""The main job at full size, and from the built wheel."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from chest import KINDS, make_chest
from helpers import PROJECT, cli, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.long
def test_three_default_epochs_reach_91_percent_on_fashion_mnist(fashion_root, nproc):
    options = [
        "--data",
        "fashion-mnist",
        "--data-root",
        fashion_root,
        "--epochs",
        3,
        "--nproc",
        nproc,
        "--devices",
        "cpu",
    ]
    done = cli("train", "classify", *options, "--out", "run")
    assert done.returncode == 0, done.stderr
    scores = json.loads(cli("evaluate", "run", "--split", "test", "--json").stdout)
    assert scores["n"] == 10_000 and scores["accuracy"] >= 0.91


@pytest.mark.long
def test_a_chexpert_shaped_set_reaches_a_mean_auroc_of_95_percent(fashion_root, tmp_path):
    options = ["--data", make_chest(tmp_path, fashion_root), "--label-columns", ",".join(KINDS), "--epochs", 5]
    done = cli("train", "classify", *options, "--nproc", 2, "--devices", "cpu", "--out", "run")
    assert done.returncode == 0, done.stderr
    scores = json.loads(cli("evaluate", "run", "--checkpoint", "last", "--json").stdout)
    assert (scores["n"], scores["undefined"]) == (234, ["Fracture"]) and scores["auroc"] >= 0.95


@pytest.mark.long
def test_a_fixup_resnet_18_passes_95_percent_on_digits():
    options = ["--model", "fixup_resnet18", "--image-size", 32, "--augment", "shift"]
    done = cli("train", "classify", "--data", "digits", *options, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert json.loads(cli("evaluate", "run", "--split", "test", "--json").stdout)["accuracy"] > 0.95


def test_the_wheel_does_the_main_job_in_a_clean_environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True).stdout

    shutil.copytree(PROJECT, "source", ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "*.egg-info"))
    run(sys.executable, "-m", "venv", "clean")
    try:
        run("clean/bin/pip", "download", "--quiet", "--no-deps", "--dest", "probe", "tqdm")
    except subprocess.CalledProcessError:
        unavailable("needs a package index")
    try:
        run(sys.executable, "-m", "build", "source", "--outdir", "dist")  # by way of the source archive
        shutil.rmtree("source")
        run("clean/bin/pip", "install", "--quiet", "--no-compile", *tmp_path.glob("dist/*.whl"))
        assert not {"nbdev", "fastcore"} & set(run("clean/bin/pip", "list").split())
        assert run("clean/bin/python", "-c", "import dltoolkit; print(dltoolkit.__file__)").startswith(
            str(tmp_path / "clean")
        )
        run(
            "clean/bin/dltoolkit",
            "train",
            "classify",
            "--data",
            "digits",
            "--nproc",
            "2",
            "--devices",
            "cpu",
            "--out",
            "run",
        )
        assert json.loads(run("clean/bin/dltoolkit", "evaluate", "run", "--split", "test", "--json"))["accuracy"] > 0.95
    finally:
        shutil.rmtree("clean")  # gigabytes, and pytest keeps its last folders
