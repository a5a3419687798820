import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import make_images, wait_until
from PIL import Image

import dltoolkit as dl
from dltoolkit.data import images as reader
from dltoolkit.data.cache import CachedPixels, Pixels, cached
from dltoolkit.data.datasets import DatasetBatches


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLTOOLKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/images"


@pytest.fixture
def photos(tmp_path):
    make_images(tmp_path / "d", {"a": 9}, size=(90, 70))
    return make_images(tmp_path / "d", {"b": 9}, size=(70, 120))


@pytest.fixture
def decoded(monkeypatch):
    paths, read = [], reader.ImageReader.read
    monkeypatch.setattr(reader.ImageReader, "read", lambda self, path: paths.append(path) or read(self, path))
    return paths


def plan_of(kind=dl.Classify, **options):
    return kind(**{"data": "d", "image_size": 56, "batch_size": 3} | options).plan()


def batches_of(plan):
    return plan.recipe.build_batches(plan, "train", training=True)


def epoch_of(batches):
    return torch.cat([batch[0] for batch in batches.epoch(1)])


def uncached(plan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DLTOOLKIT_CACHE_GB", "0")
        return epoch_of(batches_of(plan))


@pytest.mark.parametrize(
    "options",
    [{"augment": name, "flip": True} for name in ("none", "crop", "imagenet", "xray")]
    + [{"augment": "crop", "image_size": 16}, {"kind": dl.Diffusion, "width": 8}],
    ids=str,
)
def test_the_cache_memory_and_streaming_give_the_same_batches(photos, monkeypatch, options):
    plan = plan_of(workers=1, **options)
    assert isinstance((filling := batches_of(plan)).columns[0], CachedPixels)
    expected = uncached(plan, monkeypatch)
    assert expected.is_contiguous(memory_format=torch.channels_last)
    assert all(torch.equal(epoch_of(each), expected) for each in (filling, filling, batches_of(plan)))
    monkeypatch.setenv("DLTOOLKIT_CACHE", "small-cache")
    monkeypatch.setenv("DLTOOLKIT_CACHE_GB", "1e-6")
    monkeypatch.setattr("dltoolkit.data.cache.MEMORY_LIMIT", 0)
    assert isinstance(streamed := batches_of(plan), DatasetBatches) and torch.equal(epoch_of(streamed), expected)


def test_a_later_run_decodes_nothing_unless_its_pixels_would_differ(photos, decoded, monkeypatch):
    epoch_of(batches_of(plan_of()))
    for options, is_new in [
        ({"seed": 1, "flip": False}, False),
        ({"image_size": 48}, True),
        ({"center_crop": 60}, True),
    ]:
        plan = plan_of(**options)
        decoded.clear()
        found = epoch_of(batches_of(plan))
        assert bool(decoded) == is_new and torch.equal(found, uncached(plan, monkeypatch))


def test_a_file_that_changes_is_noticed_though_it_keeps_its_size_and_date(tmp_path, monkeypatch):
    make_images(tmp_path / "d", {"a": 5, "b": 5}, suffix=".bmp")
    before = epoch_of(batches_of(plan := plan_of()))
    stamp = (file := Path("d", plan.manifest["train"]["ids"][0])).stat()
    Image.new("RGB", (16, 16), "red").save(file)
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.raises(dl.InputError, match="has changed"):
        batches_of(plan)
    after = epoch_of(batches_of(plan := plan_of()))
    assert not torch.equal(before, after) and torch.equal(after, uncached(plan, monkeypatch))


@pytest.mark.parametrize("damage", ["a byte", "zeros", "cut short"])
def test_damage_is_mended(photos, cache, decoded, damage):
    expected = epoch_of(batches_of(plan := plan_of()))
    (file,) = cache.glob("*.pixels")
    whole = file.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    file.write_bytes({"a byte": flipped, "zeros": bytes(100) + whole[100:], "cut short": whole[:-100]}[damage])
    decoded.clear()
    assert torch.equal(epoch_of(batches_of(plan)), expected) and len(decoded) == 1 and file.read_bytes() == whole


def squares(count, key, colour=(), read=None):
    def square(number):
        return (torch.arange(3) * (number in colour) + number).byte().view(3, 1, 1).expand(3, 32, 32)

    pixels = Pixels(read or square, count, view=lambda images: images)
    return cached(pixels, key), pixels


def test_grey_takes_one_channel_and_a_rare_colour_image_keeps_its_colour(cache):
    (kept, pixels), order = squares(100, "grey", colour=[1, 7]), torch.randperm(100)
    assert all(torch.equal(kept[some], pixels[some]) for some in (order[:30], order, order, torch.tensor([0, 0, 1, 1])))
    assert [file.stat().st_size for file in cache.glob("*.pixels")] == [100 * (8 + 32 * 32)]


def test_the_cap_removes_the_least_recent_and_never_one_in_use(cache, monkeypatch):
    monkeypatch.setenv("DLTOOLKIT_CACHE_GB", str(250 * 1032 / 2**30))

    def counts():
        return sorted(file.stat().st_size // 1032 for file in cache.glob("*.pixels"))

    for count in (100, 101):
        squares(count, count)
    for file in cache.glob("*.pixels"):
        os.utime(file, (1, 1))
    squares(100, 100)
    in_use = [squares(102, 102)]
    assert counts() == [100, 102]
    in_use.append(squares(100, 100))
    assert squares(103, 103)[0] is None and squares(300, 300)[0] is None and counts() == [100, 102]


def test_a_cache_that_cannot_be_written_only_costs_time(photos, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    expected = uncached(plan := plan_of(), monkeypatch)
    monkeypatch.setattr(os, "pwrite", full)
    assert all(torch.equal(epoch_of(batches), expected) for batches in [batches_of(plan)] * 2)
    Path("file").touch()
    monkeypatch.setenv("DLTOOLKIT_CACHE", "file")
    assert torch.equal(epoch_of(batches_of(plan)), expected)


@pytest.mark.parametrize("cap", ["lots", "-1", "nan"])
def test_a_cap_that_is_no_size_is_named(photos, monkeypatch, cap):
    monkeypatch.setenv("DLTOOLKIT_CACHE_GB", cap)
    with pytest.raises(dl.InputError, match="DLTOOLKIT_CACHE_GB"):
        batches_of(plan_of())


FILLER = """
import pathlib, sys, time, torch
from dltoolkit.data.cache import cached
from dltoolkit.data.cache import Pixels

def read(number):
    time.sleep(0.005)
    return torch.full((3, 32, 32), number, dtype=torch.uint8)

kept = cached(Pixels(read, 200, view=lambda images: images), "shared")
pathlib.Path(sys.argv[1]).touch()
while len(list(pathlib.Path().glob("ready-*"))) < 3:
    time.sleep(0.001)
for done, some in enumerate(torch.randperm(200).split(4)):
    assert torch.equal(kept[some], some.byte().view(4, 1, 1, 1).expand(4, 3, 32, 32))
    if done == 5 and sys.argv[1] == "ready-doomed":
        pathlib.Path("doomed").touch()
        time.sleep(100)
"""


@pytest.mark.slow
def test_jobs_fill_one_cache_together_and_one_may_be_killed():
    jobs = [subprocess.Popen([sys.executable, "-c", FILLER, f"ready-{name}"]) for name in ("doomed", "a", "b")]
    try:
        wait_until(Path("doomed").exists)
        jobs[0].kill()
        assert [job.wait(120) for job in jobs] == [-9, 0, 0]
    finally:
        for job in jobs:
            job.kill()
    kept, _ = squares(200, "shared", read=lambda number: pytest.fail(f"{number} was decoded again"))
    assert torch.equal(kept[torch.arange(200)], torch.arange(200).byte().view(-1, 1, 1, 1).expand(-1, 3, 32, 32))


def test_decoding_threads_leave_torch_s_own_alone(two_threads):
    before, seen = torch.get_num_threads(), set()

    def read(number):
        seen.add(torch.get_num_threads())
        return torch.zeros(1, 2, 2)

    Pixels(read, 8, view=lambda images: images, threads=2)[torch.arange(8)]
    assert seen == {1} and torch.get_num_threads() == before
