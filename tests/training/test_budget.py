"""`minutes`, against a clock that only the task moves."""

import time
from types import SimpleNamespace

import pytest
from helpers import TINY_UNET, cli, everything, same_weights, stopped_at
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.runs.resuming import resumed_options
from dltoolkit.runs.status import Status

CLOCK = SimpleNamespace(now=0.0)


class Timed(Plain):
    def forward(self, batch):
        CLOCK.now += 0.5 if self.training else 0.125
        return super().forward(batch)


@pytest.fixture
def clock(monkeypatch):
    CLOCK.now = 0.0
    pretend = SimpleNamespace(monotonic=lambda: CLOCK.now, perf_counter=lambda: CLOCK.now, sleep=time.sleep)
    for module in ("api.process", "training.budget"):
        monkeypatch.setattr(f"dltoolkit.{module}.time", pretend)
    return CLOCK


def timed(**options):
    return dl.Custom(task=Timed, data=points(40), val_data=points(64), batch_size=8, ema=0.9, **options)


@pytest.mark.parametrize("eval_every", [None, 7])
def test_a_run_fills_its_minutes_and_is_the_run_of_the_steps_that_it_stored(clock, eval_every):
    run = dl.fit(timed(minutes=1, eval_every=eval_every), out="run")
    assert 58 <= clock.now <= 60
    options = run.config["options"]
    assert options["minutes"] is None and options["steps"] == run.history()["step"].iloc[-1]
    again = dl.fit(timed(steps=options["steps"], eval_every=options["eval_every"]))
    assert same_weights(everything(again), everything(run))
    assert dl.fit(timed(minutes=1, eval_every=eval_every), out="run") == run


def test_a_resume_keeps_the_steps_on_a_machine_of_another_speed(clock, monkeypatch):
    recipe = timed(minutes=1, log_every=1)
    whole = dl.fit(recipe)
    assert stopped_at(3, recipe, "cut", monkeypatch).status == "stopped"
    monkeypatch.setattr("dltoolkit.api.process.trial_speed", lambda *trial: (0.01, 0.01))
    assert same_weights(everything(dl.fit(recipe, out="cut", if_exists="resume")), everything(whole))


def test_a_length_takes_the_place_of_minutes_that_were_never_measured(tmp_path):
    options = {"minutes": 5, "steps": None, "epochs": None}
    config = {"options": options, "launched_with": options}
    assert resumed_options(tmp_path, config, Status(), {"steps": 9}) == {"minutes": None, "steps": 9, "epochs": None}
    with pytest.raises(dl.InputError, match="cannot change minutes"):
        resumed_options(tmp_path, config, Status(), {"minutes": 9})


def test_minutes_go_with_no_other_length():
    with pytest.raises(dl.InputError, match="minutes, or epochs or steps"):
        dl.Classify(data="digits", minutes=1, epochs=2)
    with pytest.raises(dl.InputError, match="not minutes"):
        dl.ExitHeads(backbone="vit_tiny_patch16_224", data="digits", minutes=1).plan()
    with pytest.raises(dl.InputError, match="Give discriminator_start"):
        dl.Autoencoder(data="digits", discriminator=True, minutes=1).plan()
    assert dl.check(dl.Classify(data="digits", minutes=100))["train/loss"] > 0


def test_diffusion_takes_a_budget_too():
    run = dl.fit(dl.Diffusion(data="digits", minutes=0.01, max_val_steps=1, **TINY_UNET))
    assert run.config["options"]["steps"] == run.history()["step"].iloc[-1] and run.config["options"]["warmup"] == 0.05


@pytest.mark.slow
def test_two_processes_agree_on_the_steps_and_train_as_if_given_them():
    options = ["--data", "digits", "--nproc", 2, "--devices", "cpu"]
    assert cli("train", "classify", *options, "--minutes", 0.1, "--out", "timed").returncode == 0
    again = dl.launch(dl.Classify.from_file("timed/config.json"), nproc=2, devices="cpu").wait()
    assert same_weights(everything(again), everything(dl.Run("timed")))


@pytest.mark.slow
def test_the_command_says_how_many_steps_its_minutes_became():
    done = cli("train", "classify", "--data", "digits", "--minutes", "0.05", "--out", "run", "--devices", "cpu")
    assert f"became steps={dl.Run('run').config['options']['steps']}" in done.stderr.replace(",", "")
