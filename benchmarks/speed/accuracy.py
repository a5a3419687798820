"""Time to an accuracy on Fashion-MNIST: the default job, and Lightning with its network, split and schedule."""

import functools
import math
import time
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

import dltoolkit as dl
from dltoolkit.classification.task import ClassifyTask
from dltoolkit.data.named import load_part
from dltoolkit.models.convnets import FastNet
from dltoolkit.training.optim import make_optimizer

from .epoch import SmallImages
from .timing import OURS, Settings, Workload
from .trainers import fit_lightning, lightning_module


def _ours(recipe: dl.Classify, target: float, settings: Settings) -> float:
    began = time.perf_counter()
    run = dl.launch(recipe, out=settings.scratch / "accuracy", devices=settings.device.type, if_exists="new")
    try:
        while True:
            is_over, history = run.status not in ("queued", "running"), run.history()
            if "val/accuracy" in history and history["val/accuracy"].max() >= target:
                return time.perf_counter() - began
            if is_over:
                return math.inf
            time.sleep(1)
    finally:
        run.stop()


def linear_share(step: int, total: int) -> float:
    """The share of the peak rate, as in dltoolkit's linear schedule."""
    rising = total // 10
    return (step + 1) / (rising + 1) if step < rising else (total - step) / (total - rising)


def _lightning(recipe: dl.Classify, target: float, settings: Settings, is_tuned: bool) -> float:
    from lightning.pytorch.callbacks import EarlyStopping

    plan, part, loaders = recipe.plan(), load_part("fashion-mnist", "train", settings.data_root), []
    for split in ("train", "val"):
        rows = [int(sample.rpartition("/")[2]) for sample in plan.manifest[split]["ids"]]
        dataset = SmallImages(
            part.images[rows], torch.tensor(part.labels)[rows], augments=split == "train", shifts=False
        )
        loaders.append(DataLoader(dataset, plan.recipe.batch_size, shuffle=split == "train"))
    torch.manual_seed(0)
    model = FastNet(10, 1, 28, **plan.recipe.model_args).to(
        settings.device, memory_format=torch.channels_last if is_tuned else torch.contiguous_format
    )
    groups = ClassifyTask(model, plan.facts["classes"]).parameter_groups()
    optimizer = make_optimizer(groups, plan.recipe.replace(optimizer_args={"fused": is_tuned}))
    total = plan.recipe.epochs * len(loaders[0])
    share = functools.partial(linear_share, total=total)
    schedule = {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, share), "interval": "step"}
    stop = EarlyStopping("accuracy", mode="max", patience=plan.recipe.epochs, stopping_threshold=target - 1e-6)
    module = lightning_module(model, {"optimizer": optimizer, "lr_scheduler": schedule})
    trainer = fit_lightning(
        module, *loaders, device=settings.device, is_tuned=is_tuned, max_epochs=plan.recipe.epochs, callbacks=[stop]
    )
    return trainer.seconds if trainer.callback_metrics["accuracy"] >= target - 1e-6 else math.inf


def workloads(settings: Settings) -> Iterator[Workload]:
    recipe = dl.Classify(data="fashion-mnist", data_root=settings.data_root, precision="fp32")
    given = recipe, 0.5 if settings.small else 0.925, settings
    entries = {
        OURS: functools.partial(_ours, *given),
        "Lightning": functools.partial(_lightning, *given, False),
        "Lightning, tuned": functools.partial(_lightning, *given, True),
    }
    yield Workload(f"Fashion-MNIST to {given[1]:.1%} on validation", "s", entries, rounds=1)
