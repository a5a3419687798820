"""What all recipes share: picked defaults, and the class that `dl.load` returns."""

import pytest
import torch
from helpers import run_cells

import dltoolkit as dl

DOUBLING = """
import torch
import dltoolkit as dl

class Fitting(dl.Task):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(1, 1)

    def forward(self, batch):
        return (self.model(batch[0]) - 2 * batch[0]) ** 2

class Doubler(dl.Trained):
    def predict(self, x):
        return self.task.model(torch.tensor([x])).item(), self.plan.facts["unit"]

class Doubling(dl.Recipe):
    name = "doubling"
    trained_class = Doubler

    def plan(self):
        return dl.Plan(self, {"unit": "metres"})

    def build_task(self, plan, fresh):
        return Fitting()

    def build_batches(self, plan, split, training):
        return dl.data.Batches(torch.linspace(-1, 1, 16)[:, None], batch_size=16)
"""


def test_a_recipe_of_ones_own_says_what_load_returns():
    cells = run_cells(DOUBLING)
    recipe = cells["Doubling"](steps=60, eval_every=60, optimizer="sgd", lr=0.3, weight_decay=0)
    run = dl.fit(recipe, out="run", devices="cpu")
    trained = dl.load(run, device="cpu")
    assert trained.predict(3.0) == (pytest.approx(6, abs=0.05), "metres")
    assert trained.evaluate()["loss"] < 1e-3
    assert type(dl.load(run, model=torch.nn.Linear(1, 1), device="cpu")) is dl.Trained


def test_a_trained_class_that_is_none_is_refused_before_training(tmp_path):
    cells = run_cells(DOUBLING.replace("Doubler(dl.Trained)", "Doubler"))
    with pytest.raises(dl.InputError, match=r"trained_class should be a subclass of dl\.Trained"):
        dl.fit(cells["Doubling"](steps=1), out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", [dl.Classify, dl.Diffusion, dl.SpikingDiffusion, dl.Autoencoder])
def test_a_plan_says_why_each_option_was_picked_and_leaves_given_ones_alone(kind):
    plan = kind(data="digits", lr=0.123).plan()
    reasons = plan.facts["picked"]
    assert plan.recipe.lr == 0.123 and "lr" not in reasons
    assert {"batch_size", "image_size"} <= reasons.keys()
    assert all(why and f"{name}=" in plan.notes[-1] for name, why in reasons.items())
