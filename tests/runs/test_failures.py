"""Cryptic errors come with a plain hint."""

import signal
from pathlib import Path

import pytest
import torch

from dltoolkit.runs.status import failure_from, failure_from_exit


def reason_for(action):
    with pytest.raises((RuntimeError, OSError)) as caught:
        action()
    return failure_from(caught.value, rank=0).reason


def test_running_out_of_memory():
    assert reason_for(lambda: torch.empty(2**60, dtype=torch.uint8)).startswith("Memory ran out")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_torch_s_own_error():
    with Path("/dev/full").open("wb", buffering=0) as file:
        assert reason_for(lambda: torch.save(torch.zeros(10**5), file)).startswith("The disk is full")


def test_a_small_dev_shm():
    # torch reports this as a lack of space too, which must not be taken for a full disk.
    error = RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)")
    assert "enlarge /dev/shm" in failure_from(error).reason
    assert "enlarge /dev/shm" in failure_from_exit(-signal.SIGBUS, rank=0).reason
