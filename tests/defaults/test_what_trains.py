"""What trains is what the user gave."""

import contextlib
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import timm
import torch
from helpers import TINY_UNET, make_images, wait_until
from PIL import Image
from scenes import make_scenes, save, scene, tiny_segmenter
from tiny import line, net
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder

import dltoolkit as dl
from dltoolkit.data import ShardedBatchSampler, read_image
from dltoolkit.loops import stopping


class Lit(Dataset):
    """Dark or bright at random, with the label of that draw."""

    def __init__(self, kind=int):
        self.kind = kind

    def __len__(self):
        return 40

    def __getitem__(self, index):
        is_bright = bool(torch.rand(()) < 0.5)
        return torch.full((1, 8, 8), 255 * is_bright, dtype=torch.uint8), self.kind(is_bright)


@pytest.mark.parametrize(
    "recipe",
    [
        dl.Classify(data=Lit(), workers=0),
        dl.Regress(data=Lit(float), workers=0),
        dl.Diffusion(data=Lit(), conditional=True, workers=0, **TINY_UNET),
    ],
    ids=lambda recipe: recipe.name,
)
def test_a_label_is_that_of_the_very_draw(recipe):
    plan = recipe.plan()
    for epoch in range(3):
        for images, labels in plan.recipe.build_batches(plan, "train", training=True).epoch(epoch):
            assert torch.equal(images.flatten(1).mean(1) > 0, labels.flatten() == 1)


def test_a_target_transform_of_a_rare_class_is_seen_and_its_names_are_dropped():
    folder = make_images(Path("photos"), {"a": 40, "b": 1, "c": 40})
    data = ImageFolder(folder, target_transform=lambda label: 0 if label == 1 else label)
    plan = dl.Classify(data=data).plan()
    assert plan.facts["classes"] == ["0", "1", "2"] and set(plan.manifest["train"]["labels"]) == {0, 2}


@pytest.mark.parametrize("kind", [dl.Classify, dl.Regress, dl.Autoencoder])
def test_a_data_function_with_no_seed_is_refused(kind):
    images = torch.arange(60, dtype=torch.uint8).view(60, 1, 1, 1).expand(-1, 1, 8, 8)

    def shuffled(seed=None):
        return images[np.random.default_rng(seed).permutation(60)], torch.arange(60) % 2

    with pytest.raises(dl.InputError, match="each time it is called"):
        kind(data=shuffled).plan()
    assert kind(data=lambda: shuffled(0)).plan().manifest["val"]["ids"]


def test_a_data_function_whose_order_differs_in_another_process_is_refused(monkeypatch):
    def ordered():
        import os

        rows = range(40)[:: int(os.environ["DIRECTION"])]
        return Subset(TensorDataset(torch.ones(40, 1, 4, 4), torch.arange(40) % 2), list(rows))

    monkeypatch.setenv("DIRECTION", "1")
    run = dl.fit(dl.Classify(data=ordered, model=line, steps=1))
    monkeypatch.setenv("DIRECTION", "-1")
    with pytest.raises(dl.InputError, match="another order"):
        dl.load(run).evaluate()


class Aged(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(1, num_classes)

    def forward(self, image, age=None):
        return self.head(age[:, None])


PEOPLE = [
    {"image": torch.zeros(1, 4, 4), "age": number % 2 - 0.5, "name": "x", "label": number % 2} for number in range(40)
]


def collated(items):
    return default_collate([item | {"age": torch.tensor(item["age"])} for item in items])


@pytest.mark.parametrize(
    "data",
    [{"data": PEOPLE}, {"data": PEOPLE, "collate_fn": collated}, {"data": lambda: iter(PEOPLE), "val_data": PEOPLE}],
    ids=["dataset", "collate_fn", "stream"],
)
def test_further_keys_reach_the_model_by_name_in_training_and_prediction(data):
    run = dl.fit(dl.Classify(**data, model=Aged, steps=20, lr=0.3, micro_batch_size=2, batch_size=4))
    assert any("Not used" in note and "name" in note for note in run.config["notes"])
    trained = dl.load(run)
    assert trained.evaluate()["accuracy"] == 1 and list(trained.predict(PEOPLE[:5])["label"]) == list("01010")
    with pytest.raises(dl.InputError, match="age"):
        trained.predict(torch.zeros(1, 4, 4))
    with pytest.raises(dl.InputError, match="mixup"):
        dl.Classify(**data, model=Aged, mixup=0.2).plan()


def test_further_keys_reach_a_wrapped_model_and_one_that_takes_any():
    class Open(Aged):
        def forward(self, image, **others):
            return super().forward(image, **others)

    for model in (Open, lambda num_classes: nn.DataParallel(Aged(num_classes))):
        assert dl.Classify(data=PEOPLE, model=model).plan().facts["extra_inputs"] == ["age"]


def test_parts_that_number_different_classes_are_not_joined():
    parts = [ImageFolder(make_images(Path(names), dict.fromkeys(names, 4))) for names in ("ab", "bc")]
    with pytest.raises(dl.InputError, match="different classes"):
        dl.Classify(data=ConcatDataset(parts)).plan()


class Wrapped(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        overlay = {"mean": (0.1, 0.2, 0.3)}
        self.body = timm.create_model("test_resnet", features_only=True, pretrained_cfg_overlay=overlay)
        self.head = tiny_segmenter(num_classes)

    def forward(self, images):
        return self.head(images)


def test_a_network_inside_a_model_of_one_s_own_keeps_its_normalisation():
    for recipe in (
        dl.Classify(data=make_images(Path("photos"), {"a": 4, "b": 4}), model=Wrapped),
        dl.Segment(data=make_scenes("scenes"), model=Wrapped),
    ):
        assert list(recipe.plan().facts["preprocessing"]["mean"]) == [0.1, 0.2, 0.3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_moves_on_in_a_plain_loop_and_set_epoch_overrides_that(workers):
    def epoch(number):
        (fresh := ShardedBatchSampler(12, 4)).set_epoch(number)
        return list(fresh)

    sampler = ShardedBatchSampler(12, 4)
    loader = DataLoader(range(12), batch_sampler=sampler, num_workers=workers, collate_fn=list)
    assert [list(loader), next(iter(loader)), list(loader)] == [epoch(0), epoch(1)[0], epoch(2)]
    sampler.set_epoch(7, start=1)
    assert list(loader) == epoch(7)[1:] and len(loader) == 3 and list(loader) == epoch(8)
    for number in sampler.epochs(2):
        assert list(loader) == list(loader) == epoch(number)


def nested_state(crash_at):
    job, model, scale = dl.current_job(), nn.Linear(1, 1), nn.Parameter(torch.ones(()))
    optimizer, losses = torch.optim.Adam([*model.parameters(), scale], 0.1), []
    mean = torch.zeros(())
    state = {"model": model, "parts": {"optimizers": [optimizer], "scale": scale}, "losses": losses, "mean": mean}
    for step in range(job.restore(state=state), 8):
        if step == crash_at and not Path("crashed").exists():
            Path("crashed").touch()
            raise RuntimeError("a crash")
        loss = (scale * model(torch.rand(4, 1)) - 5).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(mean.lerp_(loss.detach(), 0.5).item())
        if step == 2:  # made in the loop, so it comes back as a copy that must hold the live parameters
            state["later"] = torch.optim.SGD(model.parameters(), 0.01)
        if "later" in state:
            state["later"].step()
        job.checkpoint(step)
    return losses


def test_what_a_dict_holds_is_restored_in_place():
    whole, broken = (dl.Function(function=nested_state, args={"crash_at": at}, checkpoint_every=1) for at in (-1, 5))
    with contextlib.suppress(RuntimeError):
        dl.fit(broken, out="run")
    resumed = dl.fit(broken, out="run", if_exists="resume")
    assert resumed.result == dl.fit(whole).result and dl.load(resumed, model=nn.Linear(1, 1)).step == 7


def test_a_stop_ends_a_loop_that_never_reaches_a_checkpoint(monkeypatch):
    def endless():
        job = dl.current_job()
        job.restore(model=nn.Linear(1, 1))
        dl.Run(job.folder).stop(wait=False)
        wait_until(lambda: time.sleep(0.01), timeout=20)

    monkeypatch.setattr(stopping, "_FIRST_CHECKPOINT_SECONDS", 0.3)
    assert dl.fit(endless).status == "stopped"


@pytest.mark.parametrize("kept", [0, 100, 512 + 5])
def test_an_archive_that_is_cut_short_anywhere_is_refused(kept):
    shutil.make_archive("photos", "tar", make_images(Path("photos"), {"a": 4, "b": 4, "c": 4}))
    with tarfile.open("photos.tar") as archive:
        end = archive.getmembers()[-2].offset + kept
    Path("cut.tar").write_bytes(Path("photos.tar").read_bytes()[:end])
    with pytest.raises(dl.InputError, match="cut short"):
        dl.inspect_data("cut.tar")


def test_a_partly_deleted_cache_is_mended():
    shutil.make_archive("photos", "zip", make_images(Path("photos"), {"a": 5, "b": 5, "c": 5}))
    recipe = dl.Classify(data="photos.zip", model=net, steps=1)
    run, manifest = dl.fit(recipe), recipe.plan().manifest
    unpacked = Path(manifest["train"]["source"]["folder"])
    shutil.rmtree(unpacked / "c")
    assert recipe.plan().manifest == manifest
    (unpacked / manifest["val"]["ids"][0]).unlink()
    assert dl.load(run).evaluate()["n"] == 3


@pytest.mark.parametrize("shape", [(5, 12, 12), (2, 12, 12, 3)])
def test_a_tiff_of_several_frames_is_refused_until_the_user_says_what_they_are(shape):
    folder = make_images(Path("scans"), {"a": 4, "b": 4})
    stack = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    tifffile.imwrite(file := folder / "a/stack.tif", stack, photometric="rgb" if len(shape) == 4 else "minisblack")
    with pytest.raises(dl.InputError, match=rf"stack\.tif.*{shape[0]} frames.*frames='first'"):
        dl.Classify(data=folder).plan()
    assert dl.Classify(data=folder, frames="first").plan().facts["classes"] == ["a", "b"]
    assert np.array_equal(read_image(file, frames="first")[0], np.atleast_3d(stack[0])[..., 0])


def test_a_thumbnail_is_no_frame_and_a_mask_may_not_be_a_stack():
    pixels, mask = scene(0)
    with tifffile.TiffWriter("slide.tif") as slide:
        slide.write(pixels)
        slide.write(pixels[::4, ::4])
    assert read_image("slide.tif").shape == (3, 32, 32)
    folder = make_scenes("scenes", mask="masks/{}.tif")
    Image.fromarray(mask).save(folder / "masks/0.tif", save_all=True, append_images=[Image.fromarray(mask)])
    with pytest.raises(dl.InputError, match="its mask has 2 slices, and it has 1"):
        dl.Segment(data=folder, model=tiny_segmenter).plan()


def coding(values, **options):
    shutil.rmtree("scenes", ignore_errors=True)
    folder = make_scenes(
        "scenes", coded=lambda mask: np.array(values, np.uint8)[mask + (mask == 0) * 3 * (np.arange(32) < 4)]
    )
    found = dl.Segment(data=folder, model=tiny_segmenter, **options).plan().facts["mask_coding"]
    return {code: number for code, number in zip(found["codes"], found["numbers"], strict=True) if code in values}


def test_class_names_do_not_shift_when_the_masks_lack_a_class():
    names = ["soil", "crop", "weed", "water"]
    for void in (None, 255):
        assert coding([0, 1, 3, 255], classes=names, ignore_value=void) == {0: 0, 1: 1, 3: 3, 255: 255}
    assert coding([0, 60, 120, 255], classes=names) == {0: 0, 60: 1, 120: 2, 255: 3}
    with pytest.raises(dl.InputError, match="If 255 is 'water'"):
        coding([0, 1, 2, 255], classes=names)
    assert coding([0, 1, 2, 255], classes=names, ignore_value="none")[255] == 3


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_few_stray_pixels_are_no_class(split):
    for name in ("train", "test"):
        make_scenes(
            f"scenes/{name}", range(12) if name == "train" else [20], coded=lambda mask: np.uint8(255) * (mask > 0)
        )
    file = next(Path("scenes", split, "masks").iterdir())
    (mask := np.array(Image.open(file)))[0, :3] = 1
    save(mask, file)
    plan = dl.Segment(data="scenes", model=tiny_segmenter).plan()
    assert plan.facts["classes"] == ["0", "255"] and any("3 stray pixels" in note for note in plan.notes)


@pytest.mark.parametrize(("side", "is_class"), [(1, False), (2, True)])
def test_a_speck_in_every_mask_is_no_class_but_a_small_object_is(side, is_class):
    def coded(mask):
        (values := np.uint8(mask > 0))[:side, :side] = 2
        return values

    plan = dl.Segment(data=make_scenes("scenes", coded=coded), model=tiny_segmenter).plan()
    assert ("2" in plan.facts["classes"]) == is_class


def test_a_class_in_two_spellings_is_refused_but_letters_keep_their_case():
    make_images(Path(), {"images": 12})
    table = pd.DataFrame({"path": [f"images/{number}.png" for number in range(12)]})
    for other in ("Cat", "cat."):
        with pytest.raises(dl.InputError, match="Spell them alike"):
            dl.Classify(data=table.assign(label=["cat", other, "dog"] * 4)).plan()
    assert dl.Classify(data=table.assign(label=list("Aab") * 4)).plan().facts["classes"] == list("Aab")


def test_layer_decay_that_finds_no_layers_is_refused():
    with pytest.raises(dl.InputError, match="finds no layers"):
        dl.Classify(data="digits", layer_decay=0.7).plan()


class Hungry(nn.Conv2d):
    def __init__(self, num_classes, pools=False):
        super().__init__(3, num_classes, 1)
        self.pools = pools

    def forward(self, images):
        assert len(images) <= 2, "out of memory"
        return super().forward(images).mean((2, 3)) if self.pools else super().forward(images)


def test_prediction_takes_no_more_at_once_than_training_did():
    photos, small = make_images(Path("photos"), {"a": 5, "b": 5}), {"model": Hungry, "steps": 1, "micro_batch_size": 2}
    assert len(dl.load(dl.fit(dl.Classify(data=photos, model_args={"pools": True}, **small))).predict(photos)) == 10
    segmenter = dl.load(dl.fit(dl.Segment(data=make_scenes("scenes"), image_size=16, **small)))
    assert segmenter.predict(scene(0)[0])["mask"][0].shape == (32, 32)
