import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from dltoolkit.data.datasets import DatasetBatches
from dltoolkit.data.streams import StreamBatches
from dltoolkit.utils import forking


def read_with_the_lock_held_at_the_first_fork(kind):
    """Holds the lock of the list of thread states, as one of gloo's threads may."""
    api = ctypes.pythonapi
    runtime = ctypes.addressof(ctypes.c_char.in_dll(api, "_PyRuntime"))
    lock = ctypes.c_void_p.from_address(runtime + 32)  # interpreters.mutex, in 64-bit 3.11
    threads_at_forks = []

    def hold():
        threads_at_forks.append(threading.active_count())
        # Another thread that ended now would wait for the lock with the GIL in hand, and hang this process.
        if threads_at_forks == [1]:
            api.PyThread_acquire_lock(lock, 1)

    def release():
        if threads_at_forks == [1]:
            api.PyThread_release_lock(lock)

    os.register_at_fork(before=hold, after_in_parent=release)
    if kind == "dataset":
        batches = DatasetBatches(list(range(8)), batch_size=4, workers=1)
    else:
        batches = StreamBatches(range(8), training=False, batch_size=4, workers=1)
    assert [batch[0].tolist() for batch in batches.epoch()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert threads_at_forks[0] == 1
    assert len(threads_at_forks) >= 2
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.skipif(not forking.FORK_CAN_DEADLOCK, reason="this Python resets the lock in time")
@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_a_worker_that_deadlocks_in_fork_is_replaced_and_no_item_is_lost(kind):
    # A new process has no other thread, and takes the hooks on fork, which cannot be removed, away with it.
    code = f"import test_forking; test_forking.read_with_the_lock_held_at_the_first_fork({kind!r})"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_workers_that_never_start_are_ended_and_the_way_out_is_named(monkeypatch):
    monkeypatch.setattr(forking, "_PATIENCE_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(forking, "_answer_then_run", lambda *_: time.sleep(600))
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=r"forked 2 times.*worker_start_method='spawn'"):
        list(DataLoader(range(4), num_workers=1, multiprocessing_context=forking.CheckedFork()))
    assert set(multiprocessing.active_children()) <= before
