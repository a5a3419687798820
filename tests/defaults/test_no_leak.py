"""Our own cuts never leak, and our own predictions are never taken for labels."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from helpers import TINY_UNET, make_images
from PIL import Image
from scenes import make_scenes, save, scene, tiny_segmenter
from tiny import net
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

import dltoolkit as dl


def sides(recipe, owner):
    """The owners of the training samples, and those of the validation samples."""
    manifest = recipe.plan().manifest
    return [{owner(name) for name in manifest[split]["ids"]} for split in ("train", "val")]


def is_apart(recipe, owner):
    train, val = sides(recipe, owner)
    return bool(train and val and not train & val)


def test_a_patient_is_one_group_however_the_name_is_spelt():
    make_images(Path(), {"images": 40})
    spellings = ["Case {}", "case\xa0{}", "CASE_{:03}", " case-{} "]
    table = pd.DataFrame({"image": [f"images/{number}.png" for number in range(40)], "label": ["a", "b"] * 20})
    table["patient"] = [spellings[number % 4].format(number // 4) for number in range(40)]
    for fold in range(3):
        assert is_apart(dl.Classify(data=table, folds=3, fold=fold), lambda name: int(Path(name).stem) // 4)


class Listed(Dataset):
    def __init__(self, paths):
        self.table = pd.DataFrame({"file": paths})

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        path = self.table["file"][index]
        return Image.open(path), int("/b/" in path)


def test_a_dataset_s_paths_and_keys_give_the_groups():
    paths = [f"photos/{'ab'[number // 24]}/patient{number // 4}/{number % 4}.png" for number in range(48)]
    for number, path in enumerate(paths):
        save(scene(number)[0], path)
    items = [{"image": torch.rand(3, 8, 8), "label": number // 24, "patient_id": number // 4} for number in range(48)]
    for data in (ImageFolder("photos"), Listed(paths), ConcatDataset([Listed(paths), Listed(paths)]), items):
        assert is_apart(dl.Classify(data=data, model=net), lambda name: int(name) % 48 // 4)


@pytest.mark.parametrize("differs", ["PatientID", "StudyInstanceUID", None])
def test_dicom_headers_give_the_groups(differs):
    for number in range(32):
        scan = pydicom.Dataset()
        scan.file_meta = pydicom.dataset.FileMetaDataset()
        scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, f"1.2.{number}"
        scan.PatientID, scan.StudyInstanceUID = ["ANON", "anonymous"][number // 16], "1.3"
        if differs:
            setattr(scan, differs, f"1.{number // 4}")
        scan.set_pixel_data(np.full((8, 8), number, np.uint8), "MONOCHROME2", 8)
        (file := Path("scans", "ab"[number // 16], f"{number}.dcm")).parent.mkdir(parents=True, exist_ok=True)
        scan.save_as(file, enforce_file_format=True)
    for kind in (dl.Classify, dl.Autoencoder):
        assert is_apart(kind(data="scans"), lambda name: int(Path(name).stem) // (4 if differs else 1))


@pytest.mark.parametrize(
    "name",
    [
        "scene{0}_{1}_{2}",
        "slide{0}_x{1}_y{2}_class0",
        "vol{0}_slice{1}{2}",
        "sub-0{0}_run{1}{2}",
        "im{0}_jpg.rf.{1:04}{2:04}",
    ],
)
def test_parts_of_one_scene_stay_on_one_side(name):
    owners = {}
    for number, (whole, top, left) in enumerate(np.ndindex(6, 2, 2)):
        owners[stem := name.format(whole, 16 * top, 16 * left)] = whole
        pixels, mask = scene(number)
        for folder, image in [(f"tiles/{'ab'[top]}", pixels), ("scenes/images", pixels), ("scenes/masks", mask)]:
            save(image, f"{folder}/{stem}.png")
    for recipe in (dl.Classify(data="tiles"), dl.Segment(data="scenes", model=tiny_segmenter)):
        assert is_apart(recipe, lambda path: owners[Path(path).stem])
        assert not is_apart(recipe.replace(group_column="none"), lambda path: owners[Path(path).stem])


@pytest.mark.parametrize("name", ["{kind}_{a}_{b}", "IMG_202{a}_{c:04}", "{kind}_frame{c}", "{kind}_leaf_crop_{c}"])
def test_names_that_only_look_like_parts_give_no_groups(name):
    for number, (kind, a, b) in enumerate(np.ndindex(2, 3, 3)):
        save(scene(number)[0], f"photos/{'xy'[kind]}/{name.format(kind='xy'[kind], a=a, b=b, c=number**2)}.png")
    assert dl.Classify(data="photos").plan().manifest["train"]["groups"] is None


def test_repeated_samples_stay_on_one_side_and_overlapping_subsets_are_refused():
    images = torch.arange(40, dtype=torch.uint8).view(40, 1, 1, 1).expand(-1, 3, 8, 8)
    whole = TensorDataset(images, torch.arange(40) % 2)
    tripled = [*range(40)] * 3
    for data in (Subset(whole, tripled), ConcatDataset([whole] * 3), tuple(each[tripled] for each in whole.tensors)):
        assert is_apart(dl.Classify(data=data, model=net), lambda name: int(name) % 40)
    folder = make_images(Path("photos"), {"a": 20, "b": 20})
    for first, second in [(whole, whole), (ImageFolder(folder), ImageFolder(folder))]:
        recipe = dl.Classify(data=Subset(first, range(30)), val_data=Subset(second, range(28, 40)), model=net)
        with pytest.raises(dl.InputError, match="data and val_data share 2 samples"):
            dl.fit(recipe)
        assert dl.check(recipe.replace(val_data=Subset(second, range(30, 40))))["val/n"] == 10


@pytest.mark.slow
def test_random_split_holds_out_the_same_samples_in_every_process():
    def held_out():
        found = [None, None]
        torch.distributed.all_gather_object(
            found, (random_split(range(50), [40, 10])[1].indices, torch.rand(()).item())
        )
        return found

    (first, draw), (second, other_draw) = dl.launch(held_out, nproc=2, devices="cpu").wait().result
    assert first == second and draw != other_draw


def test_predictions_are_not_taken_for_labels():
    make_images(Path("set/train"), {"a": 6, "b": 6})
    make_images(Path("set"), {"test": 6}, seed=1)
    recipe = dl.Classify(data="set", model=net, steps=1)
    trained = dl.load(dl.fit(recipe))
    trained.predict("set/test", out="set/test.csv")
    trained.predict("set/train").to_csv("set/train.csv")
    assert recipe.plan().manifest == trained.plan.manifest
    with pytest.raises(dl.InputError, match="predictions"):
        trained.evaluate(data="set/test.csv")
    trained.predict(Path("set/test").absolute()).rename(columns=str.upper).to_csv("excel.csv", sep=";", decimal=",")
    with pytest.raises(dl.InputError, match="predictions"):
        trained.evaluate(data="excel.csv")
    assert trained.evaluate(data=pd.read_csv("set/test.csv")[["path", "label"]])["accuracy"] == 1


def test_true_labels_may_stand_beside_probabilities():
    make_images(Path(), {"images": 12})
    table = pd.DataFrame({"path": [f"images/{number}.png" for number in range(12)], "label": ["a", "b"] * 6})
    table = table.assign(prob_a=np.linspace(0, 1, 12), prob_b=np.linspace(1, 0, 12))
    assert dl.Classify(data=table, label_columns=["label"]).plan().facts["classes"] == ["a", "b"]


def test_a_regressor_s_and_a_segmenter_s_predictions_are_not_taken_for_labels():
    make_scenes("set"), make_scenes("new", range(20, 23), mask=None)
    pd.DataFrame({"path": [f"images/{number}.png" for number in range(12)], "age": range(12)}).to_csv(
        "set/train.csv", index=False
    )
    regress = dl.Regress(data="set", label_columns=["age"], model=net, steps=1)
    regressor = dl.load(dl.fit(regress))
    segmenter = dl.load(dl.fit(dl.Segment(data="set", model=tiny_segmenter, steps=1)))
    regressor.predict(Path("new").absolute(), out="set/test.csv")
    segmenter.predict("new/images", out="new/masks")
    assert "test" not in regress.plan().manifest
    regressor.predict(Path("new").absolute()).to_csv("saved.csv", index=False)
    for trained, data in [(regressor, "set/test.csv"), (regressor, "saved.csv"), (segmenter, "new")]:
        with pytest.raises(dl.InputError, match="predict"):
            trained.evaluate(data=data)


def test_starting_weights_never_have_trained_on_our_cut():
    folder = make_images(Path("photos"), {"a": 30, "b": 30})
    recipe = dl.Classify(data=folder, model=net, steps=1, val_fraction=0.3)
    first = dl.fit(recipe)
    with pytest.raises(dl.InputError, match=r"trained on \d+ of the 18 validation images.*split_seed"):
        dl.fit(recipe.replace(init_from=first, split_seed=1))
    with pytest.raises(dl.InputError, match="trained on"):
        dl.fit(recipe.replace(data=ImageFolder(folder), init_from=first, split_seed=1))
    learnt = set(dl.load(first).plan.manifest["train"]["ids"])
    wider = recipe.replace(val_fraction=0.4)
    assert learnt & sides(wider, str)[1] and not learnt & sides(wider.replace(init_from=first), str)[1]


@pytest.mark.parametrize("maker", ["guide", "conditional"])
def test_synthetic_images_whose_maker_trained_on_validation_are_refused(maker, monkeypatch):
    folder = make_images(Path("photos"), {"a": 10, "b": 10}, size=(8, 8))
    diffusion = dl.fit(dl.Diffusion(data=folder, steps=1, conditional=maker == "conditional", **TINY_UNET))
    guide = dl.fit(dl.Guide(diffusion=diffusion, data=folder, steps=1)) if maker == "guide" else None
    dl.load(diffusion).save_samples(4, "samples", class_folders=True, guide=guide)
    shutil.copytree("samples", "copied", ignore=shutil.ignore_patterns("000000*"))
    recipe = dl.Classify(data=folder, model=net, steps=1, extra_data="samples")
    assert dl.fit(recipe).status == "finished"
    for extra in ("copied", "samples"):
        with pytest.raises(dl.InputError, match=r"drawn by a model that trained on \d of the 2 validation"):
            dl.fit(recipe.replace(split_seed=1, extra_data=extra))
        monkeypatch.setenv("XDG_DATA_HOME", str(Path("another-user").absolute()))
