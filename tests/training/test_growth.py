"""Memory and disk grow in proportion to what was given."""

import json
import subprocess
import sys

import pytest
import torch
from sklearn import metrics as sk
from tasks import Plain, points
from torch import nn

import dltoolkit as dl
from dltoolkit.metrics import labels
from dltoolkit.runs import predictions
from dltoolkit.training.evaluation import evaluate


def size_of(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values())


def test_a_slice_of_a_tensor_does_not_bring_the_whole():
    class Sliced(Plain):
        def __init__(self):
            super().__init__()
            self.register_buffer("few", few)

    x, y = points(10**6)
    few = x[:2]
    run = dl.fit(dl.Custom(task=Sliced, data=(x[:50], y[:50]), val_data=(x[::100_000], y[::100_000]), steps=1))
    assert size_of(run.path) < x.nbytes / 50
    assert dl.load(run).evaluate()["loss"] == run.history()["val/loss"].iloc[-1]


MEASURE = """
import json, resource, sys, torch, dltoolkit as dl
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
def fit(classes, val):
    data = [(torch.randn(count, 4), torch.arange(count) % classes) for count in (classes, val)]
    recipe = dl.Classify(data=data[0], val_data=data[1], model=torch.nn.Linear(4, classes), steps=1, batch_size=64)
    return dl.load(dl.fit(recipe, devices="cpu"), device="cpu").evaluate()["n"]
fit(3, 10)
before = peak()
print(json.dumps([fit(int(sys.argv[1]), int(sys.argv[2])), peak() - before]))
"""


@pytest.mark.parametrize(("classes", "samples"), [(12_000, 100), (1000, 20_000)])
@pytest.mark.slow
def test_scoring_needs_no_table_of_all_pairs_of_classes_and_few_copies_of_the_logits(classes, samples):
    done = subprocess.run([sys.executable, "-c", MEASURE, str(classes), str(samples)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scored, grown = json.loads(done.stdout)
    assert scored == samples and grown < 500 * 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_on_disk_and_in_blocks_give_scikit_learn_s_scores(monkeypatch, dtype):
    monkeypatch.setattr(labels, "MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(labels, "BLOCK", 900)
    torch.manual_seed(0)
    scores, truth = torch.randn(400, 7).to(dtype), torch.randint(7, (400,))
    meter = labels.ClassMeter(list("abcdefg"))
    for some, their_truth in zip(scores.split(33), truth.split(33), strict=True):
        meter.update(some, their_truth)
    found, chances = meter.compute(), scores.double().softmax(1)
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(truth, chances, multi_class="ovr"))
    assert found["average_precision"] == pytest.approx(sk.average_precision_score(truth, chances))
    assert found["f1_macro"] == pytest.approx(sk.f1_score(truth, scores.argmax(1), average="macro"))
    assert torch.equal(meter.state()["logits"], scores.double())


def test_training_keeps_its_best_and_its_newest_evaluations_within_a_cap(monkeypatch):
    monkeypatch.setattr(predictions, "MOST_EARLIER", 20_000, raising=False)
    recipe = dl.Classify(data=points(30), val_data=points(30), model=nn.Linear(4, 3), epochs=30, batch_size=64)
    run = dl.fit(recipe.replace(monitor="loss", monitor_mode="max"))
    assert size_of(run.path / "evaluations") < 30_000
    assert [run.predictions("val", step=step).attrs["step"] for step in (dl.load(run).step, 29, 30)] == [1, 29, 30]
    with pytest.raises(dl.InputError, match="no evaluation of 'val' at step 2"):
        run.predictions("val", step=2)


def test_an_output_that_is_too_large_to_keep_is_still_scored():
    class Keeping(Plain):
        kept_outputs = ("wide", "narrow")

        def forward(self, batch):
            return dl.Result(super().forward(batch), outputs={"wide": batch[0].repeat(1, 100), "narrow": batch[1]})

    x, y = points(50)
    with pytest.warns(UserWarning, match="wide is not kept"):
        found = evaluate(Keeping(), dl.data.Batches(x, y, batch_size=8), torch.device("cpu"), most_kept=10_000)
    assert found.scores["n"] == 50 and list(found.outputs) == ["narrow"] and torch.equal(found.outputs["narrow"], y)
