"""What the second release stored, and the cuts that it made. Never regenerate a fixture: add a migration."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
from helpers import FIXTURES, needs_no_downgrade, run_cells

import dltoolkit as dl

RELEASED = FIXTURES / "second-release"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
CUTS = json.loads((RELEASED / "cuts.json").read_text())
TRAINED = ["segment", "regress", "head-first", "dataset", "stacks", "tiles"]

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stored pickles hold 3.11's bytecode")


@pytest.fixture(autouse=True)
def cells():
    """The project, as if it had been made in the working folder."""
    here = Path.cwd()
    shutil.copytree(RELEASED, here, dirs_exist_ok=True)
    for file in here.glob("runs/**/*.json"):
        if file.name != "index.json":
            held = json.loads(file.read_text().replace('"/project', f'"{here}'))
            file.write_text(json.dumps(held | {"created": time.time() + 1} if "created" in held else held))
    return run_cells(Path("notebook.py").read_text())


def scores_among(scores, expected):
    return {name: scores[name] for name in expected}


@pytest.mark.parametrize("name", TRAINED)
def test_a_run_gives_the_same_scores(name):
    expected = EXPECTED[name]["scores"]
    scores = dl.load(f"runs/{name}", device="cpu").evaluate()
    assert scores_among(scores, expected) == pytest.approx(expected, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("name", [*TRAINED, "function"])
def test_the_same_launch_returns_the_run(cells, name):
    before = dl.Run(f"runs/{name}").config
    assert dl.fit(cells["recipes"][name], out=f"runs/{name}", devices="cpu").config == before


@pytest.mark.slow
def test_runs_resume_to_the_same_losses():
    for name in TRAINED:
        history = dl.Run(f"runs/{name}").resume(steps=6).wait().history()
        assert history["val/loss"].iloc[-1] == pytest.approx(EXPECTED[name]["loss_at_step_6"], abs=1e-3), name


@pytest.mark.slow
def test_loops_resume_to_the_end_of_unbroken_ones():
    function, script = (dl.Run(f"runs/{name}").resume() for name in ("function", "script"))
    assert function.wait().result == pytest.approx(EXPECTED["function"]["result"], abs=1e-5)
    assert script.wait().history()["val/loss"].tolist() == pytest.approx(EXPECTED["script"]["losses"], abs=1e-5)
    assert "Resuming from step 3" in function.log() and "Resuming from step 3" in script.log()


def test_a_cross_validation_gives_the_same_report(cells):
    study, expected = dl.cross_validate(cells["study"], folds=2, out="runs/study"), EXPECTED["study"]
    assert study.status == "finished" and study.leaderboard()["mean"][0] == pytest.approx(expected["mean"])
    assert scores_among(study.report(bootstrap=0).scores, expected["scores"]) == pytest.approx(expected["scores"])


def test_notes_and_tags_are_kept():
    run = dl.Run("runs/head-first")
    assert (run.note, run.tags) == ("A linear probe first.\nThen all of it: 50% <better>", ["baseline", "paper"])


@pytest.mark.parametrize("name", dict.fromkeys(key.partition(",")[0] for key in CUTS))
def test_a_seed_gives_the_same_cut(cells, name):
    for seed in range(3):
        manifest = cells["cuts"][name].replace(split_seed=seed).plan().manifest
        val = {key: manifest["val"].get(key) for key in ("ids", "labels", "groups", "file_digests")}
        assert {"train": len(manifest["train"]["ids"])} | val == CUTS[f"{name}, {seed}"]


@pytest.mark.parametrize("name", ["classify", "regress"])
@needs_no_downgrade
def test_a_subclass_of_a_built_in_recipe_opens(name):
    stored = FIXTURES / "second-release-subclasses"
    run = dl.Run(shutil.copytree(stored / "runs" / name, f"subclass-{name}"))
    trained = dl.load(run, device="cpu", trust=True)
    assert trained.evaluate()["loss"] == pytest.approx(json.loads((stored / "losses.json").read_text())[name], abs=1e-5)
    assert len(trained.report().worst(2)) == 2 and type(trained.plan.recipe).__name__ == f"Own{name.title()}"


def test_an_older_segmenter_gets_each_image_s_scores_by_being_evaluated_again():
    before = dl.save_html("runs/segment", "before.html").read_text()
    assert "dl.load(run).report()" in before and "The worst images" in before and "(mean)" in before
    report = dl.load("runs/segment", device="cpu").report(bootstrap=20)
    assert report.per_image["hd95"].notna().all() and "image_dice_low" in report.table
    assert "hd95" in dl.save_html("runs/segment", "after.html").read_text()
