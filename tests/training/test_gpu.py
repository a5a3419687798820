"""The GPU path. The slow tests also run it on the CPU, so that a machine with no GPU keeps these tests working."""

import gc
import math
import os
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import make_images, same_weights, wait_until, weights
from lives import LIVES, Accelerator
from papers import FULL_SIZE, full_size_plan
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.data import Batches
from dltoolkit.models.unet import zeroed
from dltoolkit.runs.status import read_status
from dltoolkit.utils.allocator import release_gpu_memory

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    """So that several tests share the GPU."""
    monkeypatch.setenv("DLTOOLKIT_SLOTS", str(tmp_path / "slots"))


def on_gpu(test):
    for mark in ON_GPU:
        test = mark(test)
    return test


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


def test_a_job_starts_after_the_caller_has_touched_the_device(device):
    torch.zeros(1, device=device)
    nproc = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    run = dl.launch(dl.Classify(data="digits", epochs=5), nproc=nproc, devices=device)
    assert dl.load(run, device=device).evaluate("test")["accuracy"] > 0.95


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns(device, precision):
    run = dl.fit(dl.Classify(data="digits", epochs=3, precision=precision, model_args={"width": 8}), devices=device)
    scaler = torch.load(run.path / "checkpoints/last.pt", weights_only=True)["updaters"]["loss"]["scaler"]
    assert run.history()["val/accuracy"].max() > 0.8 and bool(scaler) == (precision == "fp16")


def test_a_deterministic_resume_is_exact(device):
    options = {"scheduler": "constant", "warmup": 0, "deterministic": True, "augment": "shift", "eval_every": 15}
    whole = dl.fit(dl.Classify(data="digits", steps=30, **options), out="whole", devices=device)
    resumed = dl.fit(dl.Classify(data="digits", steps=15, **options), out="resumed", devices=device)
    assert same_weights(weights(resumed.resume(steps=30, devices=device).wait()), weights(whole))


@on_gpu
def test_a_loop_gets_its_gpu_as_local_rank_and_resumes_its_generator():
    def loop():
        job = dl.current_job()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(job.device))
        start = job.restore(model=model)
        if start == 0:
            job.checkpoint(0)
        job.log(1, draw=(draw := torch.rand((), device=job.device)))
        if start == 0:
            (job.folder / "draw").write_text(str(draw.item()))
            raise ValueError("once")
        return torch.cuda.device_count(), draw.item()

    run = dl.launch(loop, devices=[torch.cuda.device_count() - 1])
    with pytest.raises(dl.JobError, match="once"):
        run.wait()
    assert run.resume().wait().result == (1, float((run.path / "draw").read_text()))


@pytest.mark.parametrize("kept", ["as tensors", "as files"])
def test_batches_are_those_of_the_cpu(device, kept, tmp_path):
    arrays = torch.randint(256, (40, 3, 70, 70), dtype=torch.uint8), torch.arange(40) % 2
    data = arrays if kept == "as tensors" else make_images(tmp_path / "d", {"a": 20, "b": 20}, size=(90, 70))
    plan = dl.Classify(data=data, image_size=56, augment="crop", flip=True, batch_size=4).plan()
    batches = plan.recipe.build_batches(plan, "train", training=True)
    for there, here in zip(list(batches.epoch(device=device)), batches.epoch(), strict=True):
        assert there[0].device.type == device and torch.equal(there[1].cpu(), here[1])
        assert (there[0].cpu() - here[0]).abs().max() < 1.1 / 255 / 0.25


@contextmanager
def counting_waits():
    """CUDA's own account of where the host waits, as file and line."""
    tally = SimpleNamespace(waits=[])

    def note(message, category, filename, lineno, *rest):
        if "synchronizing CUDA operation" in str(message):
            ours = [frame for frame in traceback.extract_stack() if "/dltoolkit/" in frame.filename]
            tally.waits.append(ours[-1].line if ours else "")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield tally
        finally:
            torch.cuda.set_sync_debug_mode("default")


@on_gpu
def test_a_planted_wait_is_counted():
    there = torch.ones(3, device="cuda")
    with counting_waits() as tally:
        (there * 2).sum().item()
    assert len(tally.waits) == 1


@on_gpu
@pytest.mark.parametrize("life", LIVES)
def test_a_recipe_trains_with_no_wait_resumes_exactly_and_is_used(life):
    life(Accelerator(torch.device("cuda", 0), counting_waits))


@on_gpu
def test_a_run_moves_between_the_gpu_and_the_cpu():
    recipe = dl.Classify(data="digits", steps=60, precision="fp32", ema=0.9)
    run = dl.fit(recipe, devices="cuda")
    there, here = (dl.load(run, device=device).evaluate() for device in ("cuda", "cpu"))
    assert there["accuracy"] == here["accuracy"] and there["loss"] == pytest.approx(here["loss"], rel=1e-5)
    for steps, devices in [(65, "cpu"), (70, "cuda")]:
        assert run.resume(steps=steps, devices=devices).wait().history()["step"].iloc[-1] == steps


@on_gpu
@pytest.mark.parametrize("sampler", ["ddpm", "dpmpp_2m"])
def test_an_image_is_the_same_on_either_device_and_in_any_batch(sampler):
    run = dl.fit(dl.Diffusion(data="digits", conditional=True, steps=100, preview_samples=0), devices="cuda")
    draw = {"sampler": sampler, "sampling_steps": 20}
    here = dl.load(run, device="cpu").sample(16, **draw).int()
    for batch_size in (16, 3):
        there = dl.load(run, device="cuda").sample(16, batch_size=batch_size, **draw).int()
        assert (there - here).abs().max() <= 1
    for precision in ("tf32", "bf16"):
        there = dl.load(run, device="cuda").sample(16, sampling_precision=precision, **draw).int()
        assert 0 < (there - here).abs().float().mean() < 3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_loss_is_not_rounded_to_half_precision(device, precision):
    def blank(num_classes):
        return torch.nn.Sequential(torch.nn.Flatten(), zeroed(torch.nn.Linear(64, num_classes)))

    scores = dl.check(dl.Classify(data="digits", model=blank, precision=precision), device=device)
    assert scores["train/loss"] == pytest.approx(math.log(10))


@on_gpu
def test_a_second_job_waits_for_the_gpu():
    recipe = dl.Classify(data="digits", steps=10**6, log_every=10)
    first = dl.launch(recipe, devices=[0])
    wait_until(lambda: read_status(first.path).gpus)
    second = dl.launch(recipe.replace(steps=3), devices=[0])
    wait_until(lambda: second.status == "queued")
    assert first.stop().status == "stopped" and second.wait().status == "finished"


@on_gpu
def test_two_processes_over_nccl_train_as_one_does():
    """On one GPU too: NCCL lets two processes share it if it takes them for two machines."""
    options = {"data": "digits", "steps": 10, "optimizer": "sgd", "precision": "fp32", "sync_batchnorm": True}
    code = f"import dltoolkit as dl; dl.fit(dl.Classify(**{options}), out='two')"
    ranks = []
    for rank in map(str, range(2)):
        place = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": rank, "SLURM_LOCALID": rank, "NCCL_HOSTID": rank}
        network = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        ranks.append(subprocess.Popen([sys.executable, "-c", code], env=os.environ | place | network))
    try:
        alone = dl.fit(dl.Classify(**options))
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    torch.testing.assert_close(weights("two"), weights(alone), atol=1e-4, rtol=1e-3)


@on_gpu
@pytest.mark.xdist_group("one at a time")
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_paper_s_network_takes_a_step_at_full_size(name, monkeypatch, two_threads):
    release_gpu_memory()
    if torch.cuda.get_device_properties().total_memory < 70e9:
        pytest.skip("the published batches need a GPU of 80 GB")
    plan = full_size_plan(name, monkeypatch, steps=2, warmup=0)
    trainer = build_trainer(plan, torch.device("cuda"), [], validates=False)
    before = [weight.clone() for weight in trainer.task.parameters()]
    batch = next(trainer._train.epoch(device="cuda"))
    trainer._step(batch)
    assert batch.size == plan.recipe.batch_size and all(weight.isfinite().all() for weight in trainer.task.parameters())
    assert not all(map(torch.equal, before, trainer.task.parameters()))


def test_an_open_precision_is_picked_and_fit_gives_its_memory_back(device):
    run = dl.fit(dl.Classify(data="digits", steps=3, model_args={"width": 256}), devices=device)
    if device == "cpu":
        assert run.config["options"]["precision"] == "fp32"
    else:
        assert run.config["options"]["precision"] == ("bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16")
        held = torch.cuda.memory_reserved()
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == held


def test_running_out_of_memory_halves_the_micro_batch(device):
    class Greedy(Plain):
        def forward(self, batch):
            if batch.size > 4 and device == "cpu":
                raise torch.OutOfMemoryError
            if batch.size > 4:
                torch.empty(2**40, device=device)
            return super().forward(batch)

    run = dl.fit(dl.Custom(task=Greedy, data=points(16), batch_size=8, steps=2), devices=device)
    assert run.status == "finished" and run.config["options"]["micro_batch_size"] == 4


def test_small_tensors_move_to_the_device_once_and_large_ones_by_the_batch(monkeypatch):
    def moved(batches):
        sizes, move = [], torch.Tensor.to
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to", lambda self, *to: sizes.append(list(self.shape)) or move(self, *to))
            assert all(batch[0].is_meta for epoch in range(2) for batch in batches.epoch(epoch, device="meta"))
        return [size for size in sizes if len(size) == 2]

    assert moved(Batches(torch.ones(8, 3), batch_size=4)) == [[8, 3]]
    monkeypatch.setattr("dltoolkit.data.batches._RESIDENT_BYTES", 0)
    assert moved(Batches(torch.ones(8, 3), batch_size=4)) == [[4, 3]] * 4
