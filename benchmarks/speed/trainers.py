"""One pass over some batches of (inputs, classes), by each way of training. Each returns its seconds."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .timing import seconds

Pairs = Iterable[tuple[Tensor, Tensor]]
Optim = Callable[[nn.Module, bool], torch.optim.Optimizer]


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    """As in dltoolkit, biases and norms are spared from decay."""
    decayed = [each for each in model.parameters() if each.ndim > 1]
    spared = [each for each in model.parameters() if each.ndim <= 1]
    return [{"params": decayed}, {"params": spared, "weight_decay": 0}]


def adamw(model: nn.Module, is_tuned: bool, lr: float = 1e-3) -> torch.optim.Optimizer:
    """The AdamW that dltoolkit makes."""
    return torch.optim.AdamW(groups_of(model), lr=lr, weight_decay=0.05, fused=is_tuned or None)


def sgd(model: nn.Module, is_tuned: bool) -> torch.optim.Optimizer:
    """The SGD that dltoolkit makes."""
    return torch.optim.SGD(
        groups_of(model), lr=0.05, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=is_tuned or None
    )


def forget_gradients(optimizer: torch.optim.Optimizer, is_tuned: bool) -> None:
    """Tuned, it spares `zero_grad`'s checks, as dltoolkit does."""
    if not is_tuned:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def plain(model: nn.Module, batches: Pairs, device: torch.device, is_tuned: bool, optim: Optim = adamw) -> float:
    """On a GPU, the tuned loop leaves its losses there until the end."""
    optimizer, losses = optim(model.to(device), is_tuned), []
    waits = device.type == "cpu" or not is_tuned

    def train() -> None:
        for inputs, classes in batches:
            forget_gradients(optimizer, is_tuned)
            loss = functional.cross_entropy(model(inputs.to(device)), classes.to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item() if waits else loss.detach())

    return seconds(train)


def with_accelerate(
    model: nn.Module, batches: Pairs, device: torch.device, is_tuned: bool, optim: Optim = adamw
) -> float:
    from accelerate import Accelerator

    accelerator, losses = Accelerator(cpu=device.type == "cpu"), []
    model, optimizer = accelerator.prepare(model.to(device), optim(model, is_tuned))

    def train() -> None:
        for inputs, classes in batches:
            forget_gradients(optimizer, is_tuned)
            accelerator.backward(loss := functional.cross_entropy(model(inputs), classes))
            optimizer.step()
            losses.append(loss.item())

    return seconds(train)


def with_ignite(model: nn.Module, batches: Pairs, device: torch.device, is_tuned: bool, optim: Optim = adamw) -> float:
    from ignite.engine import Events, create_supervised_trainer

    engine = create_supervised_trainer(model.to(device), optim(model, is_tuned), functional.cross_entropy, device)
    losses = []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(engine.state.output))
    return seconds(lambda: engine.run(batches))


def lightning_module(model: nn.Module, optimizers: Any) -> Any:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            self.log("loss", loss := functional.cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
            self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self) -> Any:
            return optimizers

    return Classifier()


def fit_lightning(module: Any, *loaders: Pairs, device: torch.device, is_tuned: bool, **options: Any) -> Any:
    """The trainer, with the `seconds` that it took. The tuned one has no progress bar or summary."""
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        options |= {"enable_progress_bar": not is_tuned, "enable_model_summary": not is_tuned}
        options |= {"logger": CSVLogger(folder), "default_root_dir": folder, "benchmark": is_tuned}
        trainer = lightning.Trainer(accelerator=device.type, devices=1, **options)
        trainer.seconds = seconds(lambda: trainer.fit(module, *loaders))
    return trainer


def with_lightning(
    model: nn.Module, batches: Pairs, device: torch.device, is_tuned: bool, optim: Optim = adamw
) -> float:
    module = lightning_module(model, optim(model.to(device), is_tuned))
    options = {"max_epochs": 1, "enable_checkpointing": False}
    return fit_lightning(module, batches, device=device, is_tuned=is_tuned, **options).seconds
