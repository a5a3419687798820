"""Code that another user stored does not run until this one says so."""

import contextlib
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, contents
from torch import nn

import dltoolkit as dl


@contextlib.contextmanager
def another_user():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(Path("their-home").absolute()))
        yield


def refused():
    return pytest.raises(dl.InputError, match="dltoolkit trust")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("was-run").absolute(),)


def recipe():
    def flat(num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))

    return dl.Classify(data="digits", model=flat, metrics={"one": lambda *_: 1.0}, steps=1)


def test_every_route_to_another_user_s_code_asks_first():
    with another_user():
        run, plain = (
            dl.fit(recipe(), out="runs/deep/theirs"),
            dl.fit(dl.Classify(data="digits", steps=1), out="runs/plain"),
        )
    assert dl.load(plain).evaluate()["n"] and len(run.history())
    weights_only = dl.load(run, model=recipe().model)
    for route in (
        lambda: dl.load(run),
        lambda: dl.load([run, plain]),
        weights_only.evaluate,
        lambda: run.resume(steps=2),
        lambda: dl.parameter_table(run),
        lambda: dl.interpolate(run, run),
        lambda: dl.fid("digits/test", "digits/test", extractor=run.path),
    ):
        with refused():
            route()
    assert "dltoolkit trust" in cli("evaluate", run.path).stderr

    assert dl.load(run, trust=True).evaluate()["one"] == 1
    assert dl.load(run, model=recipe().model, trust=True).evaluate()["one"] == 1
    with refused():
        dl.load(run)
    before = contents("runs")
    assert sorted(cli("trust", "runs").stdout.splitlines()) == ["runs/deep/theirs: trusted", "runs/plain: has no code"]
    assert contents("runs") == before and dl.load(shutil.copytree(run, "copy")).evaluate()["one"] == 1


@pytest.mark.parametrize("part", ["objects.pkl", "modules/layers.py", "index.json"])
def test_one_s_own_run_is_not_trusted_once_its_code_is_changed(beside, part):
    beside("layers.py", "from torch import nn\ndef flat(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))")
    run = dl.fit(dl.Classify(data="digits", model=__import__("layers").flat, steps=1))
    dl.load(run)
    file = run.path / "code" / part
    file.write_bytes(pickle.dumps(Marker()) if part.endswith("pkl") else file.read_bytes() + b"\n")
    with refused():
        dl.load(run)
    assert not Path("was-run").exists()


def crashing():
    job = dl.current_job()
    start = job.restore(model=nn.Linear(1, 1))
    job.checkpoint(start)
    if not start:
        raise RuntimeError("a crash")
    return start


def test_a_loop_s_pickled_state_is_signed_too():
    loop = dl.Function(function=crashing, checkpoint_every=1)
    with another_user(), pytest.raises(RuntimeError):
        dl.fit(loop, out="theirs")
    with pytest.raises(RuntimeError):
        dl.fit(loop, out="mine")
    saved = torch.load(last := Path(shutil.copytree("mine", "tampered"), "checkpoints/last.pt"))
    saved["updaters"]["ranks"] = [torch.tensor(list(pickle.dumps(Marker())), dtype=torch.uint8)]
    torch.save(saved, last)
    for name in ("theirs", "tampered"):
        with refused():
            dl.fit(loop, out=name, if_exists="resume")
    assert not Path("was-run").exists()
    cli("trust", "theirs")
    assert [dl.fit(loop, out=name, if_exists="resume").result for name in ("mine", "theirs")] == [1, 1]


def test_a_launch_goes_ahead_where_no_key_can_be_kept(monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("home").absolute()))
    with pytest.warns(UserWarning, match="cannot be signed"):
        run = dl.fit(recipe())
    assert dl.load(run, trust=True).step == 1
