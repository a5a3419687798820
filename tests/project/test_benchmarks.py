"""That the benchmark still runs. It times nothing here."""

import json
import subprocess
import sys

import pytest
from helpers import PROJECT


@pytest.mark.slow
def test_the_benchmark_runs_with_whichever_peers_are_installed(tmp_path):
    groups = ["loop", "epoch-32", "loader", "scores", "diffusion", "launch", "resnet50", "fastnet"]
    arguments = ["--small", "--rounds", "1", "--json", tmp_path / "bench.json", "--only", *groups]
    subprocess.run([sys.executable, "-m", "benchmarks.speed", *arguments], cwd=PROJECT, check=True)
    workloads = json.loads((tmp_path / "bench.json").read_text())["workloads"]
    assert len(workloads) == 12 and all(len(each["entries"]) + len(each["not_installed"]) > 1 for each in workloads)
    assert all(entry["median"] > 0 for each in workloads for entry in each["entries"].values())
