"""Jobs that are submitted to a real Slurm."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from cluster import ask, slurm_cluster
from helpers import cli, make_images, run_page, same_weights, wait_until, weights
from tasks import Jittered, Plain, points

import dltoolkit as dl
from dltoolkit.runs import slurm
from dltoolkit.runs.devices import placement
from dltoolkit.runs.status import read_status


class Paced(Plain):
    """While a file is called "hold", steps are slow."""

    def forward(self, batch):
        if self.training and Path("hold").exists():
            time.sleep(0.75)
        return super().forward(batch)


def recipe():
    return dl.Custom(
        task=Paced, data=Jittered(), val_data=points(8), batch_size=8, steps=400, eval_every=200, workers=1
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return weights(dl.launch(recipe(), nproc=2, devices="cpu", out=tmp_path_factory.mktemp("unbroken") / "run").wait())


def job_of(run):
    return read_status(run.path).slurm["id"]


def training(run):
    wait_until(lambda: read_status(run.path).step or not read_status(run.path).is_live)
    assert run.status == "running", run.log()


def start_again_now(run):
    """Slurm holds a requeued job back for a while."""
    wait_until(lambda: ask("squeue", "-h", "-j", job_of(run), "-o", "%T") == "PENDING", timeout=200)
    assert run.status == "queued", run.log()
    step = torch.load(run.path / "checkpoints/last.pt")["step"]
    assert 0 < step == read_status(run.path).step < 200
    Path("hold").unlink()
    # Slurm refuses a start within the second in which it revoked the job's credential.
    ask("scontrol", "update", f"job={job_of(run)}", "StartTime=now+3")


@pytest.mark.slow
def test_at_its_time_limit_a_job_saves_is_requeued_and_ends_with_an_unbroken_run_s_weights(cluster, unbroken):
    Path("hold").touch()
    run = dl.launch(recipe(), nproc=2, out="a b%j'$x", slurm={"time": 3, "signal": "B:USR1@75"})
    training(run)
    assert run.status == "running" and read_status(run.path).devices_in_use == ["cpu", "cpu"]
    start_again_now(run)
    assert run.wait(timeout=200).status == "finished" and same_weights(weights(run), unbroken)
    assert "Restarts=1" in ask("scontrol", "show", "job", job_of(run)) and run.history()["step"].is_unique


@pytest.mark.slow
def test_a_job_on_two_machines_that_is_preempted_with_a_time_of_grace_goes_on_exactly(cluster, unbroken):
    Path("hold").touch()
    run = dl.launch(recipe(), nnodes=2, slurm={})
    training(run)
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=touch urgent")
    start_again_now(run)
    assert run.wait(timeout=200).status == "finished" and same_weights(weights(run), unbroken)
    wait_until(lambda: not ask("squeue", "-h"))
    assert Path("urgent").exists() and "Restarts=1" in ask("scontrol", "show", "job", job_of(run))


@pytest.mark.slow
def test_a_job_that_is_cancelled_as_it_runs_stays_cancelled(cluster):
    Path("hold").touch()
    training(run := dl.launch(recipe(), slurm={}))
    ask("scancel", job_of(run))
    wait_until(lambda: not ask("squeue", "-h"))
    assert run.wait(timeout=30).status == "stopped"


@pytest.mark.slow
def test_a_shell_from_srun_is_no_rank_but_a_program_is(cluster):
    Path("ask.py").write_text(
        "import os; from dltoolkit.runs.devices import outside_rank\n"
        "open('found', 'a').write(f'{bool(outside_rank())} ')"
    )
    for program, found in [(["bash"], "False "), ([sys.executable, "ask.py"], "True True ")]:
        ours, terminal = os.openpty()
        os.write(ours, f"{sys.executable} ask.py; exit\n".encode())
        command = ["srun-from-outside", "-N1", "-n2", "--pty", *program]
        subprocess.run(command, stdin=terminal, stdout=terminal, check=True, timeout=60)
        os.close(ours), os.close(terminal)
        assert Path("found").read_text() == found
        Path("found").unlink()


@pytest.mark.slow
def test_a_preempted_loop_on_two_machines_goes_on_from_where_it_was(cluster):
    def loop():
        job = dl.current_job()
        notes = {"sum": 0}
        start = job.restore(notes=notes)
        for step in itertools.count(start):
            notes["sum"] += step
            job.log(step, rank=job.rank)
            time.sleep(0.05)
            job.checkpoint(step)
            if start:
                return notes["sum"], step

    Path("hold").touch()
    run = dl.launch(loop, nnodes=2, slurm={})
    wait_until(lambda: read_status(run.path).step > 5)
    ask("scontrol", "requeue", job_of(run))
    start_again_now(run)
    total, step = run.wait(timeout=200).result
    assert total == sum(range(step + 1)) and run.history()["train/rank"].tolist() == [0.5] * (step + 1)


@pytest.mark.slow
def test_a_waiting_job_shows_slurm_s_reason_is_cancelled_by_stop_and_resumes_there_or_here(cluster):
    done = cli("train", "classify", "--data=digits", "--steps=3", "--out=run", "--slurm=partition=closed", "--detach")
    run = dl.Run("run")
    assert "Submitted Slurm job" in done.stderr and run.status == "queued"
    wait_until(lambda: "is pending (PartitionDown)" in read_status(run.path).reason)
    first = job_of(run)
    assert run.stop().status == "stopped" and ask("squeue", "-h", "-t", "all", "-j", first, "-o", "%T") == "CANCELLED"
    assert run.resume().status == "queued" and job_of(run) != first
    ask("scancel", job_of(run))
    assert run.wait(timeout=30).status == "stopped" and "CANCELLED" in read_status(run.path).reason
    assert cli("resume", "run", "--no-slurm").returncode == 0 and read_status(run.path).slurm is None


@pytest.mark.slow
def test_stop_saves_a_running_job_and_a_failure_has_its_reason(cluster):
    class Broken(Plain):
        def forward(self, batch):
            raise ValueError("a slip in the task")

    Path("hold").touch()
    run, broken = (dl.launch(each, slurm="") for each in (recipe(), recipe().replace(task=Broken)))
    training(run)
    assert run.stop().status == "stopped" and (run.path / "checkpoints/last.pt").exists()
    with pytest.raises(dl.JobError, match="a slip in the task"):
        broken.wait(timeout=100)
    wait_until(lambda: not ask("squeue", "-h"))
    assert ask("squeue", "-h", "-t", "all", "-j", job_of(broken), "-o", "%T") == "FAILED"


@pytest.mark.slow
def test_a_sweep_keeps_to_max_jobs_and_the_form_submits(cluster):
    short = recipe().replace(steps=3, workers=0)
    named = dl.sweep(short, {"lr": [0.1, 0.01]}, out="named", slurm={"job_name": "mine", "partition": "closed"})
    names = {read_status(run.path).slurm["name"] for run in named.runs}
    assert len(names) == 2 and all(name.startswith("mine") for name in names) and named.stop()
    sweep = dl.sweep(short, {"lr": [0.1, 0.01]}, max_jobs=1, slurm={"time": "10:00"})
    wait_until(lambda: "Dependency" in (read_status(sweep.runs[1].path).reason or ""))
    assert sweep.wait(timeout=200).status == "finished" and len(sweep.leaderboard()) == 2

    search = dl.tune(short, {"lr": (0.01, 0.1)}, trials=2, slurm={"time": "10:00"}).wait(timeout=200)
    assert [(run.status, bool(job_of(run))) for run in search.runs] == [("finished", True)] * 2

    form = dl.LaunchPanel(dl.Classify(data="digits"))
    form._devices.kind.value = "slurm"
    form._devices.slurm.value = "partition=closed"
    assert "slurm='partition=closed'" in form._python and form.launch().status == "queued"
    form._inner._stop.click()
    assert form.run.status == "stopped"
    form.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"slurm": {"partition": "nowhere"}}, "[Ii]nvalid partition"),
        ({"slurm": {"tiem": 5}}, "tiem"),
        ({"slurm": {}, "devices": "cuda"}, "gres"),
    ],
)
def test_what_slurm_would_refuse_leaves_no_folder(cluster, where, message):
    with pytest.raises(dl.InputError, match=message):
        dl.launch(recipe(), out="run", **where)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"slurm": {"nodes": 2}}, "Give nnodes"),
        ({"slurm": {"p": "gpu"}}, "long name"),
        ({"slurm": {"time": 1.5}}, "time cannot be 1.5"),
        ({"slurm": "gpu"}, "by name"),
        ({"slurm": {}, "devices": [0]}, "Slurm chooses the GPUs"),
        ({"slurm": {}, "devices": "cpu"}, "sbatch is not on the PATH"),
    ],
)
def test_wrong_options_are_named(where, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(dl.InputError, match=re.escape(message)):
        dl.launch(recipe(), **where)


@pytest.mark.parametrize(
    "asked", [{"gres": "tmp:1G,gpu:a100:4"}, {"gpus_per_node": "a100:3,v100:1"}, {"gpus": 8}, {"gpus_per_task": 4}]
)
def test_gpus_that_the_options_count_are_compared_with_nproc(asked, monkeypatch):
    monkeypatch.setattr(slurm, "_call", lambda *_: "")
    assert placement(None, "auto", nnodes=2, slurm=asked).nproc == 4
    with pytest.raises(dl.InputError, match="4 GPUs on each machine, and nproc=8"):
        placement(8, "auto", nnodes=2, slurm=asked)
    with pytest.warns(UserWarning, match="will be idle"):
        placement(2, "auto", nnodes=2, slurm=asked)


def test_gpus_are_asked_for_where_the_partition_has_them_and_the_kernel_s_own_job_is_left_behind(monkeypatch, tmp_path):
    listing = "printf 'cpu*|(null)\\ngpu|gpu:a100:4(S:0-1)\\n'"
    only_clusters = '[ -z "$SLURM_MEM_PER_NODE$CUDA_VISIBLE_DEVICES" ] && [ -n "$SLURM_CLUSTERS" ]'
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\n{only_clusters} && {listing}\n")
    (tmp_path / "sinfo").chmod(0o755)
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "CUDA_VISIBLE_DEVICES", "SLURM_CLUSTERS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert slurm.has_gpus({"partition": "gpu"}) and not slurm.has_gpus({})
    asked = slurm.request({"gres": "tmp:10G"}, nproc=4, nnodes=2, uses_gpus=True)
    assert (asked["gres"], asked["cpus-per-task"], asked["nodes"]) == ("tmp:10G,gpu:4", 16, 2)
    assert slurm.request({"gres": "gpu:a100:4"}, 4, 1, True)["gres"] == "gpu:a100:4"


@pytest.mark.slow
def test_the_how_to_page(cluster):
    make_images(Path("scans"), {"cancer": 20, "healthy": 20})
    page = run_page("how-to/cluster", {'"gpu"': '"main"', "=gpu": "=main"})
    for run in (page["run"], dl.Run("runs/second"), page["wide"]):
        assert run.status == "finished" and job_of(run)
