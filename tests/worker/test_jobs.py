"""Detached jobs, as real processes."""

import ipaddress
import shutil
import signal

import pandas as pd
import psutil
import pytest
from helpers import job_processes, make_images, same_weights, training, wait_until, weights
from tasks import Adversarial, batches

import dltoolkit as dl
from dltoolkit.runs.status import read_status

ENDLESS = dl.Classify(data="digits", epochs=100_000, log_every=5)


def test_a_two_process_job_from_launch_to_stop(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a module beside the notebook replaced the real one')")
    run = dl.launch(ENDLESS, nproc=2, devices="cpu", out="a run's $folder #1")
    assert run.status == "running" and run.history().empty
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)
    agent, ranks = training(run)
    assert len(ranks) == 2 and agent not in psutil.Process().children(recursive=True)

    ours = {process.pid for process in [agent, *ranks]}
    sockets = [connection for connection in psutil.net_connections("inet") if connection.pid in ours]
    assert sockets and all(ipaddress.ip_address(connection.laddr.ip).is_loopback for connection in sockets)

    with pytest.raises(dl.InputError, match="already running"):
        run.resume()
    with pytest.raises(dl.InputError, match="already running"):
        dl.launch(ENDLESS, out=run.path, if_exists="overwrite")
    copy = dl.Run(shutil.copytree(run, "copy", ignore=shutil.ignore_patterns("*.tmp")))
    assert copy.stop().status == "failed" and run.status == "running"  # a copy never controls the original

    assert dl.Run(run.path).stop().status == "stopped"
    wait_until(lambda: not job_processes(run.path), timeout=10)
    assert dl.load(run, checkpoint="last").step == read_status(run.path).step
    # Each rank has BatchNorm statistics of its own, yet the checkpoint gives the logged score.
    scores = dl.load(run, device="cpu").evaluate()
    assert scores["loss"] == pytest.approx(run.history().set_index("step")["val/loss"][scores["step"]], abs=1e-6)


@pytest.mark.slow
def test_jobs_started_together_all_run_and_a_killed_one_resumes_exactly():
    recipe = dl.Classify(
        data="digits", steps=400, augment="shift", model_args="drop_rate=0.2,width=8", checkpoint_every=17
    )
    whole, broken = (dl.launch(recipe, nproc=2, devices="cpu") for _ in range(2))
    agent, _ = training(broken, step=30)
    agent.kill()
    wait_until(lambda: not job_processes(broken.path), timeout=10)
    with pytest.raises(dl.JobError, match="lost at step"):
        broken.wait()
    assert broken.resume().wait().status == whole.wait().status == "finished"
    assert same_weights(weights(whole), weights(broken))
    pd.testing.assert_frame_equal(*(run.history().filter(regex="^(step|lr|train|val)") for run in (whole, broken)))


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_with_a_plain_reason():
    run = dl.launch(ENDLESS, nproc=2, devices="cpu")
    _, ranks = training(run)
    ranks[0].suspend()  # as if it hung in a collective
    ranks[1].kill()
    with pytest.raises(dl.JobError, match=r"Process 1 was ended by SIGKILL.*memory"):
        run.wait(timeout=20)
    wait_until(lambda: not job_processes(run.path), timeout=10)
    with pytest.warns(UserWarning, match="failed"):
        assert dl.load(run).step > 0


@pytest.mark.slow
def test_sigterm_saves_and_stops_and_force_ends_a_hung_job():
    run = dl.launch(ENDLESS, devices="cpu")
    training(run)[0].send_signal(signal.SIGTERM)
    assert run.wait(timeout=60).status == "stopped"
    step = dl.load(run, checkpoint="last").step
    assert step == read_status(run.path).step

    training(run.resume(), step + 10)[1][0].suspend()
    assert run.stop(force=True, timeout=20).status == "stopped"
    wait_until(lambda: not job_processes(run.path), timeout=10)


def test_a_failure_shows_the_rank_s_own_traceback(tmp_path):
    root = make_images(tmp_path / "d", {"a": 4, "b": 4})
    run = dl.launch(dl.Classify(data=root, model="resnet10t", batch_size=2), nproc=2, devices="cpu")
    with pytest.raises(dl.JobError, match="BatchNorm needs two images") as caught:
        run.wait()
    assert "Traceback" in str(caught.value) and "ChildFailedError" not in str(caught.value)
    with pytest.raises(dl.JobError):
        dl.load(run)


def test_a_finished_run_can_be_extended_on_other_processes(digits_run):
    run = dl.Run(shutil.copytree(digits_run, "run"))
    assert run.resume().status == "finished"
    with pytest.raises(dl.InputError, match="whole number from 3"):
        run.resume(epochs=2)
    assert run.resume(nproc=2, epochs=4).wait().history()["step"].tolist() == list(range(1, 85))
    assert dl.launch(dl.Classify(data="digits", epochs=3), out="run") == run  # the first cell still matches


@pytest.mark.slow
def test_evaluation_in_three_processes_gives_the_scores_of_one(digits_run):
    trained, before = dl.load(digits_run, device="cpu"), read_status(digits_run.path)
    alone, shared = trained.evaluate("test"), trained.evaluate("test", nproc=3)
    assert shared == alone | {"loss": pytest.approx(alone["loss"], abs=1e-6)}
    assert read_status(digits_run.path) == before


@pytest.mark.slow
def test_a_new_recipe_needs_no_edit_elsewhere():
    class Coder(dl.Recipe):
        name = "coder"
        points: int = 20

        def build_task(self, plan, fresh):
            return Adversarial()

        def build_batches(self, plan, split, training):
            return batches(self.points, shuffle=training)

    run = dl.fit(Coder(points=10, epochs=3), devices="cpu")
    assert {"train/critic", "train/l1", "val/l1"} <= set(run.history())
    assert dl.load(run, device="cpu").evaluate()["loss"] == run.history()["val/loss"].min()
    assert len(list(run.path.glob("samples/weights-*.png"))) == 3
    assert run.resume(nproc=2, epochs=4).wait().history()["step"].max() == 8
