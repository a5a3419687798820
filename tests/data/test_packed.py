"""Archives, arrays and Hugging Face's datasets as `data`."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import TINY_UNET, find_splits, make_images, same_weights, weights
from PIL import Image

import dltoolkit as dl
from dltoolkit.data import read_image
from dltoolkit.utils.files import cache_folder

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), dtype=np.uint8)


def held(splits, split):
    samples = splits.samples[split]
    return np.stack([read_image(path).permute(1, 2, 0) for path in samples.whole_paths]), samples.labels


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_trains_as_its_folder_does_and_outlives_the_cache(kind):
    make_images(Path("d/photos"), {"train/a": 6, "train/é": 6, "test/a": 2})
    archive = shutil.make_archive("download/photos", kind, "d")
    run = dl.fit(dl.Classify(data=archive, steps=2), out="packed")
    assert same_weights(weights(run), weights(dl.fit(dl.Classify(data="d", steps=2), out="plain")))
    shutil.rmtree(cache_folder("unpacked"))
    assert dl.load(run).evaluate("test")["n"] == 2 and dl.fit(dl.Classify(data=archive, steps=2), out="packed") == run
    assert find_splits("download").classes == ["a", "é"]


def test_a_zip_s_folders_may_be_named_in_another_encoding_than_its_files():
    make_images(Path("d"), {"a": 6, "é": 6})
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.mkdir("d/placeholder")
        for file in Path("d").glob("*/*"):
            archive.write(file)
    Path("x.zip").write_bytes(Path("x.zip").read_bytes().replace(b"placeholder", "placeholdér".encode("cp437")))
    assert find_splits("x.zip").classes == ["a", "é"]


def test_a_zip_s_names_in_a_code_page_need_its_encoding():
    make_images(Path("d"), {"a": 6, "placeholder": 6})
    archive = Path(shutil.make_archive("x", "zip", "d"))
    archive.write_bytes(archive.read_bytes().replace(b"placeholder", "подсолнухи!".encode("cp866")))
    with pytest.raises(dl.InputError, match="Set encoding"):
        find_splits("x.zip")
    assert find_splits("x.zip", encoding="cp866").classes == ["a", "подсолнухи!"]


def tar_of(*members):
    with tarfile.open("x.tar", "w") as archive:
        for name, settings in members:
            member = tarfile.TarInfo(name)
            for key, value in settings.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return "x.tar"


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png", "ABSOLUTE", "C:/out.png"])
def test_nothing_is_written_outside_the_folder(name, tmp_path):
    name = name.replace("ABSOLUTE", str(tmp_path / "out.png"))
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.writestr(name, b"")
    for file in ("x.zip", tar_of((name, {}))):
        with pytest.raises(dl.InputError, match="outside"):
            find_splits(file)
    assert not [*tmp_path.rglob("out.png"), *cache_folder("unpacked").parent.rglob("out.png")]


def test_links_limits_and_damage_are_refused(monkeypatch, tmp_path):
    with pytest.raises(dl.InputError, match="link to something outside"):
        find_splits(tar_of(("a", {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)}), ("a/out.png", {})))
    archive = Path(shutil.make_archive("x", "zip", make_images(Path("d"), {"a": 9, "b": 9})))
    Path("cut.zip").write_bytes(archive.read_bytes()[:-500])
    with pytest.raises(dl.InputError, match="cut short"):
        find_splits("cut.zip")
    monkeypatch.setenv("DLTOOLKIT_UNPACK_GB", "0.00001")
    for file in ("x.zip", tar_of(("a/1.png", {"size": 20_000}))):
        with pytest.raises(dl.InputError, match="DLTOOLKIT_UNPACK_GB"):
            find_splits(file)
    assert not list(cache_folder("unpacked").glob("*.tmp"))


@pytest.mark.parametrize(
    "names", ["train_images train_labels val_images val_labels", "x_train y_train X_valid y_valid"]
)
@pytest.mark.parametrize(
    "stored", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255], ids=["last", "first", "floats"]
)
def test_arrays_keep_their_pixels_labels_and_splits(names, stored):
    labels = np.arange(16)[:, None] % 2
    np.savez("x.npz", **dict(zip(names.split(), [stored[:12], labels[:12], stored[12:], labels[12:]], strict=True)))
    pixels, found = held(find_splits("x.npz"), "val")
    assert np.array_equal(pixels, PIXELS[12:]) and found == [0, 1, 0, 1]


def test_arrays_with_several_labels_none_or_objects():
    np.savez("x.npz", PIXELS[..., 0], np.arange(48).reshape(16, 3) % 2)
    assert find_splits("x.npz").multi_label
    np.savez("y.npz", images=PIXELS)
    assert dl.inspect_data("y.npz", unlabelled=True).counts.sum().sum() == 16
    with pytest.raises(dl.InputError, match="no class folders"):
        find_splits("y.npz")
    np.savez("z.npz", images=PIXELS, labels=np.array([{}] * 16))
    with pytest.raises(dl.InputError, match="Cannot unpack"):
        find_splits("z.npz")


def test_arrays_with_names_numbered_splits_and_a_fourth_band():
    scenes = np.concatenate([PIXELS, PIXELS[..., :1] // 2], axis=3)
    np.savez("x.npz", x=scenes, y=np.arange(16) % 2, class_names=["dog", "cat"], test_idx=[14, 15])
    pixels, labels = held(splits := find_splits("x.npz"), "test")
    assert np.array_equal(pixels, PIXELS[14:]) and [splits.classes[each] for each in labels] == ["dog", "cat"]


@pytest.fixture
def hub():
    features = datasets.Features({"image": datasets.Image(), "pet": datasets.ClassLabel(names=["dog", "cat"])})

    def part(rows, labels):
        return datasets.Dataset.from_dict({"image": list(map(Image.fromarray, PIXELS[rows])), "pet": labels}, features)

    return datasets.DatasetDict(
        train=part(slice(10), [0, 1] * 5),
        validation=part(slice(10, 14), [0, 0, 0, 1]),
        test=part(slice(14, 16), [-1, -1]),
    )


def test_a_hub_dataset_and_its_parquet_files_read_alike(hub):
    for name, part in hub.items():
        for shard in range(2):
            Path("d/data").mkdir(parents=True, exist_ok=True)
            part.shard(2, shard, contiguous=True).to_parquet(f"d/data/{name}-0000{shard}-of-00002.parquet")
    Image.new("L", (4, 4)).save("d/teaser.png")
    for data in (hub, "d", shutil.make_archive("zipped", "zip", "d")):
        splits = find_splits(data)
        pixels, labels = held(splits, "val")
        assert np.array_equal(pixels, PIXELS[10:14]) and [splits.classes[each] for each in labels] == ["dog"] * 3 + [
            "cat"
        ]
        assert list(splits.samples) == ["train", "val"] and any(
            "test split is left out" in note for note in splits.notes
        )
    assert len(find_splits(hub["train"], val_data="d/data/validation-00001-of-00002.parquet").samples["val"]) == 2


def test_a_run_on_a_hub_dataset_needs_no_pickle(hub):
    run = dl.fit(dl.Classify(data=hub, steps=1), out="run")
    assert not (run.path / "code").exists() and dl.fit(dl.Classify(data=hub, steps=1), out="run") == run
    assert (
        dl.load(run).evaluate("test", data=hub["validation"])["n"] == len(dl.load(run).predict(hub["validation"])) == 4
    )
    with pytest.raises(dl.InputError, match="its data has changed"):
        dl.fit(dl.Classify(data=hub.filter(lambda row: row["pet"] >= 0).shuffle(0), steps=1), out="run")
    assert dl.load(dl.fit(dl.Diffusion(data=hub, steps=1, **TINY_UNET))).sample(1).shape == torch.Size([1, 3, 8, 8])
