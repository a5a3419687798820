"""Folders as they are downloaded. Files are empty unless their pixels are the evidence."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_images
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import dltoolkit as dl
from dltoolkit.data import splits as splitting
from dltoolkit.data.unlabelled import unlabelled_splits
from dltoolkit.options.data import DataOptions

PETS = ["cat", "dog"]
SPLIT = ["train"] * 12 + ["val"] * 4 + ["test"] * 4


def touch(names, root="d"):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()


def write(name, lines, root="d"):
    touch([name], root)
    Path(root, name).write_text(lines if isinstance(lines, str) else "\n".join(lines) + "\n")


def each(template, numbers=range(20)):
    """`template` for each image: `n` is its number, `pet` its class and `split` its split."""
    return [template.format(n=n, id=n + 1, pet=PETS[n % 2], k=n % 2, split=SPLIT[n]) for n in numbers]


def find(data="d", **options):
    return splitting.find_splits(splitting.located(DataOptions(data=data, **options)))


def reading(splits):
    """Each image's class and split, by its number. Our own cut counts as training."""
    found = {}
    for split, samples in splits.samples.items():
        for path, label in zip(samples.whole_paths, samples.labels, strict=True):
            assert Path(path).exists()
            number = int("".join(filter(str.isdigit, Path(path).stem)))
            assert number not in found
            found[number] = splits.classes[label], "train" if splits.pool and split == "val" else split
    return found


RIGHT = {n: (PETS[n % 2], SPLIT[n]) for n in range(20)}
UNSPLIT = {n: (pet, "train") for n, (pet, _) in RIGHT.items()}
NO_VAL = {n: (pet, "test" if split == "test" else "train") for n, (pet, split) in RIGHT.items()}
TRAIN, VAL, TEST = range(12), range(12, 16), range(16, 20)


def lists(template, folder=""):
    return {
        f"{folder}{split}.txt": each(template, numbers)
        for split, numbers in [("train", TRAIN), ("val", VAL), ("test", TEST)]
    }


def records(numbers=range(20)):
    return [{"file_name": f"p{n}.jpg", "label": PETS[n % 2]} for n in numbers]


LAYOUTS = {
    "wrapped": (each("a/b/{split}/{pet}/{n}.jpg"), {}, RIGHT),
    "doubled": ([*each("x_{split}/x_{split}/{pet}/{n}.jpg"), "x_pred/x_pred/99.jpg"], {}, RIGHT),
    "numbered splits": (each("{split}2017/{pet}/{n}.jpg"), {}, RIGHT),
    "splits in classes": (each("{pet}/{split}/{n}.jpg"), {}, RIGHT),
    "splits in classes, with takes": (each("{pet}/{split}/take{n}/{n}.jpg"), {}, RIGHT),
    "splits in names": (each("{pet}/{split}_{n}.jpg"), {}, RIGHT),
    "storage above classes": (each("part_{k}/{pet}/{n}.jpg"), {}, UNSPLIT),
    "storage beside a logo": ([*each("images/{pet}/{n}.jpg"), "docs/99.png"], {}, UNSPLIT),
    "masks in classes": (each("{pet}/images/{n}.png") + each("{pet}/masks/{n}.png"), {}, UNSPLIT),
    "masks beside classes": (each("images/{pet}/{n}.jpg") + each("segmentations/{pet}/{n}.png"), {}, UNSPLIT),
    "masks beside images": (each("{pet}/x ({n}).png") + each("{pet}/x ({n})_mask.png"), {}, UNSPLIT),
    "unlabelled test": ([*each("train/{pet}/{n}.jpg"), "test/unknown/99.jpg"], {}, UNSPLIT),
    "unlabelled validation": ([*each("train/{pet}/{n}.jpg"), "val/99.jpg"], {}, UNSPLIT),
    "another test": ([*each("{split}/{pet}/{n}.jpg"), "test_hard/owl/99.jpg"], {}, RIGHT),
    "lists of paths": (each("images/{pet}/{n}.jpg"), lists("{pet}/{n}", "meta/"), RIGHT),
    "lists and their sum": (
        each("{pet}/{n}.jpg"),
        lists("{n}", "ImageSets/Main/") | {"ImageSets/Main/trainval.txt": each("{n}", range(16))},
        RIGHT,
    ),
    "only a test list": (each("{pet}/{n}.jpg"), {"testing_list.txt": each("{pet}/{n}.jpg", TEST)}, NO_VAL),
    "lists with labels": (each("JPEGImages/p{n}.jpg"), lists("p{n} {pet}", "ImageSets/"), RIGHT),
    "lists beside a table": (
        each("images_{k}/p{n}.jpg"),
        lists("p{n}.jpg")
        | {"all.csv": ["image,label", *each("p{n}.jpg,{pet}")], "boxes.csv": ["image,label", "p0.jpg,ear"]},
        RIGHT,
    ),
    "a table of partitions": (
        each("img/p{n}.jpg"),
        {
            "labels.csv": ["id,class", *each("p{n}.jpg,{pet}")],
            "list_partition.txt": [f"p{n}.jpg {['train', 'val', 'test'].index(SPLIT[n])}" for n in range(20)],
        },
        RIGHT,
    ),
    "a table that agrees": (
        each("{pet}/{n}.jpg"),
        {"all.csv": ["path,class,data set", *each("{pet}/{n}.jpg,{k},{split}")]},
        RIGHT,
    ),
    "joined by an id": (
        each("images/{pet}/{n}.jpg"),
        {
            "images.txt": each("{id} {pet}/{n}.jpg"),
            "image_class_labels.txt": each("{id} {k}"),
            "classes.txt": ["0 cat", "1 dog"],
            "train_test_split.txt": [f"{n + 1} {int(n < 16)}" for n in range(20)],
        },
        NO_VAL,
    ),
    "joined by a column": (
        each("photos/p{n}.jpg"),
        {"files.csv": ["key,file", *each("k{id},p{n}.jpg")], "truth.csv": ["key,label", *each("k{id},{pet}")[::-1]]},
        UNSPLIT,
    ),
    "paths in a table": (
        each("{split}/{n}.jpg"),
        {"metadata.csv": ["file_name,label", *each("{split}/{n}.jpg,{pet}")]},
        RIGHT,
    ),
    "bare names in split folders": (each("{split}/p{n}.jpg"), {"labels.csv": ["id,label", *each("p{n},{pet}")]}, RIGHT),
    "flags": (
        each("p{n}.jpg"),
        {
            "t.csv": [
                "file,label,is_val,isTest",
                *(f"p{n}.jpg,{PETS[n % 2]},{n in VAL},{int(n in TEST)}" for n in range(20)),
            ]
        },
        RIGHT,
    ),
    "other spellings": (
        each("p{n}.jpg"),
        {
            "t.csv": [
                "file,label,Usage",
                *(row.replace("val", "dev").replace("train", "Training") for row in each("p{n}.jpg,{pet},{split}")),
            ]
        },
        RIGHT,
    ),
    "unlabelled rows": (
        [*each("p{n}.jpg"), "p99.jpg"],
        {"t.csv": ["file,label,split", *each("p{n}.jpg,{pet},train"), "p99.jpg,,test"]},
        UNSPLIT,
    ),
    "a competition": (
        each("train_images/{n}.jpg") + each("test_images/{n}.jpg", range(5)),
        {"labels.csv": ["id,label", *each("{n},{pet}")], "test.csv": ["id", *each("{n}", range(5))]},
        UNSPLIT,
    ),
    "class and split in one name": (each("{pet}_{split}/{n}.jpg"), {}, RIGHT),
    "sorted by letter": ([f"{path[0]}/{path}" for path in each("{pet}/{n}.jpg")], {}, UNSPLIT),
    "all of it again": (each("{pet}/{n}.jpg") + each("again/{pet}/{n}.jpg") + each("unlabeled/{n}.jpg"), {}, UNSPLIT),
    "other tables in splits": (
        each("{split}/{pet}/{n}.jpg"),
        {
            "train/sources.csv": ["file,license", *each("{pet}/{n}.jpg,cc{id}", TRAIN)],
            "training_log.csv": ["epoch,loss", *each("{n},1")],
        },
        RIGHT,
    ),
    "lists that are no splits": (each("{pet}/{n}.jpg"), {"test_failures.txt": each("{pet}/{n}.jpg", TEST)}, UNSPLIT),
    "labels in one list alone": (
        each("{pet}/{n}.jpg"),
        {"train.txt": each("{pet}/{n}.jpg {k}", range(16)), "test.txt": each("{pet}/{n}.jpg", TEST)},
        NO_VAL,
    ),
    "ids under any name": (each("p{n}.jpg"), {"t.csv": ["scanKey,site,dx", *each("p{n},s{k},{pet}")]}, UNSPLIT),
    "a sample submission": (
        each("train/p{n}.jpg") + each("test/{n}.jpg"),
        {"labels.csv": ["id,label", *each("p{n},{pet}")], "sample_submission.csv": ["id,label", *each("{n},0.5")]},
        UNSPLIT,
    ),
    "json records": (each("images/p{n}.jpg"), {"labels.json": json.dumps({"version": 2, "items": records()})}, UNSPLIT),
    "json by file": (
        each("p{n}.jpg"),
        {"labels.json": json.dumps({f"p{n}.jpg": PETS[n % 2] for n in range(20)})},
        UNSPLIT,
    ),
    "json by column": (each("p{n}.jpg"), {"labels.json": pd.DataFrame(records()).to_json()}, UNSPLIT),
    "json by class": (
        each("p{n}.jpg"),
        {"a.json": json.dumps({pet: each("p{n}.jpg")[k::2] for k, pet in enumerate(PETS)})},
        UNSPLIT,
    ),
    "json by split": (
        each("p{n}.jpg"),
        {"a.json": json.dumps({"train": records(TRAIN), "valid": records(VAL), "test": records(TEST)})},
        RIGHT,
    ),
    "json by ids": (
        each("images/p{n}.jpg"),
        {
            "annotations/all.json": json.dumps(
                {
                    "images": [{"id": n, "file_name": f"p{n}.jpg"} for n in range(20)],
                    "annotations": [{"image_id": n, "category_id": n % 2} for n in range(20)],
                    "categories": [{"id": k, "name": pet} for k, pet in enumerate(PETS)],
                }
            )
        },
        UNSPLIT,
    ),
    "json lines in splits": (
        each("{split}/p{n}.jpg"),
        {
            f"{split}/metadata.jsonl": list(map(json.dumps, records(rows)))
            for split, rows in [("train", TRAIN), ("val", VAL), ("test", TEST)]
        },
        RIGHT,
    ),
    "a list for validation alone": (
        each("train/{pet}/images/{n}.jpg", TRAIN) + each("val/images/{n}.jpg", VAL) + ["test/images/99.jpg"],
        {
            "val/boxes.txt": each("{n}.jpg\t{pet}\t0\t0\t9\t9", VAL),
            "train/cat/cat_boxes.txt": each("{n}.jpg\t0\t0\t9\t9", [0, 2]),
        },
        {n: RIGHT[n] for n in range(16)},
    ),
}


@pytest.mark.parametrize(("images", "files", "right"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_download_is_read_as_its_makers_meant(images, files, right):
    touch(images)
    for name, lines in files.items():
        write(name, lines)
    assert reading(find()) == right


@pytest.mark.parametrize("name", ["lists beside a table", "a table of partitions", "paths in a table", "flags"])
def test_a_table_that_is_given_itself_keeps_its_splits_unless_told_not_to(name):
    images, files, right = LAYOUTS[name]
    touch(images)
    for file, lines in files.items():
        write(file, lines)
    table = "d/" + next(file for file in files if file.endswith(".csv"))
    assert reading(find(table)) == right
    if name != "flags":
        assert reading(find(table, split_column="none")) == UNSPLIT


@pytest.mark.parametrize(
    ("images", "files", "message"),
    [
        (each("scans_part_{k}/{n}.jpg"), {}, r"only store images.*label_pattern='\(\[\^/\]"),
        (each("images/{n}.jpg") + each("masks/{n}.png"), {}, "'masks/0.png' are masks"),
        ([*each("train/{pet}.{n}.jpg"), "test1/1.jpg"], {}, "classes 'cat', 'dog', set label_pattern"),
        (each("site{k}/{n}.jpg"), {"t.csv": ["id,dx", *each("{n},{split}x")]}, r"t\.csv and the folders.*data='"),
        (
            each("p{n}.jpg"),
            {"a.csv": ["id,label", *each("p{n},{pet}")], "b.csv": ["id,label", *each("p{n},{k}")]},
            r"a\.csv.*b\.csv",
        ),
        (
            each("{pet}/{n}.jpg"),
            {"train1.txt": each("{n}", TRAIN), "train2.txt": each("{n}", VAL)},
            "each be the train list",
        ),
        (each("{pet}/{n}.jpg"), {"train.txt": each("{n}"), "test.txt": each("{n}", TEST)}, "share 4 images"),
        (
            each("p{n}.jpg"),
            {"t.csv": ["id,label,is_valid", *(f"p{n},a,{n > 1}" for n in range(20))]},
            "split_column='none'",
        ),
        (each("p{n}.jpg"), {"t.csv": ["id,label", *each("p{n},{n}.5")]}, "measurements"),
        (each("p{n}.jpg"), {"t.csv": ["id,Age", *each("p{n},{n}")]}, "measurements"),
        (each("p{n}.jpg"), {"t.jsonl": '{"file": "p0.jpg", "label": '}, "Cannot read the table"),
    ],
)
def test_an_unclear_download_is_refused_with_the_option_to_give(images, files, message):
    touch(images)
    for name, lines in files.items():
        write(name, lines)
    with pytest.raises(dl.InputError, match=message):
        find()


def test_the_offered_pattern_works_and_a_misfit_is_named():
    touch([*each("train/{pet}.{n}.jpg"), "test1/99.jpg"])
    with pytest.raises(dl.InputError) as refusal:
        find()
    offered = str(refusal.value).split("label_pattern=r'")[1].split("'")[0]
    for pattern in (offered, r"^([a-z]+)\."):
        assert reading(splits := find(label_pattern=pattern)) == UNSPLIT and "test split is left out" in splits.notes[1]
    touch(["train/77.jpg"])
    with pytest.raises(dl.InputError, match=r"no class in 'train/77\.jpg'"):
        find(label_pattern=offered)


def test_a_pattern_goes_with_lists_masks_and_paths():
    touch(each("images/{pet}_{n}.jpg") + each("annotations/trimaps/{pet}_{n}.png"))
    for name, lines in lists("{pet}_{n} {k} 1 1", "annotations/").items():
        write(name, lines)
    assert reading(find(label_pattern=r"^(.+)_\d+")) == RIGHT
    touch(each("part_{k}/{n}.jpg"), "e")
    assert find("e", label_pattern="([^/]+)/[^/]+$").classes == ["part_0", "part_1"]


@pytest.mark.parametrize(
    "names", [["masks", "no_masks"], ["face", "face_mask"], ["bullet train", "cat", "dog", "owl", "test tube"]]
)
def test_real_classes_with_suspect_names_just_work(names):
    splits = find(str(make_images(Path("d"), dict.fromkeys(names, 8))))
    assert splits.classes == names and sum(map(len, splits.samples.values())) == 8 * len(names) and not splits.warnings


def test_masks_are_told_by_their_pixels_and_twin_photos_are_warned_of():
    make_images(Path("d"), {"scans": 8, "outlines": 8})
    for number in range(8):
        Image.fromarray(np.tri(16, k=number, dtype=np.uint8)).save(f"d/outlines/{number}.png")
    with pytest.raises(dl.InputError, match=r"outlines/0\.png' are masks"):
        find()
    splits = unlabelled_splits(DataOptions(data=str(Path("d").resolve())))
    assert {name[:5] for samples in splits.samples.values() for name in samples.ids} == {"scans"}
    touch([f"{kind}/{name}.jpg" for kind in ("real", "fake") for name in ("ann", "bob", "cy", "di", "ed")], "e")
    assert "same file names" in find("e").warnings[0]


def test_a_generator_keeps_a_download_s_splits():
    touch(each("x_{split}/x_{split}/{n}.jpg"))
    assert [len(each) for each in unlabelled_splits(DataOptions(data=str(Path("d").resolve()))).samples.values()] == [
        12,
        4,
        4,
    ]


NAMES = st.lists(
    st.sampled_from(["ant", "bee", "Red fox", "03", "café", "no_masks", "cat_images"]),
    min_size=2,
    max_size=4,
    unique=True,
)
SPELLINGS = st.sampled_from(
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("seg_train", "seg_valid", "seg_test"),
        ("train_set", "dev", "test1"),
    ]
)


@settings(max_examples=40, deadline=None)
@given(
    NAMES,
    SPELLINGS,
    st.sampled_from(["", "download/", "archive/v2/"]),
    st.sampled_from(
        ["{s}/{c}", "{s}/{s}/{c}", "{s}/images/{c}", "{s}/{c}/images", "{c}/{s}", "{s}/part_{k}/{c}", "images/{s}/{c}"]
    ),
    st.booleans(),
)
def test_any_nesting_of_splits_classes_and_storage_reads_the_same(classes, spellings, wrapper, shape, has_clutter):
    right, paths = {}, []
    for number in range(12 * len(classes)):
        name, split = classes[number % len(classes)], [0, 0, 1, 2][number // len(classes) % 4]
        right[number] = name, ("train", "val", "test")[split]
        paths.append(f"{wrapper}{shape.format(s=spellings[split], c=name, k=number // 7)}/{number}.jpg")
    with tempfile.TemporaryDirectory() as root:
        touch(paths + ["README.txt", "__MACOSX/train/._1.jpg", f"{wrapper}LICENSE"] * has_clutter, root)
        assert reading(find(root)) == right


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.sampled_from(["NA", "007", "кот", 'a "b"', "x,y"]), min_size=2, max_size=6),
    st.sampled_from(["t.csv", "t.csv.gz", "t.csv.zip", "t.tsv.xz", "t.json", "t.jsonl", "t.jsonl.bz2", "t.parquet"]),
)
def test_a_table_reads_the_same_in_any_format(labels, name):
    frame = pd.DataFrame({"file": [f"{number}.jpg" for number in range(len(labels))], "label": labels})
    with tempfile.TemporaryDirectory() as root:
        touch(frame["file"], root)
        if "json" in name:
            frame.to_json(f"{root}/{name}", orient="records", lines="jsonl" in name)
        elif "parquet" in name:
            frame.to_parquet(f"{root}/{name}")
        else:
            frame.to_csv(f"{root}/{name}", index=False, sep="\t" if "tsv" in name else ",")
        for data in (root, f"{root}/{name}"):
            assert reading(find(data)) == {number: (label, "train") for number, label in enumerate(labels)}


def test_a_compressed_table_is_measured_as_it_unpacks(monkeypatch):
    monkeypatch.setattr("dltoolkit.data.tables.formats.MOST_BYTES", 1000)
    Path("t.csv.gz").write_bytes(gzip.compress(b"1.jpg,cat\n" * 500))
    with pytest.raises(dl.InputError, match="larger than"):
        find("t.csv.gz")


@pytest.mark.parametrize(
    ("cells", "options", "classes"),
    [
        (["clear primary", "haze primary water", "haze"], {"multi_label": True}, ["clear", "haze", "primary", "water"]),
        (["16 0", "7", "0 7"], {}, ["0", "7", "16"]),
        (["Lung Opacity", "Lung Lesion", "Edema"], {"multi_label": True}, ["Edema", "Lung Lesion", "Lung Opacity"]),
        (["cat", '{"choices": ["cat", "dog"]}', '["dog"]'], {}, PETS),
        (['{"choices": ["cat"]}', "dog", "cat"], {}, PETS),
        (["red fox", "red\N{NO-BREAK SPACE}fox", "red  fox\N{ZERO WIDTH SPACE}"], {}, ["red fox"]),
        ([f"{n}.5" for n in range(12)], {"multi_label": False}, sorted(f"{n}.5" for n in range(12))),
        (list(range(300)), {}, list(map(str, range(300)))),
    ],
)
def test_what_a_cell_holds(cells, options, classes):
    frame = pd.DataFrame({"file": [f"{number}.jpg" for number in range(len(cells))], "choice": cells})
    splits = find(frame, test_data=frame.assign(file="x" + frame["file"]), **options)
    assert splits.classes == classes and set(splits.samples["test"].labels) >= set(splits.samples["train"].labels)


def test_a_legacy_encoding_is_said_and_can_be_named():
    Path("t.csv").write_bytes("file;label\r\n1.jpg;кот\r\n2.jpg;пёс\r\n".encode("cp1251"))
    assert "Windows-1252, which gives 'êîò'" in (said := find("t.csv").warnings[0]) and "set encoding" in said
    named = find("t.csv", encoding="Windows-1251")
    assert named.classes == ["кот", "пёс"] and not named.warnings
    with pytest.raises(dl.InputError, match="not in utf-8"):
        find("t.csv", encoding="utf8")
    with pytest.raises(dl.InputError, match="should name an encoding"):
        find("t.csv", encoding="russian")


@pytest.mark.parametrize("names", [["a", "b"], ["part_1", "part_2"]], ids=["read otherwise", "refused"])
def test_a_run_of_an_earlier_reader_keeps_its_samples_and_is_still_the_same_run(names):
    root = make_images(Path("d"), dict.fromkeys(names, 6))
    write("test.txt", [f"{name}/0.png" for name in names])
    as_then = {"split_column": "none", "label_pattern": "([^/]+)/"}
    run = dl.fit(dl.Classify(data=root, steps=1, **as_then), out="run")
    config = run.config
    del config["data_reader"]
    for options in (config["given"], config["options"], config["launched_with"]):
        for name in as_then:
            del options[name]
    (run.path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="reads the data in another way"):
        assert dl.fit(dl.Classify(data=root, steps=1), out="run") == run
        with pytest.raises(dl.InputError, match="its steps is 1, not 2"):
            dl.fit(dl.Classify(data=root, steps=2), out="run")
    assert dl.load(run).evaluate("train")["n"] == 10
    shutil.copy(f"d/{names[0]}/1.png", f"d/{names[0]}/new.png")
    with pytest.raises(dl.InputError, match=r"its data has changed|no class folders"):
        dl.fit(dl.Classify(data=root, steps=1), out="run")
