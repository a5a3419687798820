import math
import random
import signal

import numpy as np
import pytest
import torch
from helpers import same_weights, weights
from tasks import CLASS_WEIGHTS, Adversarial, HeadByHead, Plain, Watcher, Weighted, batches, network
from torch import nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.utils.rng import uniform


class PowerCut(Exception):
    pass


class CutAt(dl.Observer):
    def __init__(self, step):
        self.step = step

    def logged(self, row):
        if row["step"] >= self.step:
            raise PowerCut


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_training_equals_a_plain_torch_loop(optimizer):
    task = Weighted()
    dl.Trainer(task, batches(), epochs=3, optimizer=optimizer, lr=0.05, weight_decay=0.01, warmup=0).fit()

    model = network()
    groups = [
        {"params": [model[0].weight, model[2].weight]},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0},
    ]
    make = (
        torch.optim.AdamW
        if optimizer == "adamw"
        else lambda *a, **k: torch.optim.SGD(*a, **k, momentum=0.9, nesterov=True)
    )
    plain = make(groups, lr=0.05, weight_decay=0.01)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(plain, T_max=15)
    for batch in (batch for epoch in range(3) for batch in batches().epoch(epoch)):
        plain.zero_grad()
        functional.cross_entropy(
            model(batch[0] + 0.1 * uniform(batch.seeds, 4, "noise").T), batch[1], CLASS_WEIGHTS
        ).backward()
        plain.step()
        cosine.step()
    torch.testing.assert_close(task.model.state_dict(), model.state_dict())


def test_steps_may_end_inside_an_epoch_and_the_end_is_evaluated():
    watcher = Watcher()
    dl.Trainer(Plain(), batches(), batches(7), observers=[watcher], steps=13, eval_every=6, log_every=4).fit()
    assert list(watcher.rows) == [4, 6, 8, 12, 13]
    assert [step for step, row in watcher.rows.items() if row.get("val/n") == 7] == [6, 12, 13]
    assert watcher.rows[13]["epoch"] == 13 / 5


@pytest.mark.parametrize("step", [7, 8, 10, 11])
@pytest.mark.parametrize("make_task", [lambda: Weighted(nn.BatchNorm1d(8), nn.Dropout()), Adversarial])
def test_a_resume_from_any_step_gives_the_unbroken_weights_and_curves(make_task, step):
    def trainer(folder, *observers):
        return dl.Trainer(
            make_task(),
            batches(),
            batches(7),
            checkpoints=folder,
            observers=observers,
            epochs=4,
            log_every=4,
            checkpoint_every=step - 1,
        )

    whole, parts = Watcher(), Watcher()
    trainer("whole/checkpoints", whole).fit()
    with pytest.raises(PowerCut):
        trainer("parts/checkpoints", parts, CutAt(step)).fit()
    resumed = trainer("parts/checkpoints", parts)
    assert resumed.progress.step == step - 1
    resumed.fit()
    assert all(same_weights(weights("whole", name), weights("parts", name)) for name in ("last", "best"))
    np.testing.assert_equal(parts.rows, whole.rows)


class Scripted(Plain):
    """Its validation scores are given in advance."""

    monitor, higher_is_better = "score", True

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def forward(self, batch):
        score, loss = self.scores[self.progress.step - 1]
        losses = super().forward(batch) if self.training else torch.tensor(loss)
        return dl.Result(losses, outputs={"score": torch.tensor(score)})

    def meters(self, training):
        return {"score": (dl.metrics.AverageMeter(), "score")}


def test_best_is_the_top_score_then_the_lowest_loss_and_never_nan():
    task = Scripted([(math.nan, 0.1), (0.5, 0.9), (0.75, 0.8), (0.75, 0.6), (0.75, 0.7), (math.nan, 0.0), (0.25, 0.1)])
    dl.Trainer(task, batches(), batches(3), checkpoints=".", steps=7, eval_every=1).fit()
    assert (torch.load("best.pt")["step"], torch.load("last.pt")["step"]) == (4, 7)


def test_a_loss_that_is_not_finite_names_its_step_and_spares_the_checkpoint():
    class Exploding(Plain):
        def forward(self, batch):
            return super().forward(batch) * (math.inf if self.progress.step == 6 else 1)

    with pytest.raises(dl.JobError, match="not finite at step 7"):
        dl.Trainer(Exploding(), batches(), checkpoints="checkpoints", epochs=3, log_every=5).fit()
    assert torch.load("checkpoints/last.pt")["step"] == 5
    assert all(tensor.isfinite().all() for tensor in weights(".").values())


def test_a_save_that_fails_leaves_the_old_checkpoint(monkeypatch, tmp_path):
    dl.Trainer(Plain(), batches(), checkpoints=".", epochs=1).fit()

    def fill_the_disk(state, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        dl.Trainer(Plain(), batches(), checkpoints=".", epochs=2).fit()
    assert torch.load("last.pt")["step"] == 5
    assert [path.name for path in tmp_path.iterdir()] == ["last.pt"]


def test_checkpoints_are_also_taken_by_time():
    with pytest.raises(PowerCut):
        dl.Trainer(Plain(), batches(200), checkpoints=".", observers=[CutAt(30)], checkpoint_minutes=1e-9).fit()
    assert 0 < torch.load("last.pt")["step"] < 30


def test_a_batch_whose_weights_are_all_zero_stays_finite():
    class Masked(Plain):
        def forward(self, batch):
            return dl.Result(super().forward(batch), torch.zeros(batch.size))

    task = Masked()
    dl.Trainer(task, batches(), steps=3, weight_decay=0).fit()
    assert same_weights(task.model.state_dict(), network().state_dict())


def test_a_phase_moves_only_its_own_parameters():
    task = HeadByHead()
    before = {name: tensor.clone() for name, tensor in task.state_dict().items()}
    dl.Trainer(task, batches(), epochs=2).fit()
    moved = {
        name.rpartition(".")[0] for name, tensor in task.state_dict().items() if not torch.equal(tensor, before[name])
    }
    assert moved == {"heads.0", "heads.1"}


def test_the_best_checkpoint_is_calibrated_for_its_own_weights():
    dl.Trainer(Adversarial(), train := batches(), batches(7), checkpoints="checkpoints", epochs=3).fit()
    (task := Adversarial()).load_state_dict(weights(".", "best"))
    assert (task.coder[0](train.columns[0]) * task.scale).square().mean().item() == pytest.approx(1, abs=1e-5)


def test_a_whole_classifier_step_never_waits_for_the_device():
    plan = dl.Classify(data="digits", augment="crop", flip=True, image_size=16).plan()
    task, train = plan.recipe.build_task(plan, fresh=True), plan.recipe.build_batches(plan, "train", training=True)
    trainer = dl.Trainer(task, train, device="meta")
    trainer._step(next(train.epoch(device="meta")))
    assert trainer.progress.step == 1


def test_layers_are_told_when_training_goes_on_after_an_evaluation():
    class Caching(nn.Identity):
        def train(self, mode=True):
            self.cache = None if mode else "stale once the weights move"
            return super().train(mode)

        def forward(self, x):
            assert not self.training or self.cache is None
            return x

    assert dl.Trainer(Plain(Caching()), batches(), batches(7), epochs=2).fit()


def test_interrupting_fit_saves_a_checkpoint_first(monkeypatch):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(
        "dltoolkit.training.observers.BarObserver.logged",
        lambda _, row: row["step"] == 3 and signal.raise_signal(signal.SIGINT),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            dl.fit(dl.Classify(data="digits", steps=10_000, eval_every=10_000, log_every=1), out="run")
    finally:
        signal.signal(signal.SIGINT, handler)
    step = dl.load("run", checkpoint="last").step
    assert dl.Run("run").status == "stopped" and step == dl.Run("run").history()["step"].max()
    with pytest.raises(dl.InputError, match=f"from {step + 1}"):
        dl.Run("run").resume(steps=step)


def test_fit_load_and_evaluate_leave_global_state_alone(two_threads):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch.is_grad_enabled(), torch.get_num_threads(), torch.distributed.is_initialized()

    with torch.no_grad():
        before = state()
        trained = dl.load(dl.fit(dl.Classify(data="digits", steps=3, model_args={"drop_rate": 0.5})))
        trained.model.train()
        assert trained.evaluate() == trained.evaluate()
        assert state() == before and trained.model.training
