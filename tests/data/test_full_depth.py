"""Any number of bands at full depth, and the kinds of file that scientific images come in."""

import json
import shutil
from pathlib import Path

import albumentations
import imagecodecs
import numpy as np
import onnxruntime
import pandas as pd
import pydicom
import pytest
import tifffile
import torch
from helpers import cli
from pydicom import Dataset, examples
from scenes import save, scene

import dltoolkit as dl
from dltoolkit.data import read_image
from dltoolkit.data.preprocessing import Preprocessing

GREY = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)


def bands(seed, is_marked, size=(16, 16)):
    """13 bands of 16 bits. Where it `is_marked`, band 7 has 40 counts more, which is a sixth of a grey level."""
    values = np.random.default_rng(seed).normal(0, 25, (13, *size)) + 3000 * np.arange(1, 14)[:, None, None]
    values[7] += 40 * is_marked
    return values.round().astype(np.uint16)


def save_bands(values, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="separate")


def make_classes(count):
    for number in range(count):
        save_bands(bands(number, number % 2), f"d/{'ab'[number % 2]}/{number}.tif")


def in_onnx(trained, values):
    session = onnxruntime.InferenceSession(trained.export("model.onnx"))
    return session.run(None, {session.get_inputs()[0].name: values.astype(np.float32)})[0]


@pytest.mark.slow
def test_40_counts_in_one_of_13_bands_are_learnt_by_default_and_onnx_agrees():
    make_classes(160)
    trained = dl.load(dl.fit(dl.Classify(data="d")))
    new = np.stack([bands(1000 + number, number % 2) for number in range(40)])
    found = trained.predict(new).filter(like="prob_").to_numpy()
    assert (found.argmax(1) == np.arange(40) % 2).mean() >= 0.95
    np.testing.assert_allclose(in_onnx(trained, new), found, atol=1e-4)


@pytest.mark.slow
def test_the_default_segmenter_learns_them_too():
    for number in range(40):
        mask = scene(number)[1] > 0
        save_bands(bands(number, mask, (32, 32)), f"d/images/{number}.tif")
        save(mask, f"d/masks/{number}.png")
    trained = dl.load(dl.fit(dl.Segment(data="d", pretrained=False, steps=100)))
    assert trained.evaluate()["miou"] > 0.8
    new = bands(99, scene(99)[1] > 0, (32, 32))
    assert (in_onnx(trained, new[None])[0].argmax(0) == trained.predict(new)["mask"].item()).mean() > 0.999


@pytest.mark.parametrize(("given", "chosen"), [("all", range(13)), ([7, 2], [7, 2]), ([7, 2, 1], [7, 2, 1])], ids=str)
def test_bands_are_scaled_by_training_s_statistics_alike_in_evaluation_and_prediction(given, chosen):
    make_classes(12)
    run = dl.fit(dl.Classify(data="d", bands=given, steps=2, val_fraction=0.3))
    train = np.stack(
        [tifffile.imread(f"d/{name}") for name in json.loads((run.path / "manifest.json").read_text())["train"]["ids"]]
    )
    for name, expected in {"mean": np.mean, "std": np.std}.items():
        np.testing.assert_allclose(run.config["preprocessing"][name], expected(train, (0, 2, 3))[list(chosen)])
    kept, trained = run.predictions(), dl.load(run)
    files = [f"d/{name}" for name in kept["id"]]
    arrays = np.stack([tifffile.imread(file) for file in files])
    for images in (files, arrays, arrays.transpose(0, 2, 3, 1)):
        expected = torch.tensor(kept.filter(like="score").to_numpy()).softmax(1)
        np.testing.assert_allclose(trained.predict(images).filter(like="prob_"), expected, atol=1e-5)
    with pytest.raises(dl.InputError, match="8-bit pixels, and training's files hold integers"):
        trained.predict(arrays.astype(np.uint8))


def test_regression_the_data_check_and_the_command_line_take_them():
    make_classes(12)
    pd.DataFrame({"image": [f"{'ab'[n % 2]}/{n}.tif" for n in range(12)], "depth": np.arange(12) / 7}).to_csv(
        "d/t.csv", index=False
    )
    trained = dl.load(dl.fit(dl.Regress(data="d/t.csv", bands="all", steps=2)))
    assert trained.predict("d/a")["depth"].notna().sum() == 6
    assert "<img" in dl.inspect_data(dl.Regress(data="d/t.csv"))._repr_html_()
    assert cli("data", "d/t.csv", "--recipe", "regress", "--bands", "all").returncode == 0


def test_what_was_not_measured_has_no_part_in_the_statistics():
    for number in range(8):
        values = np.full((2, 8, 8), number % 2 + 10, np.float32)
        values[:, 0], values[:, 1, number] = -9999, np.nan
        Path(f"d/train/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            f"d/train/{'ab'[number % 2]}/{number}.tif",
            values,
            planarconfig="separate",
            photometric="minisblack",
            extratags=[(42113, "s", 0, "-9999")],
        )
    run = dl.fit(dl.Classify(data="d/train", steps=2, val_fraction=0.25))
    assert run.config["preprocessing"]["mean"] == [10.5, 10.5] and np.isfinite(run.history()["val/loss"].min())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:12], "12 bands"),
        (lambda x: np.uint8(x >> 8), "8-bit"),
        (lambda x: np.float32(x / 1e5), "fractions"),
    ],
)
def test_a_file_with_other_bands_or_on_another_scale_is_named(spoil, message):
    make_classes(12)
    trained = dl.load(dl.fit(dl.Classify(data="d", bands=[7, 1], steps=1)))
    save_bands(spoil(bands(0, 0)), "other/a/4.tif")
    shutil.copy("other/a/4.tif", "d/a")
    for use in (dl.Classify(data="d").plan, lambda: trained.predict("other"), lambda: trained.evaluate(data="other")):
        with pytest.raises(dl.InputError, match=message):
            use()


def test_resizing_does_not_spread_what_was_not_measured():
    values = torch.full((1, 2, 64, 64), 7.0)
    values[..., ::5, ::5], values[..., 32:, :] = torch.nan, torch.nan
    small = Preprocessing(16, (0, 0), (1, 1), is_whole=True, full_depth=True).frame(values)
    assert torch.allclose(small[..., :8, :], torch.tensor(7.0)) and small[..., 8:, :].isnan().all()


def test_a_start_from_other_bands_takes_their_own_statistics_and_a_transform_may_not_rescale():
    make_classes(12)
    run = dl.fit(dl.Classify(data="d", bands=[0, 7], steps=1))
    assert dl.Classify(data="d", bands=[10, 7], init_from=run).plan().facts["preprocessing"]["mean"][0] > 32_000
    dl.Classify(data="d", bands="all", transform=albumentations.Compose([albumentations.HorizontalFlip()])).plan()
    with pytest.raises(dl.InputError, match="transform clips or normalises"):
        dl.Classify(
            data="d", bands="all", transform=albumentations.Compose([albumentations.RandomBrightnessContrast()])
        ).plan()


def test_an_array_with_more_bands_than_pixels_across():
    for number in range(8):
        save_bands(bands(number, number % 2, (9, 9)), f"d/{'ab'[number % 2]}/{number}.tif")
    trained, array = dl.load(dl.fit(dl.Classify(data="d", bands=[7, 1], steps=3))), bands(0, 0, (9, 9))
    assert trained.predict(["d/a/0.tif", array, array.T.swapaxes(0, 1).astype(">u2")])["prob_a"].std() < 1e-6


@pytest.mark.parametrize(
    "write",
    [
        lambda: tifffile.imwrite("x.tif", GREY / 255),
        lambda: tifffile.imwrite("x.tif", np.float16(GREY / 255)),
        lambda: tifffile.imwrite("x.tif", GREY, compression="jpeg2000", compressionargs={"reversible": True}),
        lambda: tifffile.imwrite("x.tif", GREY, bigtiff=True, byteorder=">"),
        lambda: tifffile.imwrite("x.tif", 65535 - 257 * GREY.astype(np.uint16), photometric="miniswhite"),
        lambda: Path("x.jp2").write_bytes(imagecodecs.jpeg2k_encode(GREY, reversible=True)),
    ],
    ids=["float64", "float16", "JPEG 2000 in TIFF", "big-endian BigTIFF", "white is zero", "JPEG 2000"],
)
def test_a_valid_file_is_not_called_damaged(write):
    write()
    assert np.array_equal(read_image(next(Path().glob("x.*")))[0], GREY)


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def shown(dataset, **saving):
    dataset.save_as("x.dcm", **saving)
    return read_image("x.dcm")[0].numpy()


@pytest.fixture
def ct():
    dataset = pydicom.dcmread(examples.get_path("ct"))
    del dataset.PixelPaddingValue
    return dataset


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_an_enhanced_file_has_its_window_and_rescale_in_functional_groups(ct, groups):
    units = ct.pixel_array * 2.0 - 2000
    del ct.RescaleSlope, ct.RescaleIntercept
    rescale, window = item(RescaleSlope=2, RescaleIntercept=-2000), item(WindowCenter=40, WindowWidth=400)
    setattr(ct, groups, [item(PixelValueTransformationSequence=[rescale], FrameVOILUTSequence=[window])])
    assert np.abs(shown(ct) - 255 * ((units - 39.5) / 399 + 0.5).clip(0, 1)).max() <= 0.51
    assert np.array_equal(read_image("x.dcm", bands="all")[0], units)


def test_padding_is_no_part_of_the_range(ct):
    plain, values = shown(ct), ct.pixel_array.copy()
    values[-1, :5] = -30000
    ct.PixelData = values.tobytes()
    ct.add_new("PixelPaddingValue", "SS", -30000)
    assert np.array_equal(shown(ct), np.where(values == -30000, 0, plain))


def test_empty_elements_and_no_meta_header(ct):
    ct.RescaleIntercept, ct.WindowCenter, ct.WindowWidth = 0, 1000, 400
    plain = shown(ct)
    ct.RescaleSlope, ct.VOILUTFunction = None, ""
    assert np.array_equal(shown(ct), plain)
    bare = Dataset(dict(ct.items()))
    assert np.array_equal(shown(bare, implicit_vr=False, little_endian=True), plain) and len(np.unique(plain)) > 100


def test_a_run_of_the_second_release_keeps_the_pixels_that_it_was_trained_on(ct):
    values = ct.pixel_array.copy()
    ct.add_new("PixelPaddingValue", "SS", -30000)
    for number in range(8):
        values[number] = -30000
        ct.PixelData, ct.PatientID = values.tobytes(), str(number)
        Path(f"d/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        ct.save_as(f"d/{'ab'[number % 2]}/{number}.dcm")
    run = dl.fit(dl.Classify(data="d", steps=2, image_size=32, pretrained=False, legacy_files=True))
    config = run.config | {"data_reader": 3}
    del config["options"]["legacy_files"]
    (run.path / "config.json").write_text(json.dumps(config))
    trained = dl.load(run)
    assert trained.evaluate()["loss"] == pytest.approx(run.history()["val/loss"].min())
    as_then = (255 * ((values + 30000.0) / (values.max() + 30000.0))).round().astype(np.uint8)
    assert trained.predict("d/b/7.dcm")["prob_a"].item() == pytest.approx(trained.predict(as_then)["prob_a"].item())
