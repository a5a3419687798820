"""A number is of the model and the samples that it names, and a launch returns only the very same run."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import FIXTURES, cli, make_images
from safetensors import safe_open
from scenes import make_scenes, save, scene, tiny_segmenter
from tiny import net
from torch import nn
from torchvision.datasets import ImageFolder

import dltoolkit as dl
from dltoolkit.evaluation.stored import stored_report
from dltoolkit.recipes.export import description_of


def zeroed(trained):
    nn.init.zeros_(next(trained.model.parameters()))


def hooked(trained):
    trained.model.register_forward_hook(lambda *call: -call[2])


def replaced(trained):
    trained.model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def dilated(trained):
    for layer in trained.model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.dilation = layer.padding = (8, 8)


@pytest.mark.parametrize("change", [zeroed, hooked, replaced, dilated])
def test_a_changed_model_s_scores_are_its_own_and_replace_nothing(digits_run, change):
    run = dl.Run(shutil.copytree(digits_run, "run"))
    trained = dl.load(run)
    assert trained.evaluate("test")["kept_as"] == trained.evaluate("test")["kept_as"] == "test"
    before = run.predictions("test")
    change(trained)
    report = trained.report("test")
    assert report.scores["accuracy"] < 0.5 and "changed since it was loaded" in repr(report)
    assert run.predictions("test").equals(before) and run.predictions("test", step=trained.step).equals(before)
    assert not run.predictions(report.scores["kept_as"]).equals(before)


def test_every_view_of_a_study_is_of_the_checkpoints_that_it_scored():
    study = dl.Sweep(shutil.copytree(FIXTURES / "second-release/runs/study", "study"))
    last = [run.history()["val/auroc"].iloc[-1] for run in study.runs]
    for run in study.runs:  # as if the first evaluation had been the best
        status = json.loads((run.path / "status.json").read_text())
        status["best"] |= {"step": 1, "value": 0.999}
        (run.path / "status.json").write_text(json.dumps(status))
        torch.save(torch.load(run.path / "checkpoints/best.pt") | {"step": 1}, run.path / "checkpoints/best.pt")
    assert [each.step for each in dl.load(study).members] == [dl.load(run).step for run in study.best] == [4, 4]
    assert [each.step for each in dl.load(study, checkpoint="best").members] == [1, 1]
    assert list(dl.compare(study).scores["val/auroc"]) == last
    assert stored_report(study.runs[0]).scores["step"] == 4 and "0.999" not in cli("ls", "study").stdout
    browser = dl.RunBrowser("study")
    assert "0.999" not in browser._table.view.data
    browser.close()


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A folder whose disease comes first in the alphabet, and a model of it that makes mistakes."""
    folder = make_images(tmp_path_factory.mktemp("scans"), {"cancer": 60, "normal": 60})
    for number in range(0, 60, 5):
        (folder / f"cancer/{number}.png").rename(folder / f"normal/moved{number}.png")
        (folder / f"normal/{number}.png").rename(folder / f"cancer/moved{number}.png")
    recipe = dl.Classify(data=folder, model=net, steps=60, lr=0.1, val_fraction=0.5)
    return folder, dl.fit(recipe, out=tmp_path_factory.mktemp("run"))


def test_a_target_is_about_the_positive_class_which_has_to_be_known(scans):
    folder, run = scans
    trained, rule = dl.load(run), "sensitivity=0.95"
    for call in (trained.report, lambda **how: trained.predict(folder, **how)):
        with pytest.raises(dl.InputError, match="positive_class='cancer'"):
            call(thresholds=rule)
    for name in ("cancer", "normal"):
        assert trained.report(thresholds=rule, positive_class=name).table.loc[name, "sensitivity"] >= 0.95
    printed = cli("report", run.path, "--thresholds", rule, "--positive-class", "cancer", "--json").stdout
    assert json.loads(printed)["positive_class"] == "cancer"
    named = dl.fit(dl.Classify(data=folder, model=net, steps=1, positive_class="cancer"))
    settled = dl.fit(dl.Classify(data=make_images(Path("set"), {"Yes": 9, "no": 9}), model=net, steps=1))
    assert [dl.load(each).report(thresholds=rule).scores["positive_class"] for each in (named, settled)] == [
        "cancer",
        "Yes",
    ]
    with pytest.raises(dl.InputError, match="the classes are"):
        dl.Classify(data=folder, positive_class="tumour").plan()


def test_a_threshold_decides_alike_before_and_after_calibration(scans):
    folder, run = scans
    plain, calibrated = dl.load(run), dl.load(run).calibrate()
    assert abs(calibrated.temperature - 1) > 0.02
    rule = {"thresholds": "sensitivity=0.9", "positive_class": "cancer"}
    before, after = plain.report(**rule), calibrated.report(**rule)
    assert after.thresholds == pytest.approx(before.thresholds)
    for given in (before.thresholds, *np.quantile(plain.predict(folder)["prob_normal"], [0.2, 0.8])):
        assert calibrated.predict(folder, thresholds=given)["label"].equals(
            plain.predict(folder, thresholds=given)["label"]
        )
    table = calibrated.predict(folder, thresholds=after.thresholds)
    assert (table["label"] == "cancer").equals(table["prob_cancer"] > after.scores["calibrated_thresholds"]["cancer"])


def test_a_score_s_direction_comes_from_one_table():
    def train():
        job = dl.current_job()
        for step in range(3):
            job.log(step, "val", brier_score=1 - step / 3, mae=3 - step, perplexity=9 - step, odd_score=-step)

    assert json.loads((dl.fit(train, out="runs/a").path / "status.json").read_text())["best"]["step"] == 2
    browser = dl.RunBrowser("runs")
    browser.refresh()
    descends = {column.key: column.descends for column in browser._table.columns}
    assert not any(descends[f"score/{name}"] for name in ("brier_score", "mae", "perplexity"))
    browser.close()
    with pytest.raises(dl.InputError, match="Is a higher 'odd_score' better"):
        dl.fit(dl.Function(function=train, monitor="odd_score"))


def reading(config, data, results, weights):
    Path(results).write_text(Path(config).read_text() + str(len(list(Path(data).iterdir()))))
    torch.save(torch.rand(1), weights)
    if Path("edit").exists():
        raise RuntimeError("a crash")


def test_files_that_arguments_name_are_part_of_the_experiment_unless_the_loop_writes_them():
    for name in ("job.json", "results.txt", "model.pt"):
        Path(name).write_text("1")
    make_images(Path("photos"), {"a": 2})
    args = {"config": Path("job.json"), "data": "photos/a", "results": "results.txt", "weights": "model.pt"}
    recipe = dl.Function(function=reading, args=args)
    run = dl.fit(recipe, out="run")
    dl.fit(recipe, out="another")
    Path("job.json").write_text("1")
    assert dl.fit(recipe, out="run") == run
    for changed in ("photos/a/2.png", "job.json"):
        Path(changed).write_text("2")
        with pytest.raises(dl.InputError, match=f"different run.*{changed}"):
            dl.fit(recipe, out="run")

    Path("edit").touch()
    with pytest.raises(RuntimeError):
        dl.fit(recipe, out="failed")
    Path("edit").unlink()
    Path("job.json").write_text("3")
    with pytest.raises(dl.InputError, match=r"job\.json has changed"):
        dl.Run("failed").resume()


@pytest.mark.parametrize("named", ["data", "data/*.txt"])
def test_a_folder_that_a_loop_reads_counts_although_it_keeps_a_cache_there(named):
    def train(data):
        Path("data/cache.bin").write_text(str(torch.rand(())))
        return [file.read_text() for file in Path("data").glob("*.txt")]

    Path("data").mkdir()
    Path("data/labels.txt").write_text("1")
    recipe = dl.Function(function=train, args={"data": named})
    assert dl.fit(recipe, out="run") == dl.fit(recipe, out="run")
    Path("data/labels.txt").write_text("2")
    with pytest.raises(dl.InputError, match=r"labels\.txt"):
        dl.fit(recipe, out="run")


def test_results_that_another_run_has_added_to_do_not_bar_a_resume():
    def train(seed, results="results.csv"):
        if not seed and not Path("crashed").exists():
            Path("crashed").touch()
            raise RuntimeError("a crash")
        with Path(results).open("a") as file:
            file.write(str(seed))

    Path("results.csv").touch()
    first, second = (dl.Function(function=train, args={"seed": seed}) for seed in (0, 1))
    with pytest.raises(RuntimeError):
        dl.fit(first, out="run")
    dl.fit(second)
    dl.fit(first, out="run", if_exists="resume")
    assert Path("results.csv").read_text() == "10"


@pytest.mark.slow
def test_a_script_s_config_counts_and_a_job_that_waited_does_not_read_a_later_one():
    Path("train.py").write_text("import sys; print(open(sys.argv[1].partition('=')[2]).read())")
    Path("job.yaml").write_text("lr: 1")
    recipe = dl.Script(path="train.py", args=["--config=job.yaml"])
    run = dl.launch(recipe, out="run")
    Path("job.yaml").write_text("lr: 2")
    with pytest.raises(dl.InputError, match=r"job\.yaml"):
        dl.launch(recipe, out="run")
    try:
        assert "lr: 1" in run.wait().log()
    except dl.JobError as error:
        assert "job.yaml has changed" in str(error)


@pytest.mark.parametrize("make", [lambda: ImageFolder("photos"), lambda: lambda: ImageFolder("photos")])
def test_the_files_behind_an_image_folder_are_part_of_the_experiment(make):
    make_images(Path("photos"), {"a": 5, "b": 5})
    run = dl.fit(dl.Classify(data=make(), model=net, steps=1), out="run")
    assert dl.fit(dl.Classify(data=make(), model=net, steps=1), out="run") == run
    save(scene(0, (16, 16))[0], "photos/b/3.png")
    for again in (
        lambda: dl.fit(dl.Classify(data=make(), model=net, steps=1), out="run"),
        lambda: dl.load(run).evaluate(),
        lambda: run.resume(steps=2),
    ):
        with pytest.raises(dl.InputError, match=r"photos/b/3\.png"):
            again()


def timestamps():
    make_images(Path(), {"images": 20})
    table = pd.DataFrame({"image": [f"images/{number}.png" for number in range(20)], "time": 1.7e9 + np.arange(20) / 4})
    return table, dl.load(dl.fit(dl.Regress(data=table, model=net, steps=2)))


def test_numbers_with_a_large_offset_keep_their_digits():
    table, trained = timestamps()
    predicted = trained.predict(list(table["image"]))["time"]
    assert trained.evaluate(data=table, split="train")["mae"] == pytest.approx(
        (predicted - table["time"]).abs().mean(), abs=1e-4
    )
    written = pd.read_csv(trained.predict(list(table["image"]), out="times.csv"))
    assert (written["time"] - predicted).abs().max() < 1e-4


@pytest.mark.slow
def test_they_keep_their_digits_in_onnx():
    _, trained = timestamps()
    pixels = trained.preprocess("images/0.png", normalize=False)[None].numpy()
    (values,) = onnxruntime.InferenceSession(trained.export("model.onnx")).run(None, {"images": pixels})
    assert abs(values[0, 0] - trained.predict("images/0.png")["time"][0]) < 1e-3


def test_other_data_is_headed_as_such_and_checked_for_copies_of_training_images():
    trained = dl.load(dl.fit(dl.Segment(data=make_scenes("scenes"), model=tiny_segmenter, steps=1)))
    make_scenes("lab", image="images/copy{}.png", mask="masks/copy{}.png")
    with pytest.warns(UserWarning, match="11 of these images are training images"):
        report = trained.report(data="lab")
    assert repr(report).startswith("Other data (lab): 12 images") and report.scores["split"] == "other"


def test_other_images_with_the_names_and_sizes_of_training_images_are_not_taken_for_them():
    for seed, folder in enumerate(["ours", "theirs"]):
        make_images(Path(folder), {"a": 10, "b": 10}, seed=seed, suffix=".bmp")
    assert Path("ours/a/0.bmp").stat().st_size == Path("theirs/a/0.bmp").stat().st_size
    trained = dl.load(dl.fit(dl.Classify(data="ours", model="convnet", steps=2)))
    scores = trained.evaluate(data="theirs")
    assert "warnings" not in scores and not scores["chose_checkpoint"]
    with pytest.warns(UserWarning, match="18 of these images are training images, which"):
        assert trained.evaluate(data=shutil.copytree("ours", "copied"))["chose_checkpoint"]


def test_an_export_holds_no_path(tmp_path):
    arguments = {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.bin")}, "drop_rate": 0.1}
    run = dl.fit(dl.Classify(data="digits", model="test_resnet", model_args=arguments, steps=1))
    with safe_open(dl.load(run).export("model.safetensors"), "pt") as file:
        assert str(tmp_path) not in file.metadata()["dltoolkit"] and "drop_rate" in file.metadata()["dltoolkit"]
    options = {"model": f"hf:{tmp_path}", "backbone": str(run.path)}
    assert description_of({"recipe": "segment", "options": options}, 1)["options"] == {"model": None, "backbone": None}


@pytest.mark.slow
def test_a_sweep_shows_the_options_that_follow_its_grid(capsys):
    sweep = dl.sweep(dl.Classify(data="digits", steps=1), {"model": ["convnet", "test_resnet"]}, devices="cpu")
    assert "also differ in image_size: 8, 32" in capsys.readouterr().err
    board = sweep.wait().leaderboard().set_index("model")
    assert dict(board["image_size"]) == {"convnet": 8, "test_resnet": 32} and board["lr"].nunique() == 2
