import gc
import gzip
import importlib
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

# Before torch reads it. With a thread for each core in every worker, parallel tests are no quicker than serial ones.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import psutil
import pytest
import torch
from helpers import FIXTURES, cli, job_processes, unavailable

import dltoolkit as dl
from dltoolkit.runs.detaching import STANDBYS, Standbys

pytest_plugins = ["stuck_jobs"]

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for a newer version

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored

with suppress(ImportError):  # `make gpu-check` runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")

# Workers take whole files, in this order. Those with long tests go first, so that no worker is left alone with one.
# Tests of workers and panels wait much, and CI renders the site meanwhile.
FIRST_FOLDERS = [
    "classification",
    "worker",
    "loops",
    "panels",
    "project",
    "generative",
    "releases",
    "usercode",
    "training",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects and no garbage. Every later sweep for garbage would go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(FIRST_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLTOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("keys")))
        assert cli("trust", FIXTURES).returncode == 0  # as the changelog tells users to
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_launches():
    """A launch waits for a standby's imports, where a user's would do them again. `test_warm.py` tests cold starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STANDBYS, "start_agent", start_warm_agent)
        yield


def start_warm_agent(arguments, output, nproc, descriptors):
    STANDBYS.warm_up(nproc, is_awaited=True)
    Standbys.start_agent(STANDBYS, arguments, output, nproc, descriptors)


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Each test works in its own folder. Jobs detach, so any that it leaves there are ended."""
    monkeypatch.chdir(tmp_path)
    yield
    has_files = tmp_path.exists() and any(tmp_path.iterdir())
    for process in job_processes(tmp_path) if has_files else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def two_threads():
    """For a test that would not notice torch being set to the one thread that it already has."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished run, shared: copy it before changing it."""
    return dl.fit(dl.Classify(data="digits", epochs=3), out=tmp_path_factory.mktemp("shared") / "digits", devices="cpu")


@pytest.fixture(scope="session")
def fashion_root(tmp_path_factory):
    """Fashion-MNIST as torchvision keeps it, from Debian's package."""
    archives = list(Path("/usr/share/datasets/fashion-mnist").glob("*.gz"))
    if not archives:
        unavailable("needs Fashion-MNIST: install Debian's dataset-fashion-mnist")
    root = tmp_path_factory.mktemp("data")
    (root / "FashionMNIST/raw").mkdir(parents=True)
    for archive in archives:
        (root / "FashionMNIST/raw" / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    return root


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Writes a module beside the notebook. Whatever the test imports from there is forgotten after it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a cached file would hide an edit in the same second

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
