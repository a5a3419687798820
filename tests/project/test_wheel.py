"""The built wheel, in an environment that has nothing else."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT, unavailable


def lend_torch(packages):
    """Link torch and its CUDA libraries, which the wheel needs anyway. Unpacking their 5 GB would take minutes."""
    for each in importlib.metadata.distributions():
        if re.fullmatch(r"torch|triton|(nvidia|cuda)[-_].*", each.name):
            for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(each.locate_file(top))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_wheel_does_the_main_job_in_a_clean_environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True).stdout

    shutil.copytree(PROJECT, "source", ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "*.egg-info"))
    run(sys.executable, "-m", "venv", "clean")
    lend_torch(next(tmp_path.glob("clean/lib/python*/site-packages")))
    try:
        run("clean/bin/pip", "download", "--quiet", "--no-deps", "--dest", "probe", "tqdm")
    except subprocess.CalledProcessError:
        unavailable("needs a package index")
    try:
        run(sys.executable, "-m", "build", "source", "--outdir", "dist")  # by way of the source archive
        shutil.rmtree("source")
        run("clean/bin/pip", "install", "--quiet", "--no-compile", *tmp_path.glob("dist/*.whl"))
        assert not {"nbdev", "fastcore"} & set(run("clean/bin/pip", "list").split())
        assert run("clean/bin/python", "-c", "import dltoolkit; print(dltoolkit.__file__)").startswith(
            str(tmp_path / "clean")
        )
        run(
            "clean/bin/dltoolkit",
            "train",
            "classify",
            "--data",
            "digits",
            "--nproc",
            "2",
            "--devices",
            "cpu",
            "--out",
            "run",
        )
        assert json.loads(run("clean/bin/dltoolkit", "evaluate", "run", "--split", "test", "--json"))["accuracy"] > 0.95
    finally:
        shutil.rmtree("clean")  # it is large, and pytest keeps its last folders
