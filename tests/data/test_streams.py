"""Data that can only be read from its start."""

import itertools
import json
import random
from pathlib import Path

import datasets
import pytest
import torch
import webdataset
from helpers import same_weights, stopped_at, weights
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset

import dltoolkit as dl
from dltoolkit.data import streams
from dltoolkit.evaluation.stored import report_html


def picture(number):
    return Image.new("RGB", (8, 8), (200 * (number % 2), number, 0))


def write_shards(folder, parts, label=lambda number: number % 2):
    for index, part in enumerate(parts):
        with webdataset.TarWriter(f"{folder}/{index}.tar") as shard:
            for number in part:
                shard.write({"__key__": f"{number}", "png": picture(number), "cls": label(number)})
    return [f"{folder}/{index}.tar" for index in range(len(parts))]


class Shuffled(IterableDataset):
    def __iter__(self):
        for number in random.sample(range(30), 30):
            yield torch.tensor([number / 30]) + torch.rand(1), number % 2


class Line(dl.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Dropout(0.2), nn.Linear(1, 1))

    def forward(self, batch):
        return (self.model(batch[0])[:, 0] - batch[1]) ** 2


def endless():
    while True:
        yield torch.rand(1), 1


@pytest.mark.parametrize(
    "options",
    [
        {"data": Shuffled(), "epochs": 3},
        {"data": Shuffled(), "epochs": 4, "max_steps_per_epoch": 3, "workers": 1},
        {"data": endless, "steps": 12},
    ],
)
def test_a_run_on_a_stream_resumes_exactly(options, monkeypatch):
    recipe = dl.Custom(task=Line, val_data=Shuffled(), batch_size=8, log_every=1, **options)
    whole = dl.fit(recipe, devices="cpu")
    stopped_at(5, recipe, "run", monkeypatch)
    run = dl.fit(recipe, out="run", devices="cpu", if_exists="resume")
    assert same_weights(weights(run), weights(whole)) and run.history()["step"].max() == 12
    assert set(run.history()["val/n"].dropna()) == {30}


def test_short_epochs_go_on_through_a_stream_rather_than_repeat_its_head():
    batches = streams.StreamBatches(range(10), batch_size=2, training=True)._at_most(2)
    seen = [batch[0].tolist() for epoch in range(3) for batch in batches.epoch(epoch)]
    assert list(itertools.chain(*seen)) == [*range(10), 0, 1]


def epochs_of(stream, count, workers=0, seed=3):
    def numbers(items):
        return torch.tensor([int(item["cls"]) for item in items])

    options = {"batch_size": 4, "length": count, "seed": seed, "workers": workers, "collate_fn": numbers}
    batches = streams.StreamBatches(stream, training=True, **options)
    return [torch.cat([batch[0] for batch in batches.epoch(epoch)]).tolist() for epoch in (0, 1, 1)]


def test_a_webdataset_is_shuffled_anew_in_each_epoch_and_alike_after_a_resume(tmp_path):
    shards = write_shards(tmp_path, [range(10), range(10, 20)], label=int)
    plain = webdataset.WebDataset(shards, shardshuffle=2).shuffle(20)
    fixed = webdataset.WebDataset(shards, shardshuffle=False).compose(webdataset.detshuffle(20))
    for stream in (plain, fixed):
        first, second, again = epochs_of(stream, 20)
        assert first != second == again and sorted(second) == list(range(20))


def test_a_split_that_was_cut_from_a_shuffled_stream_stays_apart():
    stream = datasets.Dataset.from_dict({"cls": range(60)}).to_iterable_dataset(6).shuffle(seed=0, buffer_size=10)
    held_out = {row["cls"] for row in stream.take(12)}
    assert set(epochs_of(stream.take(12), 12, seed=0)[0]) == held_out
    assert not held_out & set(itertools.chain(*epochs_of(stream.skip(12), 48)))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_share_a_stream_that_shuffles_as_it_goes_but_not_one_that_cannot_repeat():
    class ByParts(IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for part in range(0, 164, 41):
                yield from ({"cls": each} for each in random.sample(range(part, part + 41), 41)[worker.id :: 2])

    class Unseeded(IterableDataset):
        def __iter__(self):
            yield from ({"cls": each} for each in random.SystemRandom().sample(range(40), 40))

    assert sorted(epochs_of(ByParts(), 164, workers=2)[0]) == list(range(164))
    with pytest.raises(dl.InputError, match="cannot be divided"):
        epochs_of(Unseeded(), 40, workers=2)


def test_an_endless_validation_stream_is_evaluated_as_far_as_in_training():
    trained = dl.load(dl.fit(dl.Custom(task=Line, data=endless, val_data=endless, steps=2, max_val_steps=2)))
    assert trained.evaluate()["n"] == 128


def test_a_classifier_trains_on_shards_and_on_a_hugging_face_stream(tmp_path, capsys):
    shards = write_shards(tmp_path, [range(30), range(30, 44)])
    table = datasets.Dataset.from_dict(
        {"image": [picture(number) for number in range(44)], "label": [number % 2 for number in range(44)]},
        datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dark", "red"])}),
    )

    def recipes():
        undecoded = webdataset.WebDataset(shards, shardshuffle=2).shuffle(20)
        yield dl.Classify(data=undecoded, val_data=undecoded, epochs=10), "shards", "1"
        splits = {"train": table.to_iterable_dataset(2).shuffle(seed=0), "validation": table.to_iterable_dataset()}
        yield dl.Classify(data=datasets.IterableDatasetDict(splits), epochs=10), "hub", "red"

    for recipe, out, label in recipes():
        trained = dl.load(run := dl.fit(recipe, out=out, devices="cpu"))
        assert trained.evaluate()["accuracy"] == 1 and trained.predict(picture(1))["label"][0] == label
        assert run.predictions()["id"].tolist() == list(map(str, range(44))) and len(trained.report().worst()) <= 44
        assert len(run.predictions(trained.evaluate(data=recipe.val_data)["kept_as"])) == 44
        assert "Confusion" in report_html(run) and "44 streamed train" in capsys.readouterr().err
        assert dl.fit(recipe, out=out, devices="cpu") == run
    for recipe, out, _ in recipes():
        assert dl.fit(recipe, out=out, devices="cpu").status == "finished"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (dl.Custom, {"task": Line, "data": endless}, "over 100 items with no __len__"),
        (dl.Custom, {"task": Line, "data": endless()}, "read only once"),
        (dl.Custom, {"task": Line, "data": lambda: iter([])}, "is empty"),
        (dl.Custom, {"task": Line, "data": Shuffled(), "sampler": [1]}, "sampler needs data with an index"),
        (dl.Classify, {"data": Shuffled()}, "Give val_data"),
        (dl.Diffusion, {"data": Shuffled()}, "only Classify and Custom"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(kind, options, message, monkeypatch):
    monkeypatch.setattr(streams, "MOST_COUNTED", 100)
    with pytest.raises(dl.InputError, match=message):
        kind(**options).plan()


@pytest.mark.slow
def test_three_processes_and_their_workers_see_each_item_once_however_unevenly_a_stream_splits(tmp_path):
    write_shards(tmp_path, [range(40), range(40, 45)], label=int)
    script = dl.Script(path=Path(__file__).with_name("stream_script.py"), args=[tmp_path])
    dl.launch(script, nproc=3, devices="cpu").wait()
    found = json.loads(Path("found.json").read_text())
    assert len(found) == 9
    for name, seen in found.items():
        assert list(map(len, seen["val"])) == [11, 11, 11, 11, 1] and list(map(len, seen["train"])) == [
            11,
            11,
            11,
            6,
            6,
        ]
        assert sorted(itertools.chain(*seen["val"])) == sorted(itertools.chain(*seen["train"])) == list(range(45)), name
        assert seen["resumed"] in (None, seen["train"][2:]), name
    assert dl.Run("run").history()["val/n"].dropna().tolist() == [45, 45]
