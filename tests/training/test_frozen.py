"""Frozen weights are stored once."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import same_weights, stopped_at
from torch import nn

import dltoolkit as dl
from dltoolkit.runs.folder import keep_inputs
from dltoolkit.training.checkpoints import read_checkpoint


def network():
    wide = nn.Sequential(nn.Flatten(), nn.Linear(64, 2100), nn.Linear(2100, 2100))
    return nn.Sequential(wide.requires_grad_(False), nn.BatchNorm1d(2100), nn.Linear(2100, 10))


RECIPE = dl.Classify(data="digits", model=network, steps=4, eval_every=2, ema=0.9, keep_checkpoints="all")


def test_each_checkpoint_is_small_and_loads_whole(monkeypatch):
    run = dl.fit(RECIPE, out="run")
    sizes = {file: file.stat().st_size for file in run.path.glob("checkpoints/*")}
    frozen = max(sizes, key=sizes.get)
    assert frozen.name.startswith("frozen-") and len(sizes) == 5 and sum(sizes.values()) < 1.1 * sizes[frozen]
    torch.manual_seed(0)
    assert same_weights(dl.load(run, model=network, checkpoint=2).model[0].state_dict(), network()[0].state_dict())
    with pytest.raises(RuntimeError, match=r"expected torch\.Tensor"):
        network().load_state_dict(torch.load(run.path / "checkpoints/best.pt")["model"], strict=False)

    stopped_at(1, RECIPE, "broken", monkeypatch)
    assert same_weights(
        dl.load(dl.fit(RECIPE, out="broken", if_exists="resume")).model.state_dict(), dl.load(run).model.state_dict()
    )
    assert dl.prune_checkpoints(run) > 0
    onward = dl.fit(RECIPE.replace(init_from=run, seed=1, steps=1))
    assert same_weights(dl.load(onward).model[0].state_dict(), dl.load(run).model[0].state_dict())
    run.delete()
    assert not Path("run").exists()


def test_copies_take_the_frozen_weights_along_and_a_lone_checkpoint_says_what_it_lacks():
    run = dl.fit(RECIPE.replace(steps=1))
    best = run.path / "checkpoints/best.pt"
    Path("other").mkdir()
    keep_inputs(Path("other"), {"backbone": run.path, "file": best})
    for copy in ("other/inputs/backbone/checkpoints/best.pt", "other/inputs/file"):
        assert same_weights(read_checkpoint(Path(copy))["model"], read_checkpoint(best)["model"])
    with pytest.raises(dl.InputError, match=r"frozen weights are in frozen-\w+\.pt, which is not beside it"):
        dl.fit(RECIPE.replace(init_from=shutil.copy(best, "lone.pt")))


class Drifting(dl.ClassifyTask):
    def loss_terms(self, forward):
        self.model[0][1].bias.data += 1  # as a momentum teacher is moved
        return {"main": forward.losses}


def test_a_frozen_weight_that_is_changed_by_hand_is_saved_as_it_is():
    run = dl.fit(RECIPE.replace(task=Drifting, ema=None))
    early, late = (dl.load(run, checkpoint=step).model[0][1].bias for step in (2, 4))
    torch.testing.assert_close(late, early + 2)
