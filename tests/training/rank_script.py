"""What each rank of test_ranks.py does."""

from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist
from tasks import Adversarial, HeadByHead, Jittered, Plain, RunningCentre, Watcher, Weighted, batches, network
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.utils.rnn import pad_sequence

import dltoolkit as dl
from dltoolkit.classification.task import ClassifyTask
from dltoolkit.data import DatasetBatches
from dltoolkit.training.evaluation import evaluate


def trained(task, train, val=7, **options):
    watcher = Watcher()
    dl.Trainer(
        task, train, val and batches(val), observers=[watcher], optimizer="sgd", lr=0.05, **{"steps": 20} | options
    ).fit()
    return {"weights": task.state_dict(), "rows": watcher.rows}


class Tokens(Plain):
    """Each process pads its share to a length of its own."""

    def forward(self, batch):
        return dl.Result(self.model(batch[0][..., None].expand(-1, -1, 4)).square().mean(2), weights=batch[0])


def mixed_up(world_size):
    model = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))  # noqa: E731
    recipe = dl.Classify(
        data="digits",
        model=model,
        mixup=0.4,
        cutmix=1,
        balance=True,
        focal_gamma=1,
        l2_to_w0={"weight": 0.1},
        class_weights=list(range(1, 11)),
        augment="shift",
        flip=True,
        batch_size=25,
    )
    plan = recipe.plan()
    torch.manual_seed(0)
    task, train = plan.recipe.build_task(plan, fresh=True), plan.recipe.build_batches(plan, "train", training=True)
    return trained(task, train, val=None, micro_batch_size=5 if world_size > 1 else None)


def count_exchanges():
    exchanges = []

    def hook(state, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(None, bucket)

    trainer = dl.Trainer(Plain(), batches(24, batch_size=12), observers=[], steps=4, micro_batch_size=1)
    trainer._updaters["loss"]._module.register_comm_hook(None, hook)
    trainer.fit()
    return len(exchanges)


def interrupted(folder, step):
    """Train two epochs of five steps and a bit, with a cut after the checkpoint of `step`."""

    class Cut(dl.Observer):
        def advanced(self):
            if task.progress.step == step + 1:
                raise InterruptedError

    for observers in [[Cut()], []] if step else [[]]:
        task = Weighted(torch.nn.Dropout(), RunningCentre())
        train = DatasetBatches(Jittered(), batch_size=12, shuffle=True, workers=len(observers))
        options = {"steps": 13, "checkpoint_every": 1, "micro_batch_size": 3, "ema": 0.9}
        with suppress(InterruptedError):
            dl.Trainer(task, train, batches(7), checkpoints=folder, observers=observers, **options).fit()
        dist.barrier()
    saved = torch.load(f"{folder}/last.pt")
    return {name: saved[name] for name in ("step", "model", "ema", "selection")}


def main(folder):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    results = {task.__name__: trained(task(), batches()) for task in (Plain, Weighted, HeadByHead, Adversarial)}
    results["fewer samples than ranks"] = trained(Weighted(), batches(5, batch_size=2))
    results["micro-batches"] = trained(
        Weighted(), batches(23, batch_size=7), micro_batch_size=2 if world_size > 1 else None
    )
    results["clipping and EMA"] = trained(Weighted(), batches(), max_grad_norm=0.1, ema=0.9, scheduler="OneCycleLR")
    padded = DatasetBatches(
        [torch.ones(1 + index % 7) for index in range(23)],
        batch_size=5,
        collate_fn=partial(pad_sequence, batch_first=True),
        workers=0,
    )
    results["padded"] = trained(Tokens(), padded, val=None)
    results["mixup"] = mixed_up(world_size)
    results["exchanges"] = count_exchanges() if world_size > 1 else None
    results["resumes"] = [interrupted(f"{folder}/{step}", step) for step in (None, 6, 8, 10)]
    results["batch norm"] = trained(Plain(torch.nn.BatchNorm1d(8)), batches(24, batch_size=12))
    for count in (1, 7, 234):
        evaluation = evaluate(ClassifyTask(network(), "abc"), batches(count, 16, shuffle=False), torch.device("cpu"))
        results[count] = {"scores": evaluation.scores, "outputs": evaluation.outputs}
    torch.save(results, f"{folder}/{rank}.pt")
