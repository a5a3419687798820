"""Time dltoolkit beside its peers, in turns. Prints each entry's median, its ratio to ours, and its range."""

import argparse
import math
import os
import platform
import tempfile
import time
from pathlib import Path

import torch

from dltoolkit.utils.files import write_json

from . import accuracy, bare_loops, diffusion, epoch, launch, loader, loop, scores
from .timing import Settings, as_text, measure

GROUPS = {
    "loop": loop.workloads,
    "epoch": epoch.on_fashion,
    "epoch-32": epoch.on_noise,
    "accuracy": accuracy.workloads,
    "loader": loader.workloads,
    "scores": scores.workloads,
    "diffusion": diffusion.workloads,
    "launch": launch.workloads,
    "resnet50": bare_loops.on_photos,
    "fastnet": bare_loops.to_accuracy,
}
FOR_A_GPU = ["resnet50", "fastnet", "epoch-32"]
USUAL = {"cpu": [name for name in GROUPS if name not in FOR_A_GPU], "cuda": [*FOR_A_GPU, "loop", "diffusion"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS)
    parser.add_argument("--device", choices=USUAL, default="cpu")
    parser.add_argument("--rounds", type=int, help="in place of each workload's own number")
    parser.add_argument("--minutes", type=float, default=math.inf, help="after these, begin no further round")
    parser.add_argument("--data-root", help="where Fashion-MNIST is, or may be downloaded to")
    parser.add_argument("--photos", help="class folders of JPEG files; by default, some are made")
    parser.add_argument("--small", action="store_true", help="do little work, to check that the benchmark runs")
    parser.add_argument("--json", type=Path, help="a file for the results")
    given = parser.parse_args()
    processor = torch.cuda.get_device_name() if given.device == "cuda" else platform.machine()
    about = {"device": processor, "threads": torch.get_num_threads(), "torch": torch.__version__}
    torch.backends.cudnn.benchmark = True  # for every entry, as in a launched job
    results = []
    deadline = time.monotonic() + 60 * given.minutes
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DLTOOLKIT_CACHE"] = f"{scratch}/cache"
        settings = Settings(torch.device(given.device), Path(scratch), given.data_root, given.photos, given.small)
        for group in given.only or USUAL[given.device]:
            for workload in GROUPS[group](settings):
                if time.monotonic() > deadline:
                    print(f"{workload.title}: left out for lack of time", flush=True)
                    continue
                results.append(measure(workload, given.rounds, deadline))
                print(as_text(results[-1]), flush=True)
                if given.json:
                    write_json(given.json, about | {"workloads": results})


if __name__ == "__main__":
    main()
