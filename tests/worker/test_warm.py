"""A warm job is the same job."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import job_processes, same_weights, training, wait_until, warm, weights

import dltoolkit as dl
from dltoolkit.runs.detaching import STANDBYS


@pytest.fixture(autouse=True)
def launches_as_a_user_s(monkeypatch):
    monkeypatch.delattr(STANDBYS, "start_agent")


def circumstances():
    """What a process can tell about itself. Only a standby has imported the classifier."""
    os.umask(umask := os.umask(0))
    everyone = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, os.getpid())
    own = ("_ERROR_FILE", "MASTER_PORT", "_CACHE_DIR", "_LIB_OK")  # of each job, or set by an import
    return {
        "is_warm": "dltoolkit.supervised.planning" in sys.modules,
        "environment": {name: value for name, value in os.environ.items() if not name.endswith(own)},
        "place": [str(Path.cwd()), sys.path, umask, torch.get_num_threads(), len(set(everyone))],
        "files": [Path(file.path).name for file in psutil.Process().open_files() if file.path.endswith("lock")],
    }


def is_warm():
    return dl.launch(lambda: "dltoolkit.supervised.planning" in sys.modules, devices="cpu").wait().result


def standbys(**variables):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "dltoolkit.worker.standby" in process.cmdline() and process.environ().items() >= variables.items():
                found.append(process)
    return found


def test_a_warm_job_has_the_circumstances_of_its_launch_as_a_cold_one_does(monkeypatch):
    monkeypatch.setenv("SET_BEFORE", "1")
    warm(2)
    monkeypatch.delenv("SET_BEFORE")
    monkeypatch.setenv("SET_AFTER", "caf\udce9 =\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    umask = os.umask(0o027)
    try:
        found = dl.launch(circumstances, nproc=2, devices="cpu").wait().result
        monkeypatch.setenv("DLTOOLKIT_WARM_START", "0")
        cold = dl.launch(circumstances, nproc=2, devices="cpu").wait().result
    finally:
        os.umask(umask)
    del cold["environment"]["DLTOOLKIT_WARM_START"]
    assert not cold["is_warm"] and found == cold | {"is_warm": True}
    assert found["environment"]["SET_AFTER"] == "caf\udce9 =\n" and found["place"][2] == 0o027 and not found["files"]


@pytest.mark.slow
def test_another_thread_count_is_kept_and_the_weights_are_the_same_however_a_job_starts(monkeypatch):
    warm()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    recipe = dl.Classify(data="digits", steps=30, augment="shift", model_args={"drop_rate": 0.2}, mixup=0.2)
    runs = [dl.launch(recipe, devices="cpu").wait()]  # its ranks are forked from a cold agent
    warm()
    runs.append(dl.launch(recipe, devices="cpu").wait())
    assert is_warm() and dl.launch(lambda: torch.get_num_threads(), devices="cpu").wait().result == 2
    monkeypatch.setenv("DLTOOLKIT_WARM_START", "0")
    fresh = dl.launch(recipe, devices="cpu").wait()
    assert all(same_weights(weights(run), weights(fresh)) for run in runs)


def test_a_warm_script_draws_its_own_numbers_and_exits_normally():
    Path("train.py").write_text(
        "import atexit, logging, os, random, sys, numpy, torch\n"
        "logging.basicConfig(level='INFO'); atexit.register(logging.info, 'at exit')\n"
        "never_closed = open(f'draws-{os.getpid()}', 'w')\n"
        "print(random.random(), numpy.random.rand(), torch.rand(()).item(), file=never_closed)\n"
    )
    warm(2)
    for run in [dl.launch(dl.Script(path="train.py"), nproc=2, devices="cpu") for _ in range(2)]:
        assert run.wait().log().count("INFO:root:at exit") == 2
    assert len({draw for file in Path().glob("draws-*") for draw in file.read_text().split()}) == 12


def test_one_job_s_crash_or_stop_touches_no_other():
    warm()
    endless = dl.Classify(data="digits", epochs=100_000, log_every=5)
    killed, stopped, spared = (dl.launch(endless, devices="cpu") for _ in range(3))
    agent, _ = training(killed, step=5)
    os.killpg(agent.pid, signal.SIGKILL)
    assert stopped.stop().status == "stopped"
    wait_until(lambda: not job_processes(killed.path), timeout=10)
    assert killed.status == "failed" and spared.status == "running" and is_warm()
    assert spared.stop().status == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["site-packages/new-1.0.dist-info", "site-packages/sitecustomize.py"])
def test_after_an_installation_or_an_edit_a_job_starts_cold(changed, monkeypatch, tmp_path):
    Path("site-packages/__pycache__").mkdir(parents=True)
    Path("site-packages/sitecustomize.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)
    warm()
    assert is_warm()
    Path(changed).write_text("# new")
    assert not is_warm()
    STANDBYS.dismiss()


@pytest.mark.slow
def test_a_standby_has_no_address_and_ends_with_its_kernel_but_its_job_goes_on(tmp_path):
    kernel = """
import sys, time, dltoolkit as dl
from dltoolkit.runs.detaching import STANDBYS
STANDBYS.warm_up(1, is_awaited=True)
dl.launch(dl.Classify(data="digits", epochs=100_000, log_every=5), devices="cpu", out="run")
print("launched", flush=True)
time.sleep(600)
"""
    mark = {"TEST_FOLDER": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", kernel], env=os.environ | mark, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"launched\n"
            (standby,) = standbys(**mark)
            assert [each.laddr for each in psutil.net_connections("all") if each.pid == standby.pid] == [""]
            assert not psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    wait_until(lambda: not standbys(**mark), timeout=10)
    training(run := dl.Run("run"))
    assert run.stop().status == "stopped"


@pytest.mark.slow
def test_the_imports_ask_nothing_of_cuda_and_an_idle_standby_ends():
    program = """
import os, socket, sys, torch
from dltoolkit.worker import standby
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: print("CUDA was started", flush=True)
standby.IDLE_SECONDS = 0.1
standby.main()
"""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        command = [sys.executable, "-c", program, str(theirs.fileno())]
        assert subprocess.check_output(command, pass_fds=[theirs.fileno()], timeout=200) == b""  # waits for the fork
        assert ours.recv(10) == b"ready"


def test_a_form_starts_a_standby_and_a_variable_turns_that_off(monkeypatch):
    started = []
    monkeypatch.setattr("dltoolkit.runs.detaching.start_cold", lambda worker, *_: started.append(worker))
    monkeypatch.setattr(STANDBYS, "_kept", {})
    for setting in ("0", "1"):
        monkeypatch.setenv("DLTOOLKIT_WARM_START", setting)
        (form := dl.LaunchPanel())._ipython_display_()
        form.close()
        assert started == ["standby"] * int(setting)
    STANDBYS.dismiss()
