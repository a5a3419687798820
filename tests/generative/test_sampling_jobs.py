"""Sampling as a detached job."""

from pathlib import Path

import pytest
from helpers import TINY_UNET, cli, contents, wait_until

import dltoolkit as dl
from dltoolkit.runs.sampling import SamplingJob


@pytest.mark.slow
def test_a_detached_job_is_stopped_and_finished_by_its_folder_and_draws_the_same_images():
    run = dl.fit(dl.Diffusion(data="digits", steps=2, **TINY_UNET), devices="cpu")
    command = [
        "sample",
        run.path,
        "--n",
        20,
        "--out",
        "drawn",
        "--batch-size",
        1,
        "--sampling-steps",
        20,
        "--device",
        "cpu",
    ]
    assert cli(*command, "--detach").stdout == "drawn\n"
    job = SamplingJob("drawn")
    try:
        assert "already" in cli(*command).stderr
        wait_until(lambda: job.progress()[0] or job.status == "failed")
        assert "stopped" in cli("stop", "drawn").stdout and 0 < job.progress()[0] < 20
        assert "there already" in cli(*command, "--detach").stderr
        assert cli("watch", "drawn").stdout == "drawn: finished, with 20 of 20 images\n"
    finally:
        job.stop()
    assert not list(job.path.glob("weights*"))
    dl.load(run, device="cpu").save_samples(20, "here", batch_size=1, sampling_steps=20)
    assert contents("drawn") == {Path("drawn", path.name): png for path, png in contents("here").items()}
