import subprocess
import sys
from pathlib import Path

import pytest

import dltoolkit as dl

SCRIPT = """
import torch, dltoolkit as dl

class Points(torch.utils.data.Dataset):
    def __len__(self): return 20
    def __getitem__(self, index): return torch.full((3, 8, 8), index / 20), index % 2

def train():
    list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))

"""


def ran(last_line):
    Path("train.py").write_text(SCRIPT + last_line)
    return subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_script_with_no_guard_trains_once_with_spawned_workers():
    done = ran("dl.fit(dl.Classify(data=Points(), steps=2, workers=1, worker_start_method='spawn'))")
    assert [run.status for run in dl.list_runs("runs")] == ["finished"], done.stderr


@pytest.mark.slow
def test_a_loader_of_one_s_own_makes_no_second_run_and_the_cure_is_named():
    assert "Put its training under `if __name__" in ran("dl.fit(train)").stderr and len(dl.list_runs("runs")) == 1
