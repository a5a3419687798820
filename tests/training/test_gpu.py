"""The GPU path. The slow tests also run it on the CPU, so that a machine with no GPU keeps these tests working."""

import gc

import pytest
import torch
from helpers import TINY_UNET, make_images, same_weights, weights
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.data import Batches

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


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


@pytest.mark.gpu
@ON_GPU[1]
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


def test_each_recipe_trains_and_is_loaded(device):
    def fit(kind, **options):
        run = dl.fit(kind(**{"data": "digits", "steps": 4, "max_val_steps": 1} | options), devices=device)
        assert torch.tensor(dl.load(run, device=device).evaluate()["loss"]).isfinite()
        return run

    shape = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 1}
    vit = fit(dl.Classify, model="vit_tiny_patch16_224", model_args=shape, image_size=8, pretrained=False)
    fit(dl.ExitHeads, backbone=vit)
    coder = fit(dl.Autoencoder, width=8)
    latent = fit(dl.Diffusion, autoencoder=coder, **TINY_UNET)
    guide = fit(dl.Guide, diffusion=latent)
    assert dl.load(latent, device=device).sample(2, guide=guide).shape == (2, 1, 8, 8)
    for kind in (dl.Diffusion, dl.SpikingDiffusion):
        assert dl.load(fit(kind, conditional=True, **TINY_UNET), device=device).sample(2).shape == (2, 1, 8, 8)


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
