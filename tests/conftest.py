import gzip
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import job_processes, unavailable

import dltoolkit as dl

with suppress(ImportError):  # `make gpu-check` runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLTOOLKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Each test works in its own folder. Jobs detach, so any that it leaves there are ended."""
    monkeypatch.chdir(tmp_path)
    yield
    for process in job_processes(tmp_path):
        with suppress(psutil.NoSuchProcess):
            process.kill()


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
