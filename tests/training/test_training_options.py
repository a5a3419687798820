import math

import numpy as np
import pytest
import timm.optim
import torch
from helpers import make_images, same_weights, weights
from tasks import Adversarial, Plain, Watcher, Weighted, batches, network, points
from test_trainer import CutAt, PowerCut, Scripted
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import dltoolkit as dl


def logged(column, task=None, **options):
    watcher = Watcher()
    dl.Trainer(task or Plain(), batches(), batches(7), observers=[watcher], log_every=1, **options).fit()
    return [row[column] for row in watcher.rows.values() if column in row]


def plain_loop(model, optimizer, steps, after_backward=lambda: None, after_step=lambda: None):
    for batch in [batch for epoch in range(9) for batch in batches().epoch(epoch)][:steps]:
        optimizer.zero_grad()
        functional.cross_entropy(model(batch[0]), batch[1]).backward()
        after_backward()
        optimizer.step()
        after_step()


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("RMSprop", {"alpha": 0.9}, torch.optim.RMSprop),
        ("torch.optim.SGD", {}, torch.optim.SGD),
        ("adam", {"betas": [0.8, 0.9]}, torch.optim.Adam),
        ("lion", {}, timm.optim.Lion),
        (torch.optim.Adagrad, {}, torch.optim.Adagrad),
    ],
)
def test_an_optimiser_by_name_path_or_class_is_that_optimiser(name, arguments, kind):
    task, model = Plain(), network()
    dl.Trainer(task, batches(), steps=8, optimizer=name, optimizer_args=arguments, lr=0.01, scheduler="constant").fit()
    plain_loop(model, kind(model.parameters(), lr=0.01, **arguments), 8)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict())


def test_lbfgs_gets_its_closure():
    losses = logged(
        "train/loss", optimizer="lbfgs", lr=0.5, steps=1, optimizer_args={"max_iter": 5}, task=(task := Plain())
    )
    assert task(next(batches().epoch())).mean() < losses[0] / 2


@pytest.mark.parametrize(
    ("name", "arguments", "interval", "make"),
    [
        ("StepLR", {"step_size": 1, "gamma": 0.5}, None, lambda o: lr_scheduler.StepLR(o, 1, 0.5)),
        ("ExponentialLR", {"gamma": 0.9}, "step", lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ("torch.optim.lr_scheduler.CosineAnnealingLR", {}, None, lambda o: lr_scheduler.CosineAnnealingLR(o, 4)),
        ("OneCycleLR", {}, "step", lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20)),
        ("linear", {}, "step", lambda o: lr_scheduler.LinearLR(o, 1, 0, 20)),
        ("step", {"step_size": 2}, None, lambda o: lr_scheduler.StepLR(o, 2)),
    ],
)
def test_schedules_equal_torch_s(name, arguments, interval, make):
    optimizer, expected = torch.optim.AdamW(network().parameters(), lr=0.1), []
    scheduler = make(optimizer)
    for step in range(1, 21):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if interval or step % 5 == 0:
            scheduler.step()
    options = {"scheduler": name, "scheduler_args": arguments, "scheduler_interval": interval}
    assert logged("lr", epochs=4, lr=0.1, warmup=0, micro_batch_size=2, **options) == pytest.approx(expected)


def test_warm_up_is_a_share_or_a_count_and_goes_with_any_scheduler():
    rising = pytest.approx([0.25, 0.5, 0.75, 1, 1, 1])
    assert logged("lr", steps=6, lr=1, warmup=3, scheduler="constant") == rising
    assert logged("lr", steps=6, lr=1, warmup=0.5, scheduler="StepLR", scheduler_args="step_size=9") == rising
    cycle = logged("lr", steps=10, lr=1, scheduler="one-cycle")
    assert (cycle[0], cycle[3]) == pytest.approx((1 / 25, 1)) and cycle[3:] == sorted(cycle[3:], reverse=True)


def test_a_plateau_scheduler_and_early_stopping_follow_the_monitored_score():
    scores = [(0.5, 1.0), (0.75, 1.0), *[(0.25, 1.0)] * 9]
    plateau = {"scheduler": "ReduceLROnPlateau", "scheduler_args": {"patience": 1}}
    rates = logged("lr", Scripted(scores), steps=11, eval_every=1, lr=1, patience=5, **plateau)
    assert rates == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01])


RESUMED = [
    {"scheduler": "OneCycleLR", "optimizer": "sgd", "ema": 0.9},
    {"scheduler": "MultiStepLR", "scheduler_args": {"milestones": [1, 2]}, "optimizer": "lamb"},
    {"scheduler": "ReduceLROnPlateau", "scheduler_args": {"patience": 0}, "eval_every": 1, "lr": 0.5},
    {"scheduler": lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 20)), "scheduler_interval": "step"},
    {"scheduler": lambda o: lr_scheduler.ReduceLROnPlateau(o), "optimizer": "muon"},
    {"precision": "fp16", "lr": 0.5, "max_grad_norm": 1},
    {"precision": "bf16", "micro_batch_size": 2, "max_steps_per_epoch": 3},
]


@pytest.mark.parametrize("options", RESUMED)
def test_every_stateful_part_survives_a_resume(options):
    def fit(folder, *observers):
        settings = {"steps": 17, "log_every": 1, "checkpoint_every": 1} | options
        dl.Trainer(
            Weighted(nn.Dropout()), batches(), batches(7), checkpoints=folder, observers=observers, **settings
        ).fit()
        saved = torch.load(f"{folder}/last.pt")
        return {name: saved.get(name) for name in ("model", "ema", "selection")} | {
            "scaler": saved["updaters"]["loss"]["scaler"]
        }

    with pytest.raises(PowerCut):
        fit("parts", CutAt(9))
    torch.testing.assert_close(fit("parts"), fit("whole"), rtol=0, atol=0)


def test_extending_a_run_lays_a_torch_schedule_out_again():
    dl.Trainer(Plain(), batches(), checkpoints=".", steps=10, scheduler="OneCycleLR").fit()
    assert (
        logged("lr", checkpoints=".", steps=30, scheduler="OneCycleLR")
        == logged("lr", steps=30, scheduler="OneCycleLR")[10:]
    )


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_half_and_stays_close(precision, dtype):
    task, seen = Plain(), set()
    task.model.register_forward_hook(lambda module, inputs, output: seen.add((module.training, output.dtype)))
    assert logged("val/loss", task, epochs=2, precision=precision) == pytest.approx(
        logged("val/loss", epochs=2), abs=0.01
    )
    assert seen == {(True, dtype), (False, torch.float32)}


def test_fp16_skips_an_overflowing_step_and_lowers_its_scale():
    class Steep(Plain):
        def forward(self, batch):
            return 1000 * super().forward(batch)

    dl.Trainer(task := Steep(), batches(), checkpoints=".", steps=2, precision="fp16").fit()
    assert same_weights(task.model.state_dict(), network().state_dict())
    assert torch.load("last.pt")["updaters"]["loss"]["scaler"]["scale"] == 2**16 / 4


def test_clipping_norms_and_ema_equal_a_plain_loop():
    model, norms, steps = network(), [], iter(range(1, 99))
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def follow():
        decay = min(0.5, (1 + (step := next(steps))) / (10 + step))
        average.update(
            {name: decay * average[name] + (1 - decay) * tensor for name, tensor in model.state_dict().items()}
        )

    plain_loop(
        model,
        torch.optim.SGD(model.parameters(), lr=0.3),
        12,
        lambda: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()),
        follow,
    )
    options = {"steps": 12, "optimizer": "torch.optim.SGD", "lr": 0.3, "scheduler": "constant", "max_grad_norm": 0.5}
    assert logged("train/grad_norm", checkpoints=".", ema=0.5, **options) == pytest.approx(norms, rel=1e-4)
    saved = torch.load("last.pt")
    torch.testing.assert_close((saved["model"], saved["ema"]), (model.state_dict(), average))
    assert logged("train/param_norm", **options)[-1] == pytest.approx(
        nn.utils.parameters_to_vector(model.parameters()).norm().item()
    )


def test_the_average_is_what_is_scored_and_loaded():
    run = dl.fit(dl.Classify(data="digits", steps=15, ema=0.9), devices="cpu")
    assert (
        dl.load(run).evaluate()["loss"]
        == run.history()["val/loss"].iloc[-1]
        != dl.load(run, ema=False).evaluate()["loss"]
    )


def test_each_named_model_has_its_own_rate():
    task, before = Adversarial(), Adversarial().state_dict()
    dl.Trainer(task, batches(), steps=1, lr=0.001, model_lrs={"coder.1": 0.1, "coder": 0.001}, weight_decay=0).fit()
    moved = [
        (task.state_dict()[name] - before[name]).abs().max().item() for name in ("coder.0.weight", "coder.1.weight")
    ]
    assert moved == pytest.approx([0.001, 0.1], rel=1e-3)  # Adam's first step is its rate
    with pytest.raises(dl.InputError, match="Did you mean 'critic'"):
        dl.Trainer(task, batches(), model_lrs={"critc": 0.1})


def test_caps_kept_checkpoints_and_a_chosen_score(tmp_path):
    data = make_images(tmp_path / "d", {"train/a": 20, "train/b": 20, "val/a": 20, "val/b": 20})
    options = {"max_steps_per_epoch": 2, "max_val_steps": 2, "keep_checkpoints": 2, "monitor": "val/loss"}
    run = dl.fit(dl.Classify(data=data, batch_size=5, epochs=4, **options))
    history, kept = run.history().dropna(), run.predictions()
    assert history["step"].tolist() == [2, 4, 6, 8] and set(history["val/n"]) == {10}
    assert set(kept["target"]) == {"a", "b"} and (kept["id"].str[4] == kept["target"]).all()
    assert dl.load(run).step == history.set_index("step")["val/loss"].idxmin()
    assert dl.load(run, checkpoint=6).evaluate()["n"] == 40
    with pytest.raises(dl.InputError, match=r"kept \[6, 8\]"):
        dl.load(run, checkpoint=2)


def test_a_run_that_stops_early_is_finished_and_says_why():
    run = dl.fit(dl.Classify(data="digits", epochs=99, patience=1, monitor="loss", monitor_mode="max"))
    assert run.status == "finished" and run.history()["step"].max() == 42
    assert "finished early" in (run.path / "status.json").read_text()


def test_a_warm_start_takes_the_model_and_all_but_a_head_that_does_not_fit(digits_run, tmp_path):
    same = dl.fit(dl.Classify(data="digits", init_from=digits_run, steps=1, lr=1e-12, freeze_bn_stats=True))
    torch.testing.assert_close(weights(same), weights(digits_run, "best"))
    other = dl.fit(
        dl.Classify(data=make_images(tmp_path / "d", {"a": 4, "b": 4}), init_from=digits_run, steps=1, lr=1e-12)
    )
    torch.testing.assert_close(weights(other)["features.0.0.weight"], weights(same)["features.0.0.weight"])
    with pytest.raises(dl.InputError, match=r"does not fit.*features"):
        dl.fit(dl.Classify(data="digits", init_from=digits_run, model="convnet", model_args="width=8", steps=1))


def test_a_warm_start_of_some_models():
    torch.save({name: torch.ones_like(tensor) for name, tensor in Adversarial().state_dict().items()}, "ones.pt")
    tuned = weights(
        dl.fit(dl.Custom(task=Adversarial, data=points(9), init_from="ones.pt", init_only=["critic"], steps=1))
    )
    assert (tuned["critic.weight"] == 1).all() and (tuned["coder.0.weight"] < 0.9).all()


def test_a_warm_start_takes_the_task_s_other_parts_and_notices_other_weights():
    class Tempered(Plain):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return super().forward(batch) * self.temperature

    dl.fit(dl.Custom(task=Tempered, data=points(9), steps=3, lr=0.1), out="first")
    recipe = dl.Custom(task=Tempered, data=points(9), steps=1, lr=1e-12, init_from="first")
    temperatures = [
        torch.load(run.path / "checkpoints/last.pt")["task"]["temperature"]
        for run in (dl.Run("first"), dl.fit(recipe, out="second"))
    ]
    assert temperatures[0] == temperatures[1] != 1
    dl.fit(dl.Custom(task=Tempered, data=points(9), steps=4), out="first", if_exists="overwrite")
    with pytest.raises(dl.InputError, match="weights in its init_from have changed"):
        dl.fit(recipe, out="second")


def test_the_average_keeps_a_mask_of_infinities():
    (task := Plain()).register_buffer("mask", torch.tensor([0, -math.inf]))
    dl.Trainer(task, batches(), checkpoints=".", ema=0.9).fit()
    assert torch.load("last.pt")["ema_task"]["mask"].tolist() == [0, -math.inf]


def test_unfreezing_in_mid_run_is_refused_and_a_mean_over_a_split_batch_warns():
    class Thawing(Plain):
        def forward(self, batch):
            self.model.requires_grad_(True)
            return super().forward(batch).mean()

    (task := Thawing()).model[0].requires_grad_(False)
    with (
        pytest.raises(dl.InputError, match=r"model\.0\.weight was unfrozen"),
        pytest.warns(UserWarning, match="one number"),
    ):
        dl.Trainer(task, batches(), micro_batch_size=2).fit()


def test_micro_batches_split_ragged_lists_under_activation_checkpointing():
    class Ragged(Plain):
        def forward(self, batch):
            x, boxes = batch
            assert [len(box) for box in boxes] == batch.indices.tolist()
            return torch.utils.checkpoint.checkpoint(self.model, x.requires_grad_(), use_reentrant=True).square()

    def collate(items):
        return torch.stack([x for x, _ in items]), [box for _, box in items]

    data = [(torch.ones(4), torch.zeros(index)) for index in range(8)]
    assert dl.check(dl.Custom(task=Ragged, data=data, collate_fn=collate, micro_batch_size=2))["train/grad_norm"] > 0


def test_debug_goes_through_training_evaluation_saving_and_previews():
    run = dl.fit(dl.Custom(task=Adversarial, data=points(9999), val_data=points(9999), epochs=500, debug=True))
    assert run.history()["step"].max() == 4 and run.history()["val/n"].max() == 128
    assert list(run.path.glob("samples/*.png")) and dl.load(run).step in (2, 4)


def test_mixup_and_class_weights_give_torch_s_loss():
    plan = dl.Classify(data="digits", mixup=1, class_weights="balanced", batch_size=9).plan()
    task, batch = plan.recipe.build_task(plan, True), next(plan.recipe.build_batches(plan, "train", True).epoch())
    pure = next(plan.recipe.replace(mixup=0).build_batches(plan, "train", True).epoch())[0]
    (images, first, second, shares), result = batch, task(batch)
    torch.testing.assert_close(images, shares[0] * pure + (1 - shares[0]) * pure.roll(1, 0))
    soft = shares[0] * functional.one_hot(first, 10) + (1 - shares[0]) * functional.one_hot(second, 10)
    expected = functional.cross_entropy(task.model(images), soft, task.class_weights, reduction="sum")
    torch.testing.assert_close((result.losses * result.weights).sum(), expected)
    counts = np.bincount(plan.manifest["train"]["labels"])
    assert task.class_weights.tolist() == pytest.approx(counts.mean() / counts)


def test_deterministic_holds_during_training_only():
    class Checking(Plain):
        def forward(self, batch):
            assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
            return super().forward(batch)

    assert dl.Trainer(Checking(), batches(), steps=2, deterministic=True).fit()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_a_compiled_model_trains_alike_and_saves_plain_keys():
    losses = logged("train/loss", task := Plain(), steps=3, compile=True, checkpoints="checkpoints")
    assert task.model._compiled_call_impl is not None and losses == pytest.approx(
        logged("train/loss", steps=3), abs=1e-5
    )
    assert all(map(math.isfinite, losses)) and list(weights(".")) == list(network().state_dict())
