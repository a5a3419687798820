"""Selecting samples, and adding them to a classifier's training."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_UNET, code_on, contents, make_images, run_cells
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.data.named import load_part
from dltoolkit.errors import InputError
from dltoolkit.generative.generated import write_png


@pytest.fixture
def samples(tmp_path):
    """Test digits in class folders, every third one in the wrong folder."""
    digits = load_part("digits", "test", root=None)
    for number, (image, label) in enumerate(zip(digits.images[:150], digits.labels, strict=False)):
        write_png(tmp_path / f"samples/{(label + (number % 3 == 0)) % 10}/{number}.png", image)
    return tmp_path / "samples"


def test_selection_is_by_the_nearest_centroid_of_real_training_images(digits_run, samples, tmp_path):
    table, trained = dl.select(samples, classifier=digits_run, out="kept", per_class=4), dl.load(digits_run)
    real, train = (
        load_part("digits", "train", root=None),
        json.loads((digits_run.path / "manifest.json").read_text())["train"],
    )
    rows = [int(name.rpartition("/")[2]) for name in train["ids"]]
    oracle = NearestCentroid().fit(normalize(trained.features(real.images[rows]).double()), train["labels"])
    features, labels = normalize(trained.features(table["path"]).double()), table["label"].astype(int)
    assert table["nearest"].astype(int).tolist() == oracle.predict(features).tolist()
    assert table["distance"].tolist() == pytest.approx(
        np.linalg.norm(features - oracle.centroids_[labels], axis=1), abs=1e-5
    )
    closest = table.query("label == nearest").sort_values("distance").groupby("label").head(4)
    assert sorted(closest["path"]) == sorted(table["path"][table["kept"]])
    assert {samples / file.relative_to(tmp_path / "kept") for file in tmp_path.glob("kept/*/*")} == set(
        map(type(samples), closest["path"])
    )


def test_selecting_again_changes_nothing_and_other_images_are_never_replaced(digits_run, samples, tmp_path, capsys):
    command = ["select", "samples", "--classifier", str(digits_run.path), "--out", "kept", "--per-class"]
    assert main([*command, "3"]) == 0 and capsys.readouterr().out.split()[:6] == [
        "class",
        "samples",
        "kept",
        "0",
        str(len(list(samples.glob("0/*")))),
        "3",
    ]
    before = contents(tmp_path)
    assert main([*command, "3"]) == 0 and main([*command, "2"]) == 2
    assert "not part of this selection" in capsys.readouterr().err and contents(tmp_path) == before
    with pytest.warns(UserWarning, match="Too few samples"):
        dl.select(samples, classifier=digits_run, out="all", per_class=1000)
    make_images(tmp_path, {"flat": 1})
    for source, out, cause in [
        ("flat", "new", "has no class"),
        ("samples", "samples/in", "apart"),
        ("none", "new", "no images"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.select(source, classifier=digits_run, out=out)


@pytest.mark.parametrize("options", [{}, {"transform": np.asarray}, {"model": "resnet10t", "pretrained": False}])
def test_extra_data_is_trained_on_and_never_validated_on(digits_run, samples, options):
    plan = dl.Classify(data="digits", extra_data=samples, **options).plan()
    real = json.loads((digits_run.path / "manifest.json").read_text())
    assert {split: plan.manifest[split] for split in real} == real
    seen = Counter(
        label for batch in plan.recipe.build_batches(plan, "train", True).epoch() for label in batch[1].tolist()
    )
    assert seen == Counter(real["train"]["labels"] + [int(file.parent.name) for file in samples.glob("*/*")])
    assert sum(batch.size for batch in plan.recipe.build_batches(plan, "train", False).epoch()) == 1295


def test_the_form_and_the_data_report_show_extra_data(samples):
    recipe = dl.Classify(data="digits", extra_data=samples)
    assert dl.inspect_data(recipe).counts["extra"].sum() == 150
    (form := dl.LaunchPanel(recipe)).preview()
    assert "150 extra" in form._batch.value
    form.close()


def test_classes_that_cannot_be_folders_go_from_sampling_to_training(tmp_path):
    files = list(make_images(tmp_path, {"a": 12, "b": 12}, size=(8, 8)).glob("?/*"))
    names = {"a": "T-shirt/top", "b": ".."}
    table = pd.DataFrame({"path": map(str, files), "class": [names[file.parent.name] for file in files]})
    trained = dl.load(dl.fit(dl.Diffusion(data=table, conditional=True, steps=1, **TINY_UNET)))
    trained.save_samples(6, "out", class_folders=True)
    assert sorted(folder.name for folder in (tmp_path / "out").iterdir()) == ["T-shirt_top", "__"]
    run = dl.fit(dl.Classify(data=table, extra_data="out", steps=2, balance=True, class_weights="balanced"))
    extra = json.loads((run.path / "manifest.json").read_text())["extra"]
    assert {
        (name[0], run.config["classes"][label]) for name, label in zip(extra["ids"], extra["labels"], strict=True)
    } == {("T", "T-shirt/top"), ("_", "..")}

    shutil.rmtree("out/__")
    with pytest.raises(InputError, match="changed or gone"):
        run.resume(steps=4)


def test_extra_data_that_would_leak_or_mislead_is_refused(tmp_path):
    make_images(tmp_path, {"real/a": 10, "real/b": 10, "other/c": 1})
    tensors = torch.zeros(20, 3, 16, 16), torch.arange(20) % 2
    make_images(tmp_path, {"numbered/0": 1})
    for data, extra, cause in [
        ("real", "real", "share"),
        ("real", "other", "Training has no class 'c'"),
        ("real", "digits", "class folders or a label table"),
        (tensors, "numbered", "tensors that its Dataset prepared"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.Classify(data=data, extra_data=extra).plan()


def test_the_guide_s_teacher_generator_and_student_run(tmp_path):
    make_images(tmp_path / "labelled", {"a": 10, "b": 10}, size=(8, 8))
    (tmp_path / "unlabelled").mkdir()
    for number, level in enumerate(np.linspace(0, 245, 40).astype("uint8")):
        write_png(tmp_path / f"unlabelled/{number}.png", level + torch.randint(10, (3, 8, 8), dtype=torch.uint8))
    code = code_on("reference/latent")[0].replace("steps=600", "steps=30").replace("2000", "3").replace("4000", "6")
    made = run_cells(f"import dltoolkit as dl\n{code}\ncontrol = dl.fit(classifier.replace(extra_data='taught.csv'))")
    assert " 6 extra" in made["student"].config["notes"][0] and " 40 extra" in made["control"].config["notes"][0]
