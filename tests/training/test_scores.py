"""A score means what its name says, and picks the checkpoint that it should."""

import math

import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sk
from tasks import Plain, batches, points
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.metrics import AverageMeter, ConfusionMeter
from dltoolkit.runs.folder import amend_options


def rising(name, **attributes):
    """A task whose score `name` is the step."""

    class Rising(Plain):
        def forward(self, batch):
            return dl.Result(super().forward(batch), outputs={"step": torch.full((batch.size,), self.progress.step)})

        def meters(self, training):
            return {name: (AverageMeter(), "step")}

    return type("Rising", (Rising,), {"monitor": name} | attributes)


def fit(task, **options):
    return dl.fit(dl.Custom(task=task, data=points(10), val_data=points(30, 1), batch_size=10, epochs=3, **options))


@pytest.mark.parametrize(
    ("name", "attributes", "best", "assumed"),
    [
        ("accuracy", {}, 3, None),
        ("auroc", {}, 3, None),
        ("accuracy", {"higher_is_better": False}, 1, None),
        ("error", {}, 1, None),
        ("dice_loss", {}, 1, None),
        ("mean_iou", {}, 3, "higher"),
        ("brier_score", {}, 1, None),
        ("wobble", {"higher_is_better": True}, 3, None),
    ],
)
def test_a_monitor_s_direction_is_known_or_said(capsys, recwarn, name, attributes, best, assumed):
    assert dl.load(fit(rising(name, **attributes))).step == best
    told = capsys.readouterr().err + "".join(str(each.message) for each in recwarn)
    assert f"assumed that {assumed} is better" in told if assumed else "assumed" not in told


def test_a_monitor_whose_direction_nobody_knows_is_refused_and_a_run_keeps_the_one_that_it_had():
    with pytest.raises(dl.InputError, match="Is a higher 'score' better"):
        fit(rising("score"))
    run = fit(rising("score"), monitor_mode="max")
    amend_options(run.path, "As an earlier release assumed.", monitor_mode=None)
    assert build_trainer(dl.load(run).plan, torch.device("cpu"), [], run.path).options.monitor_mode == "max"


def scored_by(meters):
    class Scored(Plain):
        kept_outputs = ("scores", "truth")

        def forward(self, batch):
            scores, truth = self.model(batch[0]), batch[1]
            outputs = {"scores": scores, "truth": truth, "worst": -scores}
            return dl.Result(functional.cross_entropy(scores, truth, reduction="none"), outputs=outputs)

        def meters(self, training):
            return meters()

    return Scored


def kept(run):
    table = run.predictions("val")
    return table["truth"].to_numpy(), table.filter(like="scores_").to_numpy()


def test_two_meters_of_one_kind_keep_their_own_keys():
    run = fit(
        scored_by(
            lambda: {"main": (ConfusionMeter(3), "scores", "truth"), "aux": (ConfusionMeter(3), "worst", "truth")}
        )
    )
    (truth, scores), last = kept(run), run.history().iloc[-1]
    assert last["val/accuracy"] == pytest.approx(sk.accuracy_score(truth, scores.argmax(1)))
    assert last["val/aux_accuracy"] == pytest.approx(sk.accuracy_score(truth, scores.argmin(1)))
    assert last["val/accuracy"] != last["val/aux_accuracy"]


def test_torchmetrics_in_a_task_s_meters_gives_the_whole_set_s_score():
    from torchmetrics.classification import MulticlassF1Score

    run = fit(scored_by(lambda: {"f1": (MulticlassF1Score(3, average="macro"), "scores", "truth")}))
    truth, scores = kept(run)
    assert run.history()["val/f1"].iloc[-1] == pytest.approx(sk.f1_score(truth, scores.argmax(1), average="macro"))


@pytest.mark.parametrize("entry", [AverageMeter(), (AverageMeter, "truth"), "truth"], ids=["bare", "class", "name"])
def test_a_slip_in_a_task_s_meters_is_named(entry):
    with pytest.raises(dl.InputError, match="Give a meter and the names of the outputs"):
        fit(scored_by(lambda: {"mine": entry}))


def test_a_metric_s_vector_is_averaged_only_if_it_has_a_value_for_each_sample():
    metrics = {
        "recalls": lambda scores, targets: sk.recall_score(targets, scores.argmax(1), average=None),
        "hits": lambda scores, targets: scores.argmax(1) == targets,
    }
    recipe = dl.Classify(data=points(60), val_data=points(30, 1), model=nn.Linear(4, 3), metrics=metrics, steps=2)
    with pytest.warns(UserWarning, match="gives 3 values, and not one for each sample"):
        run = dl.fit(recipe)
        scores = dl.load(run).evaluate()
        with pytest.raises(dl.InputError, match="has several values"):
            dl.fit(recipe.replace(monitor="recalls", monitor_mode="max"))
    assert scores["recalls"] == pytest.approx([row["sensitivity"] for row in scores["per_class"].values()])
    assert scores["hits"] == pytest.approx(scores["accuracy"]) and "val/recalls" not in run.history()


def test_predictions_do_not_depend_on_what_was_evaluated_before():
    run = dl.fit(dl.Classify(data="digits", epochs=2, monitor="loss", monitor_mode="max", ema=0.5))
    best, last, before = dl.load(run), dl.load(run, checkpoint="last"), run.predictions("val")
    best.evaluate("test")
    test, at_best = run.predictions("test"), run.predictions("val", step=best.step)
    assert (before.attrs["step"], test.attrs["step"]) == (last.step, best.step) and best.step < last.step

    for trained in (best, last, dl.load(run, ema=False)):
        trained.report()
        scores = trained.evaluate("test")
        assert run.predictions("val").equals(before) and run.predictions("test").equals(test)
        assert run.predictions("val", step=best.step).equals(at_best)
        table = run.predictions(scores["kept_as"])
        logits = torch.tensor(table.filter(like="score_").to_numpy())
        loss = functional.cross_entropy(logits, torch.tensor(table["target"].astype(int).to_numpy()))
        assert loss == pytest.approx(scores["loss"], abs=1e-5)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_perfect_or_hopeless_score_has_the_exact_binomial_interval(is_right):
    x, y = torch.eye(2).repeat(10, 1), torch.tensor([0, 1]).repeat(10)
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.eye(2) * (9 if is_right else -9), "bias": torch.zeros(2)})
    run = dl.fit(dl.Classify(data=(x, y), val_data=(x, y), model=model, steps=1, lr=1e-6))
    intervals = dl.load(run).report(bootstrap=50).scores["intervals"]
    assert intervals["accuracy"] == pytest.approx(list(binomtest(20 * is_right, 20).proportion_ci()))
    assert intervals["per_class"]["0"]["sensitivity"] == pytest.approx(
        list(binomtest(10 * is_right, 10).proportion_ci())
    )
    for name in ("auroc", "balanced_accuracy", "f1_macro", "specificity_weighted"):
        low, high = intervals[name]
        assert high - low > 0.1 and math.isclose(high if is_right else low, is_right)


def test_a_loader_given_to_the_trainer_is_refused_with_a_cure_that_works():
    loader = DataLoader(TensorDataset(*points(20)), batch_size=5)
    for train, val in [(loader, None), (batches(), loader)]:
        with pytest.raises(dl.InputError, match=r"dl\.data\.DatasetBatches\(loader\.dataset"):
            dl.Trainer(Plain(), train, val, epochs=1)
    task = Plain()
    dl.Trainer(task, dl.data.DatasetBatches(loader.dataset, batch_size=5, shuffle=True), epochs=1).fit()
    assert task.progress.step == 4
