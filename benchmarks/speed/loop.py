"""The cost of the loop itself: a tiny network, batches that are ready, and the loss logged."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.data import Batch, Batches

from .timing import OURS, Settings, Workload, seconds
from .trainers import plain, with_accelerate, with_ignite, with_lightning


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

    def ours() -> float:
        batches = Batches(inputs, classes, batch_size=32)
        trainer = dl.Trainer(Classifying(), batches, epochs=1, log_every=50, device=device, observers=[])
        return 1e6 * seconds(trainer.fit) / steps

    def peer(train: Callable[..., float], is_tuned: bool) -> float:
        return (
            1e6
            * train(
                network(),
                torch.utils.data.DataLoader(ready, None) if train is with_lightning else ready,
                device,
                is_tuned,
            )
            / steps
        )

    entries = {OURS: ours, "bare loop, fused AdamW": functools.partial(peer, plain, True)}
    entries["bare loop, usual AdamW"] = functools.partial(peer, plain, False)
    for name, train in [("Ignite", with_ignite), ("Accelerate", with_accelerate), ("Lightning", with_lightning)]:
        entries |= {name: functools.partial(peer, train, False), f"{name}, tuned": functools.partial(peer, train, True)}
    yield Workload("Loop overhead: 784-128-10, batch 32", "µs a step", entries, rounds=11)
