"""A notebook that was written for the first release, run again today and after later upgrades."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, PROJECT, contents, needs_no_downgrade, run_cells

import dltoolkit as dl

RELEASED = FIXTURES / "format-1-code"
NOTEBOOK = (RELEASED / "notebook.py").read_text()
KINDS = ["model", "task", "recipe"]
needs_pickles = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stored pickles hold 3.11's bytecode")


def stored_files(folder):
    return {path: held for path, held in contents(folder).items() if path.name not in (".lock", ".claim")}


@pytest.fixture
def runs():
    return shutil.copytree(RELEASED / "runs", Path("runs"))


@pytest.fixture
def notebook(beside):
    beside("layers.py", (RELEASED / "layers.py").read_text())
    return run_cells(NOTEBOOK)


@needs_pickles
@pytest.mark.parametrize("name", [*KINDS, "sweep/lr=0.1,seed=0"])
@needs_no_downgrade
def test_a_released_run_with_code_gives_the_scores_that_it_logged(runs, name):
    run = dl.Run(runs / name)
    logged, scores = run.history().iloc[-1], dl.load(run, device="cpu").evaluate()
    own = "margin" if name == "model" else "error"
    assert (scores["loss"], scores[own]) == pytest.approx((logged["val/loss"], logged[f"val/{own}"]), abs=1e-5)


@needs_pickles
@needs_no_downgrade
def test_a_stored_loop_is_the_same_run_and_goes_on_to_the_end_of_an_unbroken_one():
    shutil.copytree(FIXTURES / "format-1-loop", "stored")
    cells = run_cells(Path("stored/notebook.py").read_text())
    finished = dl.Run("stored/finished")
    resumed = dl.fit(cells["train"], out="stored/stopped", devices="cpu", if_exists="resume")
    assert (finished.result["start"], resumed.result["start"]) == (0, 3)
    assert resumed.result["loss"] == pytest.approx(finished.result["loss"], abs=1e-5)
    assert resumed.history()["train/loss"].tolist() == pytest.approx(
        finished.history()["train/loss"].tolist(), abs=1e-5
    )
    assert [dl.load(run, model=cells["net"]).step for run in (finished, resumed)] == [1, 1]


@needs_pickles
@pytest.mark.slow
def test_released_runs_with_code_resume_without_their_notebook(runs):
    earlier = {kind: dl.Run(runs / kind).history() for kind in KINDS}
    for run in [dl.Run(runs / kind).resume(steps=12, devices="cpu") for kind in KINDS]:
        history, before = run.wait().history(), earlier[run.path.name]
        assert history[before.columns].iloc[: len(before)].equals(before) and history["step"].iloc[-1] == 12
        assert history["val/loss"].iloc[-1] < before["val/loss"].iloc[-1]


@needs_pickles
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [dl.launch, dl.fit])
@needs_no_downgrade
def test_the_same_launch_returns_the_released_run_unchanged(runs, notebook, kind, start):
    before = stored_files(runs)
    assert start(notebook["recipes"][kind], out=runs / kind, devices="cpu") == dl.Run(runs / kind)
    assert stored_files(runs) == before


@needs_pickles
@pytest.mark.parametrize("kind", ["model", "task"])
def test_a_released_run_is_known_again_without_its_pickle(runs, notebook, kind):
    (runs / kind / "code/objects.pkl").unlink()
    assert dl.fit(notebook["recipes"][kind], out=runs / kind, devices="cpu").status == "finished"


@needs_pickles
@pytest.mark.parametrize(
    ("kind", "old", "new", "reason"),
    [
        ("model", "SCALE = 2.0", "SCALE = 3.0", "its model has changed"),
        ("model", "scores.min(1)", "scores.median(1)", "its metrics has changed"),
        ("model", "model=Net,", "model=Net, lr=0.5,", "its lr is"),
        ("task", "errors**2", "errors**4", "its task has changed"),
        ("recipe", "or 16", "or 8", "its batch_size is 16, not 8"),
        ("recipe", "Fitting(self.width)", "Fitting(self.width + 1)", "its recipe has changed"),
        ("recipe", ", lr=0.03", "", "its lr is 0.03"),
    ],
)
def test_an_edited_notebook_does_not_get_the_released_run(runs, notebook, kind, old, new, reason):
    with pytest.raises(dl.InputError, match=reason):
        dl.launch(run_cells(NOTEBOOK.replace(old, new))["recipes"][kind], out=runs / kind)


@needs_pickles
def test_a_released_sweep_is_returned_ranked_and_extended(runs, notebook):
    before, recipe = stored_files(runs), notebook["recipes"]["task"]
    sweep = dl.sweep(recipe, notebook["grid"], out=runs / "sweep", devices="cpu")
    errors = {run.config["options"]["lr"]: run.history()["val/error"].min() for run in sweep.runs}
    assert sweep.status == "finished" and stored_files(runs) == before
    assert dict(sweep.leaderboard()[["lr", "mean"]].values) == pytest.approx(errors)

    table = dl.sweep(recipe, {"seed": [1], "lr": [0.1]}, out=runs / "sweep", devices="cpu").wait().leaderboard()
    assert dict(table[["lr", "scored"]].values) == {0.1: 2, 0.01: 1} and "score_group" not in table


@pytest.mark.slow
def test_a_released_script_prints_what_it_printed():
    done = subprocess.run([sys.executable, RELEASED / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, expected = json.loads(done.stdout), json.loads((RELEASED / "script.json").read_text())
    for name, value in expected.items():  # another processor rounds differently
        assert printed[name] == (value if name in ("differing", "runs") else pytest.approx(value, rel=5e-3))


AFTER_THE_UPGRADE = """
import dltoolkit as dl
from helpers import run_cells

assert "shiny" in dl.Classify.model_fields and "tint" in dl.Diffusion.model_fields
assert dl.Classify(data="digits").plan().recipe.lr == 0.007
recipes = run_cells(open("notebook.txt").read())["recipes"]
for kind, recipe in recipes.items():
    for folder in ("runs", "new"):
        assert dl.fit(recipe, out=f"{folder}/{kind}").status == "finished"
        assert dl.load(f"{folder}/{kind}").evaluate()["n"] > 0
assert dl.sweep(recipes["task"], {"lr": [0.1], "seed": [0]}, out="runs/sweep").status == "finished"
assert dl.load("pipeline/diffusion").sample(1, guide="pipeline/guide").shape[0] == 1
assert dl.check(dl.Guide(diffusion="pipeline/diffusion"))["val/loss"] > 0
"""


@needs_pickles
@pytest.mark.slow
def test_new_options_and_better_defaults_do_not_disown_old_runs(runs, notebook, tmp_path):
    for kind, recipe in notebook["recipes"].items():
        dl.fit(recipe, out=f"new/{kind}", devices="cpu")
    shutil.copytree(FIXTURES / "format-1-latent", "pipeline")
    Path("notebook.txt").write_text(NOTEBOOK)

    later = shutil.copytree(Path(dl.__file__).parent, tmp_path / "later/dltoolkit")
    for old, new in [
        ("\n    log_every: ", "\n    shiny: bool = False\n    log_every: "),
        ("\n    val_fraction: ", "\n    tint: float = 0.0\n    val_fraction: "),
        ("3e-3", "7e-3"),
    ]:
        files = [file for file in later.rglob("*.py") if old in file.read_text()]
        assert files, old
        for file in files:
            file.write_text(file.read_text().replace(old, new))
    path = os.pathsep.join([str(later.parent), str(PROJECT / "tests")])
    done = subprocess.run(
        [sys.executable, "-c", AFTER_THE_UPGRADE], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("already holds this run") == 6
