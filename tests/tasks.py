"""Small tasks that between them use all of the Task interface."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.data import Batches
from dltoolkit.metrics import AverageMeter
from dltoolkit.utils.rng import uniform

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def points(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


def batches(count=23, batch_size=5, shuffle=True):
    return Batches(*points(count), batch_size=batch_size, shuffle=shuffle)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


class Weighted(dl.Task):
    """Class weights, and noise from each sample's seed."""

    def __init__(self, *middle):
        super().__init__()
        self.model = network(*middle)

    def forward(self, batch):
        x, y = batch
        scores = self.model(x + 0.1 * uniform(batch.seeds, 4, "noise").T)
        return dl.Result(functional.cross_entropy(scores, y, reduction="none"), CLASS_WEIGHTS.to(y.device)[y])


class Plain(Weighted):
    def forward(self, batch):
        return functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")


class HeadByHead(dl.Task):
    """Phases: epoch k trains head k on a frozen backbone."""

    def __init__(self):
        super().__init__()
        self.backbone = network().requires_grad_(False)
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, batch, head=-1):
        return functional.cross_entropy(self.heads[head](self.backbone(batch[0])), batch[1], reduction="none")

    def objectives(self):
        return [
            dl.Objective(
                f"loss{k}",
                lambda batch, k=k: self(batch, k),
                [{"params": head.parameters()}],
                lambda now, k=k: now.epoch == k,
            )
            for k, head in enumerate(self.heads)
        ]


class Adversarial(dl.Task):
    """Two optimisers, a term that starts late, a calibrated scale and previews, as in an autoencoder."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.coder, self.critic = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4)), nn.Linear(4, 1)
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, batch):
        copy = self.coder(batch[0])
        error = (copy - batch[0]).abs().mean(1)
        return dl.Result(error - 0.1 * (self.progress.step >= 4) * self.critic(copy)[:, 0], outputs={"error": error})

    def critic_loss(self, batch):
        return (1 - self.critic(batch[0])).relu() + (1 + self.critic(self.coder(batch[0]))).relu()

    def objectives(self):
        critic = dl.Objective(
            "critic", self.critic_loss, [{"params": self.critic.parameters()}], lambda now: now.step >= 4
        )
        return [dl.Objective("loss", self, [{"params": self.coder.parameters()}]), critic]

    def meters(self, training):
        return {"l1": (AverageMeter(), "error")}

    def calibrate(self, batches):
        power = AverageMeter()
        for batch in batches:
            power.update(self.coder[0](batch[0]) ** 2)
        self.scale.fill_(power.across_ranks().compute() ** -0.5)

    def previews(self):
        return {"weights": (self.coder[0].weight.sigmoid() * 255).byte()[None, None]}


class Watcher(dl.Observer):
    def __init__(self):
        self.rows = {}

    def logged(self, row):
        self.rows[row["step"]] = {name: value for name, value in row.items() if name != "time" and "speed" not in name}

    def evaluated(self, row, evaluation, best):
        self.logged(row)


class Jittered:
    """A Dataset that draws from all three global generators."""

    def __init__(self):
        self.x, self.y = points(60)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (random.random() + np.random.rand() + torch.rand(4)), self.y[index]


class RunningCentre(nn.Module):
    """A layer whose training output depends on a buffer that differs between ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.3)
        return x - self.centre
