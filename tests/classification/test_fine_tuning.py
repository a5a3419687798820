"""Starting weights, freezing, rules and the learning-rate finder."""

import argparse
import enum
import functools
import http.server
import os
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from helpers import make_images, same_weights, weights
from torch import nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.models.convnets import ConvNet

STATE = ConvNet(1000, in_chans=1, image_size=8).state_dict()


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def started(**options):
    return build_trainer(dl.Classify(data="digits", **options).plan(), torch.device("cpu"), observers=[]).task


def deep_head(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, classes))


def body(state):
    return {key: value for key, value in state.items() if not key.startswith(("head", "fc"))}


class Config(dict):
    def __setstate__(self, state):
        Path("sprung").mkdir()


def with_objects(path, **how):
    config = Config(lr=0.1, nested=Config(kinds={Config.__setstate__}))
    config.mode = enum.Enum
    torch.save({"model": STATE, "cfg": config, "loss": nn.CrossEntropyLoss(torch.ones(2))}, path, **how)


def zeroed():
    return {key: torch.zeros_like(value) for key, value in STATE.items()}


SAVERS = {
    "config.pt": with_objects,
    "old-config.pt": lambda path: with_objects(path, _use_new_zipfile_serialization=False),
    "timm.pth.tar": lambda path: torch.save({"state_dict": zeroed(), "state_dict_ema": STATE}, path),
    "swa.pt": lambda path: torch.save(
        {"model": zeroed(), "model_ema": prefixed("module.") | {"n_averaged": torch.tensor(3)}}, path
    ),
    "parameters-alone.pt": lambda path: torch.save(
        {
            "model": STATE | {"features.0.0.weight": zeroed()["features.0.0.weight"]},
            "EMA": {"module": {"features.0.0.weight": STATE["features.0.0.weight"]}},
        },
        path,
    ),
    "other-average.pt": lambda path: torch.save({"model": STATE, "model_ema": {"decay": torch.ones(1)}}, path),
    "sequential.pt": lambda path: torch.save(
        body(STATE)
        | {f"head.{key}": value for key, value in deep_head(STATE["head.weight"].shape[1], 7).state_dict().items()},
        path,
    ),
    "bare.pt": lambda path: torch.save(STATE, path),
    "old.pth": lambda path: torch.save({"model": prefixed("module.")}, path, _use_new_zipfile_serialization=False),
    "compiled.pt": lambda path: torch.save(prefixed("module._orig_mod."), path),
    "lightning.ckpt": lambda path: torch.save(
        {"state_dict": prefixed("model.") | {"loss.weight": torch.ones(1)}, "log": Path()}, path
    ),
    "best.pth.tar": lambda path: torch.save(
        {
            "state_dict": STATE,
            "top1": np.float64(0.7),
            "seen": np.arange(3),
            "args": argparse.Namespace(lr=np.float32(1)),
        },
        path,
    ),
    "backbone.pt": lambda path: torch.save(
        {key: value for key, value in body(STATE).items() if "tracked" not in key}, path
    ),
    "model.safetensors": lambda path: safetensors.torch.save_file(STATE, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_checkpoints_from_the_wild_load_with_a_new_head(name):
    SAVERS[name](name)
    allowed = set(torch.serialization.get_safe_globals())
    state = started(init_from=name).model.state_dict()
    assert same_weights(body(state), body(STATE)) and state["head.weight"].shape[0] == 10
    assert any(
        "The head, head, starts afresh" in note for note in dl.Classify(data="digits", init_from=name).plan().notes
    )
    assert set(torch.serialization.get_safe_globals()) == allowed and not Path("sprung").exists()


def test_plain_weights_load_into_a_model_with_a_sequential_head_and_an_average_is_said():
    def model(num_classes):
        net = ConvNet(num_classes, in_chans=1, image_size=8)
        net.head = deep_head(net.head.in_features, num_classes)
        return net

    SAVERS["timm.pth.tar"]("file.pt")
    assert same_weights(body(started(model=model, init_from="file.pt").model.state_dict()), body(STATE))
    notes = dl.Classify(data="digits", model=model, init_from="file.pt").plan().notes
    assert any("head, starts afresh" in note and "average, under 'state_dict_ema'" in note for note in notes)


def test_torchvision_s_colour_weights_load_for_grey_images():
    torch.save(theirs := torchvision.models.resnet18().state_dict(), "resnet18.pth")
    assert same_weights(body(started(model="resnet18", init_from="resnet18.pth").model.state_dict()), body(theirs))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": STATE, "hook": Trap()}, "Cannot load"),
        (nn.Linear(1, 1), "Linear, and loading that would run code"),
        ({"epoch": 3}, "no state dict"),
        (prefixed("student.") | prefixed("teacher."), "both 'student.' and 'teacher.'"),
        (STATE | {"extra.weight": torch.ones(1)}, "also has 'extra.weight'"),
        ({key: value for key, value in STATE.items() if key != "features.1.0.weight"}, "lacks 'features.1.0.weight'"),
    ],
)
def test_a_file_that_does_not_fit_or_holds_code_is_refused_at_launch(content, message):
    torch.save(content, "file.pt")
    with pytest.raises(dl.InputError, match=message):
        dl.launch(dl.Classify(data="digits", init_from="file.pt"), out="run")
    assert [path.name for path in Path().iterdir()] == ["file.pt"]


@pytest.mark.slow
def test_a_url_is_downloaded_once(tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    SAVERS["model.safetensors"]("model.safetensors")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.safetensors?download=true"
        try:
            run = dl.launch(
                dl.Classify(data="digits", init_from=url, steps=1, freeze="features"), nproc=2, devices="cpu"
            ).wait()
            assert len(asked) == 1 and run.config["options"]["init_from"] == url
            with pytest.raises(dl.InputError, match=r"Cannot download.*404"):
                dl.launch(dl.Classify(data="digits", init_from=url.replace("model", "other")))
        finally:
            server.shutdown()
    assert same_weights(body(weights(run)), body(STATE))


def test_the_head_of_a_run_is_kept_only_for_the_same_classes(tmp_path):
    first = dl.fit(dl.Classify(data=make_images(tmp_path / "d", {"a": 4, "b": 4}), steps=2))
    for data, replace_head, is_kept in [("d", None, True), ("d", True, False), ("e", None, False), ("e", False, True)]:
        make_images(tmp_path / "e", {"x": 4, "y": 4})
        table = dl.parameter_table(dl.Classify(data=data, init_from=first, replace_head=replace_head))
        assert table["start"]["head.weight"] == ("init_from" if is_kept else "model")
        assert table["start"]["features.0.0.weight"] == "init_from"


def test_frozen_weights_and_statistics_keep_every_bit_and_w0_survives_a_resume(digits_run):
    shutil.copy(digits_run.path / "checkpoints/best.pt", "start.pt")
    rules = {"freeze": [r"^features\.[01]\."], "l2_to_w0": {"features": 0.5}, "freeze_bn_stats": False, "ema": 0.9}
    recipe = dl.Classify(data="digits", init_from="start.pt", scheduler="constant", balance=True, cutmix=1, **rules)
    whole = dl.fit(recipe.replace(steps=8), devices="cpu")
    halves = dl.fit(recipe.replace(steps=4), devices="cpu")
    Path("start.pt").unlink()
    assert same_weights(weights(halves.resume(steps=8).wait()), weights(whole))
    start, last = weights(digits_run, "best"), torch.load(whole.path / "checkpoints/last.pt")
    for state in (last["model"], last["ema"]):
        unchanged = {key for key in start if torch.equal(start[key], state[key])}
        assert unchanged == {key for key in start if key.startswith(("features.0.", "features.1."))}
    assert dl.load(halves).evaluate()["accuracy"] > 0.9


def test_a_norm_that_its_owner_froze_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm2d(1).requires_grad_(False), nn.Flatten(), nn.Linear(64, 10))
    assert weights(dl.fit(dl.Classify(data="digits", model=model, steps=2)))["0.running_mean"] == 0


def test_one_step_with_rates_and_penalties_is_the_closed_form():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.Linear(5, 10))
    rules = {"lr_rules": r"^2\.bias=0.3,^2=0.2", "l2_to_0": {"weight": 0.01, "^1": 0.02}, "l2_to_w0": {"^2": 0.7}}
    recipe = dl.Classify(
        data="digits", model=model, optimizer="torch.optim.SGD", lr=0.1, scheduler="constant", steps=3, **rules
    )
    trained = weights(dl.fit(recipe.replace(micro_batch_size=24), devices="cpu"))
    plan, start = recipe.plan(), {name: value.detach().clone() for name, value in model.named_parameters()}
    for (images, labels), _ in zip(plan.recipe.build_batches(plan, "train", True).epoch(), range(3), strict=False):
        gradients = torch.autograd.grad(functional.cross_entropy(model(images), labels), list(model.parameters()))
        settings = zip(
            model.named_parameters(),
            gradients,
            [0.1, 0.1, 0.2, 0.3],
            [0.03, 0.02, 0.01, 0],
            [0, 0, 0.7, 0.7],
            strict=True,
        )
        for (name, value), gradient, lr, to_0, to_w0 in settings:
            value.data -= lr * (gradient + 2 * to_0 * value + 2 * to_w0 * (value - start[name]))
    torch.testing.assert_close(trained, model.state_dict())
    table = dl.parameter_table(recipe)
    assert table["lr"].tolist() == [0.1, 0.1, 0.2, 0.3] and table["l2_to_0"].tolist() == [0.03, 0.02, 0.01, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "backbone"}, "matches no parameter.*'features', 'head'"),
        ({"freeze": "."}, "nothing to train"),
        ({"freeze": "*.bias"}, "not a valid regular expression"),
        ({"lr_rules": {"fc": 0.1}}, "lr_rules has 'fc', which matches no"),
        ({"lr_rules": {".": 0.1, "head": 0.2}}, "earlier rules already cover"),
        ({"lr_rules": "head"}, "name=value"),
        ({"l2_to_w0": {"fc": 0.1}}, "l2_to_w0 has 'fc'"),
    ],
)
def test_a_rule_that_would_do_nothing_is_an_error(options, message):
    with pytest.raises(dl.InputError, match=message):
        dl.Classify(data="digits", **options).plan()


def test_the_lr_finder_leaves_everything_as_it_was():
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    recipe = dl.Classify(data="digits", model=model, optimizer="sgd", patience=2)

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.is_grad_enabled(), model.training, model[2].weight.tolist(), list(Path().iterdir())

    before, search = state(), dl.find_lr(recipe, start=1e-5, end=1e4, steps=91)
    assert state() == before
    assert search.table["lr"].tolist() == pytest.approx(np.logspace(-5, 4, 91)[: len(search.table)])
    assert 30 < len(search.table) < 91 and search.plot().axes[0].get_xscale() == "log"
    assert dl.load(dl.fit(recipe.replace(lr=search.suggestion))).evaluate()["accuracy"] > 0.9
