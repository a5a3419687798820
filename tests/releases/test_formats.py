"""Runs stored by a release open, whole, in every later one. Never regenerate a fixture: add a migration."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import FIXTURES, contents

import dltoolkit as dl
from dltoolkit.data import read_image


@pytest.fixture
def stored():
    return dl.Run(shutil.copytree(FIXTURES / "format-1", "runs/stored"))


def test_a_format_1_run_reads_and_gives_the_scores_that_it_logged(stored):
    before = contents(stored)
    assert dl.list_runs() == [stored] and stored.status == "stopped" and stored.config["format"] == 1
    logged = stored.history().dropna().iloc[-1]
    assert len(stored.predictions("val")) == logged["val/n"] == 143
    assert contents(stored) == before
    for checkpoint in ("best", int(logged["step"])):
        scores = dl.load(stored, checkpoint=checkpoint, device="cpu").evaluate()
        assert (scores["accuracy"], scores["loss"]) == pytest.approx(
            (logged["val/accuracy"], logged["val/loss"]), abs=1e-4
        )


def test_a_format_1_run_resumes_and_serves_as_a_config_and_a_start(stored):
    earlier = stored.history()
    history = stored.resume(devices="cpu").wait().history()
    assert history[earlier.columns].iloc[: len(earlier)].equals(earlier) and history["step"].iloc[-1] == 105
    assert history["val/accuracy"].iloc[-1] > 0.9
    assert dl.check(dl.Recipe.from_file(stored, init_from=stored.path))["train/loss"] < 0.5


@pytest.fixture
def pipeline():
    return shutil.copytree(FIXTURES / "format-1-latent", Path("pipeline"))


@pytest.mark.parametrize("stage", ["autoencoder", "diffusion", "guide"])
def test_a_format_1_generative_run_gives_the_loss_that_it_logged(pipeline, stage):
    logged = dl.Run(pipeline / stage).history()["val/loss"].iloc[-1]
    assert dl.load(pipeline / stage, device="cpu").evaluate()["loss"] == pytest.approx(logged, abs=1e-4)


def test_format_1_samples_are_drawn_again_and_their_folder_goes_on(pipeline):
    trained, guide = dl.load(pipeline / "diffusion", device="cpu"), pipeline / "guide"
    stored = torch.stack([read_image(file)[:1] for file in sorted(pipeline.glob("samples/*"))])
    assert (trained.sample(2, guide=guide).int() - stored).abs().max() <= 1
    assert len(trained.save_samples(3, pipeline / "samples", guide=guide)) == 3


@pytest.mark.parametrize("recipe", ["exit-heads", "spiking"])
@pytest.mark.slow
def test_a_format_1_research_run_gives_the_loss_that_it_logged_and_goes_on(recipe):
    run = dl.Run(shutil.copytree(FIXTURES / "format-1-research" / recipe, recipe))
    logged = run.history()["val/loss"].iloc[-1]
    # Rounding on another processor can tip a few spikes.
    assert dl.load(run, checkpoint="last", device="cpu").evaluate()["loss"] == pytest.approx(logged, rel=0.01)
    assert run.resume(steps=21, devices="cpu").wait().history()["step"].iloc[-1] == 21


@pytest.mark.parametrize(("recipe", "score"), [("segment", "miou"), ("regress", "mae")])
def test_a_format_1_run_with_targets_gives_the_scores_that_it_logged(recipe, score):
    folder = shutil.copytree(FIXTURES / "format-1-targets", Path("stored"))
    logged = dl.Run(folder / recipe).history().iloc[-1]
    scores = dl.load(folder / recipe, device="cpu").evaluate(data_root=folder / "data")
    assert (scores[score], scores["loss"]) == pytest.approx((logged[f"val/{score}"], logged["val/loss"]), abs=1e-3)
