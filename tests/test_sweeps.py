"""Sweeps, with real supervisors and jobs."""

import signal
import subprocess
import sys

import pytest
import torch
from helpers import cli, contents, job_processes, wait_until
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.panels.leaderboard import SweepPanel
from dltoolkit.runs.sweep import sweep_placement

LAUNCH_AND_DIE = """
import os, dltoolkit as dl
recipe = dl.Classify(data="digits", steps=8, optimizer="sgd", monitor="loss")
dl.sweep(recipe, {"lr": [1e30, 0.05], "seed": [0, 1]}, out="sweep", devices="cpu", max_jobs=2)
os.killpg(0, 9)
"""


def supervisor(folder):
    return next(each for each in job_processes(folder) if "dltoolkit.worker.supervisor" in each.cmdline())


@pytest.mark.slow
def test_a_queue_outlives_its_kernel_and_its_failures_and_keeps_to_its_slots(tmp_path):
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
    assert "±" in panel._table.value and "not finite" in panel._table.value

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


def test_gpus_set_the_number_of_slots(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    assert [sweep_placement(*given)[1] for given in [(1, "auto", None), (2, "auto", 9), (1, "auto", 3)]] == [5, 2, 3]
    where, slots = sweep_placement(2, [1, 2, 3, 4], None)
    assert (where.nproc, where.pool, slots) == (2, ["cuda:1", "cuda:2", "cuda:3", "cuda:4"], 2)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid should map"),
        ({"lr": 0.1}, "should be a list"),
        ({"model": "convnet"}, "should be a list"),
        ({"learning_rate": [0.1]}, "Did you mean 'lr'"),
        ({"lr": [0.001, "1e-3"]}, "twice"),
        ({"monitor": ["loss", "accuracy"]}, "one score ranks all"),
        ({"lr": [0.1, -1]}, "lr cannot be -1"),
        ({"model": ["convnet", "nonet"]}, "no model 'nonet'"),
        ({"seed": range(10**12)}, "up to 200 runs"),
    ],
)
def test_a_slip_anywhere_in_the_grid_writes_nothing(tmp_path, grid, message):
    with pytest.raises(dl.InputError, match=message):
        dl.sweep(dl.Classify(data="digits"), grid)
    assert not list(tmp_path.iterdir())
