"""Label tables in every shape, as people save them."""

import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from chest import FIVE, HEADER
from helpers import find_splits
from PIL import Image

import dltoolkit as dl

ROWS = [
    ["id", "patient", "Œdème", "Mass"],
    ["scans/007", "01", "1.0", "0.0"],
    ["scans/008", "01", "", "-1.0"],
    ["scans/é 9", "1", "0.0", "1.0"],
    ["scans/010", "2", "1.0", "1.0"],
]


def images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(name)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def everything(data, **options):
    """The classes, and each file's label, whichever side of the cut it fell on."""
    splits = find_splits(data, **options)
    found = {
        Path(samples.source["folder"], path).relative_to(Path.cwd()).as_posix(): label
        for samples in splits.samples.values()
        for path, label in zip(samples.paths, samples.labels, strict=True)
    }
    return splits.classes, found


def lines(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def changed(old, new):
    return [[cell.replace(old, new) for cell in row] for row in ROWS]


SAVED = {
    "bom": lines(ROWS, end="\r\n").encode("utf-8-sig"),
    "semicolons": lines(changed(".0", ",0"), ";", "\r\n").encode("cp1252"),
    "unicode text": lines(ROWS, "\t", "\r\n").encode("utf-16"),
    "backslashes": lines(changed("/", "\\")).encode(),
    "title": lines([["Study of 2024", "", "", ""], [""] * 4, *ROWS]).encode(),
    "title of two cells": lines([["Name", "Study 7"], [], *ROWS]).encode(),
    "separator line": lines([["sep=", ""], *ROWS], ";").encode(),
    "blank rows and columns": lines([["", *row, ""] for each in ROWS for row in (each, [""] * 4)]).encode(),
    "spaces": lines(ROWS, " , ").encode(),
    "quoted": lines([[f'"{cell}"' for cell in row] for row in ROWS], end="\r").encode(),
    "index": lines([[str(number or ""), *row] for number, row in enumerate(ROWS)]).encode(),
    "joined": lines([*ROWS[:3], ROWS[0], *ROWS[3:]]).encode(),
    "exponents": lines(changed(".0", ".000e+00")).encode(),
    "words": lines([["TRUE" if cell == "1.0" else cell or "NA" for cell in row] for row in ROWS]).encode(),
}


@pytest.fixture
def clean():
    images(*(f"{row[0]}.png" for row in ROWS[1:]))
    splits = find_splits(write("clean.csv", lines(ROWS)), folds=2)
    assert everything("clean.csv", folds=2) == (
        ["Œdème", "Mass"],
        {"scans/007.png": "10", "scans/008.png": "0?", "scans/é 9.png": "01", "scans/010.png": "11"},
    )
    assert sorted(splits.samples["train"].groups + splits.samples["val"].groups) == ["01", "01", "01", "2"]
    return splits.classes, splits.samples


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it_reads_as_a_clean_one(clean, content):
    Path("saved.CSV").write_bytes(content)
    splits = find_splits("saved.CSV", folds=2)
    assert (splits.classes, splits.samples) == clean


def test_a_workbook_and_a_dataframe_read_as_the_csv(clean):
    book = openpyxl.Workbook()
    book.active.append(["Remarks"])
    sheet = book.create_sheet("Labels")
    for row in [
        ["Study"],
        [],
        ROWS[0],
        *([*row[:2], *(float(cell) if cell else None for cell in row[2:])] for row in ROWS[1:]),
    ]:
        sheet.append(row)
    book.save("labels.xlsx")
    frame = pd.read_csv("clean.csv", dtype={"patient": str})
    for data in ("labels.xlsx", frame, frame.set_index("id"), frame.convert_dtypes()):
        splits = find_splits(data, folds=2)
        assert (splits.classes, splits.samples) == clean


def test_ids_and_classes_stay_text():
    images("train/007.jpg", "train/7.JPG", "train/1e3.png", "test/007.jpg")
    table = write("train.csv", "id,breed\n007,NA\n7,None\n1e3,007\n")
    expected = ["007", "NA", "None"], {"train/007.jpg": 1, "train/7.JPG": 2, "train/1e3.png": 0}
    assert everything(table) == everything(".") == expected


def test_chexpert_by_its_preset_even_in_a_renamed_folder():
    paths = [f"train/patient{number // 2:05d}/study1/view{number % 2}.jpg" for number in range(40)]
    images(*(f"xrays/{path}" for path in paths))
    rows = [f"CheXpert-v1.0-small/{path},Male,50,Lateral,,,,-1.0,1.0,,-1.0,,,-1.0,,1.0,,," for path in paths]
    write("xrays/train.csv", "\n".join([HEADER, *rows]))
    for data in ("xrays", "xrays/train.csv"):
        splits = find_splits(data, preset="chexpert")
        train, val = splits.samples.values()
        assert splits.classes == FIVE and set(train.labels) == {"01011"}
        assert len(val) == 4 and not set(val.groups) & set(train.groups) and val.groups[0].startswith("patient")
    assert everything("xrays", label_columns="edema,Fracture")[1][f"xrays/{paths[0]}"] == "?0"
    plan = dl.Classify(data="xrays", preset="chexpert").plan()
    assert (plan.recipe.augment, plan.recipe.flip, plan.recipe.resize) == ("xray", False, "squeeze")


def test_nih_findings_with_images_in_many_folders():
    images("images_001/images/01_000.png", "images_001/images/01_001.png", "images_002/images/02_000.png")
    table = write(
        "Data_Entry_2017.csv",
        "Image Index,Finding Labels,Follow-up #,Patient ID,OriginalImage[Width,Height],\n"
        "01_000.png,Mass|Hernia,0,1,2682,2749,\n01_001.png,No Finding,1,1,2682,2749,\n02_000.png,Mass,0,2,2500,2048,\n",
    )
    classes, labels = everything(table)
    assert classes == ["Hernia", "Mass"] and list(labels.values()) == ["11", "00", "01"]
    assert all(map(Path.is_file, map(Path, labels))) and find_splits(table).samples["train"].groups == ["1", "1", "2"]


def test_flowers_without_a_header_and_with_labels_from_one():
    images(*(f"flowers/images/image_{number}.jpg" for number in range(5)))
    write("flowers/annotations/train.csv", "image_0.jpg,10\nimage_1.jpg,2\nimage_2.jpg,1\n")
    write("flowers/annotations/valid.csv", "image_3,2\n")
    write("flowers/annotations/test.txt", "image_4.jpg,10\n")
    splits = find_splits("flowers")
    assert splits.classes == ["1", "2", "10"]
    assert [samples.labels for samples in splits.samples.values()] == [[2, 1, 0], [1], [2]]
    assert splits.samples["val"].paths == ["images/image_3.jpg"]


def test_domainnet_lines_with_spaces_and_commas_in_paths():
    names = ["sketch/alarm clock/1.jpg", "sketch/axe/2, old.jpg", "sketch/axe/3.jpg"]
    images(*names)
    table = write("sketch_train.txt", f"{names[0]} 0\n{names[1]} 1\n\n{names[2]}\t1\n")
    assert everything(table) == (["0", "1"], dict(zip(names, [0, 1, 1], strict=True)))


def test_paths_from_another_machine_and_in_another_case():
    images("d/Scans/A.png", "d/Scans/b.png", "elsewhere/c.png")
    table = write("d/t.csv", "file,label\nC:\\Users\\me\\scans\\a.PNG,x\nC:\\Users\\me\\scans\\b.png,y\n")
    assert list(everything(table)[1]) == ["d/Scans/A.png", "d/Scans/b.png"]
    assert list(everything(write("d/u.csv", "file,label\nc,x\n"), data_root="elsewhere")[1]) == ["elsewhere/c.png"]
    absolute = write("d/v.csv", f"file,label\n{Path.cwd()}/elsewhere/c.png,x\n{Path.cwd()}/elsewhere/C,x\n")
    assert list(everything(absolute)[1]) == ["elsewhere/c.png"]


def test_a_missing_file_is_named_by_row_and_never_replaced_by_a_namesake():
    images("p1/a.png", "p2/a.png", "p2/b.png", "p4/a.png", "a.png")
    table = write("t.csv", "Title\npath,label\np1/a.png,x\n\np3/a.png,x\np2/a.png,y\np2/b.png,y\n")
    with pytest.raises(dl.InputError, match=r"p3/a\.png \(row 5 of t\.csv\): there is no such file"):
        dl.Classify(data=table).plan()
    assert dl.inspect_data(table).problems[["kind", "row"]].to_numpy().tolist() == [["missing", 5]]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, ["??", "00"]),
        ({"uncertain": "ones", "blank": "ignore"}, ["11", "?0"]),
        ({"uncertain": "A=ones,*=zeros"}, ["10", "00"]),
        ({"uncertain": {"B": "zeros"}}, ["?0", "00"]),
        ({"label_columns": "A"}, ["?", "0"]),
    ],
)
def test_uncertain_and_blank_labels_follow_their_policy(options, labels):
    assert list(everything(write("t.csv", "path,A,B\n1.png,-1,-1\n2.png,,0\n"), **options)[1].values()) == labels


def test_one_column_of_marks_is_two_classes_and_one_hot_columns_can_be():
    table = write("t.csv", "path,Age,A,B\n1.png,30,1,0\n2.png,41,0,1.0\n")
    assert everything(table, label_columns="B") == (["0", "1"], {"1.png": 0, "2.png": 1})
    assert everything(table, multi_label=False) == (["A", "B"], {"1.png": 0, "2.png": 1})
    lists = pd.DataFrame({"path": [Path("1.png"), Path("2.png")], "tags": [["b", "a"], []]})
    assert everything(lists) == (["a", "b"], {"1.png": "11", "2.png": "00"})


def test_given_splits_that_share_a_patient_warn_and_folds_pool_them():
    images(*(f"{number}.png" for number in range(6)))
    sets = ["Train", "train", "train", "train", "VALID", "test"]
    frame = pd.DataFrame({"file": list("012345"), "class": list("ababab"), "Patient ID": list("pqrspt"), "set": sets})
    with pytest.warns(UserWarning, match="train and val share 1 groups.*'p'"):
        assert dl.Classify(data=frame).plan().manifest["val"]["ids"] == ["4"]
    folds = [find_splits(frame, folds=2, fold=fold).samples for fold in (0, 1)]
    assert sorted(folds[0]["val"].ids + folds[1]["val"].ids) == list("01234") and folds[0]["test"].ids == ["5"]
    assert not set(folds[0]["val"].groups) & set(folds[0]["train"].groups)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows"),
        ("path,label\n", {}, "no rows"),
        ("path\n1.png\n2.png\n", {}, "no column of labels"),
        ("left,right,label\n1.png,2.png,x\n", {}, "'left', 'right'. Set path_column"),
        ("path,colour,shape\n1.png,red,round\n", {}, "'colour', 'shape'. Set label_columns"),
        ("path,Edema\n1.png,1\n", {"label_columns": "Edmea"}, "Did you mean 'Edema'"),
        ("path,A,B\n1.png,1,0\n2.png,0,1\n3.png,1,0\n4.png,0,o\n", {}, "Row 5 of t.csv has 'o' under 'B'"),
        ("path,A,B\n1.png,1,0.5\n", {"label_columns": "A,B"}, "'0.5' under 'B'"),
        ("path,A,B\n1.png,1,-1\n", {}, "If -1 means absent"),
        ("path,A,B\n1.png,1,0\n", {"uncertain": "C=ones"}, "uncertain names 'C'"),
        ("path,A,B\n1.png,1,0\n", {"uncertain": "one"}, "ones, zeros or ignore"),
        ("path,A,B\n1.png,1,1\n", {"multi_label": False}, "Row 2 .* exactly one"),
        ("path,label\n1.png,x\n2.png,\n", {}, "Row 3 .* no class"),
        ("1.png,\n2.png,x\n3.png,y\n", {}, "Row 1 .* no class"),
        ('path,label,w\n1.png,x,"1,200"\n', {"sample_weights": "w"}, "thousands separator"),
        ("path,label\n1.png,x\n,x\n", {}, "Row 3 .* no image"),
        ("path,label\n1.png,x\n2.png,x\n3,4.png,x\n", {}, "Row 4 .* more cells"),
        ('path,label\n1.png,x\n2.png,x\n"3.png,x\n', {}, "quotation mark"),
        ("path,A,A\n1.png,1,0\n", {}, "two columns called 'A'"),
        ("path,label,split\n1.png,x,train\n2.png,y,val\n", {}, "Row 3 .* 'y', which training does not"),
        ("path,label,split\n1.png,x,train\n2.png,x,spare\n", {}, "Row 3 .* 'spare'"),
        ("path,label,split\n1.png,x,train\n1.png,x,val\n", {}, "share 1 files"),
        ("path,label,w\n1.png,x,-2\n", {"sample_weights": "w"}, "Row 2 .* weight"),
        ("path,label\n1.png,x\n", {"group_pattern": "case"}, "no group in '1.png'"),
        ("path,label\n1.png,x\n", {"data_root": "nowhere"}, "no such folder"),
        (
            'path,label,note\n1.png,x,"5 cm\n2.png,y,\n3.png,x,3"\n4.png,y,\n5.png,y,\n',
            {},
            "row 2 is not closed",
        ),
        ('path,label\n1.png,"[1, 0, 0]"\n', {}, "vectors of 0 and 1"),
        ("path,label\n1.png,cat\n", {"uncertain": "ones"}, "uncertain is for"),
        ("PK\3\4\0\0", {}, "not text"),
    ],
)
def test_an_unusable_table_names_the_cause(text, options, message):
    with pytest.raises(dl.InputError, match=message):
        find_splits(write("t.csv", text), **options)


def test_other_unusable_tables():
    images("a/1.png", "b/1.png")
    with pytest.raises(dl.InputError, match=r"could be a/1\.png or b/1\.png"):
        find_splits(write("t.csv", "id,label\n1,x\n"))
    with pytest.raises(dl.InputError, match="not a workbook"):
        find_splits(shutil.copy("t.csv", "t.xlsx"))
    with pytest.raises(dl.InputError, match=r"no table.*Did you mean 't\.csv'"):
        find_splits("tt.csv")
    with Path("huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(dl.InputError, match="larger than 1 GiB"):
        find_splits("huge.csv")


def test_class_folders_win_over_a_list_of_files_or_of_credits():
    images("d/a/1.png", "d/b/2.png")
    write("d/train.txt", "a/1.png\nb/2.png\n")
    write("d/credits.csv", "file,author\na/1.png,x\nb/2.png,y\n")
    assert find_splits("d").classes == ["a", "b"]
    assert find_splits("d", label_columns="author").classes == ["x", "y"]
    with pytest.raises(dl.InputError, match="label_columns is for label tables"):
        find_splits("digits", label_columns="author")


def test_a_run_on_a_dataframe_needs_no_pickle_and_notices_other_labels():
    images(*(f"{number}.png" for number in range(8)))
    frame = pd.DataFrame({"id": range(8), "label": list("ab") * 4})
    run = dl.fit(dl.Classify(data=frame, steps=1), out="run")
    assert not (run.path / "code").exists() and dl.fit(dl.Classify(data=frame.copy(), steps=1), out="run") == run
    scores = dl.load(run).evaluate("train", data=frame[:3])
    assert run.predictions(scores["kept_as"])["id"].tolist() == ["0", "1", "2"]
    with pytest.raises(dl.InputError, match="its data has changed"):
        dl.fit(dl.Classify(data=frame.assign(label=list("ba") * 4), steps=1), out="run")
    with pytest.raises(dl.InputError, match="was a DataFrame"):
        dl.Classify.from_file("run").plan()


def test_rows_held_out_of_a_competition_s_training_table_keep_its_images():
    images(*(f"{folder}/{number}.png" for folder in ("train", "test") for number in range(3)))
    frame = pd.DataFrame({"id": range(3), "label": list("aba"), "split": ["train", "train", "test"]})
    frame.to_csv("train.csv", index=False)
    assert find_splits("train.csv").samples["test"].paths == ["train/2.png"]
    with pytest.raises(dl.InputError, match=r"could be .*train/2\.png or .*test/2\.png"):
        find_splits(frame)
    assert find_splits(frame.assign(id=[0, 1, 0])).samples["test"].paths == ["test/0.png"]


@pytest.mark.parametrize(
    ("text", "options", "classes", "labels"),
    [
        ("file,tags\n1.png,\"['a', 'b, c']\"\n2.png,[]\n", {}, ["a", "b, c"], ["11", "00"]),
        ("file,ids\n1.png,0\n2.png,1\n3.png,0\n4.png,0|1\n", {}, ["0", "1"], ["10", "01", "10", "11"]),
        ("file,label\n1.png,-1\n2.png,1\n", {"uncertain": "zeros"}, ["label"], ["0", "1"]),
        ("file A B\n1.png 1 0\n2.png 1 1\n", {}, ["A", "B"], ["10", "11"]),
        ("file,Sex,A,B,fold\n1.png,0,1,0,1\n2.png,1,1,1,0\n", {}, ["A", "B"], ["10", "11"]),
    ],
)
def test_further_ways_to_write_several_labels(text, options, classes, labels):
    found, by_file = everything(write("t.csv", text), **options)
    assert (found, [by_file[name] for name in sorted(by_file)]) == (classes, labels)


def test_vectors_in_a_dataframe_and_tables_inside_split_folders():
    frame = pd.DataFrame({"file": ["1.png", "2.png"], "labels": [[1, 0, 0], [0, 1, 1]]})
    assert list(everything(frame)[1].values()) == ["100", "011"]
    for split in ("train", "valid"):
        images(f"d/{split}/1.png")
        write(f"d/{split}/_classes.csv", "filename, cat, dog\n1.png, 1, 0\n")
    assert everything("d") == (["cat", "dog"], {"d/train/1.png": "10", "d/valid/1.png": "10"})


def test_doubtful_classes_and_training_images_under_other_labels_warn():
    assert "label_separator=';'" in find_splits(write("t.csv", "id,label\n1,a\n2,a;b\n3,b;a\n")).warnings[0]
    assert "except for 'n/a'" in find_splits(write("t.csv", "id,label\n1,1\n2,2\n3,3\n4,n/a\n")).warnings[0]
    images(*(f"{number}.png" for number in range(6)))
    frame = pd.DataFrame({"id": range(6), "label": list("ab") * 3})
    with pytest.warns(UserWarning, match="6 of these images are training images"):
        dl.load(dl.fit(dl.Classify(data=frame, steps=1))).evaluate("test", data=frame.assign(label=list("ba") * 3))
