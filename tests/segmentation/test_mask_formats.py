"""Stated splits, outlines, several masks for one image, and the files and tables that they come in."""

import json
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from pycocotools import mask as coco_masks
from scenes import COLOURS, assert_read, make_scenes, masks_of, planned, save, scene, tiny_segmenter

import dltoolkit as dl


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else "\n".join(map(str, text)) + "\n")


def numbers_in(plan):
    return {
        split: sorted(int(Path(name).stem.split("_")[0]) for name in each["ids"])
        for split, each in plan.manifest.items()
    }


STATED = {"train": list(range(6)), "val": [6, 7], "test": [8, 9, 10, 11]}


@pytest.mark.parametrize("place", ["{}.txt", "lists/{}_ids.txt", "ImageSets/Segmentation/{}.txt"])
def test_lists_of_names_state_the_splits(place):
    make_scenes("d")
    for split, numbers in STATED.items():
        write(f"d/{place.format(split)}", numbers)
    assert numbers_in(planned()) == STATED


def test_lists_for_masks_come_before_those_for_another_task():
    make_scenes("d")
    for split, numbers in STATED.items():
        write(f"d/ImageSets/Segmentation/{split}.txt", numbers)
        write(f"d/ImageSets/Main/{split}.txt", [11 - number for number in numbers])
    assert numbers_in(planned()) == STATED


@pytest.mark.parametrize(
    ("images", "masks", "train", "test"),
    [("images{}", "labels{}", "Tr", "Ts"), ("{}", "{}annot", "train", "test"), ("img_{}", "gt_{}", "train", "test")],
)
def test_suffixes_on_folders_state_the_splits(images, masks, train, test):
    for numbers, split in [(range(8), train), (range(8, 12), test)]:
        make_scenes("d", numbers, image=images.format(split) + "/{}.png", mask=masks.format(split) + "/{}.png")
    plan = planned()
    assert_read(plan)
    assert numbers_in(plan)["test"] == STATED["test"]


def corners(number):
    """Left, top, right and bottom of a field, and of a pond inside it."""
    return {"field": (2, 3 + number, 30, 24 + number // 2), "pond": (4 + number, 16, 9 + number, 20)}


def drawn(number):
    mask = np.zeros((32, 40), np.uint8)
    for value, (left, top, right, bottom) in enumerate(corners(number).values(), 1):
        mask[top:bottom, left:right] = value
    return mask


def outline(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def inside(left, top, right, bottom):
    whole = np.zeros((32, 40), np.uint8, order="F")
    whole[top:bottom, left:right] = 1
    return whole


def starts_and_lengths(region):
    edges = np.flatnonzero(np.diff(region.ravel("F"), prepend=0, append=0)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def as_coco(segmentation=lambda box: [np.ravel(outline(*box)).tolist()]):
    objects = [
        {"image_id": 100 + n, "category_id": {"field": 9, "pond": 4}[name], "segmentation": segmentation(box)}
        for n in range(12)
        for name, box in reversed(corners(n).items())
    ]
    images = [{"id": 100 + n, "file_name": f"{n}.png", "width": 40, "height": 32} for n in range(12)]
    categories = [{"id": 0, "name": "land"}, {"id": 4, "name": "pond"}, {"id": 9, "name": "field"}]
    write(
        "d/annotations/instances.json", json.dumps({"images": images, "annotations": objects, "categories": categories})
    )


def as_coco_runs():
    as_coco(lambda box: {"size": [32, 40], "counts": coco_masks.encode(inside(*box))["counts"].decode()})


def as_yolo():
    write("d/data.yaml", "names:\n  0: pond\n  1: field\n")
    for n in range(12):
        shares = [np.ravel(np.divide(outline(*box), [40, 32])) for box in corners(n).values()]
        write(f"d/labels/{n}.txt", [f"{1 - at} {' '.join(map(str, own))}" for at, own in enumerate(shares)])


def as_labelme():
    for n in range(12):
        field, pond = corners(n).values()
        shapes = [
            {"label": "pond", "shape_type": "rectangle", "points": [pond[2:], pond[:2]]},
            {"label": "field", "points": outline(*field)},
        ]
        write(f"d/images/{n}.json", json.dumps({"shapes": shapes, "imageHeight": 32, "imageWidth": 40}))


def as_run_lengths():
    rows = [(f"{n}.png", name, starts_and_lengths(inside(*box))) for n in range(12) for name, box in corners(n).items()]
    pd.DataFrame(rows, columns=["ImageId", "ClassId", "EncodedPixels"]).to_csv("d/rows.csv", index=False)


def as_folders():
    for n in range(12):
        for value, name in enumerate(corners(n), 1):
            save(np.uint8(255) * (drawn(n) == value), f"d/masks/{name}/{n}.png")


def as_table(is_long):
    as_folders()
    table = pd.DataFrame({"image": [f"images/{n}.png" for n in range(12)]})
    table = table.assign(**{name: [f"masks/{name}/{n}.png" for n in range(12)] for name in corners(0)})
    (table.melt("image", var_name="class", value_name="mask") if is_long else table).to_csv("d/rows.csv", index=False)


FORMATS = {
    "coco": (as_coco, {}, "COCO"),
    "coco runs": (as_coco_runs, {}, "COCO"),
    "a coco file": (as_coco, {"data": "d/annotations/instances.json"}, "COCO"),
    "yolo": (as_yolo, {}, "YOLO"),
    "labelme": (as_labelme, {}, "LabelMe"),
    "run lengths": (as_run_lengths, {}, "run lengths"),
    "a table of run lengths": (as_run_lengths, {"data": "d/rows.csv"}, "down the columns"),
    "folders": (as_folders, {}, "a mask for each class"),
    "columns": (lambda: as_table(False), {"data": "d/rows.csv", "mask_column": ["field", "pond"]}, "Masks are from"),
    "rows": (lambda: as_table(True), {"data": "d/rows.csv"}, "Masks are from"),
}


def with_images(annotate):
    make_scenes("d", size=(32, 40), mask=None)
    annotate()


def assert_drawn(plan, expected=drawn):
    found = {key: mask for each in masks_of(plan).values() for key, mask in each.items()}
    assert len(found) == 12
    for number in range(12):
        assert np.array_equal(found[scene(number, (32, 40))[0].tobytes()], expected(number))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_masks_and_says_what_it_is(name):
    annotate, options, said = FORMATS[name]
    with_images(annotate)
    plan = planned(**options)
    assert plan.facts["classes"] == ["background", "field", "pond"]
    assert any(said in note for note in plan.notes)
    assert_drawn(plan)


def test_a_run_on_outlines_predicts_scores_other_data_and_notices_an_edit():
    with_images(as_yolo)
    shutil.make_archive("other", "zip", "d")
    run = dl.fit(dl.Segment(data="d", model=tiny_segmenter, classes=["pond", "field"], steps=1))
    trained = dl.load(run)
    assert trained.classes == ["background", "pond", "field"]
    assert Path(trained.predict("d/images/0.png", out="masks")["mask"].item()).name == "0.png"
    with pytest.warns(UserWarning, match="training images"):
        assert trained.evaluate(data="other.zip")["per_class"]["pond"]["pixels"] == 12 * 20
    write("d/data.yaml", "names:\n  1: pond\n  0: field\n")
    with pytest.raises(dl.InputError, match=r"data\.yaml has changed"):
        dl.load(run).evaluate()


@pytest.mark.parametrize(
    ("annotate", "file", "text", "message"),
    [
        (as_yolo, "labels/3.txt", "0 0.5 0.5 0.2 0.2", "a bounding box"),
        (as_yolo, "labels/3.txt", "0 1 1 20 1 20 20", "fractions of the image's width"),
        (as_labelme, "images/3.json", "{", "not valid JSON"),
        (as_labelme, "images/3.json", '{"shapes": [], "imageWidth": 80}', "shapes are for 80×32"),
        (as_run_lengths, "rows.csv", "ImageId,EncodedPixels\n3.png,1270 20", "do not fit an image of 40×32"),
    ],
)
def test_a_bad_outline_is_named(annotate, file, text, message):
    with_images(annotate)
    write(f"d/{file}", text)
    with pytest.raises(dl.InputError, match=rf"3\.png: .*{message}"):
        planned()


def test_a_file_for_each_object_makes_one_class():
    for n in range(12):
        save(scene(n, (32, 40))[0], f"d/case{n}/images/case{n}.png")
        for value in (1, 2):
            save(
                np.uint8(255) * (drawn(n) == value),
                f"d/case{n}/masks/{np.random.default_rng([n, value]).bytes(6).hex()}.png",
            )
    assert_drawn(planned(), lambda number: drawn(number) > 0)


def test_two_opinions_on_one_image_are_not_merged():
    for author in ("ann", "bob"):
        make_scenes("d", mask=f"masks/by_{author}/{{}}.png", coded=lambda mask: mask > 0)
    with pytest.raises(dl.InputError, match="choose one with mask_pattern"):
        planned()
    assert_read(planned(mask_pattern="bob"), expected=lambda mask: mask > 0)


@pytest.mark.parametrize("given", [[7, 9, 11], "7,9,11", np.array([7, 9, 11])], ids=str)
def test_several_values_are_void(given):
    def with_void(mask, values):
        return np.vstack([np.repeat(np.array(values, np.uint8), 32).reshape(3, 32), mask[3:]])

    make_scenes("d", coded=lambda mask: with_void(mask, [7, 9, 11]))
    assert_read(planned(ignore_value=given), expected=lambda mask: with_void(mask, [255] * 3))
    assert dl.Segment(data="d", ignore_value=[255, 255, 0]).ignore_value == "#ffff00"


def test_instance_numbers_are_not_classes():
    make_scenes("d", mask=None)
    for n in range(12):
        save((np.indices((32, 32))[0] // 4).clip(max=1 + n % 4).astype(np.uint8), f"d/masks/{n}.png")
    with pytest.raises(dl.InputError, match=r"may number objects.*mask_threshold=1"):
        planned()
    assert len(planned(mask_threshold=1).facts["classes"]) == 2
    assert planned(classes=list("abcde")).facts["classes"] == list("abcde")


def test_stray_pixels_are_no_class_in_training_or_in_other_data():
    for folder in ("d", "other"):
        make_scenes(folder, range(12) if folder == "d" else range(20, 24), size=(160, 160))
    for file, value, count in [("d/masks/2.png", 9, 3), ("d/masks/5.png", 77, 22), ("other/masks/21.png", 33, 22)]:
        mask = scene(int(Path(file).stem), (160, 160))[1]
        mask[0, :count] = value
        save(mask, file)
    trained = dl.load(dl.fit(dl.Segment(data="d", model=tiny_segmenter, steps=1)))
    assert trained.classes == ["0", "1", "2"]
    assert sum(each["pixels"] for each in trained.evaluate(data="other")["per_class"].values()) == 4 * 160**2 - 22


WRITERS = {
    "int64": lambda path, mask: tifffile.imwrite(f"{path}.tif", mask.astype(np.int64)),
    "float64": lambda path, mask: tifffile.imwrite(f"{path}.tif", mask.astype(np.float64)),
    "white is zero": lambda path, mask: tifffile.imwrite(f"{path}.tif", mask, photometric="miniswhite"),
    "big-endian BigTIFF": lambda path, mask: tifffile.imwrite(f"{path}.tif", mask, bigtiff=True, byteorder=">"),
    "16-bit RGB indices": lambda path, mask: imagecodecs.imwrite(
        f"{path}.png", np.dstack([mask] * 3).astype(np.uint16)
    ),
    "16-bit colours": lambda path, mask: imagecodecs.imwrite(f"{path}.png", COLOURS[mask].astype(np.uint16) * 257),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_masks_that_pillow_misreads(kind):
    (make_scenes("d", mask=None) / "masks").mkdir()
    for n in range(12):
        WRITERS[kind](f"d/masks/{n}", scene(n)[1])
    assert_read(planned())


@pytest.mark.parametrize(
    "lines",
    [
        [f"images/{n}.png masks/{n}.png" for n in range(12)],
        ["image          mask          site"]
        + [f"{f'images/{n}.png':14} {f'masks/{n}.png':13} St Mary" for n in range(12)],
    ],
    ids=["pairs", "lined up"],
)
def test_lists_whose_columns_are_parted_by_spaces(lines):
    write(make_scenes("d") / "list.txt", lines)
    assert_read(planned("d/list.txt"))


def test_the_masks_folders_a_list_of_folders_or_a_yolo_file_state_the_splits():
    for split, numbers in STATED.items():
        make_scenes("masks", numbers, mask=f"annotations/{split}/{{}}.png")
        make_scenes("clips", numbers, image=f"images/c{numbers[0]}/{{}}.png", mask=f"masks/c{numbers[0]}/{{}}.png")
        write(f"clips/{split}.txt", [f"c{numbers[0]}"])
        make_scenes("yolo", numbers, image=f"images/site{numbers[0]}/{{}}.png", mask=None)
        for number in numbers:
            write(f"yolo/labels/site{numbers[0]}/{number}.txt", "0 0 0 1 0 1 1")
    write("yolo/data.yaml", ["names: [a]", *(f"{name}: ../yolo/images/site{own[0]}" for name, own in STATED.items())])
    assert [numbers_in(planned(folder)) for folder in ("masks", "clips", "yolo")] == [STATED] * 3


def test_a_missing_mask_is_not_borrowed_from_another_split():
    make_scenes("d/train")
    make_scenes("d/test", range(20, 24))
    Path("d/train/masks/7.png").rename("d/test/masks/7.png")
    with pytest.raises(dl.InputError, match=r"train/images/7\.png: it has no mask"):
        planned()


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("masks/{name}/{n}.png", ["class1", "class2"]),
        ("masks/{name}/{n}.png", ["1", "2"]),
        ("masks/{shard}/{n:05}_{name}.png", ["hair", "left_eye"]),
    ],
)
def test_classes_that_differ_in_a_number_or_have_two_words(place, names):
    make_scenes("d", size=(32, 40), mask=None)
    for n in range(12):
        for value, name in enumerate(names, 1):
            save(np.uint8(255) * (drawn(n) == value), "d/" + place.format(name=name, n=n, shard=n // 6))
    assert_drawn(planned())


def test_a_second_object_is_merged_and_a_stray_copy_is_not():
    make_scenes("d", coded=lambda mask: np.uint8(255) * (mask > 0))
    for value, name in [(1, "4.png"), (2, "4_1.png")]:
        save(np.uint8(255) * (scene(4)[1] == value), f"d/masks/{name}")
    for name in ("3_old.png", "5 (1).png"):
        shutil.copy("d/masks/0.png", f"d/masks/{name}")
    plan = planned()
    assert plan.facts["classes"] == ["0", "255"]
    assert_read(plan, expected=lambda mask: mask > 0)


@pytest.mark.parametrize(("annotate", "file"), [(as_run_lengths, "sample_submission.csv"), (as_yolo, "test.txt")])
def test_images_that_await_labels_are_not_all_background(annotate, file):
    with_images(annotate)
    make_scenes("d", range(20, 24), size=(32, 40), mask=None)
    header = ["ImageId,EncodedPixels"] * file.endswith("csv")
    write(f"d/{file}", header + [f"{n}.png" + "," * len(header) for n in range(20, 24)])
    assert_drawn(planned())


def test_keypoints_and_a_class_in_two_spellings_are_refused():
    with_images(as_yolo)
    for text, message in [("names: [a, b]\nkpt_shape: [2, 2]", "keypoints"), ("names: [pond, Pond]", "typed in")]:
        write("d/data.yaml", text)
        with pytest.raises(dl.InputError, match=message):
            planned()
