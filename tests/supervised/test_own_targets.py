"""Targets of a user's own: a second kind, and what is said of a faulty one."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from scenes import save
from torchvision import ops

import dltoolkit as dl


class Box(dl.Target):
    """One box for each image, from a text file beside it."""

    names = ("box",)
    num_outputs = 4
    monitor = "iou"

    def read(self, row, image):
        return np.loadtxt(image.path.with_suffix(".txt")) / (image.width, image.height, image.width, image.height)

    def activate(self, raw):
        corner, size = raw.sigmoid().chunk(2, dim=1)
        return torch.cat([corner, corner + size * (1 - corner)], dim=1)

    def loss(self, raw, truth):
        return ops.generalized_box_iou_loss(self.activate(raw), truth)

    def records(self, output, truth):
        return {"iou": ops.box_iou(output, truth).diagonal()}

    def score(self, records, weights):
        return {"iou": weights @ records["iou"] / weights.sum(1)}

    def show(self, image, truth, output):
        ImageDraw.Draw(image).rectangle((truth * np.tile(image.size, 2)).tolist(), outline=(0, 255, 0))


@pytest.fixture
def recipe():
    for number in range(30):
        left, top = np.random.default_rng(number).integers(0, 8, 2)
        pixels = np.zeros((16, 20 + number, 3), np.uint8)
        pixels[top : top + 8, left : left + 12] = 255
        save(pixels, f"boxes/{number}.png")
        Path(f"boxes/{number}.txt").write_text(f"{left} {top} {left + 12} {top + 8}")
    return dl.Supervised(data="boxes", target=Box, model="convnet", image_size=16, steps=3, val_fraction=0.2)


def test_boxes_beside_their_images_are_learnt_drawn_and_scored(recipe):
    run = dl.launch(recipe, devices="cpu").wait()
    preview = max(run.path.glob("samples/predictions-*.png"))
    assert (np.asarray(Image.open(preview).convert("RGB")) == (0, 255, 0)).all(2).any()
    trained = dl.load(run)
    ids = json.loads((run.path / "manifest.json").read_text())["val"]["ids"]
    boxes = torch.tensor(trained.predict([f"boxes/{name}" for name in ids]).drop(columns="path").to_numpy())
    truths = [np.loadtxt(f"boxes/{name[:-4]}.txt") / np.tile(Image.open(f"boxes/{name}").size, 2) for name in ids]
    expected = ops.box_iou(boxes, torch.tensor(np.array(truths))).diagonal().mean()
    assert trained.report(bootstrap=20).table.loc["(mean)", "iou"] == pytest.approx(float(expected), abs=1e-5)


def test_a_truth_that_cannot_be_read_is_a_bad_file(recipe):
    Path("boxes/3.txt").unlink()
    Path("boxes/4.txt").write_text("1 2 three 4")
    assert sorted(Path(each).name for each in dl.inspect_data(recipe).problems["path"]) == ["3.png", "4.png"]
    with pytest.raises(dl.InputError, match="its truth cannot be read"):
        recipe.plan()
    assert sum(len(each["ids"]) for each in recipe.replace(skip_bad_files=True).plan().manifest.values()) == 28


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"augment": "crop"}, "would move the images, but not their true values"),
        ({"resize": "crop"}, "would move the images"),
        ({"flip": True}, "needs a method mirror"),
        ({"target": dict}, "should be a subclass of dl.Target"),
        ({"target": dl.Target}, "needs names"),
    ],
)
def test_what_would_make_the_truths_wrong_is_refused(recipe, changes, message):
    with pytest.raises(dl.InputError, match=message):
        recipe.replace(**changes).plan()


def test_a_missing_column_is_named(recipe):
    class Point(Box):
        columns = ("x", "why")

    pd.DataFrame({"path": [f"{number}.png" for number in range(30)], "x": 1, "y": 2}).to_csv("boxes/t.csv", index=False)
    with pytest.raises(dl.InputError, match="why"):
        recipe.replace(data="boxes/t.csv", target=Point).plan()


class Grade(dl.Target):
    names = ("grade",)
    columns = ("grade",)
    monitor = "mae"

    def read(self, row, image):
        return ["none", "mild", "severe"].index(row["grade"])

    def stratum(self, row):
        return self.read(row, None)

    def loss(self, raw, truth):
        return (raw - truth).abs()[:, 0]

    def records(self, output, truth):
        return {}

    def score(self, records, weights):
        return {"mae": weights @ np.abs(records["prediction"] - records["target"])[:, 0] / weights.sum(1)}


@pytest.fixture
def graded(recipe):
    rows = {
        "path": [f"{n}.png" for n in range(30)],
        "grade": ["none", "mild", "severe"] * 10,
        "patient": [*range(15)] * 2,
    }
    pd.DataFrame(rows).to_csv("boxes/grades.csv", index=False)
    return recipe.replace(data="boxes/grades.csv", target=Grade, group_column="patient")


def test_none_among_words_is_a_word_and_a_group_is_the_mean_of_its_images(graded):
    trained = dl.load(dl.fit(graded, devices="cpu"), checkpoint="last")
    rows = trained.run.predictions().groupby("group")[["prediction_grade", "target_grade"]].mean()
    assert sorted(rows["target_grade"]) == [0, 1, 2]
    assert trained.report().per_group().table.loc["grade", "mae"] == pytest.approx(
        rows.diff(axis=1).abs().mean().iloc[1]
    )
    with pytest.raises(dl.InputError, match=r"have the shape \[2\]"):
        trained.report(data=[(Image.new("RGB", (16, 16)), [1, 2])] * 4)
    pd.read_csv("boxes/grades.csv", keep_default_na=False).drop(columns="patient").to_csv(
        "boxes/later.csv", index=False
    )
    with pytest.warns(UserWarning, match="no column 'patient'|are training images"):
        assert "are training images" in repr(trained.report(data="boxes/later.csv"))


def test_an_empty_cell_is_a_bad_row_even_if_stratum_reads_it(graded):
    Path(graded.data).write_text(Path(graded.data).read_text().replace("4.png,mild", "4.png,", 1))
    assert [Path(each).name for each in dl.inspect_data(graded).problems["path"]] == ["4.png"]


@pytest.mark.parametrize(
    ("method", "slip", "message"),
    [
        ("loss", lambda self, raw, truth: (raw[:, 0] - truth).abs(), r"not \[3, 3\]"),
        ("records", lambda self, output, truth: {"gap": output[:, 0] - truth}, r"'gap' is \[3, 3\]"),
        ("records", lambda self, output, truth: {"gap": output.numpy()}, "should give tensors"),
        ("records", lambda self, output, truth: {"fold": output}, "'fold', which is a name that"),
        ("decode", lambda self, output: {"grade": output}, r"'grade' is \[3, 1\]"),
        ("read", lambda self, row, image: None, "read returned None"),
        ("read", lambda self, row, image: 1.7e9 + image.width, "float32 would lose"),
        ("read", lambda self, row, image: np.nan if image.width % 2 else 1, "value of NaN"),
    ],
)
def test_a_slip_in_a_target_is_named_before_the_launch(graded, method, slip, message):
    target = type("Slipped", (Grade,), {method: slip, "stratum": dl.Target.stratum})
    with pytest.raises(dl.InputError, match=message):
        graded.replace(target=target).plan()
