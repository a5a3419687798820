"""Deep, multi-band and medical images, and inputs that are not square."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from helpers import cli, make_images
from PIL import Image
from pydicom.pixels import apply_color_lut, apply_modality_lut
from torchvision.transforms.v2 import functional

import dltoolkit as dl
from dltoolkit.data import read_image
from dltoolkit.data.augment import augmented
from dltoolkit.data.preprocessing import Preprocessing

BANDS = np.random.default_rng(0).integers(0, 256, (6, 9, 13), dtype=np.uint8)
RGB = BANDS[..., :3]
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def read(name, **how):
    return read_image(name, **how).permute(1, 2, 0).numpy()


def deep(values, bits):
    return (values * ((2**bits - 1) / 255)).round().astype(np.uint16)


@pytest.mark.parametrize(
    "values", [RGB, deep(RGB, 12), deep(RGB, 16), np.float32(RGB / 255)], ids=["8", "12", "16", "float"]
)
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_colour_is_the_same_in_any_tiff(values, planar, photometric):
    stored = values.transpose(2, 0, 1) if planar == "separate" else values
    tifffile.imwrite("x.tif", stored, photometric=photometric, planarconfig=planar, compression="lzw", byteorder=">")
    assert np.array_equal(read("x.tif"), RGB)


def test_deep_png_netpbm_and_a_turned_tiff():
    Path("x.png").write_bytes(imagecodecs.png_encode(deep(RGB, 12)))
    Image.fromarray(RGB).save("x.ppm")
    tifffile.imwrite("x.tif", np.rot90(deep(RGB, 16)), photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert all(np.array_equal(read(name), RGB) for name in ("x.png", "x.ppm", "x.tif"))
    Path("x.pgm").write_bytes(b"P5 9 6 4095\n" + deep(RGB[..., 0], 12).astype(">u2").tobytes())
    assert np.array_equal(read("x.pgm")[..., 0], RGB[..., 0])


@pytest.mark.parametrize("marked", ["unspecified", "unassalpha"])
def test_an_infrared_band_is_not_transparency(marked):
    tifffile.imwrite("x.tif", BANDS[..., :4], photometric="rgb", extrasamples=[marked])
    assert np.array_equal(read("x.tif"), RGB) and np.array_equal(read("x.tif", bands=[3, 0, 1]), BANDS[..., [3, 0, 1]])
    for clear in (np.zeros((2, 2, 4), np.uint8), np.zeros((2, 2, 4), np.uint16)):
        tifffile.imwrite("clear.tif", clear, photometric="rgb", extrasamples=["unassalpha"])
        assert (read("clear.tif") == 255).all()


def test_a_run_has_its_bands_in_training_and_prediction():
    generator = np.random.default_rng(0)
    for number in range(8):
        Path(f"d/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        scene = generator.integers(0, 4096, (13, 8, 8), dtype=np.uint16)
        tifffile.imwrite(f"d/{'ab'[number % 2]}/{number}.tif", scene, photometric="minisblack", planarconfig="separate")
    for options, message in [
        ({"full_depth": False}, "13 bands, so set bands='all', or choose"),
        ({"bands": [13]}, "only the bands 0 to 12"),
        ({"bands": [0, 1], "full_depth": False}, "Choose one or three bands"),
    ]:
        with pytest.raises(dl.InputError, match=message):
            dl.Classify(data="d", **options).plan()
    assert cli("data", "d", "--bands", "3,2,1").returncode == 0
    run = dl.fit(dl.Classify(data="d", bands="3,2,1", full_depth=False, steps=1))
    kept = run.predictions()
    pixels = [(tifffile.imread(f"d/{name}")[[3, 2, 1]] * (255 / 4095)).round().astype(np.uint8) for name in kept["id"]]
    for images in ([f"d/{name}" for name in kept["id"]], pixels):
        expected = torch.tensor(kept.filter(like="score").to_numpy()).softmax(1)
        np.testing.assert_allclose(dl.load(run).predict(images).filter(like="prob_"), expected, atol=1e-6)


def test_bands_as_pages_and_deep_netpbm():
    tifffile.imwrite("pages.tif", BANDS.transpose(2, 0, 1), photometric="minisblack")
    Path("x.ppm").write_bytes(b"P6\n# a remark\n9 6\n65535\n" + deep(RGB, 12).astype(">u2").tobytes())
    assert np.array_equal(read("pages.tif", bands=[0, 1, 2]), RGB) and np.array_equal(read("x.ppm"), RGB)


def test_a_run_of_the_first_release_keeps_the_pixels_that_it_was_trained_on():
    for number in range(8):
        Path(f"d/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"d/{'ab'[number % 2]}/{number}.tif", deep(np.roll(RGB, number), 12), photometric="rgb")
    run = dl.fit(dl.Classify(data="d", steps=2, legacy_pixels=True))
    loss, config = run.history()["val/loss"].min(), run.config
    del config["data_reader"], config["options"]["legacy_pixels"]
    (run.path / "config.json").write_text(json.dumps(config))
    trained = dl.load(run)
    assert trained.evaluate()["loss"] == pytest.approx(loss)
    by_pillow = trained.predict(np.array(Image.open("d/a/0.tif")))
    assert trained.predict("d/a/0.tif")["prob_a"].item() == by_pillow["prob_a"].item()


def rendered(dataset):
    """pydicom's pixels and modality transform, and the window by the formula in the standard's C.11.2.1.2."""
    values = dataset.pixel_array[0] if int(dataset.get("NumberOfFrames") or 1) > 1 else dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, dataset)
        return 255 * (colours / np.iinfo(colours.dtype).max)
    if dataset.SamplesPerPixel == 3:
        return 255 * (values / (2**dataset.BitsStored - 1))
    is_plain = values.dtype == np.uint8 and "RescaleSlope" not in dataset
    values = apply_modality_lut(values, dataset).astype(float)
    if dataset.get("WindowWidth"):
        centre, width = (float(np.ravel(each)[0]) for each in (dataset.WindowCenter, dataset.WindowWidth))
        shares = ((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1)
    else:
        shares = values / (2**dataset.BitsStored - 1) if is_plain else (values - values.min()) / np.ptp(values)
    return 255 * (1 - shares if dataset.PhotometricInterpretation == "MONOCHROME1" else shares)[..., None]


@pytest.mark.filterwarnings("ignore")
def test_every_sample_that_pydicom_can_decode_matches_its_rendering():
    syntaxes = []
    for file in sorted(SAMPLES.glob("*.dcm")):
        try:
            expected = rendered(dataset := pydicom.dcmread(file, force=True))
        except (AttributeError, ValueError, RuntimeError, TypeError, NotImplementedError):
            continue
        assert np.abs(read(file, frames="first") - expected).max() <= 1, file.name
        syntaxes.append(dataset.file_meta.TransferSyntaxUID)
    print(len(syntaxes), "files in", len(set(syntaxes)), "transfer syntaxes")
    assert len(syntaxes) > 40 and len(set(syntaxes)) > 8


def test_dicom_with_no_extension_a_window_and_white_for_low_values():
    dataset = pydicom.dcmread(SAMPLES / "CT_small.dcm")
    dataset.PhotometricInterpretation = "MONOCHROME1"
    for number in range(8):
        dataset.WindowCenter, dataset.WindowWidth = [40 + number, 0], [400, 9]
        Path(f"d/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        dataset.save_as(name := f"d/{'ab'[number % 2]}/{['IM000', '1.2.840.'][number // 4]}{number}")
    Path("d/a/NOTES").write_text("no image")
    assert np.abs(read(name) - rendered(dataset)).max() <= 1
    report = dl.inspect_data("d")
    assert report.counts.sum().sum() == 8 and report.problems["kind"].tolist() == ["ignored"]
    with pytest.raises(dl.InputError, match="no image"):
        read_image(SAMPLES / "rtplan.dcm")


@pytest.mark.parametrize("shape", [(50, 200), (200, 50), (5, 4000)])
def test_an_oblong_frame_covers_and_crops(shape):
    image = torch.randint(256, (1, 3, *shape), dtype=torch.uint8)
    framed = Preprocessing([10, 20], (0.5,) * 3, (0.5,) * 3).frame(image)
    scale = max(10 / shape[0], 20 / shape[1])
    expected = functional.center_crop(functional.resize(image, [round(scale * side) for side in shape]), [10, 20])
    assert framed.shape == (1, 3, 10, 20) and (shape[0] == 5 or torch.equal(framed, expected))


@pytest.mark.parametrize("name", ["shift", "crop", "small", "imagenet", "xray"])
@pytest.mark.parametrize("size", [[12, 20], [40, 64]])
def test_each_augmentation_keeps_an_oblong_size(name, size):
    images = torch.randint(256, (3, 3, *size), dtype=torch.uint8)
    assert augmented(name, images, torch.arange(3), torch.ones(3), size, flip=True).shape == images.shape


VIT = {
    "model": "vit_tiny_patch16_224",
    "model_args": {"patch_size": 4, "embed_dim": 12, "depth": 2},
    "pretrained": False,
}


@pytest.mark.parametrize("options", [{"augment": "crop"}, VIT], ids=["convnet", "vit"])
def test_an_oblong_run_trains_predicts_and_is_found_again(options):
    root = make_images(Path("d"), {"a": 6, "b": 6}, size=(40, 30))
    run = dl.fit(dl.Classify(data=root, image_size=(12, 24), steps=2, **options), out="run")
    assert run.config["input_shape"] == [3, 12, 24] and len(dl.load(run).predict(root / "a")) == 6
    assert dl.fit(dl.Classify(data=root, image_size="12x24", steps=2, **options), out="run") == run
    dl.load(run).export("model.safetensors")
    if options is VIT:
        assert dl.fit(dl.ExitHeads(backbone=run, steps=1)).config["input_shape"] == [3, 12, 24]
    for wrong in [(1, 2, 3), (0, 5), "wide", 5000]:
        with pytest.raises(dl.InputError, match="image_size"):
            dl.Classify(data=root, image_size=wrong)
