"""What goes wrong on GPUs, as far as a CPU can show it."""

import contextlib
import copy
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import timm
import torch
from helpers import TINY_UNET, everything, job_processes, same_weights, wait_until, weights
from tasks import Jittered, Plain, batches, points
from torch import nn

import dltoolkit as dl
from dltoolkit.data import Batches
from dltoolkit.data.batches import _staged
from dltoolkit.runs.status import read_status
from dltoolkit.training import trainer
from dltoolkit.utils.distributed import tf32


def test_sync_batchnorm_keeps_timm_s_activations():
    model = timm.create_model("efficientnet_b0", num_classes=3).eval()
    task = nn.ModuleDict({"model": copy.deepcopy(model)})
    trainer._synchronize_batchnorm(task)
    images = torch.randn(2, 3, 32, 32)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in task.modules())
    assert torch.equal(task.model(images), model(images)) and list(task.model.state_dict()) == list(model.state_dict())


def test_fused_sgd_survives_a_skipped_first_step_in_fp16(monkeypatch):
    class Overflowing(Plain):
        def forward(self, batch):
            return super().forward(batch) * (1e3 if self.progress.step == 0 else 1e-2)

    def trained(**arguments):
        options = {"optimizer": "sgd", "optimizer_args": arguments, "precision": "fp16", "steps": 4}
        dl.Trainer(task := Overflowing(), batches(), observers=[], **options).fit()
        return task.state_dict()

    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: torch.full_like(tensor, torch.nan))
    torch.testing.assert_close(trained(), trained(foreach=False))


@pytest.mark.parametrize("optimizer", ["lbfgs", "adamp", "sgdp", "muon", "kron", "adafactor"])
def test_optimisers_that_flatten_weights_take_a_channels_last_model(optimizer, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda function=None, **_: function or (lambda inner: inner))
    recipe = dl.Classify(data="digits", optimizer=optimizer, model_args={"width": 8}, batch_size=4)
    assert dl.check(recipe, device="cpu")["train/loss"] < 5


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_classifier_s_loss_compiles_as_one_graph(precision):
    plan = dl.Classify(data="digits", label_smoothing=0.1, precision=precision).plan()
    task = plan.recipe.build_task(plan, fresh=True)
    batch = next(plan.recipe.build_batches(plan, "train", training=True).epoch())
    module = dl.Trainer(task, batches(), observers=[], precision=precision)._updaters["loss"]._module
    assert torch.compile(module, fullgraph=True, backend="aot_eager")(batch, []).isfinite()


def test_tf32_is_put_back_whichever_switch_the_user_has_set():
    for before in ("ieee", "tf32"):
        torch.backends.cuda.matmul.fp32_precision = before
        try:
            with tf32():
                assert torch.backends.cuda.matmul.allow_tf32
            assert torch.backends.cuda.matmul.fp32_precision == before
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("before", ["medium", "high", "highest"])
def test_the_user_s_matmul_precision_is_set_aside_and_put_back(before):
    torch.set_float32_matmul_precision(before)
    try:
        with tf32(False):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_evaluation_and_sampling_turn_tf32_off_for_convolutions_and_back_on():
    seen = set()
    trained = dl.load(dl.fit(dl.Diffusion(data="digits", steps=2, **TINY_UNET)))
    trained.model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    trained.evaluate()
    exact = trained.sample(2)
    assert seen == {False} and torch.backends.cudnn.allow_tf32
    rounded = trained.sample(2, sampling_precision="bf16")
    assert seen == {False, True} and (rounded.int() - exact.int()).abs().max() <= 2


def test_pixels_are_staged_for_a_gpu_as_they_lie():
    pixels = torch.randint(256, (4, 6, 6, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    assert _staged(pixels, pin_memory=False).stride() == pixels.stride()
    grey = pixels[:, :1].expand_as(pixels)
    assert torch.equal(_staged(grey, pin_memory=False), pixels[:, :1])


@pytest.mark.parametrize("processes", [1, 3, 7])
def test_mixing_reads_each_image_once_and_pairs_alike_in_any_number_of_processes(processes):
    class Counted:
        def __len__(self):
            return 5

        def __getitem__(self, indices):
            read.extend(indices.tolist())
            return indices

    read, pairs = [], []
    for rank in range(processes):
        sampler = dl.data.ShardedBatchSampler(5, 5, shuffle=False, rank=rank, world_size=processes)
        mixed = Batches(Counted(), batch_size=5).drawn_by(sampler)._mixed(lambda own, other, seed: (own[0], other[0]))
        (batch,) = mixed.epoch()
        assert batch.global_size == 5 and torch.equal(batch.indices, batch[0])
        pairs += [] if batch.is_filler else torch.stack(batch.data, 1).tolist()
    assert pairs == [[0, 4], [1, 0], [2, 1], [3, 2], [4, 3]] and len(read) == max(5, processes) + processes


class Hungry(Plain):
    """From the fifth step on, runs out of memory above `most` samples; with `rank`, only in that process."""

    def __init__(self, most, rank=None):
        super().__init__()
        self.most, self.rank = most, rank

    def forward(self, batch):
        if self.progress.step >= 4 and batch.size > self.most and os.environ.get("RANK") == self.rank:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(batch)


def hungry(**arguments):
    return dl.Custom(task=Hungry, task_args=arguments, data=points(48), val_data=points(12), batch_size=12, steps=8)


def test_running_out_of_memory_halves_the_micro_batch_and_goes_on(capsys):
    run = dl.fit(hungry(most=4), out="run", devices="cpu")
    assert run.config["options"]["micro_batch_size"] == 3 and "became 3" in read_status(run.path).reason
    assert "micro_batch_size became 6" in capsys.readouterr().err
    assert run.history()["step"].tolist() == list(range(1, 9)) and dl.fit(hungry(most=4), out="run") == run
    torch.testing.assert_close(weights(run), weights(dl.fit(hungry(most=12), devices="cpu")))


def test_a_sample_that_does_not_fit_alone_fails_the_run():
    with pytest.raises(torch.OutOfMemoryError):
        dl.fit(hungry(most=0), out="run", devices="cpu")
    assert dl.Run("run").status == "failed"


@pytest.mark.slow
def test_a_job_is_started_again_when_one_of_its_processes_runs_out_of_memory():
    run = dl.launch(hungry(most=3, rank="1"), nproc=2, devices="cpu").wait()
    assert run.status == "finished" and run.config["options"]["micro_batch_size"] == 3
    torch.testing.assert_close(weights(run), weights(dl.fit(hungry(most=12), devices="cpu")))


class Held(Plain):
    """While a file is called "hold-PHASE", each batch of that phase takes a moment, from the fourth step on."""

    def forward(self, batch):
        if self.progress.step >= 3 and Path("hold-training" if self.training else "hold-validation").exists():
            Path("held").touch()
            time.sleep(0.3)
        return super().forward(batch)


def held():
    many = torch.utils.data.ConcatDataset([Jittered()] * 20)
    options = {"batch_size": 4, "steps": 40, "eval_every": 20, "ema": 0.9, "workers": 1}
    return dl.Custom(task=Held, data=Jittered(), val_data=many, **options)


def test_a_stop_cuts_a_long_validation_short_and_the_resume_makes_up_for_it(monkeypatch):
    class Stopper(dl.Observer):
        def entered(self, phase):
            self.phase = phase

        def wants_stop(self):
            return self.phase == "evaluating"

    def fit(folder, *observers):
        return dl.Trainer(Plain(), batches(), batches(40), checkpoints=folder, observers=observers, steps=5).fit()

    monkeypatch.setattr(trainer, "_UNBROKEN_SECONDS", -1)
    assert not fit("cut", Stopper()) and not Path("cut/best.pt").exists()
    assert fit("cut") and fit("whole")
    cut, whole = (torch.load(f"{folder}/best.pt") for folder in ("cut", "whole"))
    assert cut["scores"] == whole["scores"] and same_weights(cut["model"], whole["model"])


SCRIPT = "import dltoolkit as dl, test_accelerators as t; dl.fit(t.held(), out='run', devices='cpu')"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "phase"), [("launch", "training"), ("launch", "validation"), ("srun", "training")]
)
def test_sigterm_to_every_process_and_its_workers_loses_no_step(launcher, phase, tmp_path):
    Path(f"hold-{phase}").touch()
    tasks = []
    if launcher == "launch":
        dl.launch(held(), nproc=2, devices="cpu", out="run")
    else:
        here = Path(__file__).parent
        shared = {"SLURM_STEP_NUM_TASKS": "2", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{here}:{here.parent}"}
        for rank in "01":
            own = os.environ | shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
            tasks.append(psutil.Popen([sys.executable, "-c", SCRIPT], env=own))
    try:
        wait_until(Path("held").exists)
        roots = tasks or job_processes(tmp_path)
        everyone = {*roots, *(child for root in roots for child in root.children(recursive=True))}
        for _ in range(300):  # so that some arrive inside the handler of the one before
            for process in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        run = dl.Run("run").wait(timeout=25)
    finally:
        for task in psutil.wait_procs(tasks, timeout=20)[1]:
            task.kill()
    saved = torch.load("run/checkpoints/last.pt")
    assert run.status == "stopped" and saved["step"] == read_status(run.path).step >= 3
    assert saved.get("owes_evaluation", False) == (phase == "validation")
    Path(f"hold-{phase}").unlink()
    history = dl.fit(held(), out="run", if_exists="resume", devices="cpu").history()
    assert history.dropna(subset="val/loss")["step"].tolist() == [20, 40]
    torch.testing.assert_close(everything(run), everything(dl.fit(held(), devices="cpu")))


@pytest.mark.slow
def test_workers_that_ignore_sigterm_do_not_hold_up_their_parent_s_exit():
    script = "import dltoolkit as dl; b = dl.data.DatasetBatches(range(99), batch_size=1, workers=1).epoch(); next(b)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_fit_gives_back_the_gpu_memory_of_its_task(monkeypatch):
    class Marked(Plain):
        pass

    alive = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def count():
        alive.append(sum(type(each) is Marked for each in gc.get_objects()))

    monkeypatch.setattr(torch.cuda, "empty_cache", count)
    dl.fit(dl.Custom(task=Marked, data=points(8), steps=1), devices="cpu")
    assert alive == [0, 0]


def test_float32_holds_against_torch_s_global_setting():
    def look():  # in a job, as the setting cannot be taken back
        switches = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]
        torch.backends.fp32_precision = "tf32"
        with tf32(False):
            inside = {switch.fp32_precision for switch in switches}
        return [*inside, *{switch.fp32_precision for switch in switches}]

    assert dl.launch(look, devices="cpu").wait().result == ["ieee", "tf32"]


@pytest.mark.parametrize("chosen", [False, True])
def test_the_user_s_choice_of_cudnn_s_benchmark_stays(chosen, monkeypatch):
    class Looking(dl.Observer):
        def advanced(self):
            Path("seen").write_text(str(torch.backends.cudnn.benchmark))

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", chosen)
    dl.fit(dl.Classify(data="digits", steps=1, observers=[Looking]))
    assert Path("seen").read_text() == str(chosen)
