"""One rank of test_ranks.py: RANK WORLD_SIZE FOLDER."""

import sys

import torch
import torch.distributed as dist
from tasks import Adversarial, HeadByHead, Plain, Watcher, Weighted, batches, network

import dltoolkit as dl
from dltoolkit.training.classification import Classification
from dltoolkit.training.scoring import evaluate


def trained(task, train, **options):
    watcher = Watcher()
    dl.Trainer(task, train, batches(7), observers=[watcher], optimizer="sgd", lr=0.05, **{"steps": 20} | options).fit()
    return {"weights": task.state_dict(), "rows": watcher.rows}


def main(rank, world_size, folder):
    store = dist.FileStore(f"{folder}/store", world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    results = {task.__name__: trained(task(), batches()) for task in (Plain, Weighted, HeadByHead, Adversarial)}
    results["fewer samples than ranks"] = trained(Weighted(), batches(5, batch_size=2))
    results["batch norm"] = trained(Plain(torch.nn.BatchNorm1d(8)), batches(24, batch_size=12))
    for count in (1, 7, 234):
        evaluation = evaluate(Classification(network(), "abc"), batches(count, 16, shuffle=False), torch.device("cpu"))
        results[count] = {"scores": evaluation.scores, "outputs": evaluation.outputs}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
