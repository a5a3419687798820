"""The trainer and the meters in one, two and three real processes."""

import functools

import pytest
import rank_script
import torch
from helpers import same_weights
from sklearn import metrics as sk
from tasks import network, points

import dltoolkit as dl

EXPERIMENTS = [
    "Plain",
    "Weighted",
    "HeadByHead",
    "Adversarial",
    "fewer samples than ranks",
    "micro-batches",
    "clipping and EMA",
    "mixup",
    "padded",
]


THREE = pytest.param(3, marks=pytest.mark.slow)  # more ranks than two cores wait long for each other


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """From a world size to what each of its ranks saved."""

    @functools.cache
    def of_size(size):
        folder = tmp_path_factory.mktemp("ranks")
        recipe = dl.Function(function=rank_script.main, args={"folder": str(folder)})
        dl.launch(recipe, nproc=size, devices="cpu", out=tmp_path_factory.mktemp("run")).wait()
        return [torch.load(folder / f"{rank}.pt") for rank in range(size)]

    return of_size


@pytest.mark.parametrize("size", [1, 2, THREE])
@pytest.mark.parametrize("count", [1, 7, 234])
def test_each_sample_counts_once(results, size, count):
    x, y = points(count)
    logits = network()(x).detach()
    for rank in results(size):
        scores, outputs = rank[count]["scores"], rank[count]["outputs"]
        assert scores["n"] == count
        assert scores["accuracy"] == sk.accuracy_score(y, logits.argmax(1))
        assert scores["f1_weighted"] == pytest.approx(sk.f1_score(y, logits.argmax(1), average="weighted"))
        assert scores["loss"] == pytest.approx(sk.log_loss(y, logits.double().softmax(1), labels=[0, 1, 2]), abs=1e-6)
        assert torch.equal(outputs["target"], y) and torch.allclose(outputs["score"], logits, atol=1e-6)


@pytest.mark.parametrize("size", [2, THREE])
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_more_processes_do_the_same_experiment(results, size, experiment):
    alone, shared = results(1)[0][experiment], results(size)[0][experiment]
    torch.testing.assert_close(shared["weights"], alone["weights"], atol=1e-5, rtol=0)
    assert list(shared["rows"]) == list(alone["rows"]) == list(range(1, 21))
    for step, row in alone["rows"].items():
        assert shared["rows"][step] == pytest.approx(row, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("size", [2, THREE])
@pytest.mark.parametrize("experiment", [*EXPERIMENTS, "batch norm"])
def test_ranks_end_with_equal_weights_and_buffers(results, size, experiment):
    first, *others = (rank[experiment]["weights"] for rank in results(size))
    assert all(same_weights(first, other) for other in others)


@pytest.mark.parametrize("size", [2, THREE])
def test_ranks_exchange_gradients_once_a_step_however_many_micro_batches(results, size):
    assert results(size)[0]["exchanges"] == 4


@pytest.mark.parametrize("size", [1, 2, THREE])
def test_a_cut_at_the_first_a_middle_or_the_last_batch_of_an_epoch_changes_no_bit(results, size):
    whole, *resumed = results(size)[0]["resumes"]
    for other in resumed:
        assert (other["step"], other["selection"]) == (13, whole["selection"])
        assert same_weights(other["model"], whole["model"]) and same_weights(other["ema"], whole["ema"])
