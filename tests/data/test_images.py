import numpy as np
import pytest
import timm
import timm.data
import torch
from helpers import make_images
from PIL import Image
from sklearn.datasets import load_sample_image

import dltoolkit as dl
from dltoolkit import InputError
from dltoolkit.data import read_image
from dltoolkit.data.augment import augmented, random_crop, random_flip, random_shift
from dltoolkit.data.preprocessing import Preprocessing
from dltoolkit.models.factory import model_card
from dltoolkit.utils.rng import uniform

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREYS)),
        ("palette.gif", Image.fromarray(GREYS).convert("P")),
        ("opaque.png", Image.fromarray(GREYS).convert("RGBA")),
        ("cmyk.tiff", Image.fromarray(GREYS).convert("CMYK")),
        ("colour.BMP", Image.fromarray(GREYS).convert("RGB")),
        ("sixteen.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("big-endian.tiff", Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tiff", Image.fromarray(GREYS.astype(np.float32) / 255)),
    ],
)
def test_every_encoding_of_a_picture_reads_the_same(name, image):
    image.save(name)
    assert read_image(name).dtype == torch.uint8
    assert read_image(name).tolist() == [GREYS.tolist()] * 3


def test_a_phone_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(GREYS)).save("phone.png", exif=exif)
    assert read_image("phone.png")[0].tolist() == GREYS.tolist()


def test_a_16_bit_tiff_whose_zero_is_white():
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save("film.tiff", tiffinfo={262: 0})
    assert read_image("film.tiff")[0].tolist() == [[255, 0]]


def test_transparency_is_white():
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("clear.png")
    assert read_image("clear.png").unique().tolist() == [255]


def test_unreadable_files_are_named(tmp_path):
    Image.fromarray(load_sample_image("china.jpg")).save("whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:3000])
    (tmp_path / "text.png").write_text("not a picture")
    Image.new("1", (9000, 9000)).save("huge.png")
    for name, cause in [
        ("cut.jpg", "truncated"),
        ("text.png", "damaged"),
        ("huge.png", "limit"),
        ("no.jpg", "No such"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(name)


@pytest.mark.parametrize("name", ["resnet18", "vit_base_patch16_224"])
def test_preprocessing_matches_timm_for_that_model(name):
    card, photo = model_card(name), load_sample_image("china.jpg")
    ours = Preprocessing(card.size, card.mean, card.std, card.crop_fraction, card.interpolation)
    theirs = timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    )
    difference = ours.normalize(ours.frame(torch.tensor(photo).permute(2, 0, 1)[None]))[0] - theirs(
        Image.fromarray(photo)
    )
    assert difference.abs().max() * 255 * min(card.std) < 2.1  # in grey levels


def test_a_thin_strip_is_framed_without_enlarging_all_of_it():
    strip = torch.zeros(1, 3, 1, 1_000_000, dtype=torch.uint8)
    assert Preprocessing(224, (0.5,) * 3, (0.5,) * 3).frame(strip).shape == (1, 3, 224, 224)


AUGMENTATIONS = {
    "flip": random_flip,
    "shift": lambda images, seeds: random_shift(images, seeds, most=2),
    "crop": lambda images, seeds: random_crop(images, seeds, torch.ones_like(seeds) * 1.5, size=8),
} | {
    preset: lambda images, seeds, preset=preset: augmented(preset, images, seeds, torch.ones_like(seeds) * 1.5, size=9)
    for preset in ("small", "imagenet", "xray")
}


@pytest.mark.parametrize("augment", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_augmentation_depends_on_the_seed_alone_and_never_waits(augment):
    images, seeds = torch.arange(3 * 81, dtype=torch.uint8).view(1, 3, 9, 9).expand(12, -1, -1, -1), torch.arange(12)
    together = augment(images, seeds)
    assert torch.equal(together[1::3], augment(images[1::3], seeds[1::3]))
    assert len(together.unique(dim=0)) > 1
    assert augment(images.to("meta"), seeds.to("meta")).shape == together.shape


def test_shifts_reach_every_offset_and_no_further():
    dots = torch.zeros(500, 1, 9, 9, dtype=torch.uint8)
    dots[:, :, 4, 4] = 1
    places = {tuple(place[2:]) for place in random_shift(dots, torch.arange(500), most=2).nonzero().tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(2, 7)}


@pytest.mark.parametrize("aspect", [0.25, 1.0, 1.5])
def test_crops_lie_inside_the_photo_and_keep_its_proportions(aspect):
    ramp = ((torch.arange(200) + 0.5) / 200).expand(200, 200)  # each pixel holds its own coordinates
    crops = random_crop(
        torch.stack([ramp, ramp.T]).expand(300, -1, -1, -1), torch.arange(300), torch.full((300,), aspect), 10
    )
    width, height = ((crops[:, :, -1, -1] - crops[:, :, 0, 0]) * 10 / 9).T
    assert (crops[:, 0, 0, 0] - width / 20).min() > -1e-4 and (crops[:, 1, -1, -1] + height / 20).max() < 1 + 1e-4
    # Crops are cut along whole pixels, which moves a side of 40 pixels by about 1%.
    assert 0.74 < (width * aspect / height).min() < 0.8 and 1.25 < (width * aspect / height).max() < 1.35
    assert aspect == 0.25 or 0.345 < (width * height).min() < 0.4


@pytest.mark.parametrize("channels", [1, 3])
def test_the_cpu_s_way_for_large_images_gives_what_the_batched_way_does(channels):
    images, seeds = torch.randint(256, (40, channels, 73, 73), dtype=torch.uint8), torch.arange(40)
    assert torch.equal(random_flip(images, seeds), random_flip(images.float(), seeds).byte())
    alone, batched = (random_crop(each, seeds, 0.5 + seeds / 20, 64, 0.08) for each in (images, images.float()))
    assert alone.dtype == torch.uint8 and (alone - batched).abs().max() < 1.05
    for given, crops in [(images, alone), (images.float(), batched)]:
        assert torch.equal(random_crop(given, seeds, 0.5 + seeds / 20, 64, 0.08, flip=True), random_flip(crops, seeds))


def test_neighbouring_seeds_give_uniform_independent_numbers():
    draws = torch.cat([uniform(torch.arange(20_000), 2, purpose) for purpose in ("crop", "flip")])
    assert (draws.sort().values - torch.linspace(0, 1, 20_000)).abs().max() < 0.015
    assert (torch.corrcoef(draws) - torch.eye(4)).abs().max() < 0.03


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(120, 171), (200, 90)])
def test_each_crop_mode_frames_a_photo_as_timm_does(mode, shape):
    photo = Image.fromarray(load_sample_image("china.jpg")).resize(shape)
    settings = {"mean": (0.4, 0.5, 0.6), "std": (1, 1, 1), "interpolation": "bicubic", "crop_mode": mode}
    expected = timm.data.create_transform(64, crop_pct=0.9, **settings)(photo)
    ours = Preprocessing(64, crop_fraction=0.9, **settings)
    found = ours.normalize(ours.frame(torch.tensor(np.array(photo)).permute(2, 0, 1)[None]))[0]
    assert (found - expected).abs().max() < 2.1 / 255


def test_published_weights_bring_their_crop_mode(tmp_path):
    data = make_images(tmp_path / "data", {"a": 5, "b": 5}, size=(100, 80))
    recipe = dl.Classify(data=data, model="convnext_tiny.in12k_ft_in1k_384", image_size=96)
    assert recipe.plan().facts["preprocessing"]["crop_mode"] == "squash"
    assert recipe.replace(resize="crop").plan().facts["preprocessing"]["crop_mode"] == "center"
