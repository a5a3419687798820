"""What a segmentation paper reports, from a run."""

import json

import numpy as np
import pytest
import torch
from clinic import fitted_folds
from PIL import Image
from scenes import make_scenes, scene, tiny_segmenter
from sklearn import metrics

import dltoolkit as dl
from dltoolkit.metrics import SegmentationMeter
from dltoolkit.metrics.segmentation import mask_scores


@pytest.fixture
def recipe():
    data = make_scenes("scenes", range(16), size=lambda number: (32 + number, 40))
    usual = {"model": tiny_segmenter, "classes": "ground,disc,box", "image_size": 32, "val_fraction": 0.25}
    return dl.Segment(data=data, **usual, steps=12, eval_every=4, lr=0.05)


def masks_of(run):
    ids = json.loads((run.path / "manifest.json").read_text())["val"]["ids"]
    true = [np.array(Image.open(f"scenes/{name.replace('images', 'masks')}")) for name in ids]
    return list(dl.load(run).predict([f"scenes/{name}" for name in ids])["mask"]), true


def disc_f1(predicted, true):
    return metrics.f1_score(true.ravel() == 1, predicted.ravel() == 1)


def test_one_class_s_dice_picks_the_checkpoint_and_own_metrics_get_each_image(recipe):
    own = {"f1": disc_f1, "own": SegmentationMeter(3)}
    run = dl.fit(recipe.replace(monitor="dice_disc", metrics=own), devices="cpu")
    history = run.history().dropna(subset="val/loss")
    best = history.loc[history["val/dice_disc"].idxmax()]
    predicted, true = masks_of(run)
    pooled = disc_f1(*(np.concatenate([mask.ravel() for mask in each]) for each in (predicted, true)))
    assert best["val/dice_disc"] == pytest.approx(pooled) and best["val/own_miou"] == pytest.approx(best["val/miou"])
    each_image = list(map(disc_f1, predicted, true))
    report = dl.load(run).report()
    assert report.per_image["dice_disc"].tolist() == pytest.approx(each_image)
    assert report.table.loc["disc", "image_dice"] == pytest.approx(np.mean(each_image)) == best["val/f1"]
    assert report.table.loc["(foreground)", "dice"] == pytest.approx(report.table["dice"][["disc", "box"]].mean())
    with pytest.raises(dl.InputError, match="dice_disc"):
        recipe.replace(monitor="dice_disk").plan()


def test_a_distance_can_be_monitored_and_tested(recipe):
    first, second = (dl.fit(recipe.replace(monitor="hd95", seed=seed), devices="cpu") for seed in (0, 1))
    assert dl.load(first).evaluate()["hd95"] == pytest.approx(first.history()["val/hd95"].min())
    assert list(dl.compare(first, second).test("hd95", bootstrap=20).index) == ["disc", "box", "(mean)"]
    assert list(dl.compare(first, second).test("dice_box", bootstrap=20).index) == ["box"]


def test_an_ensemble_takes_the_mean_probabilities_of_members_with_other_tiles(recipe):
    members = [dl.load(dl.fit(recipe.replace(image_size=size), devices="cpu")) for size in (24, 64)]
    pixels = scene(99, (64, 64))[0]
    mean = sum(member.model(member.preprocess(pixels)[None]).softmax(1) for member in members)
    assert np.array_equal(dl.load(members).predict(pixels)["mask"][0], mean[0].argmax(0))


def test_a_dataset_that_augments_is_read_again_in_every_epoch(recipe):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            mask = torch.from_numpy(scene(index)[1]).long()
            return {"image": torch.rand(3, 32, 32), "mask": mask.masked_fill(mask == 2, -100)}

    plan = dl.Segment(data=Noisy(), model=tiny_segmenter, augment="none", batch_size=7, workers=0).plan()
    batches = plan.recipe.build_batches(plan, "train", training=True)
    first, second = (next(batches.epoch(epoch)) for epoch in (0, 1))
    assert plan.facts["classes"] == ["0", "1"] and first[0].sum() != second[0].sum()


def test_a_study_is_reported_without_loading_a_model(recipe, tmp_path):
    study = fitted_folds(recipe.replace(steps=2), tmp_path / "study", folds=2)
    for file in study.path.rglob("*.pt"):
        file.unlink()
    assert study.report(bootstrap=0).per_image["hd95"].notna().sum() == 16


def test_a_class_s_name_does_not_take_the_place_of_a_mean(recipe):
    run = dl.fit(recipe.replace(classes="ground,macro,foreground", monitor="dice_macro"), devices="cpu")
    report = dl.load(run).report()
    assert run.history()["val/dice_macro"].max() == pytest.approx(report.table.loc["(mean)", "dice"])
    assert {"dice_macro", "dice_macro (class)"} <= set(report.per_image)
    with pytest.raises(dl.InputError, match="has no table"):
        report.by("site")


def test_members_that_read_a_mask_as_other_classes_are_not_scored_as_one(recipe):
    namings = {0: "a", 1: "b", 2: "b"}, {0: "a", 1: "b", 2: "a"}
    ensemble = dl.load([dl.fit(recipe.replace(classes=each, steps=1), devices="cpu") for each in namings])
    with pytest.raises(dl.InputError, match="as different classes"):
        ensemble.report()


def test_a_subclass_keeps_an_option_of_its_own_that_has_one_of_our_names(recipe):
    class Half(dl.Segment):
        name = "half"
        freeze: bool = False

    run = dl.fit(Half(data="scenes", model=tiny_segmenter, freeze=True, steps=1), devices="cpu")
    assert dl.load(run).evaluate()["n"] == 2


def test_a_draw_in_which_a_class_is_never_predicted_has_a_precision_of_0():
    counts = {
        "overlap": [[90, 7], [90, 0]],
        "true_pixels": [[90, 10], [90, 10]],
        "predicted_pixels": [[93, 7], [100, 0]],
    }
    scores = mask_scores({name: np.array(each) for name, each in counts.items()}, np.array([[1, 1], [0, 2]]), 0)
    assert scores["precision"][:, 1].tolist() == [1, 0] and scores["precision"][1, 2] == pytest.approx(0.45)
