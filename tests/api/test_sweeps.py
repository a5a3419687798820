"""Sweeps, with real supervisors and jobs."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY_UNET, cli, contents, job_processes, make_images, wait_until
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.panels.leaderboard import SweepPanel

LAUNCH_AND_DIE = """
import os, dltoolkit as dl
recipe = dl.Classify(data="digits", steps=8, optimizer="sgd", monitor="loss")
dl.sweep(recipe, {"lr": [1e30, 0.05], "seed": [0, 1]}, out="sweep", devices="cpu", max_jobs=2)
os.killpg(0, 9)
"""


def supervisor(folder):
    return next(each for each in job_processes(folder) if "dltoolkit.worker.supervisor" in each.cmdline())


@pytest.mark.slow
def test_a_queue_outlives_its_kernel_and_its_failures_and_keeps_to_its_slots(tmp_path, monkeypatch):
    monkeypatch.setenv("DLTOOLKIT_WARM_START", "0")  # warm jobs would be over before they could be counted
    assert subprocess.run([sys.executable, "-c", LAUNCH_AND_DIE], start_new_session=True).returncode == -signal.SIGKILL
    sweep, busy = dl.Sweep("sweep"), set()
    panel = SweepPanel(sweep)

    def has_ended():
        states = [run.status for run in reversed(sweep.runs)]
        busy.add(states.count("running"))
        return not {"queued", "running"} & set(states)

    wait_until(has_ended, timeout=300)
    with pytest.warns(UserWarning, match="2 of the sweep's runs failed"):
        sweep.wait()
    assert max(busy) == 2 and [run.status for run in sweep.runs] == ["failed"] * 2 + ["finished"] * 2
    losses = [run.history()["val/loss"].min() for run in sweep.runs[2:]]
    best, worst = sweep.leaderboard().to_dict("records")
    assert (best["lr"], best["scored"], worst["runs"]) == (0.05, 2, "2 failed")
    assert (best["mean"], best["std"]) == pytest.approx((sum(losses) / 2, abs(losses[0] - losses[1]) / 2**0.5))
    wait_until(lambda: panel._thread is None and not job_processes(tmp_path))
    assert "±" in panel._still()["text/plain"] and "not finite" in panel._troubles.value

    before, recipe = contents("sweep"), dl.Classify(data="digits", steps=8, optimizer="sgd", monitor="loss")
    assert (
        dl.sweep(recipe, {"lr": [1e30, 0.05], "seed": [0, 1]}, out="sweep", devices="cpu", max_jobs=2).runs
        == sweep.runs
    )
    with pytest.raises(dl.InputError, match="its steps is 8, not 9"):
        dl.sweep(recipe.replace(steps=9), {"lr": [0.05], "seed": [0]}, out="sweep")
    with pytest.raises(dl.InputError, match="whose steps is 8"):
        dl.sweep(recipe.replace(steps=9), {"lr": [0.05], "seed": [2]}, out="sweep")
    assert contents("sweep") == before
    (sweep.runs[3].path / "status.json").write_text("{")
    assert sweep.leaderboard()["runs"][0] == "1 finished, 1 failed"


@pytest.mark.slow
def test_a_sweep_stops_whole_shows_a_lost_supervisor_and_resumes(tmp_path):
    class Waiting(Plain):
        def forward(self, batch):
            wait_until(lambda: (tmp_path / "go").exists())
            return super().forward(batch)

    recipe = dl.Custom(task=Waiting, data=points(9), val_data=points(5), steps=3)
    sweep = dl.sweep(recipe, {"lr": list(torch.tensor([0.5, 0.25]))}, out="sweep", devices="cpu", max_jobs=1)
    wait_until(lambda: sweep.status == "running")
    assert {run.path.name: run.status for run in sweep.runs} == {"lr=0.5": "running", "lr=0.25": "queued"}
    supervisor(tmp_path).kill()
    wait_until(lambda: [run.status for run in sweep.runs] == ["running", "failed"])

    sweep.runs[0].stop(force=True)
    assert cli("stop", sweep.resume().path, "--force").stdout.endswith("stopped\n")
    assert [run.status for run in sweep.runs] == ["stopped"] * 2 and sweep.runs[1].history().empty

    # A supervisor that sleeps through a stop and a resume must not take the new attempt for its own.
    wait_until(lambda: not job_processes(tmp_path))
    sweep.resume()
    wait_until(lambda: sweep.status == "running")
    (sleeper := supervisor(tmp_path)).suspend()
    sweep.runs[0].stop(force=True)
    sweep.resume(max_jobs=2)
    (tmp_path / "go").touch()
    sleeper.resume()
    assert [run.status for run in sweep.wait(timeout=120).runs] == ["finished"] * 2


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid should map"),
        ({"lr": 0.1}, "should be a list"),
        ({"model": "convnet"}, "should be a list"),
        ({"learning_rate": [0.1]}, "Did you mean 'lr'"),
        ({"lr": [0.001, "1e-3"]}, "twice"),
        ({"monitor": ["loss", "accuracy"]}, "not the score that ranks"),
        ({"lr": [0.1, -1]}, "lr cannot be -1"),
        ({"model": ["convnet", "nonet"]}, "no model 'nonet'"),
        ({"seed": range(10**12)}, "up to 200 runs"),
    ],
)
def test_a_slip_anywhere_in_the_grid_writes_nothing(tmp_path, grid, message):
    with pytest.raises(dl.InputError, match=message):
        dl.sweep(dl.Classify(data="digits"), grid)
    assert not list(tmp_path.iterdir())


def test_a_grid_in_another_order_is_the_same_sweep():
    recipe = dl.Custom(task=Plain, data=points(9), val_data=points(5), steps=1)
    first = dl.sweep(recipe, {"lr": [0.1], "seed": [0]}, out="sweep", devices="cpu")
    second = dl.sweep(recipe, {"seed": [0], "lr": [0.1]}, out="sweep", devices="cpu")
    assert second.runs == first.runs and len(first.runs) == 1
    assert second.wait().leaderboard()["scored"].tolist() == [1]


def test_a_sweep_is_not_extended_on_other_data_or_code(tmp_path):
    root = make_images(tmp_path / "d", {"a": 10, "b": 10})
    recipe = dl.Classify(data=root, steps=1, metrics={"one": lambda scores, targets: 1})
    dl.sweep(recipe, {"lr": [0.1]}, out="sweep", devices="cpu").stop(force=True)
    record = (tmp_path / "sweep/sweep.json").read_text()
    with pytest.raises(dl.InputError, match="its metrics has changed"):
        dl.sweep(recipe.replace(metrics={"one": lambda scores, targets: 2}), {"lr": [0.2]}, out="sweep")
    make_images(root, {"a": 15, "b": 15})
    with pytest.raises(dl.InputError, match="its data has changed"):
        dl.sweep(recipe, {"lr": [0.2]}, out="sweep")
    assert (tmp_path / "sweep/sweep.json").read_text() == record and not (tmp_path / "sweep/lr=0.2").exists()


def fitted_sweep(recipe, points):
    """A sweep of runs that were trained in this process."""
    entries = [{"name": str(number), "values": values} for number, values in enumerate(points)]
    for entry in entries:
        dl.fit(recipe.replace(**entry["values"]), out=f"sweep/{entry['name']}", devices="cpu")
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "runs": entries, "options": {}}))
    return dl.Sweep("sweep")


DIGITS = dl.Classify(data="digits", steps=1, monitor="loss")


@pytest.mark.parametrize(
    ("recipe", "option", "values", "reason"),
    [
        (dl.Diffusion(data="digits", steps=1, max_val_steps=1, **TINY_UNET), "objective", ["v", "noise"], "objective"),
        (DIGITS, "val_fraction", [0.1, 0.2], "validation set"),
    ],
)
def test_the_leaderboard_keeps_apart_what_does_not_compare(recipe, option, values, reason):
    sweep = fitted_sweep(recipe, [{option: value, "lr": lr} for lr in (1e-6, 1e-3) for value in values])
    with pytest.warns(UserWarning, match=f"differ in their {reason}"):
        table = sweep.leaderboard()
    assert table[option].tolist() == [values[0]] * 2 + [values[1]] * 2
    assert table["score_group"].tolist() == [1, 1, 2, 2]
    assert all(group["mean"].is_monotonic_increasing for _, group in table.groupby("score_group"))
    assert "cannot be compared" in SweepPanel(sweep)._troubles.value


@pytest.mark.filterwarnings("error:These runs differ")
def test_folds_and_training_losses_do_compare_and_a_setting_counts_once():
    settings = [{"label_smoothing": amount, "split_seed": seed} for amount in (0, 0.2) for seed in (0, 1)]
    table = fitted_sweep(DIGITS, [*settings, {"split_seed": 0, "label_smoothing": 0}]).leaderboard()
    assert table["scored"].tolist() == [2, 2] and "score_group" not in table
