"""Several machines, and launchers that the user starts."""

import os
import subprocess
import sys
import uuid

import pytest
from cluster import two_machines
from helpers import job_processes, same_weights, wait_until, weights

import dltoolkit as dl
from dltoolkit.runs.status import read_status

TRAIN = [
    "-m",
    "dltoolkit",
    "train",
    "classify",
    "--data",
    "digits",
    "--devices",
    "cpu",
    "--model-args",
    "width=8,drop_rate=0.1",
]
TRAIN += ["--steps", "300", "--checkpoint-every", "10"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def two_local_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    subprocess.run([sys.executable, *TRAIN, "--nproc", "2", "--out", folder], env=os.environ | LOOPBACK, check=True)
    return weights(folder)


@pytest.fixture
def machines():
    with two_machines() as prefixes:
        yield prefixes


@pytest.mark.slow
def test_two_machines_restart_after_a_lost_worker_and_a_lost_machine(machines, two_local_ranks, tmp_path):
    command = [
        sys.executable,
        *TRAIN,
        "--nnodes",
        "2",
        "--rdzv-endpoint",
        "10.77.0.1:29400",
        "--out",
        "run",
        "--detach",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    for machine in [machines[0], *machines]:  # the first machine twice, which must change nothing
        subprocess.run([*machine, *command], env=environment, check=True)
    run = dl.Run("run")

    def guest_after(step):
        wait_until(lambda: read_status(run.path).step >= step or run.status != "running", timeout=240)
        (guest,) = [process for process in job_processes(tmp_path) if "guest" in process.cmdline()]
        return guest

    guest_after(30).children()[0].kill()
    guest_after(read_status(run.path).step + 60).kill()
    assert read_status(run.path).step < 300
    subprocess.run([*machines[1], *command], env=environment, check=True)

    assert run.wait(timeout=300).status == "finished"
    assert (run.path / "events.jsonl").read_text().count('"start"') == 3
    assert same_weights(weights(run), two_local_ranks) and run.history()["step"].is_unique
    wait_until(lambda: not job_processes(tmp_path), timeout=30)


@pytest.mark.slow
def test_a_job_that_waits_for_its_other_machine_can_be_stopped(machines, tmp_path):
    command = [
        sys.executable,
        *TRAIN,
        "--nnodes",
        "2",
        "--rdzv-endpoint",
        "10.77.0.1:29400",
        "--out",
        "run",
        "--detach",
    ]
    subprocess.run([*machines[0], *command], check=True)
    assert read_status(tmp_path / "run").phase == "waiting for the other machines"
    assert dl.Run("run").stop(timeout=60).status == "stopped"


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"nnodes": 2}, "rdzv_endpoint"),
        ({"nnodes": 2, "rdzv_endpoint": "127.0.0.1"}, "HOST:PORT"),
        ({"nnodes": 2, "rdzv_endpoint": "127.0.0.1:29400"}, "one `out`"),
    ],
)
def test_several_machines_have_no_default_address_or_folder(where, message):
    with pytest.raises(dl.InputError, match=message):
        dl.launch(dl.Classify(data="digits"), **where)


@pytest.mark.slow
def test_under_the_user_s_own_torchrun(two_local_ranks, machines):
    # torchrun's store listens on every interface, so it gets a namespace of its own.
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29500",
    ]
    done = subprocess.run(
        [*machines[0], *torchrun, *TRAIN, "--out", "run"],
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert done.stdout.count("val/accuracy") == 1 and dl.Run("run").status == "finished"
    assert same_weights(weights("run"), two_local_ranks)


@pytest.mark.slow
def test_under_the_variables_that_srun_sets(two_local_ranks):
    def start():
        shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": uuid.uuid4().hex}
        tasks = [os.environ | LOOPBACK | shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        return [subprocess.Popen([sys.executable, *TRAIN, "--out", "run"], env=task) for task in tasks]

    tasks = start()
    try:
        wait_until(lambda: os.access("run/checkpoints/last.pt", os.R_OK))
        for task in tasks:
            task.terminate()  # the time limit, before a requeue
        for task in tasks:
            task.wait(timeout=60)
        assert dl.Run("run").status == "stopped"
        tasks = start()
        assert [task.wait(timeout=240) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert same_weights(weights("run"), two_local_ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.slow
def test_no_thread_of_the_group_is_left_to_abort_the_exit():
    script = """if True:
        import pathlib, dltoolkit as dl
        dl.fit(dl.Classify(data="digits", steps=2, model_args={"width": 8}), out="run", devices="cpu")
        print([name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")])
    """
    shared = os.environ | LOOPBACK | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        for task in tasks:
            assert "gloo" not in task.communicate(timeout=120)[0] and task.returncode == 0
    finally:
        for task in tasks:
            task.kill()
