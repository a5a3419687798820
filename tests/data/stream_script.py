"""Run in three processes: which items each kind of stream gives to each process."""

import itertools
import json
import random
import sys
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import webdataset
from torch.utils.data import IterableDataset, get_worker_info

import dltoolkit as dl
from dltoolkit.data.streams import StreamBatches
from dltoolkit.utils.distributed import gather

SHARDS = [range(0, 3), range(3, 40), range(40, 45)]


class Unaware(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(45), 45))


class ByRank(IterableDataset):
    def __iter__(self):
        return iter(SHARDS[dist.get_rank()])


class ByWorker(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 45, info.num_workers) if info else range(45))


def rows(shards):
    yield from ({"cls": number} for shard in shards for number in shard)


def numbers(items):
    return torch.tensor([int(item["cls"] if isinstance(item, dict) else item) for item in items])


def seen(batches, *position):
    own = [[] if batch.is_filler else batch[0].tolist() for batch in batches.epoch(*position)]
    return [sorted(itertools.chain(*shares)) for shares in zip(*gather(own), strict=True)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    shards = sorted(map(str, Path(sys.argv[1]).glob("*.tar")))
    streams = {
        "unaware": Unaware(),
        "by rank": ByRank(),
        "by worker": ByWorker(),
        "hugging face": datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": SHARDS}),
        "webdataset": webdataset.WebDataset(shards[:2], shardshuffle=False),
    }
    found = {}
    for name, stream in streams.items():
        for workers in (0, 2) if name != "by rank" else (0,):
            options = {"batch_size": 11, "collate_fn": numbers, "workers": workers}
            train = StreamBatches(stream, training=True, length=45, **options)
            found[f"{name}, {workers}"] = {
                "val": seen(StreamBatches(stream, training=False, **options)),
                "train": seen(train, 1),
                "resumed": None if workers else seen(train, 1, 2),
            }
    images = webdataset.WebDataset(shards[:2], shardshuffle=False).decode("pil")
    dl.fit(dl.Classify(data=images, val_data=images, epochs=2, batch_size=11), out="run", devices="cpu")
    if dist.get_rank() == 0:
        Path("found.json").write_text(json.dumps(found))
    dist.destroy_process_group()
