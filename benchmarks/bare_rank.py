"""The least that a rank can do: join the others, take one step, and say so in a file. Run by `launching.py`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main(folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=int(os.environ["RANK"]), world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(1, 8, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(32, 1, 8, 8)).sum().backward()
    optimizer.step()
    (folder / "stepped").touch()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
