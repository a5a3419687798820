"""Why a run goes wrong: the replay of a NaN, `check` and `profile`."""

import errno
import io
import time
from pathlib import Path

import pytest
import torch
import webdataset as wds
from helpers import TINY_UNET
from PIL import Image
from torch import nn

import dltoolkit as dl
from dltoolkit.errors import suggestion
from dltoolkit.training import checkpoints

MARK = 7.0  # the first pixel of sample 37, and of no other


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.scale = nn.Parameter(torch.ones(()))
        self.after = nn.Identity()

    def forward(self, images):
        gap = (images[:, :1, :1, :1] - MARK).abs() * self.scale
        faults = {"divide": lambda: images / gap, "root": lambda: images + gap.sqrt(), None: lambda: images}
        return self.after(faults[self.fault]().clamp(min=-9))


class Masked(nn.Module):
    """Its infinities are meant."""

    def __init__(self):
        super().__init__()
        self.softmax = nn.Softmax(3)

    def forward(self, images):
        return images + 0 * self.softmax(images.masked_fill(torch.arange(8) > 5, -torch.inf))


def planted(fault, **options):
    images, labels = torch.rand(64, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 2
    val = images[:8] / 2, labels[:8]
    images[37, 0, 0, 0] = torch.nan if fault == "pixel" else MARK

    def model():
        layers = Masked(), Faulty(None if fault == "pixel" else fault), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)
        return nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(144, 2))

    return dl.Classify(
        data=(images, labels), val_data=val, model=model, batch_size=8, epochs=2, log_every=50, **options
    )


NAMED = {
    "pixel": r"loss was not finite at step \d\. The data of the training sample '37' holds NaN",
    "divide": r"loss was not finite at step \d\..* the output of model\.1 \(Faulty\), for the training sample '37'\.",
    "root": r"gradient was not finite .* in SqrtBackward0, of model\.1 \(Faulty\), for the training sample '37'\.",
}


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3, "checkpoint_every": 1, "max_grad_norm": 1}])
@pytest.mark.parametrize("fault", NAMED)
def test_a_planted_fault_is_named(fault, options):
    with pytest.raises(dl.JobError, match=NAMED[fault]):
        dl.fit(planted(fault, **options), out="run")
    assert dl.Run("run").status == "failed"
    for file in Path("run").glob("checkpoints/*.pt"):
        assert all(each.isfinite().all() for each in torch.load(file)["model"].values())


@pytest.mark.parametrize("fault", ["pixel", "divide", pytest.param("root", marks=pytest.mark.slow)])
def test_a_planted_fault_is_named_on_two_processes(fault):
    with pytest.raises(dl.JobError, match=NAMED[fault]):
        dl.launch(planted(fault), nproc=2, devices="cpu").wait()


def test_a_diverged_run_and_a_bad_term_and_bad_starting_weights_are_told_apart():
    def deep():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10))

    recipe = dl.Classify(data="digits", model=deep, steps=60)
    with pytest.raises(dl.JobError, match=r"Its input had grown to .* lower lr"):
        dl.fit(recipe.replace(optimizer="sgd", lr=1e3))

    class Logarithm(dl.ClassifyTask):
        def loss_terms(self, forward):
            return {"log": (forward.losses * 0).log()}

    with pytest.raises(dl.JobError, match="output of the loss of Logarithm, in its term 'log', for every sample"):
        dl.check(recipe.replace(task=Logarithm))
    (model := deep())[2].bias.data[0] = torch.inf
    with pytest.raises(dl.JobError, match=r"starting weights 'model\.2\.bias'"):
        dl.check(recipe.replace(model=model))


class Partly(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.cut_off, self.unused, self.head = nn.Linear(64, 64), nn.Linear(1, 1), nn.Linear(64, num_classes)
        self.fixed = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, images):
        return self.head(self.cut_off(images.flatten(1)).detach()) * self.fixed


def test_overfitting_says_whether_the_loss_reached_zero_and_what_got_no_gradient(capsys):
    found = dl.check(dl.Classify(data="digits", label_smoothing=0.3, mixup=1), overfit=True)
    assert found["overfit/reached_zero"] and found["overfit/loss"] < 0.15 and not found["overfit/no_gradient"]
    found = dl.check(dl.Classify(data="digits", model=Partly, lr=1e-7), overfit=True)
    assert not found["overfit/reached_zero"] and "That is not about zero. Check lr" in capsys.readouterr().err
    assert {name.split(".")[1] for name in found["overfit/no_gradient"]} == {"cut_off", "unused"}


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(1, 2))


@pytest.mark.parametrize(
    ("count", "options", "nproc", "fails"),
    [
        (101, {"batch_size": 2}, 1, True),
        (100, {"batch_size": 2}, 1, False),
        (102, {"batch_size": 4}, 2, True),
        (102, {"batch_size": 4}, 1, False),
        (103, {"batch_size": 4, "micro_batch_size": 2}, 1, True),
    ],
)
def test_check_fails_just_where_the_smallest_batch_would(count, options, nproc, fails):
    data, val = ((torch.rand(n, 1, 8, 8), torch.arange(n) % 2) for n in (count, 8))
    recipe = dl.Classify(data=data, val_data=val, model=pooled, epochs=1, **options)
    if fails:
        with pytest.raises(dl.InputError, match=r"a batch of 1 .*more than 1 value per channel"):
            dl.check(recipe, nproc=nproc)
    else:
        assert dl.check(recipe, nproc=nproc)["train/loss"] > 0 and dl.fit(recipe).status == "finished"


class Slow(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


def test_profile_finds_a_slow_loader_and_counts_the_memory():
    data, val = (Slow(torch.rand(n, 1, 8, 8), torch.arange(n) % 2) for n in (32, 4))
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2**12), nn.Linear(2**12, 2))
    found = dl.profile(dl.Classify(data=data, val_data=val, model=model, workers=0), steps=2)
    assert found.shares.idxmax() == "loading" and found.shares.sum() == pytest.approx(1) and "workers=2" in found.advice
    assert found.operations.loc["aten::addmm", "calls"] == 2 and "aten::" in repr(found) and not Path("runs").exists()
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert 4 * size <= found.peak_memory < 8 * size  # the weights, their gradients, and Adam's two moments


@pytest.mark.slow
def test_diffusion_is_checked_and_profiled():
    recipe = dl.Diffusion(data="digits", **TINY_UNET)
    found = dl.check(recipe, overfit=True)
    assert found["overfit/loss"] < found["overfit/first_loss"] / 2 and dl.profile(recipe).shares["forward"] > 0


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 2}])
@pytest.mark.parametrize("option", ["data", "val_data"])
def test_a_stream_that_can_be_read_only_once_is_refused(option, length):
    items = [(torch.rand(1, 8, 8), n % 2) for n in range(40)]
    with pytest.raises(dl.InputError, match=f"^{option} can be read only once"):
        dl.fit(dl.Classify(**{"data": items[:20], "val_data": items[20:], option: OneShot(items)}, **length))


@pytest.mark.parametrize("data", ["shards", "shards/train-0.tar"])
def test_webdataset_shards_point_to_streams(data):
    Path("shards").mkdir()
    for shard in range(2):
        with wds.TarWriter(f"shards/train-{shard}.tar") as writer:
            for n in range(4):
                writer.write({"__key__": f"{shard}{n}", "png": Image.new("L", (8, 8), n), "cls": n % 2})
    with pytest.raises(dl.InputError, match=r"WebDataset shards, give them as a stream"):
        dl.check(dl.Classify(data=data))


def test_pruning_on_a_full_disk_says_so_and_loses_nothing(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    run = dl.fit(dl.Classify(data="digits", steps=1))
    monkeypatch.setattr(checkpoints, "atomic_write", lambda path: Full())
    with pytest.raises(dl.InputError, match=r"No space left on device\. Free some space"):
        dl.prune_checkpoints(run)
    assert torch.load(run.path / "checkpoints/last.pt")["updaters"] and not run.config.get("pruned")


def test_only_close_names_are_suggested():
    assert "mean" not in suggestion("freeze", dl.Diffusion.model_fields) + suggestion("lora", dl.Classify.model_fields)
    assert suggestion("frezee", dl.Classify.model_fields) == "Did you mean 'freeze'?"


def test_replacing_with_none_unsets_an_option_unless_none_is_a_value_of_it():
    recipe = dl.Classify(data="digits", mixup=0.2, lr=0.1, optimizer="sgd", freeze="stem", precision="bf16")
    unset = recipe.replace(**dict.fromkeys(["mixup", "lr", "optimizer", "freeze", "precision"]))
    assert repr(unset) == "Classify(data='digits')" and unset.optimizer == "adamw"
    with pytest.raises(dl.InputError, match="needs the option 'data'"):
        recipe.replace(data=None)

    class Own(dl.Recipe):
        dropout: float | None = 0.1

    assert Own().replace(dropout=None).dropout is None
