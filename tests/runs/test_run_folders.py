"""We delete only what we wrote, a job writes only to its own run, and a mishap costs no more than it must."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    contents,
    job_processes,
    make_images,
    same_weights,
    stopped_at,
    training,
    wait_until,
    weights,
)
from tasks import Adversarial, Plain, batches, points

import dltoolkit as dl
from dltoolkit.cli.main import main

SMALL = dl.Custom(task=Plain, data=points(20), val_data=points(9), batch_size=5, epochs=3, log_every=1)
THEIRS = [
    *("notes.txt", ".draft.tmp", "checkpoints/paper.pt", "checkpoints/step-final.pt", "checkpoints/.mine.tmp"),
    *("logs/notes.log", "logs/old/1.log", "samples/favourite.png", "code/analysis.py", "code/cells/mine.py"),
    *("evaluations/theirs.npz", "inputs/list.txt", "tensorboard/readme.md", "deep/er/.download.tmp"),
]


def plant(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(name)


def are_whole(folder, names):
    return all(Path(folder, name).is_file() and Path(folder, name).read_text() == name for name in names)


@pytest.mark.parametrize("if_exists", ["reuse", "resume", "overwrite"])
@pytest.mark.parametrize("lock", [".claim", ".lock"])
def test_a_leftover_lock_does_not_make_a_folder_ours(lock, if_exists):
    plant("mine", [lock, "checkpoints/best.pt", "logs/1.log", "code/train.py"])
    before = contents("mine")
    for start in (dl.launch, dl.fit):
        with pytest.raises(dl.InputError, match="not a run"):
            start(SMALL, out="mine", if_exists=if_exists)
    assert contents("mine") == before


@pytest.mark.parametrize("if_exists", ["reuse", "overwrite"])
def test_a_sweep_s_folder_is_not_taken_for_a_run(if_exists):
    shutil.copytree(FIXTURES / "format-1-code/runs/sweep", "sweep")
    plant("sweep", [".claim", "logs/1.log"])
    before = contents("sweep")
    with pytest.raises(dl.InputError, match="is a sweep"):
        dl.fit(SMALL, out="sweep", if_exists=if_exists)
    assert contents("sweep") == before


def test_a_resume_and_an_overwrite_leave_the_user_s_files(monkeypatch):
    recipe = SMALL.replace(keep_checkpoints=1)
    stopped_at(6, recipe, "run", monkeypatch)
    plant("run", [*THEIRS, killed := "checkpoints/.last.pt.0123abcd.tmp"])
    assert dl.fit(recipe, out="run", if_exists="resume").status == "finished"
    assert are_whole("run", THEIRS) and not Path("run", killed).exists()
    assert dl.load("run", checkpoint=12).step == 12

    dl.fit(SMALL.replace(epochs=1), out="run", if_exists="overwrite")
    assert are_whole("run", THEIRS) and not Path("run/checkpoints/step-00000012.pt").exists()


def test_an_overwrite_leaves_nothing_of_the_old_run():
    class Previewing(dl.Recipe):
        name = "previewing"

        def build_task(self, plan, fresh):
            return Adversarial()

        def build_batches(self, plan, split, training):
            return batches(shuffle=training)

    def names(run):
        return {path.relative_to(run.path) for path in run.path.rglob("*")}

    old = dl.fit(Previewing(epochs=2, keep_checkpoints="all", trackers="tensorboard"), out="run")
    assert {"samples", "tensorboard", "code"} <= set(map(str, names(old)))
    recipe = dl.Classify(data="digits", steps=1)
    assert names(dl.fit(recipe, out="run", if_exists="overwrite")) == names(dl.fit(recipe, out="fresh"))


def test_an_overwrite_does_not_follow_a_link_into_another_run():
    kept, linked = dl.fit(SMALL, out="kept"), dl.fit(SMALL, out="linked")
    shutil.rmtree(linked.path / "checkpoints")
    (linked.path / "checkpoints").symlink_to(kept.path / "checkpoints")
    before = contents(kept)
    dl.fit(SMALL.replace(lr=0.5), out="linked", if_exists="overwrite")
    assert contents(kept) == before


def test_a_run_that_has_lost_its_last_checkpoint_is_not_started_again(monkeypatch, capsys):
    run = stopped_at(6, SMALL, "run", monkeypatch)
    (run.path / "checkpoints/last.pt").unlink()
    before = contents(run)
    for resume in (
        run.resume,
        lambda: dl.fit(SMALL, out="run", if_exists="resume"),
        lambda: dl.launch(SMALL, out="run", if_exists="resume"),
    ):
        with pytest.raises(dl.InputError, match=r"last\.pt has gone.*init_from"):
            resume()
    assert main(["resume", "run"]) == 2 and "init_from" in capsys.readouterr().err
    with pytest.raises(dl.InputError, match=r"no last\.pt"):
        dl.Trainer(Plain(), batches(), batches(), epochs=1, checkpoints=run.path / "checkpoints").fit()
    assert contents(run) == before
    assert dl.fit(SMALL.replace(init_from=run)).status == "finished"


def test_a_run_that_failed_before_any_checkpoint_may_start_again():
    class Flaky(Plain):
        def forward(self, batch):
            assert self.progress.step < 2 or Path("mended").exists()
            return super().forward(batch)

    with pytest.raises(AssertionError):
        dl.fit(SMALL.replace(task=Flaky), out="run")
    Path("mended").touch()
    run = dl.fit(SMALL.replace(task=Flaky), out="run", if_exists="resume")
    assert same_weights(weights(run), weights(dl.fit(SMALL)))


def remove(folder):
    """As a user would, who tries again if the job has just written another file."""
    while Path(folder).exists():
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("is_moved", [False, True], ids=["deleted", "moved"])
def test_a_job_whose_folder_is_replaced_ends_and_writes_nothing_there(is_moved):
    old = dl.launch(SMALL.replace(epochs=10**6, checkpoint_every=1), nproc=1 + is_moved, devices="cpu", out="run")
    agent, ranks = training(old, step=5)
    for process in [agent, *ranks]:  # so that it cannot notice before the new run is there
        process.suspend()
    old.path.rename("elsewhere") if is_moved else remove("run")
    new = dl.fit(SMALL.replace(lr=0.5), out="run")
    before = contents(new)
    for process in [agent, *ranks]:
        process.resume()
    wait_until(lambda: not job_processes(old.path), timeout=30)
    assert contents(new) == before and dl.load(new, checkpoint="last").step == 12


def test_a_fit_whose_folder_is_deleted_ends_and_does_not_make_it_again():
    class Deleting(Plain):
        def forward(self, batch):
            if self.progress.step == 6:
                remove("run")
            return super().forward(batch)

    with pytest.raises(dl.JobError, match="deleted, moved or replaced"):
        dl.fit(SMALL.replace(task=Deleting), out="run")
    assert not Path("run").exists()


def test_a_deleted_sweep_ends_its_job_and_its_queue(tmp_path):
    sweep = dl.sweep(SMALL.replace(epochs=10**6), {"seed": [0, 1, 2]}, out="sweep", devices="cpu", max_jobs=1)
    wait_until(lambda: sweep.status == "running" and len(sweep.runs[0].history()))
    remove("sweep")
    wait_until(lambda: not job_processes(tmp_path), timeout=30)
    assert not contents("sweep")


def test_a_loaded_model_keeps_no_scores_in_the_run_that_replaced_its_own():
    trained = dl.load(dl.fit(dl.Classify(data="digits", steps=1), out="run"))
    new = dl.fit(dl.Classify(data="digits", steps=2), out="run", if_exists="overwrite")
    before = contents(new)
    assert trained.evaluate("test")["kept_as"] is None and contents(new) == before


@pytest.mark.parametrize("damage", ["", '{"state": "stopp', "[]", '{"state": "stopped", "attempt": null}', None])
def test_a_damaged_status_does_not_lock_a_run(monkeypatch, damage):
    run = stopped_at(6, SMALL, "run", monkeypatch)
    for attempt in (lambda: dl.load(run), lambda: dl.fit(SMALL, out="run", if_exists="resume")):
        (run.path / "status.json").unlink()
        if damage is not None:
            (run.path / "status.json").write_text(damage)
        assert run.status == "stopped"
        attempt()
    assert run.status == "finished" and run.history()["step"].tolist() == list(range(1, 13))
    assert same_weights(weights(run), weights(dl.fit(SMALL))) and run in dl.list_runs(".")


@pytest.mark.parametrize("kept", [0, 10, 300])
def test_a_damaged_archive_is_named_and_can_be_made_again(digits_run, kept):
    run = dl.Run(shutil.copytree(digits_run, "run"))
    for file in run.path.glob("evaluations/*.npz"):
        file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(dl.InputError, match=r"val\.npz: it is damaged"):
        run.predictions("val")
    assert len(run.predictions(dl.load(run).evaluate()["kept_as"])) == 143


@pytest.mark.parametrize("writes", range(5))
def test_a_full_disk_at_launch_is_named_and_costs_no_run(monkeypatch, writes):
    old = dl.fit(SMALL, out="old")
    before, fsync, left = contents(old), os.fsync, 0

    def filling(descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        left = writes
        with pytest.raises(dl.InputError, match="No space left on device"):
            dl.launch(SMALL, out="new")
        left = min(writes, 2)
        with pytest.raises(dl.InputError, match="No space left on device"):
            dl.launch(SMALL.replace(lr=0.5), out="old", if_exists="overwrite")
    assert contents(old) == before
    assert dl.fit(SMALL, out="new").status == "finished"


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: dl.fit(SMALL, out="loop"),
        lambda: dl.launch(SMALL, out="loop/run"),
        lambda: dl.sweep(SMALL, {"seed": [0]}, out="loop"),
        lambda: dl.fit(SMALL.replace(init_from="loop")),
        lambda: dl.fit(dl.Classify(data="loop")),
        lambda: dl.fit(dl.Diffusion(data="loop")),
        lambda: dl.fit(dl.Guide(diffusion="loop")),
        lambda: dl.inspect_data("loop"),
        lambda: dl.Classify.from_file("loop"),
        lambda: dl.Run("loop"),
        lambda: dl.Sweep("loop"),
        lambda: dl.load("loop"),
    ],
)
def test_a_path_that_is_a_loop_of_links_is_named(attempt):
    Path("loop").symlink_to("loop")
    with pytest.raises(dl.InputError, match="loop"):
        attempt()


def test_a_loop_of_links_among_images_is_one_bad_file(tmp_path):
    root = make_images(tmp_path / "d", {"a": 10, "b": 10})
    for name in ("a/loop.png", "b/loop", "loop"):
        (root / name).symlink_to(root / name)
    with pytest.raises(dl.InputError, match=r"a/loop\.png"):
        dl.fit(dl.Classify(data=root, steps=1))
    (root / "a/loop.png").unlink()
    assert dl.fit(dl.Classify(data=root, steps=1)).config["classes"] == ["a", "b"]
