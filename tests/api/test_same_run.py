"""A launch returns an old run only when its code, data and options are the same."""

import os
from pathlib import Path

import pytest
import torch
from helpers import make_images, run_cells, same_weights, stopped_at, weights
from PIL import Image
from tasks import Plain, points

import dltoolkit as dl

START = """
import functools, torch, dltoolkit as dl
from torch import nn
from tasks import points
cross_entropy = functools.partial(nn.functional.cross_entropy, reduction="none")
options = {"data": points(30), "model": nn.Linear(4, 3), "steps": 1}
"""
TEACHER = "torch.manual_seed(0)\nteacher = nn.Linear(3, 3)\n"
DISTILLING = """
class Distilling(dl.Task):
    def __init__(self):
        super().__init__()
        self.model, self.teacher = nn.Linear(3, 3), teacher.eval()

    def forward(self, batch):
        return (self.model(batch[0][:, :3]) - self.teacher(batch[0][:, :3]).detach()) ** 2

recipe = dl.Custom(task=Distilling(), data=points(9), steps=1)
"""
# A cell, and an edit of it that makes another experiment.
EDITS = {
    "one layer twice": (
        "a, b = nn.Linear(4, 4), nn.Linear(4, 4)\noptions['model'] = nn.Sequential(*[a, a], nn.Linear(4, 3))",
        ("[a, a]", "[a, b]"),
    ),
    "which step is repeated": (
        "a, b = nn.Tanh(), nn.ReLU()\nsteps = [a, b, a]\n"
        "options['loss'] = lambda s, t: cross_entropy(nn.Sequential(*steps)(s), t)",
        ("[a, b, a]", "[a, b, b]"),
    ),
    "how often": (
        "a = nn.Tanh()\nsteps = [a] * 2\noptions['loss'] = lambda s, t: cross_entropy(nn.Sequential(*steps)(s), t)",
        ("* 2", "* 3"),
    ),
    "a cached function": (
        "@functools.cache\ndef scale(): return 2\noptions['loss'] = lambda s, t: scale() * cross_entropy(s, t)",
        ("return 2", "return 3"),
    ),
    "a teacher in a function": (
        TEACHER + "options['loss'] = lambda s, t: cross_entropy(teacher(s), t)",
        ("seed(0)", "seed(1)"),
    ),
    "a teacher in a partial": (
        TEACHER + "options['loss'] = functools.partial(lambda s, t, net: cross_entropy(net(s), t), net=teacher)",
        ("seed(0)", "seed(1)"),
    ),
    "a teacher in a metric": (
        TEACHER + "options['metrics'] = {'gap': lambda s, t: (teacher(s) - s).abs().mean().item()}",
        ("seed(0)", "seed(1)"),
    ),
    "a teacher in a task": (TEACHER + DISTILLING, ("seed(0)", "seed(1)")),
    "a function's attribute": (
        "def loss(s, t): return loss.scale * cross_entropy(s, t)\nloss.scale = 2\noptions['loss'] = loss",
        ("scale = 2", "scale = 3"),
    ),
}


def fit_cell(text):
    namespace = run_cells(START + text)
    return dl.fit(namespace.get("recipe") or dl.Classify(**namespace["options"]), out="run")


@pytest.mark.parametrize("case", EDITS)
def test_a_cell_run_again_gets_its_run_and_an_edited_one_does_not(case):
    cell, edit = EDITS[case]
    first = fit_cell(cell).config["id"]
    assert fit_cell(cell).config["id"] == first
    with pytest.raises(dl.InputError, match="holds a different run"):
        fit_cell(cell.replace(*edit))


def test_a_model_made_afresh_is_the_same_experiment_and_is_said_to_start_elsewhere(capsys):
    fit_cell("torch.manual_seed(0)\noptions['model'] = nn.Linear(4, 3)")
    fit_cell("torch.manual_seed(0)\noptions['model'] = nn.Linear(4, 3)")
    assert "starting weights" not in capsys.readouterr().err
    fit_cell("torch.manual_seed(1)\noptions['model'] = nn.Linear(4, 3)")
    assert "had other starting weights" in capsys.readouterr().err


@pytest.mark.parametrize("count", [10, 50])
def test_an_image_replaced_by_one_of_the_same_size_is_other_data(tmp_path, count):
    root = make_images(tmp_path / "d", {"a": count, "b": count}, suffix=".bmp")
    recipe, file = dl.Classify(data=root, steps=1), root / "a/3.bmp"
    run, original, before = dl.fit(recipe, out="run"), file.read_bytes(), file.stat()
    Image.new("RGB", (16, 16)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    with pytest.raises(dl.InputError, match="its data has changed"):
        dl.fit(recipe, out="run")
    with pytest.raises(dl.InputError, match=r"3\.bmp has changed"):
        run.resume(steps=2)
    file.write_bytes(original)  # as a copy to another machine would, this changes its times
    assert dl.fit(recipe, out="run") == run


def test_an_option_counts_if_it_was_given_then_or_now():
    recipe = dl.Classify(data="digits", steps=1)
    picked = dl.fit(recipe, out="picked").config["options"]["lr"]
    assert dl.fit(recipe.replace(lr=picked), out="picked").status == "finished"
    dl.fit(recipe.replace(lr=0.5, label_smoothing=0.3), out="given")
    for other in ({"lr": 0.5}, {"label_smoothing": 0.3}):
        with pytest.raises(dl.InputError, match="holds a different run"):
            dl.fit(recipe.replace(**other), out="given")


class Measuring(Plain):
    def forward(self, batch):
        Path(f"size-{batch.size}").touch()
        return super().forward(batch)


def test_launch_and_fit_resume_alike_and_take_a_new_micro_batch_size(monkeypatch):
    recipe = dl.Custom(task=Measuring, data=points(24), batch_size=8, epochs=3, log_every=1)
    for start, size in [(dl.fit, 4), (dl.launch, 2)]:
        stopped_at(4, recipe, start.__name__, monkeypatch)
        run = start(recipe.replace(micro_batch_size=size), out=start.__name__, if_exists="resume").wait()
        assert run.config["options"]["micro_batch_size"] == size and Path(f"size-{size}").exists()
        assert run.history()["step"].tolist() == list(range(1, 10))
    torch.testing.assert_close(weights("fit"), weights("launch"))


def test_a_resumed_fit_goes_on_with_the_stored_starting_weights(monkeypatch):
    def recipe(seed):
        torch.manual_seed(seed)
        return dl.Classify(data=points(30), model=torch.nn.Linear(4, 3), steps=6, batch_size=8, log_every=1)

    stopped_at(3, recipe(0), "run", monkeypatch)
    assert same_weights(weights(dl.fit(recipe(1), out="run", if_exists="resume")), weights(dl.fit(recipe(0))))


def test_a_resume_takes_a_worker_start_method(monkeypatch):
    run = stopped_at(2, dl.Custom(task=Plain, data=points(24), batch_size=8, steps=4, log_every=1), "run", monkeypatch)
    with pytest.raises(dl.InputError, match="Did you mean 'spawn'"):
        run.resume(worker_start_method="spwan")
    assert run.resume(worker_start_method="spawn").wait().config["options"]["worker_start_method"] == "spawn"
