"""The README's commands and first example, installed in each way, in an environment that has nothing else."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT, blocks_on, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SHOW = "\nprint(dl.__file__, trained.evaluate('test')['accuracy'])"


def lend_torch(packages):
    """Link torch and its CUDA libraries, which the wheel needs anyway. Unpacking their 5 GB would take minutes."""
    for each in importlib.metadata.distributions():
        if re.fullmatch(r"torch|triton|(nvidia|cuda)[-_].*", each.name):
            for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(each.locate_file(top))


def test_the_readme_works_from_a_wheel_a_git_url_and_a_clone(tmp_path):
    (_, install), (_, example), (_, commands) = blocks_on("index")
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    environment["PATH"] = f"{venv / 'bin'}{os.pathsep}{environment['PATH']}"

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=cwd, check=True)
        return done.stdout

    def try_example():
        file, accuracy = run("python", "-c", example + SHOW).split()[-2:]
        assert file.startswith(str(venv)) and float(accuracy) > 0.95
        run("pip", "uninstall", "--yes", "dltoolkit")

    shutil.copytree(PROJECT, clone, ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "*.egg-info"))
    run(sys.executable, "-m", "venv", venv)
    lend_torch(next(venv.glob("lib/python*/site-packages")))
    try:
        run("pip", "download", "--quiet", "--no-deps", "--dest", "probe", "tqdm")
    except subprocess.CalledProcessError:
        unavailable("needs a package index")
    try:
        run(sys.executable, "-m", "build", clone, "--outdir", "dist")  # by way of the source archive
        run("pip", "install", "--quiet", "--no-compile", *tmp_path.glob("dist/*.whl"))
        try_example()

        commit = "git init -q && git add dltoolkit *.* LICENSE && git -c user.name=a -c user.email=a@b commit -qm a"
        run("bash", "-c", commit, cwd=clone)
        run("pip", "install", "--quiet", f"git+{clone.as_uri()}")
        try_example()

        run("bash", "-e", "-c", install, cwd=clone)
        assert run("jupyter", "lab", "--version")
        try_example()

        demo, test = (line.partition("#")[0].strip() for line in commands.splitlines())
        (clone / ".venv").symlink_to(venv)
        assert "accuracy" in run("bash", "-c", demo, cwd=clone)
        assert not {"nbdev", "fastcore", "pytest"} & set(run("pip", "list").split())
        assert test in (PROJECT / ".ci/run").read_text().splitlines()  # which is how that command is run
    finally:
        shutil.rmtree(venv)  # it is large, and pytest keeps its last folders
