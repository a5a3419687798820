import json
import shutil

import pytest
from helpers import contents, make_images

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.runs.detaching import STANDBYS


@pytest.fixture(autouse=True)
def no_process_may_start(monkeypatch):
    monkeypatch.setattr(STANDBYS, "start_agent", lambda *_: pytest.fail("a job was started"))


@pytest.mark.parametrize(
    ("options", "launching", "message"),
    [
        ({"data": "photos/missing"}, {}, "no folder .*photos/missing"),
        ({"data": "cifar-1O"}, {}, "Did you mean 'cifar10'"),
        ({"data": ""}, {}, "data cannot be ''"),
        ({"model": "resnet81"}, {}, "no model 'resnet81'.*'resnet18'"),
        ({"model": "resnet18.a9_in1k"}, {}, "no weights called.*resnet18.a"),
        ({"model": "convnet", "pretrained": True}, {}, "no pretrained weights"),
        ({"model_args": {"widht": 8}}, {}, "no argument 'widht'.*'width'"),
        ({"model_args": {"num_classes": 8}}, {}, "Leave 'num_classes' out"),
        ({"model_args": "__import__('os')"}, {}, "model_args cannot be"),
        ({"model": "vgg11", "image_size": 8}, {}, "does not work with image_size=8"),
        ({"epoch": 3}, {}, "no option 'epoch'.*'epochs'"),
        ({"learning_rate": 0.1}, {}, "Did you mean 'lr'"),
        ({"nproc": 2}, {}, "Give it to dl.launch"),
        ({"epochs": 0}, {}, "epochs cannot be 0"),
        ({"epochs": 1.5}, {}, "epochs cannot be 1.5"),
        ({"epochs": 1, "steps": 1}, {}, "epochs or steps, not both"),
        ({"lr": float("nan")}, {}, "lr cannot be nan"),
        ({"optimizer": "adam-w"}, {}, "'adamw'"),
        ({}, {"nproc": 0}, "nproc cannot be 0"),
        ({}, {"nproc": 10_000, "devices": "cpu"}, "too many"),
        ({}, {"nproc": 512, "devices": "cuda"}, "needs a GPU for each process"),
        ({}, {"devices": "gpu"}, "devices cannot be 'gpu'"),
        ({}, {"if_exists": "overwite"}, "Did you mean 'overwrite'"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, options, launching, message):
    with pytest.raises(dl.InputError, match=message) as caught:
        dl.launch(dl.Classify(**{"data": "digits"} | options), out="run", **launching)
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_an_out_that_holds_something_else_is_left_untouched(digits_run, tmp_path):
    shutil.copytree(digits_run, "run")
    make_images(tmp_path, {"photos": 1})
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/config.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(dl.InputError, match="different run: its epochs is 3, not 4"):
        dl.launch(dl.Classify(data="digits", epochs=4), out="run")
    for out in ["photos", "photos/0.png", "photos/0.png/run", "foreign"]:
        for if_exists in ("reuse", "overwrite"):
            with pytest.raises(dl.InputError, match=r"not a run|Cannot make"):
                dl.launch(dl.Classify(data="digits"), out=out, if_exists=if_exists)
    assert contents(tmp_path) == before


def test_launching_the_same_run_again_returns_it_unless_the_data_has_changed(tmp_path, capsys):
    recipe = dl.Classify(data=make_images(tmp_path / "d", {"a": 5, "b": 5}), steps=2)
    run = dl.fit(recipe, out="run")
    before = contents(run)
    assert dl.launch(recipe, out="run") == run and contents(run) == before
    assert "already holds this run" in "".join(capsys.readouterr())
    make_images(tmp_path / "d", {"a": 6})
    with pytest.raises(dl.InputError, match="its data has changed"):
        dl.launch(recipe, out="run")


def test_if_exists_overrides(tmp_path):
    run = dl.fit(dl.Classify(data="digits", steps=4), out="run")
    (tmp_path / "run/notes.txt").write_text("mine")
    assert len(run.history()) == 4
    assert dl.fit(dl.Classify(data="digits", steps=2), out="run", if_exists="new").path.name == "run-2"
    dl.fit(dl.Classify(data="digits", steps=2), out="run", if_exists="overwrite")
    assert len(run.history()) == 2 and (tmp_path / "run/notes.txt").read_text() == "mine"
    with pytest.raises(dl.InputError, match="already holds"):
        dl.fit(dl.Classify(data="digits", steps=2), out="run", if_exists="error")


def test_damaged_and_newer_runs_are_named_and_do_not_hide_the_rest(digits_run, tmp_path):
    for name in ("good", "torn", "newer"):
        shutil.copytree(digits_run, f"runs/{name}")
    (tmp_path / "runs/torn/status.json").write_text("{")
    (tmp_path / "runs/newer/config.json").write_text(json.dumps(digits_run.config | {"format": 99}))
    (tmp_path / "runs/good/checkpoints/best.pt").write_bytes(b"torn")
    with pytest.warns(UserWarning) as warned:
        assert dl.list_runs() == [dl.Run("runs/good")]
    assert all(sign in " ".join(str(warning.message) for warning in warned) for sign in ("torn/status.json", "Upgrade"))
    with pytest.raises(dl.InputError, match=r"best\.pt: it is damaged"):
        dl.load("runs/good")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train clasify", "Did you mean 'classify'"),
        ("train classify", "needs the option 'data'"),
        ("train classify --dta digits", "Did you mean '--data'"),
        ("train classify --data digits --epochs many", "epochs cannot be 'many'"),
        ("train classify --data digits --nproc two", "--nproc"),
        ("train classify --data nowhere", "no folder"),
        ("evaluate nowhere", "not a run"),
        ("evaluate nowhere --split tst", "Did you mean 'test'"),
        ("predict nowhere", "PATH"),
        ("stop nowhere", "not a run"),
        ("watch .", "not a run"),
        ("ls nowhere", "no folder"),
        ("", "COMMAND"),
    ],
)
def test_the_command_line_answers_a_mistake_in_one_line(command, message, capsys):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
