"""Masks and their layouts, as people save them."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scenes import COLOURS, assert_read, make_scenes, masks_of, planned, save, scene

import dltoolkit as dl
from dltoolkit.data.masks.coding import IGNORED, MaskCoding
from dltoolkit.data.masks.writing import mask_bytes
from dltoolkit.data.readers.mask_values import open_mask
from dltoolkit.segmentation.batches import random_patch


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).flatten().tolist())
    return image


def shrunk(mask):
    """As a PNG optimiser leaves it, with a palette in an order of its own."""
    order = np.random.default_rng(int(mask.argmax())).permutation(3)
    return paletted(order[mask], COLOURS[order.argsort()])


def black_on_nothing(mask):
    return np.dstack([np.zeros((*mask.shape, 3), np.uint8), (mask > 0) * np.uint8(255)])


COLOUR_NAMES = ["0", "#0000ff", "#ff0000"]
CODINGS = {
    "indexed": (lambda mask: mask, ["0", "1", "2"]),
    "from 1": (lambda mask: mask + 1, ["1", "2", "3"]),
    "indexed, as RGB": (lambda mask: np.dstack([mask] * 3), ["0", "1", "2"]),
    "16 bits": (lambda mask: mask.astype(np.uint16) * 500, ["0", "500", "1000"]),
    "palette": (lambda mask: paletted(mask, COLOURS), ["0", "1", "2"]),
    "reordered palettes": (shrunk, COLOUR_NAMES),
    "grey levels": (lambda mask: np.array([0, 128, 255], np.uint8)[mask], ["0", "128", "255"]),
    "colours": (lambda mask: COLOURS[mask], COLOUR_NAMES),
    "colours on nothing": (
        lambda mask: np.dstack([COLOURS[mask] | (mask == 0)[..., None], 255 * mask.clip(0, 1)]),
        COLOUR_NAMES,
    ),
    "0 and 255": (lambda mask: 255 * mask.clip(0, 1), ["0", "255"]),
    "one bit": (lambda mask: mask > 0, ["0", "255"]),
    "two greys in a palette": (lambda mask: paletted(mask == 0, [[255] * 3, [0] * 3]), ["0", "255"]),
    "black on nothing": (black_on_nothing, ["0", "255"]),
}


@pytest.mark.parametrize("coding", CODINGS)
def test_a_coding_gives_the_classes_and_is_written_back(coding):
    coded, classes = CODINGS[coding]
    plan = planned(make_scenes("d", coded=coded))
    assert plan.facts["classes"] == classes
    assert_read(plan, expected=lambda mask: mask.clip(0, len(classes) - 1))

    stored = MaskCoding(**plan.facts["mask_coding"])
    mask = stored.classes(open_mask(Path("d/masks/3.png")), "3.png")
    Path("again.png").write_bytes(mask_bytes(mask, stored))
    assert torch.equal(stored.classes(open_mask(Path("again.png")), "again.png"), mask)
    if coding in ("indexed", "16 bits", "palette", "grey levels", "colours", "0 and 255"):
        again, original = Image.open("again.png"), Image.open("d/masks/3.png")
        assert again.mode == original.mode and np.array_equal(again, original)


def framed(mask, value=255):
    mask = mask.copy()
    mask[:2] = value
    return mask


def test_255_among_indices_is_left_out_and_any_value_can_be():
    plan = planned(make_scenes("d", coded=framed))
    assert plan.facts["classes"] == ["0", "1", "2"] and any("255 are left out" in note for note in plan.notes)
    assert_read(plan, expected=framed)
    assert planned(ignore_value="none").facts["classes"] == ["0", "1", "2", "255"]
    make_scenes("d", coded=lambda mask: framed(COLOURS[mask], (255, 255, 0)))
    assert_read(planned(ignore_value="#FFFF00"), expected=framed)


def test_classes_are_named_in_order_or_by_value_and_may_be_merged():
    make_scenes("d", coded=lambda mask: COLOURS[mask])
    assert planned(classes="soil,pond,barn").facts["classes"] == ["soil", "pond", "barn"]
    merged = planned(classes={0: "soil", (255, 0, 0): "other", "#0000ff": "other"})
    assert merged.facts["classes"] == ["soil", "other"]
    assert_read(merged, expected=lambda mask: mask.clip(0, 1))
    with pytest.raises(dl.InputError, match="classes has 2 names, but the masks have the 3 values"):
        planned(classes="soil,pond")
    with pytest.raises(dl.InputError, match="has the value #ff0000, which is none of training's"):
        planned(classes="0=soil,#0000ff=pond")


LAYOUTS = [
    ("images/{}.png", "masks/{}_mask.png"),
    ("all/{}.png", "all/{}_mask.png"),
    ("set/img/image_{}.png", "set/gt/mask-{}.png"),
    ("{}_sat.png", "{}_mask.png"),
    ("JPEGImages/{}.bmp", "SegmentationClass/{}.png"),
    ("images/face_mask_{}.png", "labels/face_mask_{}_L.png"),
    ("case{}/images/slice.png", "case{}/masks/slice.png"),
    ("segmentation data/images/{}.png", "segmentation data/annotations/{}.tif"),
]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_images_find_their_masks(image, mask):
    assert_read(planned(make_scenes("d", image=image, mask=mask)))


@pytest.mark.parametrize("place", ["{split}/{kind}", "{kind}/{split}", "{split}_{kind}"])
def test_split_folders_keep_namesakes_apart(place):
    for first, split in [(0, "train"), (4, "val"), (8, "test")]:
        for number in range(4):
            for kind, array in zip(["images", "masks"], scene(first + number), strict=True):
                save(array, f"d/{place.format(split=split, kind=kind)}/{number}.png")
    plan = planned()
    assert_read(plan)
    assert scene(5)[0].tobytes() in masks_of(plan)["val"] and len(plan.manifest["test"]["ids"]) == 4

    shutil.rmtree(f"d/{place.format(split='test', kind='masks')}")
    assert "The test split is left out. Its 4 images have no masks." in planned().notes


@pytest.mark.parametrize(("images", "masks"), [("images/", "masks/"), ("", ""), ("images\\", "masks\\")])
def test_a_table_of_pairs_has_splits_and_groups(images, masks):
    make_scenes("d")
    table = pd.DataFrame(
        {"label": [f"{masks}{n}.png" for n in range(12)], "image": [f"{images}{n}.png" for n in range(12)]}
    )
    table.assign(patient=np.arange(12) // 3).to_csv("d/pairs.csv", index=False)
    plan = planned("d/pairs.csv")
    assert_read(plan)
    assert len(plan.manifest["val"]["ids"]) == 3 and len(set(plan.manifest["val"]["groups"])) == 1
    by_frame = planned(table.assign(split=["train"] * 7 + ["val"] * 5), data_root="d")
    assert_read(by_frame)
    assert len(by_frame.manifest["val"]["ids"]) == 5


def test_an_archive_and_folds():
    shutil.make_archive("set", "zip", make_scenes("d"))
    folds = [planned("set.zip", folds=3, fold=fold) for fold in range(3)]
    assert_read(folds[1])
    assert len({name for plan in folds for name in plan.manifest["val"]["ids"]}) == 12


def through_jpeg(mask):
    Image.fromarray(255 * mask.clip(0, 1)).save(file := io.BytesIO(), "jpeg")
    return np.array(Image.open(file))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: save(scene(3, (32, 40))[1], "d/masks/3.png"), r"masks/3.png: it is 40×32, but its image is 32×32"),
        (
            lambda: save(through_jpeg(scene(3)[1]), "d/masks/3.png"),
            r"masks/3.png: \d+ of its \d+ values are only specks",
        ),
        (lambda: Path("d/masks/3.png").write_text("no"), r"masks/3.png: it cannot be read"),
        (lambda: Path("d/masks/3.png").unlink(), r"images/3.png: it has no mask"),
        (lambda: Path("d/images/3.png").write_text("no"), r"images/3.png: it is damaged"),
    ],
)
def test_a_bad_pair_is_named_or_skipped(spoil, message):
    make_scenes("d")
    spoil()
    with pytest.raises(dl.InputError, match=message):
        planned()
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert_read(planned(skip_bad_files=True, val_fraction=0.3), [n for n in range(12) if n != 3])


def test_jpeg_masks_are_refused_unless_they_are_thresholded():
    make_scenes("d", mask="masks/{}.jpg", coded=lambda mask: 255 * mask.clip(0, 1))
    with pytest.raises(dl.InputError, match=r"it is a JPEG.*mask_threshold=128"):
        planned()
    assert_read(planned(mask_threshold=128), expected=lambda mask: mask.clip(0, 1))


def test_what_could_be_read_two_ways_is_refused():
    make_scenes("d", coded=lambda mask: mask.clip(0, 1))
    make_scenes("d", range(6), coded=lambda mask: 255 * mask.clip(0, 1))
    with pytest.raises(dl.InputError, match="Some masks have 0 and 1, and others 0 and 255"):
        planned()
    assert_read(planned(mask_threshold=1), expected=lambda mask: mask.clip(0, 1))
    save(scene(3)[1], "d/masks/3_mask.png")
    with pytest.raises(dl.InputError, match=r"The mask of images/3\.png could be"):
        planned()
    with pytest.raises(dl.InputError, match="has no masks"):
        planned("d/images")
    with pytest.raises(dl.InputError, match="has the value 3, which is none of training's classes"):
        planned(make_scenes("t"), val_data=make_scenes("v", range(20, 23), coded=lambda mask: mask + 1))


@pytest.mark.parametrize("augment", ["none", "zoom", "overhead"])
@pytest.mark.parametrize("size", [(16, 24), (48, 40)])
def test_a_mask_moves_exactly_as_its_image_does(augment, size):
    """The image's channels are its coordinates, so each pixel of a patch says where it came from."""
    rows, columns = torch.meshgrid(torch.arange(40), torch.arange(44), indexing="ij")
    image = torch.stack([5 * rows, 5 * columns, 0 * rows + 255]).byte()
    for seed in range(12):
        for channel, mask in enumerate([rows.byte(), columns.byte()]):
            torch.manual_seed(seed)
            patch, moved = random_patch(image, mask, size, augment, flip=True)
            is_inside = patch[2] == 255
            assert moved.shape == size and (moved[patch[2] == 0] == IGNORED).all()
            assert (patch[channel][is_inside] / 5 - moved[is_inside]).abs().max() <= (0 if augment == "none" else 0.81)


def test_one_of_several_kinds_of_mask_is_chosen_by_a_pattern():
    make_scenes("d", mask="gtFine/{}_labelIds.png")
    make_scenes("d", mask="gtFine/{}_color.png", coded=lambda mask: COLOURS[mask])
    with pytest.raises(dl.InputError, match="choose one with mask_pattern"):
        planned()
    assert planned(mask_pattern="_color").facts["classes"] == COLOUR_NAMES
    assert_read(planned(make_scenes("e", image="train/{:03}.png", mask="trainannot/{}.png"), mask_pattern="annot"))


def test_a_table_s_missing_mask_is_not_taken_from_elsewhere():
    make_scenes("d")
    make_scenes("d", mask="instance_masks/{}.png")
    Path("d/masks/3.png").unlink()
    Path("d/pairs.csv").write_text("image,mask\n" + "".join(f"images/{n}.png,masks/{n}.png\n" for n in range(12)))
    with pytest.raises(dl.InputError, match=r"row 5 of pairs.csv.*'masks/3.png' cannot be found"):
        planned("d/pairs.csv")


def test_a_validation_split_with_no_masks_is_left_out():
    make_scenes("d/train")
    make_scenes("d/valid", range(20, 23), mask=None)
    assert_read(planned())


def test_names_and_palettes_that_would_shift_the_classes():
    make_scenes("d", coded=lambda mask: mask + 1)
    assert planned(classes="pet,ground,border", ignore_value=3).facts["classes"] == ["pet", "ground"]
    make_scenes("d", coded=lambda mask: 255 * mask.clip(0, 1))
    with pytest.raises(dl.InputError, match="one class at most, in masks with '0', '255'"):
        planned(classes={0: "ground", 1: "thing"})
    make_scenes("d", coded=lambda mask: paletted(mask, COLOURS))
    with pytest.raises(dl.InputError, match="palette in another order"):
        planned(val_data=make_scenes("v", range(20, 23), coded=lambda mask: paletted(2 - mask, COLOURS[::-1])))
