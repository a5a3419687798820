"""A file whose name we chose never replaces or deletes one that we did not write."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import cli, contents, make_images
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scenes import make_scenes, save, scene, tiny_segmenter
from torch import nn

import dltoolkit as dl
from dltoolkit.generative.generated import Generated


def test_a_report_replaces_only_an_earlier_report(digits_run):
    report = dl.load(digits_run).report()
    report._plots = ()
    report.save("paper")
    dl.load(digits_run).report("test").save("paper")
    assert json.loads(Path("paper/report.json").read_text())["split"] == "test"
    for name in ("report.tex", "report.md"):
        Path("paper", name).write_text("mine")
    before = contents("paper")
    with pytest.raises(dl.InputError, match=r"report\.tex.*report\.md.*Nothing was written"):
        report.save("paper")
    assert contents("paper") == before


def test_a_page_and_a_picture_of_the_user_s_stay_in_a_run(digits_run):
    run, tidy = (dl.Run(shutil.copytree(digits_run, name)) for name in ("run", "tidy"))
    for name in ("report.html", "curves.png"):
        (run.path / name).write_text("mine")
    with pytest.raises(dl.InputError, match=r"report\.html"):
        dl.save_html(run)
    assert cli("watch", run.path).returncode == cli("watch", tidy.path).returncode == 0
    assert (tidy.path / "curves.png").exists()
    run.delete()
    tidy.delete()
    assert {file.name: held for file, held in contents("run").items()} == {
        "report.html": b"mine",
        "curves.png": b"mine",
    }
    assert not tidy.path.exists()


NAMES = ["result.pt", "checkpoints/best.pt", "checkpoints/step-00000001.pt", "samples/grid-00000001.png"]
NAMES += ["manifest.json", "evaluations/best.json", "checkpoints/last.pt"]


def saving_everywhere(restores):
    job, model = dl.current_job(), nn.Linear(1, 1)
    if restores:
        job.restore(model=model)
    for name in NAMES:
        (job.folder / name).parent.mkdir(exist_ok=True)
        (job.folder / name).write_text(f"my {name}")
    for step in range(3):
        job.log(step, "val", accuracy=float(step == 1))
        job.log(step, grid=torch.zeros(1, 4, 4))
        if restores:
            job.checkpoint(step)
    assert (job.folder / "checkpoints/best.pt").read_text() == "my checkpoints/best.pt"
    return 7


@pytest.mark.parametrize("restores", [False, True])
def test_a_loop_s_files_outlast_its_run_s_end_pruning_and_deletion(restores):
    run = dl.fit(dl.Function(function=saving_everywhere, args={"restores": restores}, checkpoint_every=1), out="run")
    assert run.result == 7
    if restores:
        assert dl.load(run, model=nn.Linear(1, 1)).step == 1
    dl.prune_checkpoints(run)
    run.delete()
    assert sorted(contents("run").values()) == sorted(f"my {name}".encode() for name in NAMES)


def test_a_mask_replaces_only_an_untouched_prediction_for_the_same_image():
    trained = dl.load(dl.fit(dl.Segment(data=make_scenes("scenes"), model=tiny_segmenter, steps=1)))
    for seed, site in enumerate("ab"):
        save(scene(seed)[0], f"{site}/1.png")
    trained.predict("a", out="masks")
    trained.predict(shutil.move("a", "moved"), out="masks")
    trained.predict(scene(0)[0], out="masks")
    before = contents("masks")
    for other in ("b", scene(1)[0]):
        with pytest.raises(dl.InputError, match="mask of another image"):
            trained.predict(other, out="masks")
    assert contents("masks") == before

    with Image.open("masks/1.png") as mask:  # an editor that keeps the file's text
        text = PngInfo()
        for key, value in mask.text.items():
            text.add_text(key, value)
        mask.point(lambda value: value + 1).save("masks/1.png", pnginfo=text)
    with pytest.raises(dl.InputError, match="not a prediction"):
        trained.predict("moved", out="masks")


def test_frames_and_partial_predictions_do_not_replace_files(digits_run):
    save(scene(0)[0], "frames/000000/001.png")
    with pytest.raises(dl.InputError, match=r"001\.png"):
        Generated._of(torch.zeros(1, 3, 1, 4, 4, dtype=torch.uint8), None).save_frames("frames")
    Path("labels.csv.partial").write_text("mine")
    with pytest.raises(dl.InputError, match="partial"):
        dl.load(digits_run).predict(make_images(Path("new"), {"a": 1}), out="labels.csv")


def test_predictions_that_were_given_another_column_are_not_replaced(digits_run):
    trained, folder = dl.load(digits_run), make_images(Path("new"), {"a": 1})
    for _ in range(2):
        table = pd.read_csv(trained.predict(folder, out="labels.csv"))
    table.insert(1, "checked", "yes")
    table.to_csv("labels.csv", index=False)
    with pytest.raises(dl.InputError, match="there already"):
        trained.predict(folder, out="labels.csv")


def test_a_date_in_a_name_is_not_taken_for_a_step(digits_run):
    run = dl.Run(shutil.copytree(digits_run, "run"))
    for name in ("logs/20270101.log", "samples/figure-20270101.png"):
        (run.path / name).parent.mkdir(exist_ok=True)
        (run.path / name).write_text("mine")
    run.delete()
    assert list(contents("run").values()) == [b"mine"] * 2
