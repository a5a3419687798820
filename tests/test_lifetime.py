"""Queues, stalls, and who may resume."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import contents, wait_until
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.runs import launcher
from dltoolkit.runs.lock import Lock, is_locked
from dltoolkit.runs.slots import slot_file
from dltoolkit.runs.status import read_status


@pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that there are GPUs")
def test_jobs_wait_for_free_gpus_within_the_visible_ones(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("DLTOOLKIT_SLOTS", str(tmp_path / "slots"))
    assert slot_file("cuda:1").name == "gpu-7"
    recipe = dl.Classify(data="digits", steps=1)
    with Lock.take(slot_file("cuda:0")):
        with Lock.take(slot_file("cuda:1")):
            any_one, chosen, both = dl.launch(recipe), dl.launch(recipe, devices=[0]), dl.launch(recipe, nproc=2)
            for run in (any_one, chosen, both):
                assert "other jobs leave 0 free" in wait_until(lambda run=run: read_status(run.path).reason)
                assert run.status == "queued"
        assert wait_until(lambda: read_status(any_one.path).devices_in_use) == ["cuda:1"]
        assert (chosen.status, both.status) == ("queued", "queued")
        assert [run.stop(force=run is any_one).status for run in (chosen, both, any_one)] == ["stopped"] * 3
    wait_until(lambda: not is_locked(slot_file("cuda:1")), timeout=10)


def test_a_job_that_hangs_shows_as_stalled_with_its_stacks_and_recovers(capsys):
    class Hanging(Plain):
        def forward(self, batch):
            while self.progress.step == 3 and not Path("go").exists():
                time.sleep(0.05)
            return super().forward(batch)

    run = dl.launch(
        dl.Custom(task=Hanging, data=points(20), steps=5, stall_minutes=0.02), nproc=2, devices="cpu", out="runs/a"
    )
    wait_until(
        lambda: (
            len(re.findall(r'test_lifetime.py", line \d+ in forward', run.log())) == 2
            and "stalled at step 3" in repr(run)
        )
    )
    assert run.status == "running" and main(["ls"]) == 0 and "stalled" in capsys.readouterr().out
    Path("go").touch()
    assert run.wait().status == "finished" and read_status(run.path).reason is None


def test_of_several_resumes_at_once_only_one_starts(digits_run):
    shutil.copytree(digits_run, "run")

    def resume(_):
        try:
            return dl.Run("run").resume(epochs=9999).status
        except dl.InputError as error:
            return "refused" if "already running" in str(error) else error

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(resume, range(4))) == ["refused"] * 3 + ["running"]
    assert dl.Run("run").stop(force=True).status == "stopped" and read_status(Path("run")).attempt == 2


def test_a_resume_refuses_another_experiment_and_points_to_init_from(digits_run, capsys):
    run = dl.Run(shutil.copytree(digits_run, "run"))
    before = contents(run)
    with pytest.raises(dl.InputError, match=r"cannot change lr.*init_from"):
        run.resume(epochs=5, lr=0.5)
    assert main(["resume", "run", "--lr", "0.5"]) == 2 and "--init-from" in capsys.readouterr().err
    assert contents(run) == before
    edited = run.config | {"options": run.config["options"] | {"batch_size": 5}}
    (run.path / "config.json").write_text(json.dumps(edited))
    with pytest.raises(dl.InputError, match="cannot change batch_size"):
        run.resume(epochs=5)


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "30000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_a_job_s_threads_spin_briefly_unless_the_user_has_chosen(monkeypatch, given, spins):
    monkeypatch.setattr(launcher.os, "environ", given)
    assert launcher._environment(nproc=1).get("GOMP_SPINCOUNT") == spins
