"""Every code block on the how-to pages, run in order on small data."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROJECT, make_images, run_page
from PIL import Image, ImageDraw
from safetensors import safe_open

import dltoolkit as dl


@pytest.fixture(autouse=True)
def scans():
    counts = {"train/cancer": 20, "train/healthy": 20, "test/cancer": 10, "test/healthy": 10}
    make_images(Path("scans"), counts)
    make_images(Path("other-hospital"), {"cancer": 7, "healthy": 8}, seed=1)
    make_images(Path(), {"unlabelled": 3}, seed=2)


def make_cracks(folder, count, seed):
    generator = np.random.default_rng(seed)
    for kind in ("images", "masks"):
        Path(folder, kind).mkdir(parents=True)
    for number in range(count):
        mask = Image.new("L", (32, 32))
        ImageDraw.Draw(mask).line(generator.integers(32, size=4).tolist(), fill=255, width=4)
        pixels = generator.integers(100, size=(32, 32, 3)) + np.array(mask)[..., None] // 2
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/images/{number}.jpg")
        mask.save(f"{folder}/masks/{number}.png")


def test_each_page_has_a_test():
    tests = "".join(file.read_text() for file in PROJECT.glob("tests/*/test_*.py"))
    pages = {file.stem for file in PROJECT.glob("nbs/how-to/*.qmd")}
    assert set(re.findall(r'run_page\("how-to/(\w+)"', tests)) == pages


@pytest.mark.slow
def test_an_outside_test_set():
    page = run_page("how-to/outside_test_set")
    assert page["report"].scores["n"] == page["scores"]["n"] == 15 and len(page["predictions"]) == 3
    assert json.loads(Path("outside/report.json").read_text())["accuracy"] == page["report"].scores["accuracy"]


@pytest.mark.slow
def test_an_operating_point():
    page = run_page("how-to/operating_point", {"trials=10": "trials=2"})
    threshold = page["report"].thresholds["cancer"]
    predictions = page["predictions"]
    assert ((predictions["prob_cancer"] > threshold) == (predictions["label"] == "cancer")).all()
    assert page["trained"].report().table.loc["cancer", "sensitivity"] >= 0.95
    assert "The lr came from a search of 2 trials" in page["trained"].methods()
    with pytest.raises(dl.InputError, match=r"is a file.*init_from"):
        dl.load("model.safetensors")
    as_run = dl.load(dl.fit(dl.Classify(data="scans/", init_from="model.safetensors", eval_only=True)))
    assert np.allclose(as_run.predict("unlabelled/")["prob_cancer"], predictions["prob_cancer"], atol=1e-5)
    with safe_open("model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["dltoolkit"])["thresholds"]["cancer"] == pytest.approx(threshold)


@pytest.mark.slow
def test_comparing_two_segmenters(capsys):
    make_cracks("cracks", 12, seed=0)
    make_cracks("other-city", 5, seed=1)
    page = run_page("how-to/compare_models", {"steps=300": "steps=3, pretrained=False", "folds=3": "folds=2"})
    assert page["report"].scores["n"] == 12 and page["outside"]["small"].scores["n"] == 5
    assert page["outside_result"].loc["crack", "a"] == pytest.approx(page["table"].loc["large", "dice"])
    assert len(list(Path("predicted").rglob("*.png"))) == 5 and len(list(Path("paper").glob("*/*.tex"))) == 2
    assert page["table"].loc["large", "dice"] == page["outside"]["large"].table.loc["crack", "dice"]
    for clause in ["each of the 12 samples", "scaling by 0.8 to 1.25 and colour jitter", "128, 64, 32 and 16 channels"]:
        assert clause in page["large"].methods()
    notes = Path("paper/small/report-notes.txt").read_text()
    assert notes.count("Run: runs/small/") == 2 and "Other data (other-city): 5 images" in notes
    capsys.readouterr()
    dl.compare(page["large"], page["small"]).test("dice", data="other-city/")
    page["ensemble"].evaluate(data="other-city/")
    assert capsys.readouterr().err.count("Each image is paired with a mask") == 2
    assert page["ensemble"].predict("other-city/")["path"].str.contains("images").tolist() == [True] * 5


@pytest.mark.slow
def test_a_refused_download():
    Path("download").mkdir()
    for folder, name in {"cancer": "cat", "healthy": "dog"}.items():
        for file in Path("scans/train", folder).iterdir():
            Image.open(file).save(f"download/{name}.{file.stem}.jpg")
    page = run_page("how-to/refused_download")
    assert page["counts"].equals(dl.inspect_data(page["from_table"]).counts)
    assert page["from_table"].plan().facts["classes"] == ["cat", "dog"]


@pytest.mark.slow
def test_a_nan_loss():
    assert run_page("how-to/nan_loss")["run"].status == "finished"


@pytest.mark.slow
def test_a_model_that_does_not_learn():
    assert 1e-5 < run_page("how-to/not_learning")["better"].lr < 1


@pytest.mark.slow
def test_making_it_faster():
    page = run_page("how-to/faster", {"minutes=0.25": "minutes=0.03"})
    assert page["found"].shares["backward"] > 0 and page["run"].config["options"]["steps"] > 0


@pytest.mark.slow
def test_an_own_loop_logs_the_exact_accuracy_of_its_uneven_shares():
    page = run_page("how-to/own_loop")
    images, labels = page["val_set"].tensors
    with torch.no_grad():
        accuracy = (page["net"](images).argmax(1) == labels).double().mean().item()
    assert len(labels) % 2 and accuracy > 0.85
    logged = page["run"].history()["val/accuracy"].dropna()
    assert logged.max() == pytest.approx(accuracy) and page["run"].result == pytest.approx(logged.iloc[-1])


@pytest.mark.slow
def test_continuing_a_run():
    page = run_page("how-to/resume")
    assert page["run"].history()["epoch"].max() == 10 and page["second"].config["options"]["lr"] == 1e-4


@pytest.mark.slow
def test_coming_from_lightning_or_fastai():
    page = run_page("how-to/from_lightning")
    assert page["as_it_is"].history()["train/loss"].notna().any()
    assert page["as_task"].history()["val/accuracy"].max() > 0.8 and len(page["predictions"]) == 3


@pytest.mark.slow
def test_each_way_to_deploy_gives_the_probabilities_of_predict():
    Image.open("unlabelled/0.png").resize((32, 32)).save("new.jpg")
    page = run_page("how-to/deploy")
    expected = page["trained"].predict("new.jpg").filter(like="prob_").to_numpy()[0]
    from_onnx = page["session"].run(None, {"images": page["images"]})[0][0]
    from_graph = page["model"](page["prepare"](page["image"])[None]).softmax(1)[0].detach()
    for found in (from_onnx, page["probabilities"], from_graph):
        np.testing.assert_allclose(found, expected, atol=1e-4)
