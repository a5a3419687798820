"""Each recipe's whole life on an accelerator: test_pretend.py runs these on the pretend one, test_gpu.py on a GPU."""

import functools
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY_UNET, everything, make_images, same_weights, stopped_at
from scenes import make_scenes, tiny_segmenter
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.training.trainer import Trainer
from dltoolkit.training.window import LogWindow

SHORT = {"steps": 6, "log_every": 6, "eval_every": 6, "max_val_steps": 1}
PIXELS = torch.arange(192, dtype=torch.uint8).view(3, 1, 8, 8)


class Accelerator:
    """`counting()` is a context whose `waits` list the moments when the host waited for `device`."""

    def __init__(self, device, counting):
        self.device = device
        self.counting = counting

    def fit_without_waits(self, recipe, out):
        """Fit, and check that the host never waits from the third step until the losses are read."""
        step, check_losses = Trainer._step, LogWindow.check_losses
        with self.counting() as tally, ExitStack() as patches:
            windows = []

            def stepping(trainer, *arguments):
                assert next(trainer.task.parameters()).device == self.device
                if trainer.progress.step == 2:
                    tally.waits.clear()
                step(trainer, *arguments)

            def checking(window):
                windows.append(list(tally.waits))
                check_losses(window)

            patches.enter_context(mock.patch.object(Trainer, "_step", stepping))
            patches.enter_context(mock.patch.object(LogWindow, "check_losses", checking))
            run = dl.fit(recipe, out=out)
        assert windows == [[]], f"waits: {sorted(set(windows[0]))}"
        return run

    def whole_life(self, name, recipe):
        """Train, stop and resume, load and evaluate."""
        run = self.fit_without_waits(recipe, name)
        if self.device.type == "cuda":
            recipe = recipe.replace(deterministic=True)
            run = dl.fit(recipe, out=f"{name}-deterministic")
        with pytest.MonkeyPatch.context() as patch:
            cut = recipe.replace(log_every=1)
            assert stopped_at(1, cut, f"{name}-cut", patch, devices="auto").status == "stopped"
        assert same_weights(everything(dl.fit(cut, out=f"{name}-cut", if_exists="resume")), everything(run))
        trained = dl.load(run)
        assert trained.device == self.device and trained.evaluate()["loss"] < float("inf")
        return trained


def classify(on):
    options = {"augment": "small", "flip": True, "cutmix": 1, "ema": 0.9, "max_grad_norm": 1, "micro_batch_size": 40}
    trained = on.whole_life("classify", dl.Classify(data="digits", class_weights="balanced", **options, **SHORT))
    assert len(trained.predict(PIXELS)) == len(trained.features(PIXELS)) == 3
    assert trained.report().scores["n"] and trained.export("model.safetensors").exists()
    assert len(dl.load([trained, trained.run]).predict(PIXELS, tta=True)) == len(trained.explain(PIXELS).maps) == 3


def photos(on):
    data = make_images(Path("photos"), {"a": 12, "b": 12}, size=(90, 70))
    for augment in ("imagenet", "xray"):
        recipe = dl.Classify(data=data, image_size=16, augment=augment, mixup=0.2, batch_size=4, **SHORT)
        assert len(on.whole_life(augment, recipe).predict(data)) == 24
    on.fit_without_waits(recipe.replace(augment="crop", transform=identity), "streamed")


def quick_ways(on):
    data = torch.randint(256, (60, 3, 24, 24), dtype=torch.uint8), torch.arange(60) % 2
    fast = dl.Classify(data=data, batch_size=8, **SHORT)
    assert on.whole_life("fastnet", fast).run.config["options"]["model"] == "fastnet"
    assert dl.fit(fast.replace(augment="trivial", steps=2), out="trivial").status == "finished"
    frozen = {"init_from": "fastnet", "freeze": "^(?!head)", "freeze_bn_stats": True, "augment": "none"}
    run = dl.fit(fast.replace(**frozen, head_first=True, steps=None, minutes=0.02), out="probe")
    assert run.config["options"]["steps"] == run.history()["step"].iloc[-1]


def identity(image):
    return image


def multi_label(on):
    data = torch.randint(256, (60, 1, 8, 8), dtype=torch.uint8), torch.randint(2, (60, 3))
    trained = on.whole_life("labels", dl.Classify(data=data, pos_weights="balanced", batch_size=8, **SHORT))
    assert len(trained.predict(PIXELS)) == 3 and trained.report().scores["n"]


def partial_loss(on):
    loss = functools.partial(torch.nn.functional.cross_entropy, weight=torch.arange(1.0, 11), reduction="none")
    on.whole_life("partial", dl.Classify(data="digits", loss=loss, **SHORT))


def exit_heads(on):
    shape = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 1}
    vit = dl.Classify(data="digits", model="vit_tiny_patch16_224", model_args=shape, image_size=8, pretrained=False)
    trained = on.whole_life("exits", dl.ExitHeads(backbone=on.fit_without_waits(vit.replace(**SHORT), "vit"), **SHORT))
    assert trained.evaluate("test", data="digits")["n"]
    assert len(trained.predict(PIXELS, confidence=0.1)) == len(trained.predict(PIXELS, exit="ensemble")) == 3


def diffusion(on):
    scored = {"score_samples": 8, "extractor": dl.fit(dl.Classify(data="digits", **SHORT), out="extractor")}
    recipe = dl.Diffusion(data="digits", conditional=True, flip=True, **TINY_UNET | {"preview_samples": 2}, **SHORT)
    trained = on.whole_life("diffusion", recipe.replace(**scored))
    assert trained.evaluate("test", data="digits")["n"]
    for sampler in ("ddpm", "ddim", "heun", "dpmpp_2m"):
        assert trained.sample(2, sampler=sampler, guidance=2).shape == (2, 1, 8, 8)


def latent_and_guide(on):
    coder = on.whole_life("coder", dl.Autoencoder(data="digits", width=8, batch_size=16, **SHORT))
    assert coder.decode(coder.encode(PIXELS)).shape == PIXELS.shape
    latent = on.whole_life(
        "latent", dl.Diffusion(data="digits", autoencoder=coder.run, flip=True, **TINY_UNET, **SHORT)
    )
    guide = on.whole_life("guide", dl.Guide(diffusion=latent.run, batch_size=16, **SHORT))
    assert guide.evaluate("test", data="digits")["n"] and latent.sample(2, guide=guide.run).shape == (2, 1, 8, 8)


def spiking(on):
    trained = on.whole_life("spiking", dl.SpikingDiffusion(data="digits", conditional=True, **TINY_UNET, **SHORT))
    assert trained.sample(2).shape == (2, 1, 8, 8)


def regress(on):
    data = torch.randint(256, (40, 1, 8, 8), dtype=torch.uint8), torch.randn(40, 2)
    options = {"augment": "affine", "shuffle_blocks": 4, "batch_size": 8}
    trained = on.whole_life("regress", dl.Regress(data=data, **options, **SHORT))
    assert len(trained.predict(PIXELS)) == 3 and trained.report().scores["n"]


def segment(on):
    data = make_scenes("scenes", size=(20, 24))
    features = dl.fit(dl.Diffusion(data=data / "images", image_size=8, **TINY_UNET, **SHORT), out="features")
    networks = {"own": {"model": tiny_segmenter, "image_size": 16}, "on-diffusion": {"backbone": features}}
    if on.device.type == "cuda":
        networks["u-net"] = {"pretrained": False}
    for name, network in networks.items():
        trained = on.whole_life(name, dl.Segment(data=data, batch_size=4, **network, **SHORT))
        assert len(trained.predict(PIXELS)) == 3 and trained.report().plot_worst()


class Point(dl.Target):
    names = ("point",)
    num_outputs = 2
    monitor = "distance"

    def loss(self, raw, truth):
        return (raw - truth).abs().sum(1)

    def mirror(self, values):
        return torch.stack([-values[:, 0], values[:, 1]], dim=1)

    def records(self, output, truth):
        return {"distance": (output - truth).norm(dim=1)}

    def score(self, records, weights):
        return {"distance": weights @ records["distance"] / weights.sum(1)}

    def show(self, image, truth, output):
        image.putpixel((0, 0), (255, 0, 0))


def own_target(on):
    generator = torch.Generator().manual_seed(0)
    images, points = (
        torch.randint(256, (40, 3, 8, 8), generator=generator).byte(),
        torch.randn(40, 2, generator=generator),
    )
    trained = on.whole_life(
        "point", dl.Supervised(data=(images, points), target=Point, flip=True, batch_size=4, **SHORT)
    )
    assert len(trained.predict(images, tta=True)) == 40 and trained.report().scores["distance"] > 0


def custom(on):
    on.whole_life("custom", dl.Custom(task=Plain, data=points(40), val_data=points(8), batch_size=4, **SHORT))


def own_loop(on):
    def loop():
        job = dl.current_job()
        model, meter = torch.nn.Linear(2, 1).to(job.device), dl.metrics.AverageMeter()
        with on.counting() as tally:
            for step in range(5):
                losses = model(torch.ones(3, 2, device=job.device))[:, 0] * 0 + step
                meter.update(losses)
                job.log(step, loss=losses.mean(), each=losses, meter=meter, image=losses.view(1, 1, 3))
                if step == 0:  # which was a tick
                    tally.waits.clear()
        return job.device.type, len(tally.waits)

    with mock.patch("dltoolkit.loops.launched._TICK_SECONDS", 1000):
        run = dl.fit(loop, out="loop")
    assert run.result == (on.device.type, 0) and len(list(run.path.glob("samples/*.png"))) == 5
    assert run.history().iloc[-1][["train/loss", "train/each", "train/meter"]].tolist() == [4, 4, 2]


LIVES = [
    classify,
    photos,
    quick_ways,
    multi_label,
    partial_loss,
    exit_heads,
    diffusion,
    latent_and_guide,
    spiking,
    regress,
    segment,
    own_target,
    custom,
    own_loop,
]
