from pathlib import Path

import pytest
from helpers import wait_until
from stuck_jobs import where_jobs_are

import dltoolkit as dl

SCRIPT = """
import ctypes, multiprocessing, os, pathlib, time

def deadlocked_worker():
    pathlib.Path(f"ready{os.environ['RANK']}").touch()
    ctypes.PyDLL(None).sleep(600)  # with the GIL held

def waiting_rank():
    multiprocessing.get_context("fork").Process(target=deadlocked_worker).start()
    time.sleep(600)

waiting_rank()
"""


@pytest.mark.slow
def test_the_stacks_of_every_stuck_rank_and_worker_are_reported(tmp_path):
    Path("stuck.py").write_text(SCRIPT)
    dl.launch(dl.Script(path="stuck.py"), nproc=2, devices="cpu")
    wait_until(lambda: Path("ready0").exists() and Path("ready1").exists())
    report = where_jobs_are(tmp_path)
    assert report.count("in deadlocked_worker") == 2, report
    assert report.count("in waiting_rank") == 4, report  # a forked worker's stack goes on from its parent's
