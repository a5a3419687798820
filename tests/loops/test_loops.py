"""A loop of the user's own, run in this process."""

import collections
import json
import math
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, run_cells, same_weights, weights
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import dltoolkit as dl
from dltoolkit.loops.merging import Merger
from dltoolkit.loops.values import Entry, snapshot
from dltoolkit.panels.snapshot import heading
from dltoolkit.runs.events import append_event
from dltoolkit.runs.history import History
from dltoolkit.runs.status import read_status
from dltoolkit.training import trainer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def fit(function, out="run", if_exists="reuse", **options):
    return dl.fit(dl.Function(function=function, **options), out=out, devices="cpu", if_exists=if_exists)


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))


def interrupt_at(step):
    """Ctrl-C, once, at the step that a file names."""
    if Path("stop_at").exists() and int(Path("stop_at").read_text()) == step:
        Path("stop_at").unlink()
        signal.raise_signal(signal.SIGINT)


def parts(workers=0):
    inputs = torch.linspace(-1, 1, 160).view(40, 4)
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    sampler = dl.data.ShardedBatchSampler(40, 8)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_sampler=sampler, num_workers=workers)

    def learn(x, y):
        loss = nn.functional.cross_entropy(model(x + random.random() + np.random.rand()), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, sampler, loader, learn


def by_epochs(workers=0):
    job = dl.current_job()
    model, optimizer, sampler, loader, learn = parts(workers)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    notes, own = {"seen": collections.deque(maxlen=3)}, np.random.default_rng(5)
    step = job.restore(model=model, optimizer=optimizer, sampler=sampler, schedule=schedule, notes=notes, own=own)
    for _ in sampler.epochs(3):
        for x, y in loader:
            step += 1
            job.log(step, loss=learn(x + own.random(), y))
            notes["seen"].append(step)
            interrupt_at(step)
            job.checkpoint(step)
        schedule.step()
        job.log(step, "val", accuracy=torch.rand(()))
    return list(notes["seen"])


def from_zero(workers=0):
    job = dl.current_job()
    model, optimizer, sampler, loader, learn = parts(workers)
    step = job.restore(model=model, optimizer=optimizer)
    while step < 15:
        sampler.set_epoch(*divmod(step, sampler.steps_per_epoch))
        for x, y in loader:
            job.log(step, loss=learn(x, y))
            interrupt_at(step)
            job.checkpoint(step)
            step += 1


@pytest.mark.parametrize(
    ("loop", "workers", "stops"),
    [(by_epochs, 0, [1, 5, 9]), (by_epochs, 2, [7, 10]), (from_zero, 0, [0, 4, 7]), (from_zero, 2, [6])],
)
def test_a_stopped_loop_goes_on_exactly(loop, workers, stops, monkeypatch):
    monkeypatch.setattr(trainer.Pacer, "_SECONDS_BETWEEN", 0)
    whole = fit(loop, "whole", args={"workers": workers})
    for step in stops:
        Path("stop_at").write_text(str(step))
        with pytest.raises(KeyboardInterrupt):
            fit(loop, if_exists="resume", args={"workers": workers})
        assert dl.Run("run").status == "stopped" and read_status(Path("run")).reason is None
    run = fit(loop, if_exists="resume", args={"workers": workers})
    assert same_weights(weights(run), weights(whole)) and run.result == whole.result
    curves = [each.history().filter(regex="step$|epoch|train/|val/") for each in (run, whole)]
    assert curves[0].equals(curves[1]) and len(curves[0]) == 15
    if loop is by_epochs:
        assert read_status(run.path).best == read_status(whole.path).best
        assert same_weights(weights(run, "best"), weights(whole, "best"))
        assert "epoch 3 of 3 · step 15 of 15" in heading(run, read_status(run.path))


def counted(style):
    """Loops that save now and then, each counting in its own way. Returns how many updates were made."""
    job = dl.current_job()
    notes, optimizer = {"updates": 0}, torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    start = job.restore(notes=notes, optimizer=optimizer)
    for step in range(start * 10 if style == "by epoch" else start, 40):
        if style == "rate first":
            job.log(step, lr=1)
        optimizer.step()
        notes["updates"] += 1
        if step % 10 == 9 or style != "sparse":
            job.log(step + (style == "rate first"), loss=1)
        interrupt_at(step)
        if step % 10 == 9:
            job.checkpoint({"sparse": step, "rate first": step + 1, "by epoch": step // 10}[style])
    return notes["updates"]


@pytest.mark.parametrize(("style", "rows"), [("sparse", 4), ("rate first", 41), ("by epoch", 40)])
def test_no_way_of_counting_repeats_or_loses_a_step(style, rows, monkeypatch):
    monkeypatch.setattr(trainer.Pacer, "_SECONDS_BETWEEN", 0)
    Path("stop_at").write_text("25")
    with pytest.raises(KeyboardInterrupt):
        fit(counted, args={"style": style})
    run = fit(counted, args={"style": style}, if_exists="resume")
    assert (run.result, len(run.history())) == (40, rows)


def test_a_loop_that_resumes_by_itself_keeps_its_tensorboard_curves_and_its_best_step():
    def loop():
        from torch.utils.tensorboard import SummaryWriter

        is_first = not Path("runs").exists()
        with SummaryWriter(comment=str(is_first)) as writer:
            for step, score in [(1, 0.1), (2, 0.9), (3, 0.3)] if is_first else [(3, 0.4), (4, 0.5)]:
                writer.add_scalars("Loss", {"train": 1 / step}, step)
                writer.add_scalar("metrics/val_acc", score, step)
        assert not is_first

    with pytest.raises(AssertionError):
        fit(loop)
    run = fit(loop, if_exists="resume")
    assert run.history()["val/metrics/acc"].tolist() == pytest.approx([0.1, 0.9, 0.4, 0.5])
    assert run.history()["train/loss"].count() == 4 and read_status(run.path).best["step"] == 2


def test_a_script_is_kept_with_the_modules_that_it_reaches_and_swept_by_its_flags():
    files = {
        "project/tools/train.py": "sys.path.append('..')\nfrom lib import net\nimportlib.import_module(name)",
        "project/tools/chosen.py": "",
        "project/tools/other.py": "",
        "project/lib/__init__.py": "",
        "project/lib/net.py": "from . import layers\nimport json",
        "project/lib/layers.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    script = dl.Script(path=Path("project/tools/train.py"), args=["--model=chosen"])
    assert set(script._pack(True).modules) == {"train", "chosen", "lib", "lib.net", "lib.layers"}
    varied = script._varied({"--amp": False, "--fast": True, "--dims": [1, 2]})
    assert varied.args == ["--model=chosen", "--fast", "--dims", "1", "2"]


def test_a_resumed_sampler_refuses_a_loop_that_starts_from_the_first_epoch():
    sampler = dl.data.ShardedBatchSampler(40, 8)
    sampler._resume(7)
    with pytest.raises(dl.InputError, match=r"sampler\.epochs"):
        sampler.set_epoch(0)
    sampler.set_epoch(1)
    assert len(list(sampler)) == 3


def test_a_loop_that_saves_nothing_stops_through_its_finally_and_starts_again():
    def loop():
        try:
            for step in range(10):
                dl.current_job().log(step, loss=float(Path("stop_at").exists()))
                interrupt_at(step)
        finally:
            Path("unwound").touch()

    Path("stop_at").write_text("6")
    with pytest.raises(KeyboardInterrupt):
        fit(loop)
    status = read_status(Path("run"))
    assert (status.state, status.step) == ("stopped", 6) and "start it again" in status.reason
    assert Path("unwound").exists()
    assert fit(loop, if_exists="resume").history()["train/loss"].tolist() == [0] * 10


def test_a_lost_checkpoint_is_refused_and_so_is_a_change(monkeypatch):
    monkeypatch.setattr(trainer.Pacer, "_SECONDS_BETWEEN", 0)
    Path("stop_at").write_text("3")
    with pytest.raises(KeyboardInterrupt):
        fit(from_zero)
    with pytest.raises(dl.InputError, match="cannot change epochs"):
        dl.Run("run").resume(epochs=5)
    Path("run/checkpoints/last.pt").unlink()
    with pytest.raises(dl.InputError, match="has gone"):
        dl.Run("run").resume()


def test_all_kinds_of_values_are_logged_as_they_were_at_the_call():
    def loop():
        job = dl.current_job()
        running, meter = torch.ones(1, requires_grad=True) * 2, dl.metrics.AverageMeter()
        meter.update(3.0)
        job.log(np.int64(1), a=running, b=np.float32(0.5), c=True, d=torch.tensor([1, 2]), e=meter, f=math.nan)
        running += 1
        meter.update(5.0)
        job.log(1, b=1.5, val_g=4)
        job.log(2, "test", grid=torch.rand(4, 3, 8, 8), **{"<b>/..": Image.new("L", (5, 5))})

    run = fit(loop)
    row = run.history().iloc[0].dropna().drop("time").to_dict()
    assert row == {"step": 1, "train/a": 2, "train/b": 1, "train/c": 1, "train/d": 1.5, "train/e": 3, "val/g": 4}
    assert sorted(Image.open(file).size for file in run.path.glob("samples/*-00000002.png")) == [(5, 5), (42, 12)]
    assert "set monitor and monitor_mode" in read_status(run.path).reason
    assert run.plot().axes[0].get_xlabel() == "step" and run.plot().axes[0].lines


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job: job.log({"loss": 1}), "first argument is the step"),
        (lambda job: job.log(-1, loss=1), "first argument is the step"),
        (lambda job: job.log(1, {"loss": 1}), "by name"),
        (lambda job: job.log(1, loss="low"), "loss is a str"),
        (lambda job: job.log(1, scores=torch.zeros(8, 10)), r"log its \.mean"),
        (lambda job: job.restore(best=0.5), "cannot restore best"),
        (lambda job: job.restore(sampler=dl.data.ShardedBatchSampler(8, 4, world_size=2)), "inside the function"),
    ],
)
def test_a_wrong_call_is_named_in_a_cell_as_in_a_job(call, message):
    with pytest.raises(dl.InputError, match=message):
        call(dl.current_job())
    with pytest.raises(dl.InputError, match=message):
        fit(lambda: call(dl.current_job()))
    assert dl.Run("run").status == "failed"


SCHEDULES = {
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 4),
    "function": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "two parts": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.LinearLR(optimizer, 1, 0.1)], [3]
    ),
}


@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduler_that_is_not_named_resumes_exactly(make, monkeypatch, capsys):
    def forgetful():
        job = dl.current_job()
        model, optimizer, sampler, loader, learn = parts()
        schedule = make(optimizer)
        step = job.restore(model=model, optimizer=optimizer, sampler=sampler)
        for _ in sampler.epochs(3):
            for x, y in loader:
                job.log(step := step + 1, loss=learn(x, y), rate=optimizer.param_groups[0]["lr"])
                schedule.step()
                interrupt_at(step)
                job.checkpoint(step)

    monkeypatch.setattr(trainer.Pacer, "_SECONDS_BETWEEN", 0)
    whole = fit(forgetful, "whole")
    Path("stop_at").write_text("6")
    with pytest.raises(KeyboardInterrupt):
        fit(forgetful)
    run = fit(forgetful, if_exists="resume")
    assert "job.restore was not given the" in capsys.readouterr().err
    assert run.history()["train/rate"].equals(whole.history()["train/rate"])
    assert same_weights(weights(run), weights(whole))


def test_in_a_cell_a_printed_mean_says_what_it_is_of_and_each_name_is_printed(capsys):
    job = dl.current_job()
    for losses in ([1.0, 1.0], [3.0, 3.0]):
        job.log(1, "val", loss=torch.tensor(losses))
    job.log(1, "val", accuracy=0.5)
    printed = capsys.readouterr().err
    assert "val/loss 1 (mean of 2 values)" in printed and "val/accuracy 0.5" in printed


def test_the_same_loop_runs_in_a_cell_and_writes_nothing(capsys):
    assert by_epochs() == [13, 14, 15] and not list(Path().iterdir())
    assert "val/accuracy" in capsys.readouterr().err


def test_meters_of_uneven_processes_merge_as_scikit_learn_scores_the_whole():
    scores, targets = torch.randn(30, 2, generator=torch.Generator().manual_seed(0)), torch.arange(30) % 2
    merger = Merger(3)
    for rank, rows in enumerate([slice(0, 3), slice(3, 30)]):  # the third has nothing to say
        meter = dl.metrics.WholeSetMeter(lambda s, t: {"auc": roc_auc_score(t, s[:, 1])})
        meter.update(scores[rows], targets[rows])
        merger.add(rank, [Entry(1, 0, f"val/{name}", snapshot(name, meter)) for name in ("student", "teacher")])
    expected = roc_auc_score(targets, scores[:, 1])
    assert merger.rows(is_patient=False)[1].values == {"val/auc": expected, "val/teacher_auc": expected}


def test_a_history_takes_steps_in_any_order(tmp_path):
    generator = random.Random(0)
    history, expected = History(tmp_path), {}
    for _ in range(300):
        step, name, value = generator.randrange(60), generator.choice("abc"), generator.random()
        append_event(tmp_path, "values", step=step, time=0, values={name: value})
        expected.setdefault(step, {"step": step, "time": 0})[name] = value
        if generator.random() < 0.2:
            history.columns()
    assert history.rows() == History(tmp_path).rows() == [expected[step] for step in sorted(expected)]


class Width(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 1)


def two_networks(width=3):
    job = dl.current_job()
    first, second = Width(width), net()
    job.restore(critic=nn.parallel.DistributedDataParallel(second), generator=first, scaler=None)
    for step, score in enumerate([0.2, 0.9, 0.5], 1):
        nn.init.constant_(first.weight, step)
        job.log(step, "val", loss=1 / step)
        job.log(step, "val", dice=score)


def test_the_best_weights_load_into_the_network_that_they_fit():
    run = fit(two_networks, args={"width": 5})
    best, last = (dl.load(run, model=Width, checkpoint=name, device="cpu") for name in ("best", "last"))
    assert best.model.weight.tolist() == [[2] * 5] and (best.step, last.step) == (2, 3)
    assert isinstance(dl.load(run, model=net).model, nn.Sequential) and last.export("model.safetensors").exists()
    for arguments, message in [({}, "model=Net"), ({"model": Width(2)}, "does not fit")]:
        with pytest.raises(dl.InputError, match=message):
            dl.load(run, **arguments)
    with pytest.raises(dl.InputError, match="no task"):
        best.evaluate()
    other = fit(two_networks, "other", monitor="loss")
    assert read_status(other.path).best["step"] == 3
    assert dl.compare(run, other).options.loc["width"].tolist() == [5, 3]
    assert "width" in dl.save_html(run).read_text() and "dice 0.9000" in cli("ls", ".").stdout
    dl.prune_checkpoints(run)
    run.delete()
    assert not run.path.exists()


def test_a_result_is_plain_data_or_tensors_and_anything_else_is_explained():
    result = fit(lambda: {"a": (1, np.float32(2)), 3: torch.ones(2, requires_grad=True), "nan": math.inf}).result
    assert result["a"] == (1, 2) and result[3].tolist() == [1, 1] and result["nan"] == math.inf
    run = fit(lambda: [random.Random()], "other")
    assert run.result is None and "holds a Random" in read_status(run.path).reason
    with pytest.raises(dl.InputError, match="saved no weights"):
        dl.load(run, model=net)
    assert same_weights(dl.load(fit(net, "model"), model=net).model.state_dict(), weights("model"))


def test_a_loop_that_writes_a_config_in_its_folder_loses_neither_file():
    run = fit(lambda: (dl.current_job().folder / "config.json").write_text('{"mine": 1}'))
    assert run.status == "finished" and json.loads((run.path / "config.own.json").read_text()) == {"mine": 1}


CELL = """
import torch, dltoolkit as dl
job, model = dl.current_job(), torch.nn.Linear(2, 1)
def train(lr=0.1, betas=(1, 2), top=float("inf"), make=None):
    return [model.in_features, {scale} * lr, betas, top]
"""


def test_running_the_notebook_again_gives_the_same_run_unless_code_or_arguments_changed(capsys):
    run = fit(run_cells(CELL.format(scale=1))["train"], args={"make": net})
    assert run.result == [2, 0.1, (1, 2), math.inf] and run.config["options"]["args"]["make"] == {"$code": "net"}
    assert fit(run_cells(CELL.format(scale=1))["train"], args={"lr": 0.1, "make": net}) == run
    assert "nothing was started" in capsys.readouterr().err
    for scale, args, message in [(2, {"make": net}, "function has changed"), (1, {"make": net, "lr": 1}, "its args")]:
        with pytest.raises(dl.InputError, match=message):
            fit(run_cells(CELL.format(scale=scale))["train"], args=args)


def test_mistakes_are_refused_before_any_process_starts():
    def needy(lr, epochs=1):
        yield

    Path("bad.py").write_text("def (")
    Path("server.py").write_text("from torch.distributed import rpc\nrpc.init_rpc" + "('a')")
    refused = {
        "plain function": lambda: dl.launch(needy),
        "needs 'lr'": lambda: dl.launch(lambda lr: None),
        "Did you mean 'epochs'": lambda: dl.Function(function=lambda epochs: None, args={"epoch": 1}),
        "Did you mean 'lr'": lambda: dl.sweep(lambda lr=1: None, {"learning_rate": [1, 2]}),
        "Is a higher 'fun'": lambda: dl.launch(dl.Function(function=net, monitor="fun")),
        "cannot be sent": lambda: dl.launch(dl.Function(function=lambda x: x, args={"x": (each for each in "a")})),
        "Cannot read the script": lambda: dl.launch(dl.Script(path="missing.py")),
        "not a Python script": lambda: dl.launch(dl.Script(path="bad.py")),
        "processes of its own": lambda: dl.fit(dl.Script(path="server.py")),
        "To try it, call it": lambda: dl.check(net),
    }
    for message, call in refused.items():
        with pytest.raises(dl.InputError, match=message):
            call()
    with pytest.warns(UserWarning, match="cannot limit them to loopback"), pytest.raises(dl.InputError):
        dl.launch(dl.Script(path="server.py"), out="bad.py")
    assert not Path("runs").exists()


def test_only_a_loop_that_has_called_its_job_can_stall():
    def loop(logs):
        if logs:
            dl.current_job().log(0, loss=1)
        time.sleep(1.4)
        return read_status(dl.current_job().folder).stalled

    assert [fit(loop, f"{logs}", args={"logs": logs}, stall_minutes=0.002).result for logs in (False, True)] == [
        False,
        True,
    ]


def test_the_form_has_a_field_for_each_argument():
    def train(data: str, lr=0.1, epochs: int = 3, decay=0, name="a", sizes=(64,), cosine=False, seed=1):
        pass

    form = dl.LaunchPanel(train)
    form.set(data="007", lr="1e-3", decay="0.5", sizes="8, 4", cosine=True, seed="7", monitor="loss", nproc=2)
    expected = {"data": "007", "lr": 0.001, "decay": 0.5, "sizes": (8, 4), "cosine": True, "seed": 7}
    assert (form.recipe.args, form.recipe.seed, form.recipe.monitor) == (expected, 0, "loss")
    assert f"args={expected}" in form._python
    form.set(decay="1e3")
    assert repr(form.recipe.args["decay"]) == "1000"
    form.set(epochs="many")
    assert "epochs cannot be &#x27;many&#x27;" in form._args.fields["epochs"]._error.value and not form._python
    again = dl.LaunchPanel(dl.Function(function=train, args=expected, seed=3))
    assert (again.recipe.args, again.recipe.seed) == (expected, 3)
    script = dl.LaunchPanel("script")
    script.set(path="train.py", args="--name 'a b'")
    assert script.recipe.args == ["--name", "a b"] == dl.LaunchPanel(script.recipe).recipe.args
