"""Code from the cells of a real kernel, and from modules beside it."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import job_processes, make_images, same_weights, training, wait_until, weights
from jupyter_client.manager import start_new_kernel
from sklearn.metrics import matthews_corrcoef
from tasks import Plain, points
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import dltoolkit as dl
from dltoolkit.usercode.fingerprint import fingerprint

MODULE = """
from pathlib import Path
import torch

def jitter(x):
    from helpers_beside import amounts  # imported only here
    return x + amounts.NOISE * float(Path(__file__).with_name("scale.txt").read_text()) * torch.randn(4)
"""
CELL = """
import random, torch, dltoolkit as dl
from torch import nn
from beside import jitter
WIDTH = 8

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU(), nn.Dropout(0.1), nn.Linear(WIDTH, num_classes))

    def forward(self, x):
        return self.layers(x)  # the forward line

class Points(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.transform(torch.eye(4)[index % 3]), index % 3

def recipe(**options):
    data = Points(lambda x: jitter(x) + 0.01 * random.random())
    margin = lambda scores, targets: scores.max(1).values - scores.min(1).values
    loss = lambda scores, targets: nn.functional.cross_entropy(scores, targets, reduction="none", label_smoothing=0.1)
    settings = {"steps": 50, "batch_size": 12, "lr": 0.05, "loss": loss, "metrics": {"margin": margin}}
    return dl.Classify(data=data, model=Net, **settings | options)
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(cwd=str(Path.cwd()))

    def run(self, code):
        """What the cell printed, or its error."""
        texts = []
        reply = self.client.execute_interactive(
            code, timeout=300, output_hook=lambda message: texts.append(message["content"].get("text", ""))
        )["content"]
        return (
            "".join(texts)
            if reply["status"] == "ok"
            else f"{reply['ename']}: {reply['evalue']}\n{''.join(reply['traceback'])}"
        )


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    (tmp_path / "helpers_beside").mkdir()
    for name, text in {
        "beside.py": MODULE,
        "scale.txt": "1",
        "helpers_beside/amounts.py": "NOISE = 0.1",
        "unused.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    started = Kernel()
    assert started.run(CELL) == ""
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_cell_code_reaches_two_ranks_and_its_run_stands_alone(kernel, tmp_path):
    launch = "print(dl.launch(recipe(workers=1), nproc=2, devices='cpu', out='run').wait().status)"
    assert kernel.run(launch).endswith("finished\n")
    run = dl.Run("run")
    assert run.history()["val/accuracy"].iloc[-1] == 1 and run.history()["val/margin"].iloc[-1] > 1
    kept = {path.relative_to(run.path / "code").as_posix(): path for path in run.path.glob("code/**/*.py")}
    assert set(kept) == {"cells/1.py", "modules/beside.py", "modules/helpers_beside/amounts.py"}
    assert "# the forward line" in kept["cells/1.py"].read_text()

    # Run All again, and then with edits.
    assert "already holds this run" in kernel.run(f"# a new comment{CELL}") + kernel.run(launch)
    assert "its model has changed" in kernel.run("WIDTH = 16") + kernel.run(launch)
    assert (
        kernel.run("old = dl.load('run').model; print(old.layers[0].out_features, Net(3).layers[0].out_features)")
        == "8 16\n"
    )
    assert "its data has changed" in kernel.run(CELL.replace("0.01 *", "0.02 *")) + kernel.run(launch)
    kernel.run(CELL)
    (tmp_path / "helpers_beside/amounts.py").write_text("NOISE = 99")
    assert "its helpers_beside/amounts.py has changed" in kernel.run(launch)

    # This process has never seen the cell. It resumes with the modules as they were, and loads without the pickle.
    assert run.resume(steps=60, nproc=1, workers=0, micro_batch_size=5).wait().history()["val/accuracy"].iloc[-1] == 1
    assert "beside" not in sys.modules and dl.load(run).predict(torch.eye(4)[:3])["label"].tolist() == ["0", "1", "2"]
    (run.path / "code/objects.pkl").write_bytes(b"not a pickle")
    assert dl.list_runs(".") == [run]
    with pytest.raises(dl.InputError, match="not signed"):
        dl.load(run)
    with pytest.raises(dl.InputError, match="model=YourModel"):
        dl.load(run, trust=True)
    namespace = {"nn": nn, "WIDTH": 8}
    exec(CELL[CELL.index("class Net") : CELL.index("class Points")], namespace)
    trained = dl.load(run, model=namespace["Net"])
    assert type(trained.model) is namespace["Net"] and same_weights(trained.model.state_dict(), weights(run, "best"))
    assert trained.predict(torch.eye(4)[1])["label"].tolist() == ["1"]


@pytest.mark.slow
def test_workers_started_in_any_way_give_the_weights_of_none(kernel):
    kernel.run("dl.fit(recipe(workers=0, steps=6), devices='cpu', out='none')")
    for method in ("fork", "spawn", "forkserver"):
        kernel.run(
            f"dl.launch(recipe(workers=1, steps=6, worker_start_method={method!r}), devices='cpu', out={method!r})"
        )
    for method in ("fork", "spawn", "forkserver"):
        torch.testing.assert_close(weights(dl.Run(method).wait()), weights("none"))


@pytest.mark.slow
def test_an_error_in_a_cell_s_code_shows_that_cell_s_line(kernel, tmp_path):
    kernel.run(CELL.replace("self.layers(x) ", "self.layers(x[:, :3]) "))
    here = kernel.run("dl.check(recipe())")
    assert here.startswith("RuntimeError") and "the forward line" in here and not (tmp_path / "runs").exists()
    kernel.run("dl.launch(recipe(), nproc=2, devices='cpu', out='run')")
    with pytest.raises(dl.JobError, match=r"self\.layers\(x\[:, :3\]\)  # the forward line"):
        dl.Run("run").wait()


@pytest.mark.slow
def test_a_job_outlives_its_kernel_and_its_workers_do_not_outlive_it(kernel):
    kernel.run(
        "run = dl.launch(recipe(steps=10**6, workers=1, worker_start_method='forkserver'), devices='cpu', out='run')"
    )
    waiting = kernel.client.execute("run.wait()")
    run = dl.Run("run")
    training(run)
    kernel.manager.interrupt_kernel()
    while (reply := kernel.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != waiting:
        pass
    assert reply["content"]["ename"] == "KeyboardInterrupt" and run.status == "running"
    os.killpg(kernel.manager.provisioner.pgid, signal.SIGKILL)
    agent, _ = training(run, step=run.history()["step"].max() + 100)
    family = agent.children(recursive=True)
    assert len(family) > 2
    agent.kill()
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), timeout=15)
    assert run.status == "failed" and not job_processes(run.path)


LOCK = threading.Lock()


def test_what_cannot_be_sent_is_named_before_anything_starts(tmp_path):
    guard = threading.Lock()

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)

        def forward(self, x):
            with guard:
                return super().forward(x)

    data = TensorDataset(*points(30))
    data.cache = {"files": [1, threading.Lock()]}
    for options, name in [
        ({"model": Net}, "model.forward → guard"),
        ({"loss": lambda scores, targets: LOCK and scores[:, 0]}, "loss → LOCK"),
        ({"data": data}, r"data.cache\['files'\]\[1\]"),
    ]:
        with pytest.raises(dl.InputError, match=f"^{name} cannot be sent"):
            dl.launch(dl.Classify(**{"data": points(30), "model": nn.Linear(4, 3)} | options))
    assert not list(tmp_path.iterdir())
    assert dl.load(dl.fit(dl.Classify(data=points(30), model=Net, steps=1)), model=Net).step == 1  # fit sends nothing


def test_fingerprints_follow_data_and_structure_but_not_fresh_weights():
    assert fingerprint(nn.Linear(2, 3)) == fingerprint(nn.Linear(2, 3)) != fingerprint(nn.Linear(2, 4))
    assert (
        fingerprint(TensorDataset(*points(5)))
        == fingerprint(TensorDataset(*points(5)))
        != fingerprint(TensorDataset(*points(5, 1)))
    )
    assert fingerprint(transforms.RandomCrop(8)) != fingerprint(transforms.RandomCrop(9))
    assert fingerprint({"b", "a", 3}) == fingerprint({3, "a", "b"}) and fingerprint(np.ones(2)) != fingerprint(
        np.zeros(2)
    )


def test_a_plain_model_transform_and_metric_on_a_folder(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3), nn.LazyLinear(2)

        def forward(self, x):
            return self.head(self.conv(x).view(len(x), -1))  # .view fails on channels-last tensors

    root, model = make_images(tmp_path / "d", {"a": 20, "b": 20}), Net()
    before = model.conv.weight.clone()
    metrics = {"mcc": lambda scores, targets: matthews_corrcoef(targets, scores.argmax(1))}
    for transform in (None, transforms.Compose([transforms.CenterCrop(12), transforms.ToTensor()])):
        recipe = dl.Classify(
            data=root,
            model=model,
            transform=transform,
            metrics=metrics,
            monitor="mcc",
            monitor_mode="max",
            steps=20,
            lr=0.01,
        )
        trained = dl.load(dl.fit(recipe))
        assert trained.evaluate()["mcc"] == 1 and trained.predict(root / "b")["label"].tolist() == ["b"] * 20
    assert torch.equal(model.conv.weight, before)


def test_a_torchvision_dataset_of_pil_images_gets_our_preprocessing(tmp_path):
    from torchvision.datasets import ImageFolder

    root = make_images(tmp_path / "d", {"a": 10, "b": 10})
    as_folder, as_dataset = (
        dl.fit(dl.Classify(data=data, val_data=make_images(tmp_path / "v", {"a": 2, "b": 2}), steps=4, augment="none"))
        for data in (root, ImageFolder(root))
    )
    assert as_dataset.config["classes"] == ["a", "b"] and same_weights(weights(as_folder), weights(as_dataset))


def test_a_custom_task_gets_dicts_with_text_in_micro_batches():
    class Reader(Plain):
        def forward(self, batch):
            assert [f"n{index}" for index in batch.indices.tolist()] == list(batch["name"])
            return super().forward((batch["x"], batch["y"]))

    data = [{"x": x, "y": y, "name": f"n{index}"} for index, (x, y) in enumerate(zip(*points(20), strict=True))]
    recipe = dl.Custom(task=Reader, data=data, val_data=data[:7], batch_size=8, micro_batch_size=3, epochs=2)
    assert set(dl.check(recipe)) >= {"train/loss", "val/loss"}
    run = dl.fit(recipe)
    assert dl.load(run).evaluate(data=data[:5])["n"] == 5
    assert dl.load(run, model=Reader).evaluate()["loss"] == run.history()["val/loss"].min()
    with pytest.raises(dl.InputError, match="task and data and val_data came from cells"):
        dl.Recipe.from_file(run)
    index = run.path / "code/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"python": "3.9.1"}))
    with pytest.raises(dl.InputError, match=r"needs Python 3\.9\.1"):
        dl.load(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": lambda: DataLoader(TensorDataset(*points(9)))}, "Give the loader itself"),
        ({"data": (torch.zeros(9, 4), torch.rand(9))}, "whole number"),
        ({"data": torch.zeros(9, 4)}, "pair"),
        ({"model": None}, "a model of your own"),
        ({"model": nn.Linear}, "missing a required argument: 'in_features'"),
        ({"flip": True}, "tensors already"),
        ({"class_weights": [1, 2]}, "2 values, but there are 3"),
        ({"optimizer": "lionn"}, "Did you mean 'lion'"),
        ({"optimizer_args": "beta=0.9"}, "'betas'"),
        ({"scheduler": "StepLR"}, "step_size"),
        ({"scheduler": "nowhere.Scheduler"}, "Cannot import"),
        ({"monitor": "f1"}, "monitor_mode"),
        ({"init_from": "nowhere"}, "neither a file nor a run"),
    ],
)
def test_mistakes_with_objects_are_caught_at_launch(tmp_path, options, message):
    with pytest.raises(dl.InputError, match=message):
        dl.launch(dl.Classify(**{"data": points(30), "model": nn.Linear(4, 3)} | options))
    assert not list(tmp_path.iterdir())


DECORATED = """
import functools, timm, torch, dltoolkit as dl
from torch import nn

@functools.lru_cache(maxsize=4)
def width(): return 5

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(width()), nn.Linear(width(), num_classes))

    @functools.cached_property
    def gain(self): return 2.0

    @functools.lru_cache
    def shift(self, amount): return amount

    def forward(self, x): return self.gain * self.layers(x) + self.shift(1)

@timm.models.register_model
def resnet_from_a_cell(pretrained=False, **arguments):
    shape = {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16 * width())}
    block = timm.models.resnet.BasicBlock
    return timm.models.build_model_with_cfg(timm.models.ResNet, "resnet18", False, block=block, **shape, **arguments)

recipes = [dl.Classify(data="digits", model=model, steps=2) for model in (Net, "resnet_from_a_cell")]
"""


@pytest.mark.slow
def test_cached_code_and_a_registered_timm_model_reach_a_job_and_a_later_process(kernel):
    assert "Error" not in kernel.run(DECORATED) + kernel.run("for each in recipes: dl.check(each)")
    launch = "for run in [dl.launch(each, out=str(at), devices='cpu') for at, each in enumerate(recipes)]: run.wait()"
    assert "Error" not in kernel.run(launch)
    for run in (dl.Run("0"), dl.Run("1")):
        assert dl.load(run).evaluate()["loss"] == pytest.approx(run.history()["val/loss"].iloc[-1], abs=1e-5)
    assert (kernel.run(DECORATED) + kernel.run(launch)).count("already holds this run") == 2
    kernel.run(DECORATED.replace("(16, 16, 16,", "(16, 16, 32,"))
    assert "its registered timm model has changed" in kernel.run(launch)
    assert (
        kernel.run("dl.load('1'); print(timm.create_model('resnet_from_a_cell').layer3[0].conv2.out_channels)")
        == "32\n"
    )


def test_check_tries_the_objects_that_a_job_would_get():
    class Forgetful(TensorDataset):
        def __getstate__(self):
            return {"tensors": self.tensors}

        def __getitem__(self, index):
            return self.scale * self.tensors[0][index], self.tensors[1][index]

    class Named:
        def __call__(self, scores, targets):
            return scores[:, 0]

        def __reduce__(self):
            return "named_loss"

    data = Forgetful(*points(9))
    data.scale = 2
    with pytest.raises(AttributeError, match="scale"):
        dl.check(dl.Custom(task=Plain, data=data))

    Named.__module__ = "__main__"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(dl.InputError, match="loss cannot be sent"):
        patch.setattr(sys.modules["__main__"], "named_loss", loss := Named(), raising=False)
        dl.check(dl.Classify(data=points(30), model=nn.Linear(4, 3), loss=loss))


@pytest.mark.parametrize("option", ["data", "val_data"])
def test_a_data_frame_given_to_custom_is_refused_with_a_cure(option):
    frame = pd.DataFrame({"x": [0.5, 1.5], "y": [0, 1]})
    with pytest.raises(dl.InputError, match=f"{option} is a DataFrame.*tuple of arrays"):
        dl.check(dl.Custom(task=Plain, **{"data": points(9), option: frame}))
