"""Queues, stalls, and who may resume."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import contents, wait_until
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.runs import detaching
from dltoolkit.runs.status import read_status


@pytest.mark.slow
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
    monkeypatch.setattr(detaching.os, "environ", given)
    assert detaching.job_environment(nproc=1).get("GOMP_SPINCOUNT") == spins
