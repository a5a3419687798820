"""Choosing and holding GPUs, on a machine whose torch and nvidia-smi are made to describe some."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import wait_until
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.api import fitting
from dltoolkit.api.preparing import prepare
from dltoolkit.loops.rendezvous import loop_environment
from dltoolkit.panels.fields import DevicePicker, gpu_labels
from dltoolkit.runs import gpus
from dltoolkit.runs.attempt import Attempt, Lease, begin_attempt
from dltoolkit.runs.devices import Placement, holding_devices, one_device, placement
from dltoolkit.runs.gpus import holding_gpus, slot_file
from dltoolkit.runs.leaderboard import sweep_placement
from dltoolkit.runs.progress import describe_resources
from dltoolkit.runs.status import read_status
from dltoolkit.utils.lock import Lock, is_locked
from dltoolkit.worker.agent import _settle_precision

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that there are GPUs")
CARDS = {"A100": (8, 0), "T4": (7, 5), "K80": (3, 7)}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(a="A100")` gives torch those GPUs by UUID. nvidia-smi lists them the other way round."""
    monkeypatch.setenv("DLTOOLKIT_SLOTS", str(tmp_path / "slots"))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\ncat '{tmp_path}/smi.csv'\n")
    smi.chmod(0o755)

    def build(used=(), **cards):
        found = [
            SimpleNamespace(uuid=uuid, name=name, major=CARDS[name][0], minor=CARDS[name][1])
            for uuid, name in cards.items()
        ]
        cuda = SimpleNamespace(
            device_count=lambda: len(found),
            is_available=lambda: True,
            init=lambda: None,
            get_device_properties=found.__getitem__,
            get_arch_list=lambda: ["sm_75", "sm_80", "sm_90a"],
        )
        for module in ("runs.devices", "panels.fields"):
            monkeypatch.setattr(f"dltoolkit.{module}.visible_gpus", lambda starts_cuda=False: gpus.describe(cuda))
        rows = [f"GPU-{uuid}, {1024 * dict(used).get(uuid, 0)}, 40960, 37\n" for uuid in reversed(cards)]
        (tmp_path / "smi.csv").write_text("".join(rows))

    return build


def taken(where, reasons=None):
    with holding_devices(where, [].append if reasons is None else reasons.append) as devices:
        return devices


def test_under_mig_the_count_is_that_of_cuda_and_not_of_the_cards():
    started = []
    cuda = SimpleNamespace(
        device_count=lambda: 1 if started else 8,
        is_available=lambda: True,
        init=lambda: started.append(True),
        get_device_properties=[SimpleNamespace(uuid="a", name="A100 MIG", major=8, minor=0)].__getitem__,
        get_arch_list=lambda: ["sm_80"],
    )
    assert [gpu.uuid for gpu in gpus.describe(cuda)] == ["a"]


def test_on_rocm_a_loop_gets_its_gpus_through_the_variable_that_wins(monkeypatch):
    given = {"HIP_VISIBLE_DEVICES": "4,5,6", "LOCAL_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "1"}
    assert loop_environment(["cuda:1", "cuda:2"], given)["CUDA_VISIBLE_DEVICES"] == "1,2"
    monkeypatch.setattr("torch.version.hip", "6.4")
    assert loop_environment(["cuda:1", "cuda:2"], given)["HIP_VISIBLE_DEVICES"] == "5,6"


def test_a_fresh_interpreter_can_be_asked_for_the_gpus():
    assert gpus._ask_torch("a key of this test's own", None) == []


def test_processes_and_a_sweep_s_slots_are_matched_to_gpus(machine):
    machine(**dict.fromkeys("abcde", "A100"))
    with pytest.raises(dl.InputError, match="nproc=6 needs a GPU for each process, but 5 can be"):
        dl.launch(dl.Classify(data="digits"), nproc=6)
    with pytest.raises(dl.InputError, match="names GPU 5"):
        placement(None, [5])
    assert [taken(placement(*given)) for given in [(2, "auto"), (None, "2,0"), (2, "cpu")]] == [
        ["cuda:0", "cuda:1"],
        ["cuda:2", "cuda:0"],
        ["cpu", "cpu"],
    ]
    assert [sweep_placement(*given)[1] for given in [(1, "auto", None), (2, "auto", 9), (1, "auto", 3)]] == [5, 2, 3]
    where, slots = sweep_placement(2, [1, 2, 3, 4], None)
    assert (where.nproc, where.pool, slots) == (2, ["cuda:1", "cuda:2", "cuda:3", "cuda:4"], 2)


def test_the_picker_shows_the_free_memory_of_each_gpu(machine):
    machine(used={"b": 39}, a="A100", b="T4")
    picker = DevicePicker(lambda: None)
    assert [gpu.description for gpu in picker.gpus] == [
        "GPU 0: A100, 40.0 of 40 GB free",
        "GPU 1: T4, 1.0 of 40 GB free",
    ]
    picker.gpus[1].value = True
    assert picker.arguments() == {"devices": [1]}


def test_jobs_wait_for_free_gpus(machine, monkeypatch):
    machine(a="A100", b="A100")
    monkeypatch.setenv("PYTHON_EXEC", str(Path("waiting").absolute()))  # a real rank would fail for want of a GPU
    Path("waiting").write_text("#!/bin/sh\nexec sleep 60\n")
    Path("waiting").chmod(0o755)
    recipe = dl.Classify(data="digits", steps=1)
    with Lock.take(slot_file("a")):
        with Lock.take(slot_file("b")):
            runs = []
            for where in [{}, {"devices": [0]}, {"nproc": 2}]:
                runs.append(dl.launch(recipe, **where))
                assert "other jobs leave 0 free" in wait_until(lambda: read_status(runs[-1].path).reason)
        assert wait_until(lambda: read_status(runs[0].path).devices_in_use) == ["cuda:1"]
        assert [run.status for run in runs[1:]] == ["queued"] * 2
        assert [run.stop(force=run is runs[0]).status for run in reversed(runs)] == ["stopped"] * 3
    wait_until(lambda: not is_locked(slot_file("b")), timeout=10)


def test_two_slurm_jobs_that_each_see_a_gpu_0_do_not_wait_for_each_other(machine):
    machine(a="A100")
    with holding_devices(placement(1, "auto"), print) as first:
        assert taken(placement(1, "auto")) is None
        machine(b="A100")
        assert first == taken(placement(1, "auto")) == ["cuda:0"]


def test_every_user_can_open_the_locks_whatever_the_umask(machine, tmp_path):
    before = os.umask(0o077)
    try:
        with holding_gpus(["a"], 1, False, print):
            assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "slots").iterdir()} == {0o666}
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "slots").stat().st_mode) == 0o1777


def test_auto_passes_over_filled_gpus_and_those_that_torch_cannot_run(machine):
    machine(a="K80", b="A100", c="A100", d="A100", used={"b": 38, "c": 12})
    assert taken(placement(2, "auto")) == ["cuda:3", "cuda:2"]
    assert taken(placement(3, "auto"), reasons := []) is None and "Other programs have filled 1" in reasons[0]
    assert taken(placement(None, [1])) == ["cuda:1"]
    assert gpu_labels()[1:3] == ["GPU 1: A100, 2.0 of 40 GB free", "GPU 2: A100, 28.0 of 40 GB free"]
    for devices, nproc in [([0], None), ("auto", 4)]:
        with pytest.raises(dl.InputError, match="no code for a K80"):
            placement(nproc, devices)
    machine(a="K80")
    with pytest.warns(UserWarning, match="The CPU is used"):
        assert placement(1, "auto").pool == ["cpu"]


def test_loading_takes_the_current_gpu_unless_it_is_in_use(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    machine(a="A100", b="A100", c="A100", used={"a": 5, "b": 20})
    assert one_device() == "cuda:0"
    with Lock.take(slot_file("a")):
        assert (one_device(), one_device("cuda:0")) == ("cuda:2", "cuda:0")


def test_a_large_job_is_served_before_a_later_small_one(machine, tmp_path):
    def large():
        with holding_gpus(["a", "b"], 2, False, lambda reason: reasons.append(reason) or len(reasons) < 30) as held:
            return held

    reasons = []
    with ThreadPoolExecutor(1) as pool:
        with ExitStack() as stack:
            stack.enter_context(holding_gpus(["a"], 1, False, print))
            waiting = pool.submit(large)
            wait_until(lambda: reasons)
            assert stack.enter_context(holding_gpus(["a", "b"], 1, False, print)) is None
            assert stack.enter_context(holding_gpus(["b", "c"], 1, False, print)) == ["c"]
        assert waiting.result() == ["a", "b"]
    (lapsed := tmp_path / "slots/waiting-0").write_text("a")
    os.utime(lapsed, (0, time.time() - 60))
    with holding_gpus(["a"], 1, False, print) as held:
        assert held == ["a"]


@pytest.mark.parametrize(
    ("recipe", "on_a100", "on_t4"),
    [
        (dl.Classify(data="digits"), "bf16", "fp16"),
        (dl.Classify(data="digits", precision="fp32"), "fp32", "fp32"),
        (dl.Classify(data="digits", loss=torch.nn.CrossEntropyLoss), "tf32", "fp32"),
        (dl.Classify(data="digits", optimizer="lbfgs"), "tf32", "fp32"),
        (dl.Diffusion(data="digits"), "bf16", "fp32"),
        (dl.Custom(task=Plain, data=points(8)), "tf32", "fp32"),
    ],
)
def test_an_open_precision_is_picked_for_the_gpu(machine, recipe, on_a100, on_t4):
    machine(a="A100", b="T4")
    for devices, expected in [([0], on_a100), ("auto", on_t4), ("cpu", "fp32")]:
        config = prepare(recipe, must_travel=False, where=placement(1, devices)).config()
        is_picked = devices != "cpu" and "precision" not in recipe.model_fields_set
        assert config["options"]["precision"] == expected
        assert (f"precision={expected!r}" in config["notes"][-1]) == is_picked


def test_a_run_keeps_its_precision_and_is_the_same_run_on_a_gpu(machine):
    recipe = dl.Classify(data="digits", steps=1)
    run = dl.fit(recipe, out="run", devices="cpu")
    machine(a="A100")
    assert dl.launch(recipe, out="run") == run and run.config["options"]["precision"] == "fp32"


def test_bf16_on_a_gpu_that_would_emulate_it_is_warned_of(machine):
    machine(a="T4")
    with pytest.warns(UserWarning, match="no bf16"):
        prepare(dl.Classify(data="digits", precision="bf16"), must_travel=False, where=placement(1, "auto"))


def test_a_slurm_job_picks_its_precision_once_on_the_node(machine, tmp_path):
    (folder := tmp_path / "run").mkdir()
    unknown = Placement(1, "cuda", ["cuda"], slurm={})
    prepare(dl.Classify(data="digits"), must_travel=True, where=unknown).write(folder)
    for card in ("T4", "A100"):
        machine(a=card)
        _settle_precision(folder, placement(1, "auto"))
        config = dl.Run(folder).config
        assert config["options"]["precision"] == config["launched_with"]["precision"] == "fp16"


def test_each_rank_s_gpu_is_shown(machine, tmp_path):
    machine(a="A100", b="A100", used={"a": 3, "b": 9})
    (folder := tmp_path / "run").mkdir()
    prepare(dl.Classify(data="digits"), must_travel=True).write(folder)
    begin_attempt(folder, where := placement(2, "auto"))
    with Lock.take(folder / ".lock"), Attempt(Lease.current(folder)) as attempt:
        attempt.got(["cuda:1", "cuda:0"], where)
        shown = wait_until(lambda: describe_resources(read_status(folder)))
    assert shown == "rank 0: 37% busy, 9.0 of 40 GB · rank 1: 37% busy, 3.0 of 40 GB"


def test_a_group_that_the_user_made_still_gets_its_device_set(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fitting, "dist", SimpleNamespace(is_initialized=lambda: True, barrier=lambda: None))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    with fitting.joined_outside("run", "auto"):
        assert chosen == [torch.device("cuda:1")]
