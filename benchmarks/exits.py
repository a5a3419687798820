"""Time to give each head of a 12-block ViT one pass over the data: all at once, and head by head.

Only training is timed. The two schedules take turns, and the medians are printed.
"""

import argparse
import statistics
import time

import timm
import torch

import dltoolkit as dl
from dltoolkit.classification.exit_heads.task import ExitHeadsTask
from dltoolkit.data import Batches
from dltoolkit.models.exits import ViTWithExits

# The model's arguments, the batch size, and the steps in a pass.
WORKLOADS = {
    "width 64, 28 px": ({"img_size": 28, "patch_size": 7, "embed_dim": 64, "num_heads": 4}, 128, 10),
    "ViT-Tiny, 224 px": ({"img_size": 224}, 8, 2),
}


def seconds(arguments: dict[str, int], batch_size: int, steps: int, head_by_head: bool) -> float:
    model = ViTWithExits(timm.create_model("vit_tiny_patch16_224", depth=12, num_classes=10, **arguments))
    count, side = batch_size * steps, arguments["img_size"]
    batches = Batches(torch.randn(count, 3, side, side), torch.arange(count) % 10, batch_size=batch_size)
    task, epochs = ExitHeadsTask(model, "0123456789", head_by_head), 11 if head_by_head else 1
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = dl.Trainer(task, batches, epochs=epochs, log_every=steps, device=device, observers=[])
    began = time.perf_counter()
    trainer.fit()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for name, workload in WORKLOADS.items():
        rounds = [[seconds(*workload, head_by_head) for head_by_head in (False, True)] for _ in range(repeats)]
        together, in_turn = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: all at once {together:.2f} s, head by head {in_turn:.2f} s, ratio {in_turn / together:.2f}")


if __name__ == "__main__":
    main()
