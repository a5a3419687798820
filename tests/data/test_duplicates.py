"""The same picture under two names, and weights that have seen the validation images."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import cli, make_images
from PIL import Image

import dltoolkit as dl
from benchmarks.duplicates import audit, make_photos


def test_copies_in_given_splits_are_warned_of_and_shown():
    root = make_images(Path("d"), {"train/a": 4, "train/b": 4, "val/a": 2, "test/b": 2})
    shutil.copy("d/train/a/0.png", "d/val/a/same.png")
    Image.open("d/train/a/1.png").save("d/test/b/other format.bmp")
    with pytest.warns(UserWarning) as said:
        dl.Classify(data=root).plan()
    assert "2 exact copies in two splits" in str(said[0].message) and "val/a/same.png" in str(said[0].message)
    assert "1 exact copy with two labels" in str(said[1].message)
    report = dl.inspect_data(root)
    assert report.duplicates.to_numpy().tolist() == [
        ["train/a/1.png", "test/b/other format.bmp", "train", "test", True],
        ["train/a/0.png", "val/a/same.png", "train", "val", True],
    ]
    assert (
        "side by side" in report._repr_html_()
        and len(json.loads(cli("data", root, "--json").stdout)["duplicates"]) == 2
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_groups", [False, True])
def test_our_own_cuts_keep_copies_together_and_folds_still_cover_all(has_groups):
    make_images(Path("d"), {"a": 12, "b": 12})
    rows = [(f"d/{name}/{number}.png", name, f"{name}{number // 2}") for name in "ab" for number in range(12)]
    rows += [(shutil.copy(path, path.replace(".png", "c.png")), name, f"other {path}") for path, name, _ in rows]
    frame = pd.DataFrame(rows, columns=["file", "label", "patient"]).iloc[:, : 2 + has_groups]
    validated = []
    for options in [*({"split_seed": seed} for seed in range(4)), *({"folds": 3, "fold": fold} for fold in range(3))]:
        manifest = dl.Classify(data=frame, **options).plan().manifest
        train, val = manifest["train"], manifest["val"]
        assert not set(train["file_digests"]) & set(val["file_digests"]) and set(val["labels"]) == {0, 1}
        assert not set(train["groups"] or ()) & set(val["groups"] or ()) and len(train["ids"] + val["ids"]) == 48
        validated += val["ids"] if "folds" in options else []
    assert sorted(validated) == sorted(frame["file"])


def test_planted_copies_are_found_among_photos(tmp_path):
    found = audit(make_photos(tmp_path / "d", 300), planted=10)
    assert (found["exact"], found["near"], found["false"]) == (10, 10, 0)


@pytest.mark.parametrize("data", ["d", "digits"])
def test_a_start_from_another_fold_is_a_leak(data):
    make_images(Path("d"), {"a": 6, "b": 6})
    recipe = dl.Classify(data=data, folds=3, steps=1, model_args={"width": 4})
    first = dl.fit(recipe, out="first")
    with warnings.catch_warnings(action="error"):
        second = dl.fit(recipe.replace(init_from=first), out="second")
    with pytest.raises(dl.InputError, match=r"trained on ([\d,]+) of the \1 validation images"):
        dl.fit(recipe.replace(init_from=second, fold=1), out="third")
    if data == "d":  # the user's own splits are theirs to choose
        make_images(Path("other"), {"a": 3, "b": 3}, seed=1)
        with pytest.warns(UserWarning, match="trained on 8 of the 12 validation images"):
            chosen = recipe.replace(data="other", val_data="d", folds=None, init_from=second)
            assert len(dl.fit(chosen).config["warnings"]) == 2


def test_jpegs_are_copies_by_all_of_their_pixels_and_none_of_their_metadata():
    make_images(Path("d"), {"a": 2, "b": 2})
    stripes = np.tile(np.array([0, 255], np.uint8), (512, 256))
    Image.fromarray(stripes).save("d/a/upright.jpg")
    Image.fromarray(stripes).save("d/a/noted.jpg", comment="saved again")
    Image.fromarray(stripes.T.copy()).save("d/b/lying.jpg")
    assert dl.inspect_data("d").duplicates[["id", "other", "exact"]].to_numpy().tolist() == [
        ["a/noted.jpg", "a/upright.jpg", True]
    ]
