"""`dltoolkit data`, the file check, bit depths and the sets of photos."""

import io
import json
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np
import pillow_heif
import pytest
import scipy.io
import torch
import torchvision
from helpers import cli, cli_process, make_images
from PIL import Image, ImageFile
from torchvision.transforms.functional import pil_to_tensor

import dltoolkit as dl
from dltoolkit.data import checking, read_image
from dltoolkit.data.items import read_inputs
from dltoolkit.data.named import load_part
from dltoolkit.data.samples import Samples


@pytest.fixture
def messy(tmp_path):
    root = make_images(tmp_path / "d", {"train/a": 5, "train/b": 4, "val/a": 2, "test/b": 2}, (64, 64), suffix=".jpg")
    (root / "train/a/cut.jpg").write_bytes((root / "train/a/0.jpg").read_bytes()[:-200])
    (root / "test/b/empty.png").touch()
    (root / "train/b/notes.docx").touch()
    (root / "val/a/gone.jpg").symlink_to("nowhere")
    Image.new("1", (9000, 9000)).save(root / "train/b/huge.png")
    return root


def test_the_command_counts_and_names(messy):
    done = cli("data", messy, "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and found["splits"]["train"] == {"n": 9, "classes": {"a": 5, "b": 4}}
    kinds = {Path(problem["path"]).name: problem["kind"] for problem in found["problems"]}
    assert kinds == {"gone.jpg": "missing", "notes.docx": "ignored"} | dict.fromkeys(
        ["cut.jpg", "empty.png", "huge.png"], "unreadable"
    )
    assert all(name in repr(dl.inspect_data(messy)) for name in kinds)


def test_skipping_is_opt_in_and_counted(messy, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(dl.InputError, match=r"(?s)3 of the images.*cut\.jpg.*limit.*gone\.jpg.*skip_bad_files"):
        dl.fit(dl.Classify(data=messy))
    assert ImageFile.LOAD_TRUNCATED_IMAGES
    with pytest.warns(UserWarning, match="Skipped"):
        run = dl.fit(dl.Classify(data=messy, steps=1, skip_bad_files=True))
    scores = dl.load(run).evaluate("test")
    assert (scores["n"], scores["skipped"]) == (2, 1) and len(run.config["warnings"]) == 3
    assert run.predictions("test")["id"].tolist() == ["test/b/0.jpg", "test/b/1.jpg"]


def test_the_check_is_remembered_until_a_file_changes(tmp_path, monkeypatch):
    root, decoded, verify = make_images(tmp_path / "d", {"a": 5, "b": 5}), [], checking.verify_image
    assert cli_process("data", root).returncode == 0
    monkeypatch.setattr(checking, "verify_image", lambda path, *how: decoded.append(path) or verify(path, *how))
    dl.Classify(data=root, split_seed=1).plan()
    (file := root / "a/3.png").write_bytes(bytes(file.stat().st_size))
    assert len(dl.inspect_data(root).problems) == 1 and decoded == [str(file)]
    monkeypatch.setenv("DLTOOLKIT_CACHE", str(file))  # no folder can be made there
    assert len(dl.inspect_data(root).problems) == 1


def test_a_run_has_one_bit_depth_and_one_crop_in_training_and_prediction(tmp_path):
    generator = np.random.default_rng(0)
    for name, peak in [("dark", 4000), ("bright", 60000)]:
        (tmp_path / "d" / name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(generator.integers(0, peak, (14, 20), np.uint16)).save(f"d/{name}/{number}.png")
    assert read_image("d/dark/0.png").max() > 240 and read_image("d/dark/0.png", bit_depth=16).max() == 16
    run = dl.fit(dl.Classify(data="d", steps=2, center_crop=10))
    assert (run.config["options"]["bit_depth"], run.config["input_shape"]) == (16, [3, 10, 10])
    kept = run.predictions()
    paths = [f"d/{name}" for name in kept["id"]]
    for images in (paths, map(Image.open, paths), [read_image(path, bit_depth=16)[:, 2:12, 5:15] for path in paths]):
        probabilities = dl.load(run).predict(images).filter(like="prob_")
        np.testing.assert_allclose(
            probabilities, torch.tensor(kept.filter(like="score").to_numpy()).softmax(1), atol=1e-6
        )
    with pytest.raises(dl.InputError, match="bit_depth=12 is too few"):
        dl.Classify(data="d", bit_depth=12).plan()


def test_heic_is_read_upright_with_the_extra_and_named_without_it(tmp_path):
    root, exif = make_images(tmp_path / "d", {"a": 2, "b": 2}), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 30, 30))).save(root / "a/phone.HEIC", exif=exif.tobytes())
    pixels = read_image(root / "a/phone.HEIC")
    assert pixels.shape == (3, 64, 32) and pixels[:, 9, 9].tolist() == pytest.approx([200, 30, 30], abs=4)
    assert dl.inspect_data(root).counts.sum().sum() == 5
    without = "import sys; sys.modules['pillow_heif'] = None; import dltoolkit; print(dltoolkit.inspect_data('d'))"
    said = subprocess.run([sys.executable, "-c", without], capture_output=True, text=True).stdout
    assert "phone.HEIC" in said and "dltoolkit[heic]" in said


def assert_like_torchvision(plan, split, dataset):
    samples = Samples.from_manifest(plan.manifest[split])
    read = read_inputs(dict(plan.recipe), samples)
    assert len(samples) == len(dataset)
    for index, (image, label) in enumerate(dataset):
        assert torch.equal(read(index), pil_to_tensor(image))
        assert samples.labels[index] == (label if isinstance(label, int) else "".join(map(str, label.tolist())))


# Small stand-ins in the real file formats, so the checksums of the real files are switched off.


def test_flowers102_is_what_torchvision_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.flowers102, "check_integrity", lambda *_: True)
    folder = make_images(tmp_path / "flowers-102", {"jpg": 7}, suffix=".jpg")
    for number in range(7):
        (folder / f"jpg/{number}.jpg").rename(folder / f"jpg/image_{number:05d}.jpg")
    scipy.io.savemat(folder / "setid.mat", {"trnid": [1, 4], "valid": [2, 5], "tstid": [3, 6]})
    scipy.io.savemat(folder / "imagelabels.mat", {"labels": [1, 1, 1, 102, 102, 2]})
    plan = dl.Classify(data="Flowers102", data_root=".").plan()
    assert len(plan.facts["classes"]) == 102
    for split in ("train", "val", "test"):
        assert_like_torchvision(plan, split, torchvision.datasets.Flowers102(".", split))


def test_celeba_is_what_torchvision_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.celeba, "check_integrity", lambda *_: True)
    folder = make_images(tmp_path / "celeba", {"img_align_celeba": 6}, suffix=".jpg")
    files = {
        "list_eval_partition": ("", lambda number: number % 3),
        "identity_CelebA": ("", lambda number: number),
        "list_bbox_celeba": ("6\nimage_id x\n", lambda number: 0),
        "list_landmarks_align_celeba": ("6\nx\n", lambda number: 0),
        "list_attr_celeba": ("6\nBald Smiling \n", lambda number: " 1 -1" if number < 3 else "-1  1"),
    }
    for name, (header, value) in files.items():
        (folder / f"{name}.txt").write_text(header + "".join(f"{number}.jpg {value(number)}\n" for number in range(6)))
    plan = dl.Classify(data="celeba", data_root=".").plan()
    assert plan.facts["classes"] == ["Bald", "Smiling"] and plan.manifest["val"]["groups"] == ["1", "4"]
    assert_like_torchvision(plan, "val", torchvision.datasets.CelebA(".", "valid"))
    assert dl.Classify(data="celeba", data_root=".", label_columns="Smiling").plan().manifest["test"]["labels"] == [
        "0",
        "1",
    ]


@pytest.mark.slow
def test_lsun_categories_train_through_loader_workers(tmp_path):
    colours = {"tower": (255, 0, 0), "church_outdoor": (0, 0, 255)}
    for name, part in [(name, part) for name in colours for part in ("train", "val")]:
        Image.new("RGB", (9, 8), colours[name]).save(picture := io.BytesIO(), "webp", lossless=True)
        with lmdb.open(f"{name}_{part}_lmdb") as database, database.begin(write=True) as records:
            for key in (b"0a", b"0b", b"0c"):
                records.put(key, picture.getvalue())
    recipe = dl.Classify(data="lsun:tower,church_outdoor", data_root=".", steps=20, transform=np.array, workers=1)
    trained = dl.load(dl.fit(recipe))
    assert trained.evaluate()["n"] == 6 and trained.predict(Image.new("RGB", (8, 8), "red"))["label"][0] == "tower"
    for name, message in [("lsun", "lsun:bedroom"), ("lsun:kitchen", "kitchen_train_lmdb.*Download LSUN yourself")]:
        with pytest.raises(dl.InputError, match=message):
            dl.inspect_data(name, data_root=".")


def test_emnist_takes_its_variant_and_is_turned_upright(tmp_path):
    pixels = np.arange(2 * 784).astype(np.uint8).reshape(2, 28, 28)
    (folder := tmp_path / "EMNIST/raw").mkdir(parents=True)
    (folder / "emnist-letters-test-images-idx3-ubyte").write_bytes(
        np.array([2051, 2, 28, 28], ">i4").tobytes() + pixels.tobytes()
    )
    (folder / "emnist-letters-test-labels-idx1-ubyte").write_bytes(np.array([2049, 2], ">i4").tobytes() + b"\1\2")
    part = load_part("emnist:letters", "test", ".")
    assert [part.classes[label] for label in part.labels] == ["a", "b"] and part.images[1, 0].tolist() == pixels[
        1
    ].T.tolist()
