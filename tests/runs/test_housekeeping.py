"""Notes, tags, sizes, renaming, pruning and deleting, in Python and on the command line."""

import io
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import FIXTURES, cli, contents, same_weights, weights

import dltoolkit as dl
from dltoolkit.runs.status import Status
from dltoolkit.utils.lock import LOCK, Lock

RECIPE = dl.Classify(data="digits", epochs=3)


@pytest.fixture
def run(digits_run):
    return dl.Run(shutil.copytree(digits_run, "runs/a"))


def test_notes_and_tags_belong_to_a_run_and_do_not_make_it_another(run):
    assert cli("note", "runs/a", text := "Zu groß: <b>\n=1+1").returncode == 0
    assert cli("tag", "runs/a", "paper", "b,  a ").stdout == "a, b, paper\n"
    cli("tag", "runs/a", "b", "--remove")
    assert (run.note, run.tags) == (text, ["a", "paper"]) and cli("note", "runs/a").stdout == text + "\n"
    assert "runs/a" in cli("ls", "--tag", "paper").stdout and "runs/a" not in cli("ls", "--tag", "b").stdout
    for name, value in [("note", 3), ("note", "x" * 10_001), ("tags", [1]), ("tags", None), ("tags", "x" * 61)]:
        with pytest.raises(dl.InputError, match=name.removesuffix("s").title() + "|" + name):
            setattr(run, name, value)
    assert dl.fit(RECIPE, out="runs/a", devices="cpu").note == text
    assert dl.fit(RECIPE.replace(epochs=1), out="runs/a", if_exists="overwrite").tags == []


def test_the_size_is_what_du_says(digits_run):
    files = [str(path) for path in digits_run.path.rglob("*") if path.is_file()]
    total = subprocess.check_output(["du", "--bytes", "--total", *files], text=True).split()[-2]
    assert digits_run.disk_usage() == int(total) < sum(Path(file).stat().st_size for file in files)
    assert "(total)" in cli("du", digits_run.path.parent).stdout


def test_a_rename_never_replaces_or_hides_anything(run):
    Path("runs/empty").mkdir()
    for name, cause in [("empty", "exists"), (" ", "cannot be called"), (".a", "hidden"), ("runs/a/b", "inside a run")]:
        with pytest.raises(dl.InputError, match=cause):
            run.rename(name)
    assert run.rename("b").path == Path("runs/b").resolve() and cli("rename", "runs/b", "old/c").stdout == "old/c\n"
    assert dl.load("old/c").evaluate()["n"] and not dl.list_runs()
    Path("old/sweep.json").write_text('{"runs": [{"name": "c"}]}')
    assert "part of a sweep" in cli("rename", "old/c", "d").stderr


def test_a_live_run_is_never_renamed_pruned_or_deleted(run, digits_run):
    shutil.copytree(digits_run, "runs/ended")
    with Lock.take(run.path / LOCK):
        Status(state="running").save(run.path)
        before = contents("runs")
        for words in [
            ("rename", "runs/a", "b"),
            ("prune", "runs/a"),
            ("delete", "--yes", "runs/ended", "runs/a"),
        ]:
            assert cli(*words).returncode == 2
        with pytest.raises(dl.InputError, match="Stop it first"):
            run.delete()
        assert contents("runs") == before


def test_deleting_is_confirmed_and_spares_what_is_not_ours(run, digits_run, monkeypatch):
    shutil.copytree(digits_run, "runs/b")
    (mine := run.path / "checkpoints/paper.pt").write_text("mine")
    run.note = "Gone soon."
    monkeypatch.setattr("sys.stdin", keys := io.StringIO("n\ny\n"))
    assert "--yes" in cli("delete", "runs/a").stderr and cli("delete", "runs", "--yes").returncode == 2
    keys.isatty = lambda: True
    assert cli("delete", "runs/a", "runs/b").returncode == 2 and len(dl.list_runs()) == 2
    assert "still there" in cli("delete", "runs/a", "runs/b").stderr
    assert list(contents(run.path)) == [mine] and not Path("runs/b").exists()


def test_pruning_keeps_every_weight_and_refuses_only_to_go_on(run):
    size, last, scores = (run.path / "checkpoints/last.pt").stat().st_size, weights(run), dl.load(run).evaluate()
    assert dl.prune_checkpoints(run) == pytest.approx(size * 2 / 3, rel=0.05)  # AdamW has two moments
    assert same_weights(weights(run), last) and dl.load(run).evaluate() == scores
    assert cli("prune", "runs/a").stdout == "Freed 0B.\n" and dl.fit(RECIPE, out=run, devices="cpu") == run
    assert dl.fit(dl.Classify(data="digits", steps=1, init_from="runs/a")).status == "finished"
    with pytest.raises(dl.InputError, match=r"pruned.*init_from"):
        run.resume(epochs=4)
    assert run.status == "finished"


def test_a_sweep_does_without_a_deleted_run_whose_folder_stays():
    sweep = dl.Sweep(shutil.copytree(FIXTURES / "format-1-code/runs/sweep", "sweep"))
    first, *rest = sweep.runs
    (first.path / "mine.txt").touch()
    first.delete()
    assert sweep.runs == rest and "failed" not in repr(sweep) and "is a sweep" in cli("delete", "sweep").stderr
