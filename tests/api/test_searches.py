"""Searches, with real supervisors and jobs."""

import json
import math
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
from helpers import TINY_UNET, cli, contents, job_processes, make_images, same_weights, wait_until, weights
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.panels.leaderboard import SweepPanel
from dltoolkit.panels.live import RunPanel

LR = {"lr": (1e-4, 1.0, "log")}


def supervisor(folder):
    return next(each for each in job_processes(folder) if "dltoolkit.worker.supervisor" in each.cmdline())


def tiny():
    return dl.Custom(task=Plain, data=points(9), val_data=points(5), steps=2)


def hill(calls):
    """A loop whose score is best at lr=0.01. It notes each call in the folder `calls`."""

    def train(lr=0.1, config={"pause": 0.0, "fails_above": 9.0}):  # noqa: B006
        job = dl.current_job()
        with Path(calls, "calls.txt").open("a") as file:
            file.write(f"{lr}\n")
        if lr > config["fails_above"]:
            raise FloatingPointError("too fast")
        for step in range(1, 6):
            job.log(step, "val", accuracy=step / 5 - abs(math.log10(lr) + 2))
            time.sleep(config["pause"])

    return train


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {}}, "space should map"),
        ({"space": {"lr": 0.1}}, "should be a range"),
        ({"space": {"lr": {0.1, 0.2}}}, "should be a range"),
        ({"space": {"lr": (0.1, 0.01)}}, "from a lower number"),
        ({"space": {"lr": (0.1, math.inf)}}, "A tuple is a range"),
        ({"space": {"lr": (0.1, 0.2, 0.3)}}, "A tuple is a range"),
        ({"space": {"model": ("convnet", "fastnet")}}, "A tuple is a range"),
        ({"space": {"weight_decay": (0, 1, "log")}}, "must start above 0"),
        ({"space": {"lr": [1e-4, 1e-2, "log"]}}, "means choices"),
        ({"space": {"lr": [0.1, 0.1]}}, "twice"),
        ({"space": {"lr": range(10**12)}}, "over 200 choices"),
        ({"space": {"learning_rate": (0.1, 1)}}, "Did you mean 'lr'"),
        ({"space": {"label_smoothing": (0, 1)}}, "label_smoothing cannot be 1"),
        ({"space": {"epochs": (1, 2.5)}}, "epochs cannot be"),
        ({"space": {"model": ["convnet", "fastnet", "nonet"]}}, "no model 'nonet'"),
        ({"space": {"modelargs.width": [8, 16]}}, "Did you mean 'model_args'"),
        ({"space": {"lr.x": [8, 16]}}, "lr is not a dict"),
        ({"space": {"model_args.widht": [8, 16]}}, "widht"),
        ({"space": {"seed": [0, 1]}}, "cannot vary 'seed'"),
        ({"space": {"val_fraction": (0.1, 0.3)}}, "changes the validation set"),
        ({"trials": 0}, "trials cannot be 0"),
        ({"trials": 10**6}, "trials cannot be"),
        ({"minutes": -1}, "minutes cannot be -1"),
        ({"folds": 1}, "folds cannot be 1"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(dl.InputError, match=message):
        dl.tune(dl.Classify(data="digits"), **arguments)
    assert not list(tmp_path.iterdir())


def test_a_search_needs_validation_scores_that_compare(tmp_path):
    cases = [
        (dl.Classify(data="digits", val_fraction=0), LR, "no validation data"),
        (dl.Diffusion(data="digits", **TINY_UNET), {"objective": ["noise", "v"]}, "changes the objective"),
        (dl.Function(function=hill(tmp_path), monitor="test/accuracy"), LR, "must not choose by test"),
        (dl.Script(path=__file__, args=["--flip"]), {"--flip": [True, False]}, "Take it out of args"),
        (hill(tmp_path), None, "needs a space"),
        (hill(tmp_path), {"config.puase": [0, 1]}, "Did you mean 'pause'"),
    ]
    for recipe, space, message in cases:
        with pytest.raises(dl.InputError, match=message):
            dl.tune(recipe, space)
    assert not list(tmp_path.iterdir())


def test_a_default_search_starts_from_the_recipe_and_gives_a_recipe_and_a_form(tmp_path):
    recipe = dl.Classify(data="digits", steps=4)
    search = dl.tune(recipe, trials=3, out="t", devices="cpu", max_jobs=2).wait(timeout=120)
    assert isinstance(search, dl.Sweep) and search.status == "finished" and len(search.runs) == 3
    assert search.runs[0].config["given"] == {"data": "digits", "steps": 4}
    board = search.leaderboard()
    scores = [run.history()["val/accuracy"].max() for run in search.runs]
    assert board["mean"][0] == max(scores) >= scores[0] and search.best == [search.runs[board["trial"][0]]]
    assert "too good" in board.attrs["note"] and "too good" in repr(search)
    assert not list(tmp_path.glob("t/*/evaluations/test*"))
    assert same_weights(weights(dl.fit(search.best_recipe, devices="cpu")), weights(search.best[0]))
    assert dl.LaunchPanel(search).recipe == search.best_recipe
    assert dl.load(search).run == search.best[0] and len(dl.list_runs("t")) == 3

    wait_until(lambda: not job_processes(tmp_path))
    before = contents("t")
    assert dl.tune(recipe, trials=3, out="t", devices="cpu").runs == search.runs and contents("t") == before
    with pytest.raises(dl.InputError, match="its steps is 4, not 5"):
        dl.tune(recipe.replace(steps=5), trials=3, out="t")
    with pytest.raises(dl.InputError, match="its space is another"):
        dl.tune(recipe, LR, trials=3, out="t")
    with pytest.raises(dl.InputError, match="holds a search"):
        dl.sweep(recipe, {"lr": [0.1]}, out="t")
    assert contents("t") == before


LAUNCH_AND_DIE = """
import math, os, time, dltoolkit as dl, helper

def train(lr=0.1):
    with open("calls.txt", "a") as file:
        file.write(f"{lr} {helper.VERSION}\\n")
    time.sleep(0.5)
    dl.current_job().log(1, "val", loss=abs(math.log10(lr) + 2))

dl.tune(train, {"lr": (1e-4, 1.0, "log")}, trials=7, out="t", devices="cpu", max_jobs=2)
os.killpg(0, 9)
"""


@pytest.mark.slow
def test_a_search_outlives_its_kernel_and_its_supervisor_with_each_trial_once_on_the_stored_code(tmp_path):
    Path("helper.py").write_text("VERSION = 'first'")
    assert subprocess.run([sys.executable, "-c", LAUNCH_AND_DIE], start_new_session=True).returncode == -signal.SIGKILL
    Path("helper.py").write_text("VERSION = 'edited'")
    search = dl.Sweep("t")
    for count in (2, 5):
        wait_until(lambda count=count: len(search.runs) >= count)
        supervisor(tmp_path).kill()
        with pytest.raises(dl.JobError, match="supervisor was killed"):
            search.wait(timeout=60)
        with pytest.warns(UserWarning, match="helper.py.* was edited"):
            search.resume()
    search.wait(timeout=120)
    calls = [line.split() for line in Path("calls.txt").read_text().splitlines()]
    assert len(calls) == len({lr for lr, _ in calls}) == 7 and {version for _, version in calls} == {"first"}
    assert [run.status for run in search.runs] == ["finished"] * 7
    assert sorted(search.leaderboard()["lr"]) == sorted(float(lr) for lr, _ in calls)


@pytest.mark.slow
def test_poor_trials_are_pruned_and_give_back_their_room():
    class Slow(Plain):
        def forward(self, batch):
            time.sleep(0.03 * self.training)
            return super().forward(batch)

    recipe = dl.Custom(task=Slow, data=points(64), val_data=points(64), steps=60, eval_every=6, lr=0.03)
    search = dl.tune(recipe, {"lr": [1e-8, 1e-7, 1e-6, 1e-5, 0.03]}, trials=9, devices="cpu").wait(timeout=200)
    assert len(search.runs) == 5  # the space was used up
    pruned = [run for run in search.runs if run.status == "pruned"]
    assert pruned and search.best == search.runs[:1] and f"{len(pruned)} pruned" in repr(search)
    for run in pruned:
        assert 0 < run.history()["step"].max() < 60 and not [*run.path.rglob("*.pt"), *run.path.rglob("*.pkl")]
        assert "pruned" in RunPanel(run)._heading.value
        for action in (dl.load, dl.Run.resume):
            with pytest.raises(dl.InputError, match="pruned by its search"):
                action(run)
    assert "pruned" in cli("ls").stdout
    pruned[0].delete()
    assert not pruned[0].path.exists() and len(search.resume().wait(timeout=60).leaderboard()) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs failed")
def test_a_search_goes_on_past_failures_and_is_stopped_resumed_and_extended(tmp_path):
    recipe = dl.Function(function=hill(tmp_path), args={"lr": 0.5, "config": {"pause": 0.1, "fails_above": 0.2}})
    search = dl.tune(recipe, LR | {"config.pause": (0.05, 0.1)}, trials=6, out="t", devices="cpu")
    wait_until(lambda: len(search.runs) >= 2)
    assert search.stop(timeout=60).status == "stopped" and search.runs[0].status == "failed"
    wait_until(lambda: not job_processes(tmp_path))
    assert len(search.resume().wait(timeout=120).runs) == 6
    again = dl.tune(recipe, LR | {"config.pause": (0.05, 0.1)}, trials=7, out="t", devices="cpu")
    again.stop(wait=False).resume(trials=9)
    dl.tune(recipe, LR | {"config.pause": (0.05, 0.1)}, trials=7, out="t", devices="cpu")  # as Run All would
    assert len(again.wait(timeout=120).runs) == 9
    board = search.leaderboard()
    assert board["mean"][0] == pytest.approx(1 - abs(math.log10(board["lr"][0]) + 2))
    assert math.isnan(board["mean"].iloc[-1]) and search.best_recipe.args["config"]["fails_above"] == 0.2
    titles = [axes.get_title("left") for axes in search.plot().axes]
    assert titles[:4] == ["best accuracy so far", "which options matter", "parallel coordinates", "accuracy by lr"]
    panel = SweepPanel(search, form_for=dl.LaunchPanel)
    panel._show_form()
    assert "too fast" in panel._troubles.value and panel._inner.recipe.args["lr"] == board["lr"][0]


@pytest.mark.slow
def test_minutes_end_a_search_and_more_minutes_take_up_its_stopped_trial(tmp_path):
    def train(lr=0.1):
        dl.current_job().log(1, "val", loss=lr)
        while lr != 0.1 and not (tmp_path / "go").exists():
            time.sleep(0.05)

    search = dl.tune(train, LR, minutes=0.25, devices="cpu").wait(timeout=120)
    assert search.status == "finished" and [run.status for run in search.runs] == ["finished", "stopped"]
    (tmp_path / "go").touch()
    assert [run.status for run in search.resume(minutes=9, trials=3).wait(timeout=120).runs] == ["finished"] * 3


@pytest.mark.slow
def test_a_trial_is_scored_over_its_folds_and_changed_data_ends_the_search(tmp_path):
    root = make_images(tmp_path / "d", {"a": 12, "b": 12})
    search = dl.tune(dl.Classify(data=root, steps=2), LR, trials=2, folds=3, devices="cpu").wait(timeout=120)
    assert [run.config["options"]["fold"] for run in search.runs] == [0, 1, 2] * 2
    scores = [run.history()["val/accuracy"].max() for run in search.best]
    assert len(scores) == 3 and search.leaderboard()["mean"][0] == pytest.approx(sum(scores) / 3)
    assert search.best_recipe.folds is None and len(search.predictions()) == 24
    make_images(root, {"a": 15, "b": 15})
    with pytest.raises(dl.JobError, match="validation data has changed"):
        search.resume(trials=3).wait(timeout=120)
    assert len(search.runs) == 6


@pytest.mark.slow
def test_objects_can_be_choices_and_a_loop_with_no_score_is_told_so():
    class Other(Plain):
        pass

    search = dl.tune(tiny(), {"task": [Plain, Other]}, devices="cpu")
    with warnings.catch_warnings(action="ignore"):  # that the losses of two tasks may not compare
        assert sorted(search.wait(timeout=120).leaderboard()["task"]) == ["Other", "Plain"]
    assert sorted(type(dl.load(run).task).__name__ for run in search.runs) == ["Other", "Plain"]
    with pytest.raises(dl.JobError, match="give no validation score"):
        dl.tune(lambda lr=0.1: lr, {"lr": [1, 2]}, devices="cpu").wait(timeout=120)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These runs differ")
def test_a_trial_that_diverged_or_has_another_score_cannot_win():
    def train(mean: float = 0):
        job = dl.current_job()
        if mean == 1:
            job.log(1, "val", loss=5.0)
        else:
            job.log(1, "val", accuracy=mean / 10)
            job.log(2, "val", accuracy=math.nan if mean == 3 else 0.0)

    search = dl.tune(train, {"mean": [0, 1, 2, 3]}, devices="cpu").wait(timeout=120)
    board = search.leaderboard()
    assert board["mean (option)"].tolist()[:2] == [2, 0] and board["scored"].tolist() == [1, 1, 0, 0]
    assert search.best_recipe.args == {"mean": 2}
    ranged = dl.tune(train, {"mean": (0, 1)}, trials=2, devices="cpu").wait(timeout=120)
    assert 0 < ranged.leaderboard()["mean (option)"][0] < 1


SCRIPT = """
import argparse, dltoolkit as dl
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int)
parser.add_argument("--goal", type=int)
flags = parser.parse_args()
dl.current_job().log(1, "val", loss=abs(flags.width - flags.goal))
"""


@pytest.mark.slow
def test_the_command_searches_a_script_and_a_recipe_and_extends_a_search():
    Path("train.py").write_text(SCRIPT)
    done = cli(
        "tune", "script", "--space", "width=1:4", "--trials", 2, "--out", "s", "train.py", "--goal", 4, "--width=1"
    )
    assert dl.Sweep("s").runs[0].config["options"]["args"][-2:] == ["--width", "1"]
    assert done.returncode == 0 and "too good" in done.stdout and "Trial 1 finished" in done.stderr
    Path("train.py").write_text("raise SystemExit('edited')")
    assert cli("resume", "s", "--trials", 9).returncode == cli("watch", "s").returncode == 0
    assert dl.Sweep("s").leaderboard()["--width"].tolist() == [4, 3, 2, 1]
    assert "--epochs is not for a sweep" in cli("resume", "s", "--epochs", 2).stderr

    space = ["--space", "lr=1e-4:1e-2:log", "--space", "model_args.width=4,8"]
    done = cli("tune", "classify", "--data", "digits", "--steps", 2, *space, "--trials", 2, "--out", "c", "--detach")
    widths = [run.config["options"]["model_args"]["width"] for run in dl.Sweep(done.stdout.strip()).wait(120).runs]
    assert len(widths) == 2 and set(widths) <= {4, 8}
    assert "accuracy" in json.loads(cli("evaluate", "c", "--split", "test", "--json").stdout)


def test_a_sweep_takes_nested_keys_and_a_list_of_settings():
    recipe = dl.Classify(data="digits", steps=1, model="convnet", lr=0.01, optimizer_args={"eps": 1e-6})
    settings = [{}, {"model_args.width": 8, "lr": 0.1}, {"optimizer_args.amsgrad": True}]
    sweep = dl.sweep(recipe, settings, out="s", devices="cpu", max_jobs=2).wait(timeout=120)
    options = [run.config["options"] for run in sweep.runs]
    assert [each["model_args"] for each in options] == [{}, {"width": 8}, {}]
    assert options[2]["optimizer_args"] == {"eps": 1e-6, "amsgrad": True}
    board = sweep.leaderboard()
    assert sorted(board["lr"]) == [0.01, 0.01, 0.1] and "model_args" not in board and len(sweep.plot().axes) == 3
    assert dl.sweep(recipe, settings, out="s", devices="cpu").runs == sweep.runs
    assert sweep.best_recipe.lr == board["lr"][0] and "trackers" not in str(sweep.best_recipe)
    assert dict(sweep.best_recipe) == dict(dl.Recipe.from_file(sweep.best[0].path / "config.json"))
