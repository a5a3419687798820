"""Functions and scripts in processes of their own."""

import re
from pathlib import Path

import psutil
import pytest
import torch
from helpers import cli, job_processes, run_cells, same_weights, training, wait_until, weights
from jupyter_client.manager import start_new_kernel

import dltoolkit as dl
from dltoolkit.runs.status import read_status

pytestmark = pytest.mark.slow

LOOP = """
import pathlib, time, torch, dltoolkit as dl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

job = dl.current_job()
x = torch.linspace(-1, 1, 404).view(101, 4)
data = TensorDataset(x, (x[:, 0] > 0.3).long())

def Net():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))

def train(lr=0.01):
    model = nn.parallel.DistributedDataParallel(Net().to(job.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    sampler = dl.data.ShardedBatchSampler(len(data), 16)
    loader = DataLoader(data, batch_sampler=sampler)
    start = step = job.restore(model=model, optimizer=optimizer, sampler=sampler)
    for epoch in sampler.epochs(12):
        for inputs, targets in loader:
            losses = nn.functional.cross_entropy(model(inputs), targets, reduction="none")
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            step += 1
            job.log(step, loss=losses, rank=job.rank)
            if job.rank == 1:
                job.log(step, alone=step)
            job.checkpoint(step)
            while pathlib.Path(f"hold{step}").exists():
                time.sleep(0.05)
            time.sleep(0.1 * pathlib.Path("slowly").exists())
        meter = dl.metrics.AverageMeter()
        meter.update(torch.arange(10.0)[:3] if job.rank else torch.arange(10.0)[3:])
        job.log(step, "val", mean=meter, loss=abs(epoch - 7))
    return {"start": start, "noise": torch.rand(2)}
"""


def in_kernel(client, code):
    reply = client.execute_interactive(code, timeout=120)["content"]
    assert reply["status"] == "ok", reply


def test_a_loop_from_a_cell_outlives_its_kernel_and_a_kill_and_a_stop_and_ends_bit_identical(tmp_path):
    launch = "run = dl.launch(dl.Function(function=train, checkpoint_every=10), nproc=2, devices='cpu', out='{}'); run"
    Path("hold25").touch()
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        in_kernel(client, LOOP + launch.format("run"))
        manager.restart_kernel(now=True)
        in_kernel(client, LOOP + launch.format("run"))  # Run All, again
        run = dl.Run("run")
        _, ranks = training(run, 25)
        wait_until(lambda: run.history().get("train/alone", [0]).max() == 25)
        ranks[1].kill()
        wait_until(lambda: run.status == "failed" and not job_processes(run.path))
        assert "SIGKILL" in read_status(run.path).reason and read_status(run.path).attempt == 1
        Path("hold25").rename("slowly")
        in_kernel(client, "run.resume()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    wait_until(lambda: "Resuming from step 20" in run.log())
    assert run.stop().status == "stopped"
    stopped_at = read_status(run.path).step
    Path("slowly").unlink()
    whole = dl.launch(run_cells(LOOP)["train"], nproc=2, devices="cpu", out="whole").wait()
    run.resume().wait()

    assert same_weights(weights(run), weights(whole)) and torch.equal(run.result["noise"], whole.result["noise"])
    assert (whole.result["start"], run.result["start"]) == (0, stopped_at) and 20 < stopped_at < 84
    history = run.history()
    assert history["step"].tolist() == history["train/alone"].tolist() == list(range(1, 85))
    assert history["train/loss"].equals(whole.history()["train/loss"])
    assert set(history["train/rank"]) == {0.5} and set(history["val/mean"].dropna()) == {4.5}
    assert dl.load(run, model=run_cells(LOOP)["Net"]).step == 56
    assert not list(run.path.glob("logs/*.values"))


SCRIPT = """
import argparse, atexit, multiprocessing, os, pathlib, subprocess, sys, threading, time
import torch, torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter
from nets.small import make

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--logs")
    parser.add_argument("--nproc")
    args = parser.parse_args()
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(make())
    writer = SummaryWriter(args.logs) if dist.get_rank() == 0 else None
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(abs, [1])
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", f"{os.getcwd()}/left-behind"])
    if pathlib.Path("hold").exists() and writer:
        threading.Thread(target=time.sleep, args=[600]).start()
    step = 0
    while step < 10 or pathlib.Path("hold").exists():
        model(torch.ones(1, 2)).sum().backward()
        if writer:
            writer.add_scalar("Loss/train", 100 - step, step)
            if step % 5 == 4:
                writer.add_scalar("val_acc", step / 100, step // 5)
            writer.flush()
        step += 1
        time.sleep(0.05)
    dist.destroy_process_group()
    if writer:
        atexit.register(print, "done", args.nproc, pathlib.Path(__file__).name, make().weight.shape)
        atexit.register(time.sleep, 4)  # longer than a rank may outlive another
"""


def test_a_plain_ddp_script_shows_its_curves_live_stays_on_loopback_stops_and_runs_from_its_copy(beside, monkeypatch):
    beside("project/train.py", SCRIPT)
    beside("project/nets/small.py", "import torch\ndef make(): return torch.nn.Linear(2, 1)")
    Path("hold").touch()
    arguments = [
        "--nproc",
        2,
        "--devices",
        "cpu",
        "--out",
        "run",
        "project/train.py",
        "--logs",
        "{run}/tb",
        "--nproc=7",
    ]
    assert cli("run", "--detach", *arguments).stdout == "run\n"
    run = dl.Run("run")
    training(run, 20)
    assert run.history()["train/loss"].tolist()[:20] == list(range(100, 80, -1))
    connections = [each for process in job_processes(run.path) for each in process.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert run.stop(timeout=40).status == "stopped" and "start it again" in read_status(run.path).reason

    beside("project/nets/small.py", "raise SystemExit('edited')")
    assert "nets/small.py has changed" in cli("run", *arguments).stderr
    Path("hold").unlink()
    monkeypatch.chdir("project")
    Path("hold").touch()  # it goes on in the folder where it was launched
    with pytest.warns(UserWarning, match="small.py"):
        run.resume()
    assert "done 7 train.py torch.Size([1, 2])" in cli("watch", run.path).stdout
    history = run.history()
    assert run.status == "finished" and history["step"].tolist() == list(range(10))
    assert history["val/acc"].dropna().tolist() == pytest.approx([0.04, 0.09])
    assert read_status(run.path).monitor == "acc"
    commands = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    assert not any(f"{run.path.parent}/left-behind" in words for words in commands)


FRAMEWORKS = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

def summary(model, seen):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (model.weight.item(), seen))
    return everyone

def with_accelerate():
    from accelerate import Accelerator
    accelerator = Accelerator()
    model, seen = torch.nn.Linear(1, 1), []
    parts = model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(torch.arange(8.0)[:, None], 2)
    wrapped, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        accelerator.backward(wrapped(batch).square().mean())
        optimizer.step()
        seen += batch.flatten().tolist()
    everyone = summary(model, seen)
    accelerator.end_training()
    return everyone

def with_lightning():
    import lightning as L
    seen = []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            seen.extend(batch.flatten().tolist())
            self.log("train_loss", loss := self.model(batch).square().mean())
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Module()
    L.Trainer(max_epochs=1, log_every_n_steps=1).fit(module, DataLoader(torch.arange(8.0)[:, None], 2))
    return summary(module.model, seen)
"""


@pytest.mark.parametrize("name", ["with_accelerate", "with_lightning"])
def test_a_function_for_another_framework_runs_as_it_is(name):
    run = dl.launch(run_cells(FRAMEWORKS)[name], nproc=2, devices="cpu").wait()
    (first, its_samples), (second, other_samples) = run.result
    assert first == second and sorted(its_samples + other_samples) == list(range(8))
    if name == "with_lightning":
        assert run.history()["train/loss"].count() == 2


SWEPT = """
import torch.distributed as dist, dltoolkit as dl
from torch.distributed import init_process_group

def train(lr, seed=0):
    init_process_group("gloo")
    if lr > 1:
        return 1 / (lr - 2)
    dl.current_job().log(1, loss=(lr - 0.4) ** 2)
    dist.destroy_process_group()
"""


def test_a_sweep_varies_a_functions_arguments_and_shows_the_line_that_failed(beside):
    beside("swept.py", SWEPT)
    from swept import train

    sweep = dl.sweep(train, {"lr": [0.1, 0.5, 2]}, out="sweep", devices="cpu", max_jobs=2)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        board = sweep.wait().leaderboard()
    assert board["lr"].tolist() == [0.5, 0.1, 2] and board["mean"][0] == pytest.approx(0.01)
    with pytest.raises(dl.JobError, match=r"→ +8 +return 1 / \(lr - 2\)"):
        sweep.runs[2].wait()
    assert dl.sweep(train, {"lr": [0.5]}, out="sweep", devices="cpu").status != "running"


def test_a_process_that_leaves_its_loop_early_fails_the_run_and_hangs_nothing():
    code = """
import time, dltoolkit as dl
def train():
    job = dl.current_job()
    for step in range(job.restore(), 3 if job.rank else 10**9):
        job.checkpoint(step)
"""
    with pytest.raises(dl.JobError, match="equally often"):
        dl.launch(run_cells(code)["train"], nproc=2, devices="cpu").wait(timeout=100)


def test_a_script_that_exits_with_an_error_fails_with_its_last_words_and_ends_its_peer():
    Path("train.py").write_text(
        "import argparse, os, time, torch.distributed as dist\n"
        "store = next(dist.rendezvous('env://'))[0]\n"
        "time.sleep(600) if os.environ['RANK'] == '0' else argparse.ArgumentParser().parse_args()"
    )
    done = cli("run", "--nproc", 2, "--devices", "cpu", "--out", "run", "train.py", "--typo")
    assert done.returncode == 1 and re.search(r"(?s)sys.exit\(2\).*unrecognized arguments: --typo", done.stderr)
    wait_until(lambda: not job_processes("run"), timeout=10)


def with_plateau(is_pooled, is_wrapped):
    job = dl.current_job()
    net = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(net) if is_wrapped else net
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.01)
    for step in range(job.restore(model=net, optimizer=optimizer, scheduler=scheduler), 40):
        optimizer.zero_grad()
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
        meter = dl.metrics.AverageMeter()
        meter.update(torch.tensor([9.0 - min(step, 4 + job.rank)]))  # the rates differ for one step only
        scheduler.step((meter.across_ranks() if is_pooled else meter).compute())
        job.checkpoint(step)


@pytest.mark.parametrize(("is_pooled", "is_wrapped"), [(False, True), (True, True), (False, False)])
def test_copies_of_one_model_may_not_have_different_learning_rates(is_pooled, is_wrapped):
    recipe = dl.Function(function=with_plateau, args={"is_pooled": is_pooled, "is_wrapped": is_wrapped})
    run = dl.launch(recipe, nproc=2, devices="cpu")
    if is_wrapped and not is_pooled:
        with pytest.raises(dl.JobError, match=r"different learning rates in optimizer.*across_ranks"):
            run.wait(timeout=120)
    else:
        assert run.wait(timeout=120).status == "finished"
