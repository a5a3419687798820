"""The cost of the loop itself: a tiny network, batches that are ready, and the loss logged."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.data import Batch, Batches

from .timing import OURS, Settings, Workload, seconds
from .trainers import Optim, adamw, plain, sgd, with_accelerate, with_ignite, with_lightning


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


class Classifying(dl.Task):
    def __init__(self) -> None:
        super().__init__()
        self.model = network()

    def forward(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")


def workloads(settings: Settings) -> Iterator[Workload]:
    steps, device = 20 if settings.small else 1000, settings.device
    inputs, classes = torch.randn(32 * steps, 784), torch.randint(10, (32 * steps,))
    ready = list(zip(inputs.to(device).split(32), classes.to(device).split(32), strict=True))

    def ours(optimizer: str) -> float:
        batches = Batches(inputs, classes, batch_size=32)
        trainer = dl.Trainer(
            Classifying(), batches, epochs=1, log_every=50, optimizer=optimizer, device=device, observers=[]
        )
        return 1e6 * seconds(trainer.fit) / steps

    def peer(train: Callable[..., float], is_tuned: bool, optim: Optim) -> float:
        batches = torch.utils.data.DataLoader(ready, None) if train is with_lightning else ready
        return 1e6 * train(network(), batches, device, is_tuned, optim) / steps

    for optimizer, optim in [("AdamW", adamw), ("SGD", sgd)]:
        entries = {
            OURS: functools.partial(ours, optimizer.lower()),
            f"bare loop, fused {optimizer}": functools.partial(peer, plain, True, optim),
            f"bare loop, usual {optimizer}": functools.partial(peer, plain, False, optim),
        }
        for name, train in [("Ignite", with_ignite), ("Accelerate", with_accelerate), ("Lightning", with_lightning)]:
            entries[name] = functools.partial(peer, train, False, optim)
            entries[f"{name}, tuned"] = functools.partial(peer, train, True, optim)
        yield Workload(f"Loop overhead: 784-128-10, batch 32, {optimizer}", "µs a step", entries, rounds=11)
