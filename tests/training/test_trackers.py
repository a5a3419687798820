"""The real libraries, with W&B offline."""

import json
import sys

import pytest
import wandb
from tasks import Adversarial, Plain, points
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import dltoolkit as dl


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (
        settings | {f"WANDB_{kind}_DIR": str(tmp_path / ".wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    ).items():
        monkeypatch.setenv(name, value)
    yield
    wandb.teardown()


class Previewing(Adversarial):
    previews_of_data = ("inputs",)

    def previews(self):
        return super().previews() | {"inputs": super().previews()["weights"]}


def wandb_records(path):
    """The records of a short offline log: after a 7-byte file header, each has a 7-byte header with its length."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_both_trackers_mirror_rank_0_across_a_resume_and_get_no_own_images():
    options = {
        "trackers": "tensorboard,wandb",
        "tracker_project": "lab",
        "tracker_name": "first",
        "steps": 6,
        "eval_every": 3,
    }
    run = dl.fit(dl.Custom(task=Previewing, data=points(20), val_data=points(5), **options), devices="cpu")
    history = run.resume(steps=9, nproc=2).wait().history()

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("train/loss")] == [
        (step, pytest.approx(loss)) for step, loss in zip(history["step"], history["train/loss"], strict=True)
    ]
    assert board.Tags()["images"] == ["weights"] and "options/text_summary" in board.Tags()["tensors"]

    logs = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for log in logs for record in wandb_records(log)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(logs) == 2 and {(start.run_id, start.project, start.display_name) for start in starts} == {
        (run.config["id"], "lab", "first")
    }
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["train/loss"] for row in rows if "train/loss" in row] == pytest.approx(history["train/loss"].tolist())
    assert [row["step"] for row in rows if "val/loss" in row] == [3, 6, 9]
    assert {path.name.split("_")[0] for path in run.path.glob("wandb/offline-run-*/files/media/images/*")} == {
        "weights"
    }
    assert any(item.key == "batch_size" for record in records for item in record.config.update)


def records_of(run):
    return [record for log in sorted(run.path.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(log)]


def test_wandb_is_told_of_a_failure_and_the_user_s_own_run_stays_open():
    class Broken(Plain):
        def forward(self, batch):
            raise ValueError("a slip")

    own = wandb.init(project="mine")
    with pytest.raises(ValueError, match="a slip"):
        dl.fit(dl.Custom(task=Broken, data=points(8), trackers=["wandb"]), out="broken")
    try:
        raise KeyError("being handled")
    except KeyError:
        sound = dl.fit(dl.Custom(task=Plain, data=points(8), steps=1, trackers=["wandb"]))
    for run, code in [(dl.Run("broken"), 1), (sound, 0)]:
        assert [record.exit.exit_code for record in records_of(run) if record.HasField("exit")] == [code]
    assert wandb.run is own
    own.log({"still": 1})  # a finished run would raise
    own.finish()


def test_steps_that_wandb_has_already_are_not_sent_again(monkeypatch):
    def resumed(**settings):
        run = init(**settings)
        run.summary["step"] = 3  # as its server says after a crash
        return run

    init = wandb.init
    monkeypatch.setattr(wandb, "init", resumed)
    run = dl.fit(dl.Custom(task=Plain, data=points(8), steps=5, eval_every=5, trackers=["wandb"]))
    items = [item for record in records_of(run) for item in record.history.item]
    assert [item.value_json for item in items if [item.key, *item.nested_key][-1] == "step"] == ["3", "4", "5", "5"]


def test_own_images_are_mirrored_when_asked_for():
    run = dl.fit(dl.Custom(task=Previewing, data=points(20), steps=1, trackers=["tensorboard"], track_own_images=True))
    assert set(EventAccumulator(str(run.path / "tensorboard")).Reload().Tags()["images"]) == {"weights", "inputs"}


def test_a_tracker_s_failure_never_ends_a_run(monkeypatch):
    def fail(*arguments, **settings):
        raise OSError("out of order")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    monkeypatch.setattr(wandb, "init", fail)
    with pytest.warns(UserWarning, match="training goes on without it") as warned:
        run = dl.fit(dl.Classify(data="digits", steps=3, trackers=["tensorboard", "wandb"]))
    assert run.status == "finished" and sum("out of order" in str(warning.message) for warning in warned) == 2


def test_a_missing_tracker_gives_its_install_command(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(dl.InputError, match="pip install wandb"):
        patch.setitem(sys.modules, "wandb", None)
        dl.launch(dl.Classify(data="digits", trackers=["wandb"]))
