"""What users bring from their own loops: dicts, collate functions, samplers, loaders, pipelines and observers."""

import albumentations
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from helpers import make_images, same_weights, stopped_at, weights
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import dltoolkit as dl
from dltoolkit.api.preparing import first_batch
from dltoolkit.data.own_sampler import OwnSampler

PIXELS = torch.randint(0, 255, (40, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(40) % 2
PAIRS = TensorDataset(PIXELS, LABELS)


def fit(recipe, out=None):
    return dl.fit(recipe, out=out, devices="cpu")


def epoch_of(recipe, split="train", epoch=0):
    plan = recipe.plan()
    return list(plan.recipe.build_batches(plan, split, training=split == "train").epoch(epoch))


class Keywords(dl.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def score(self, values, weight):
        return weight * self.model(values.mean(1, keepdim=True))[:, 0] ** 2

    def forward(self, batch):
        assert dict(batch.items()).keys() == {"values", "weight"} and "weight" in batch and batch.get("x") is None
        return self.score(**batch)


def padded(items):
    values = nn.utils.rnn.pad_sequence([item["values"] for item in items], batch_first=True)
    return {"values": values, "weight": torch.tensor([item["weight"] for item in items])}


def test_a_batch_of_dicts_is_a_dict_and_a_ready_loader_brings_its_collate_fn():
    items = [{"values": torch.ones(1 + number % 5), "weight": 0.5} for number in range(20)]
    loader = DataLoader(items, batch_size=6, shuffle=True, collate_fn=padded)
    recipe = dl.Custom(task=Keywords, data=loader, val_data=loader, epochs=1, micro_batch_size=4)
    assert (recipe.data, recipe.batch_size, recipe.collate_fn, recipe.sampler) == (items, 6, padded, None)
    assert dl.load(fit(recipe, "run")).evaluate(data=loader)["n"] == 20
    with pytest.raises(dl.InputError, match="batch_size is 6, not 5"):
        fit(
            dl.Custom(**dict(recipe) | {"data": DataLoader(items, 5, True, collate_fn=padded), "batch_size": None}),
            "run",
        )
    with pytest.raises(dl.InputError, match="another collate_fn"):
        recipe.replace(val_data=DataLoader(items))
    with pytest.raises(RuntimeError):
        fit(dl.Custom(task=Keywords, data=items), "ragged")
    with pytest.raises(dl.JobError, match="need a collate_fn"):
        dl.Run("ragged").wait()


def test_a_classifier_learns_the_same_from_dicts_as_from_pairs():
    dicts = [{"id": "x", "img": image, "target": label} for image, label in PAIRS]
    runs = [fit(dl.Classify(data=data, steps=3, workers=0)) for data in (dicts, list(PAIRS))]
    assert same_weights(*map(weights, runs))
    with pytest.raises(dl.InputError, match=r"'label', 'y'\. Exactly one of them should hold its label"):
        dl.Classify(data=[{"image": PIXELS[0], "label": 0, "y": 1}]).plan()


def test_a_classifiers_collate_fn_pads_images_of_different_sizes():
    def pad(items):
        items = sorted(items, key=lambda item: item[0].shape[2])  # the labels must follow
        width = items[-1][0].shape[2]
        images = [nn.functional.pad(image, (0, width - image.shape[2])) for image, _ in items]
        return {"pixel_values": torch.stack(images), "labels": [label for _, label in items]}

    def model(num_classes):
        return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(1, num_classes))

    items = [(torch.full((1, 4, 3 + number % 7), 3.0 * (number % 2)), number % 2) for number in range(60)]
    trained = dl.load(fit(dl.Classify(data=items, collate_fn=pad, model=model, lr=0.3, steps=30, workers=0)))
    assert trained.evaluate()["accuracy"] == 1
    assert trained.predict([image for image, _ in items[:3]])["label"].tolist() == ["0", "1", "0"]


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_samplers_own_draws_are_shared_among_any_number_of_processes(batch_size):
    given = WeightedRandomSampler([0, 1, 9] * 4, 23, generator=torch.Generator())
    if batch_size is None:
        given = torch.utils.data.BatchSampler(given, 7, drop_last=False)
    state = torch.get_rng_state()

    def lists(rank=0, size=1, epoch=1, start=0):
        sampler = OwnSampler(given, batch_size, 12)
        sampler.rank, sampler.world_size = rank, size
        return [share.indices.tolist() for share in sampler._shares(epoch, start)]

    whole = lists()
    assert sum(map(len, whole)) == 23 and all(index % 3 for batch in whole for index in batch)
    assert whole != lists(epoch=2) and whole[2:] == lists(start=2) and torch.equal(state, torch.get_rng_state())
    assert all(lists(rank, 3) == [batch[rank::3] for batch in whole] for rank in range(3))


def test_a_loaders_sampler_is_kept_never_reaches_validation_and_resumes_exactly(monkeypatch):
    loader = DataLoader(PAIRS, 8, sampler=WeightedRandomSampler(LABELS + 0.01, 40))
    recipe = dl.Classify(data=loader, epochs=3, val_fraction=0.3, log_every=1)
    held_out = {bytes(PIXELS[int(each)].numpy()) for each in recipe.plan().manifest["val"]["ids"]}
    rows = list(map(int, recipe.plan().manifest["train"]["ids"]))
    for epoch in range(3):
        drawn = [rows[index] for batch in epoch_of(recipe, epoch=epoch) for index in batch.indices]
        assert LABELS[drawn].float().mean() > 0.85 and not held_out & {bytes(PIXELS[each].numpy()) for each in drawn}
    stopped_at(5, recipe, "run", monkeypatch)
    assert same_weights(weights(dl.fit(recipe, out="run", if_exists="resume")), weights(fit(recipe)))


def test_loaders_over_subsets_are_those_splits_and_one_in_order_stays_so():
    train, val = (DataLoader(PAIRS, 4, sampler=SubsetRandomSampler(part)) for part in (range(30), range(30, 40)))
    assert "30 train, 10 val" in dl.Classify(data=train, val_data=val).plan().notes[0]
    batched = torch.utils.data.BatchSampler(SubsetRandomSampler(range(30, 40)), 4, False)
    for drawing in ({"sampler": np.arange(30, 40)}, {"sampler": torch.arange(30, 40)}, {"batch_sampler": batched}):
        recipe = dl.Classify(data=DataLoader(PAIRS, 4, sampler=np.arange(30)), val_data=DataLoader(PAIRS, **drawing))
        assert recipe.val_data.indices == list(range(30, 40)) and len(recipe.data) == 30
    few = dl.Custom(task=Keywords, data=DataLoader(list(PAIRS)[:5], 2))
    for recipe, steps in [(few.replace(data=PAIRS), 20), (few.replace(data=DataLoader(PAIRS, 10)), 4)]:
        batches = epoch_of(recipe)
        assert len(batches) == steps and torch.equal(torch.cat([batch[0] for batch in batches]), PIXELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": DistributedSampler(PAIRS, 2, 0)}, "for all processes together"),
        ({"sampler": [[0, 1]]}, "single indices"),
        ({"batch_sampler": [[0, 40]]}, "below the data's 40"),
        ({"sampler": [0], "balance": True}, "cannot also give balance"),
        ({"data": "digits", "sampler": [0]}, "sample_weights or balance"),
        ({"data": "digits", "collate_fn": list}, "items of a Dataset"),
        ({"collate_fn": list}, "collate_fn should give"),
        ({"mean": [0.5, 0.5]}, "one for each of three"),
        ({"val_data": (PIXELS / 255, LABELS)}, "but validation gets prepared tensors"),
        ({"data": (PIXELS.permute(0, 2, 3, 1) / 255, LABELS)}, "channels last"),
        ({"std": 58}, "less than or equal to 1"),
        ({"data": "digits", "mean": "0.1,0.2,0.3"}, "grey images"),
        ({"observers": print}, "dl.Observer objects"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(dl.InputError, match=message):
        fit(dl.Classify(**{"data": PAIRS} | options))


@pytest.mark.parametrize("ending", [[], [albumentations.Normalize()], [albumentations.Normalize(), ToTensorV2()]])
def test_an_albumentations_pipeline_is_a_transform(ending, tmp_path):
    photos = make_images(tmp_path / "photos", {"a": 6, "b": 6})
    fixed = albumentations.Compose([albumentations.CenterCrop(12, 12), *ending])
    random = albumentations.Compose([albumentations.RandomCrop(12, 12), albumentations.HorizontalFlip(), *ending])
    recipe = dl.Classify(data=photos, transform=random, val_transform=fixed, steps=2, workers=0)
    alone, in_workers, later = (
        epoch_of(recipe.replace(workers=workers), epoch=epoch)[0][0] for workers, epoch in [(0, 0), (1, 0), (0, 1)]
    )
    assert torch.equal(alone, in_workers) and not torch.equal(alone.sum(0), later.sum(0))
    trained = dl.load(fit(recipe))
    pixels = np.array(Image.open(photos / "a/0.png"))[2:14, 2:14] / 255
    mean, std = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) if ending else (0.5, 0.25)
    expected = trained.model(torch.tensor((pixels - mean) / std).permute(2, 0, 1)[None].float()).softmax(1)[0, 0]
    assert trained.predict(photos / "a/0.png")["prob_a"][0] == pytest.approx(expected.item(), abs=1e-5)


def test_mean_and_std_are_what_the_model_gets():
    mean, std = torch.tensor([0.1, 0.2, 0.3]), 0.5
    plan, batch = first_batch(dl.Classify(data=PAIRS, val_data=PAIRS, mean=mean, std=std))
    torch.testing.assert_close(batch[0], (PIXELS[batch.indices] / 255 - mean[:, None, None]) / std)
    assert plan.facts["preprocessing"]["std"] == (0.5, 0.5, 0.5)


def test_a_recipes_observer_watches_and_stops_its_run():
    class Enough(dl.Observer):
        evaluations = 0

        def evaluated(self, row, evaluation, best):
            self.evaluations += 1

        def wants_stop(self):
            return self.evaluations > 1

    run = fit(dl.Classify(data=PAIRS, epochs=500, observers=Enough))
    assert run.status == "finished" and 2 <= run.history()["val/loss"].count() < 500
