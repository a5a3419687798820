"""ViT encoders, crops of their frozen features, and encoders from a classifier."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import everything, make_images, same_weights, stopped_at, unavailable, weights
from scenes import make_scenes, scene

import dltoolkit as dl
from dltoolkit.segmentation.crops import Crops, Tile
from dltoolkit.segmentation.defaults import vit_tile
from dltoolkit.segmentation.networks import ViTSegmenter
from dltoolkit.segmentation.tiles import tile_spans


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    make_scenes(folder / "train", range(10), lambda number: (66 + number, 90 - number))
    make_scenes(folder / "val", range(10, 13), (70, 110))
    return folder


def classifier(folder, model):
    photos = make_images(folder / "photos", {"a": 4, "b": 4}, size=(32, 32))
    recipe = dl.Classify(data=photos, model=model, pretrained=False, image_size=160, steps=1)
    return dl.fit(recipe, out=folder / model)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("classifier"), "test_vit")


@pytest.fixture(scope="module")
def recipe(data, vit):
    return dl.Segment(data=data, backbone=vit, crop_size=32, steps=60, eval_every=30, log_every=1, lr=0.02)


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return dl.fit(recipe, out=tmp_path_factory.mktemp("run") / "run")


def test_the_loaded_model_scores_what_training_on_kept_features_logged(run, vit):
    trained = dl.load(run)
    assert 0.8 < trained.evaluate()["miou"] == run.history()["val/miou"].max()
    assert torch.equal(weights(run)["encoder.blocks.0.attn.qkv.weight"], weights(vit)["blocks.0.attn.qkv.weight"])
    assert "decoder on a test_vit" in trained.methods() and "crops of 32 pixels" in trained.methods()


def test_a_resume_is_exact(recipe, run, monkeypatch):
    stopped_at(17, recipe, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(recipe, out="cut", if_exists="resume")), everything(run))


def test_the_vit_sees_each_training_tile_once(recipe, monkeypatch):
    seen, tokens = [], ViTSegmenter.tokens
    monkeypatch.setattr(ViTSegmenter, "tokens", lambda self, images: seen.append(len(images)) or tokens(self, images))
    counts = []
    for steps in (2, 6):
        dl.fit(recipe.replace(steps=steps, eval_every=2), out=str(steps))
        counts.append(sum(seen))
        seen.clear()
    assert counts[0] == counts[1]


def test_a_crop_s_pixels_mask_and_tokens_line_up():
    cells = torch.arange(5 * 7, dtype=torch.uint8).view(5, 7)
    pixels = cells.repeat_interleave(16, 0).repeat_interleave(16, 1)
    crops = Crops([Tile(pixels[None], pixels, cells[None])], side=48, count=300)
    torch.manual_seed(0)
    drawn = [crops[index] for index in range(len(crops))]
    for image, mask, tokens in drawn:
        assert torch.equal(image[0], mask) and torch.equal(mask[::16, ::16], tokens[0]) and mask.shape == (48, 48)
    assert len({int(each.tokens[0, 0, 0]) for each in drawn}) == 3 * 5


def test_tiles_are_as_few_as_the_largest_would_be():
    for length in range(65, 3000, 7):
        tile = vit_tile(length)
        assert tile % 16 == 0 and tile <= 512 and len(tile_spans(length, tile)) == len(tile_spans(length, 512))


@pytest.mark.parametrize(
    "options",
    [
        {"augment": "zoom"},
        {"flip": True},
        {"freeze": "^encoder.model.layer1"},
        {"pretrained": False},
        {"image_size": 64},
    ],
)
def test_an_option_that_presupposes_the_u_net_gets_it(data, options):
    picked = dl.Segment(data=data, **options).plan().recipe
    assert picked.backbone.startswith("resnet18") and picked.crop_size is None


def test_features_that_would_not_fit_get_the_u_net(data, monkeypatch):
    monkeypatch.setattr("dltoolkit.segmentation.crops.MEMORY_LIMIT", 1000)
    assert dl.Segment(data=data).plan().recipe.backbone.startswith("resnet18")


def test_a_vit_that_sees_augmented_images_is_fine_tuned_gently(data, vit):
    tuned = dl.fit(dl.Segment(data=data, backbone=vit, augment="zoom", steps=2))
    moved = weights(tuned)["encoder.blocks.0.attn.qkv.weight"] - weights(vit)["blocks.0.attn.qkv.weight"]
    assert 0 < moved.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"flip": True}, "change the images"),
        ({"backbone": "resnet18"}, "plain ViT"),
        ({"freeze": "blocks.0"}, "frozen"),
    ],
)
def test_crops_are_refused_where_the_features_would_vary(recipe, options, cause):
    with pytest.raises(dl.InputError, match=cause):
        recipe.replace(**options).plan()


def test_a_u_net_s_encoder_starts_from_a_classifier(data, tmp_path):
    earlier = classifier(tmp_path, "test_resnet")
    run = dl.fit(dl.Segment(data=data, backbone=earlier, freeze="^encoder", steps=1))
    assert torch.equal(weights(run)["encoder.model.conv1.0.weight"], weights(earlier)["conv1.0.weight"])


def test_a_classifier_that_saw_the_validation_images_is_refused(tmp_path):
    make_scenes("masks", range(12))
    for name, numbers in {"a": range(6), "b": range(6, 12)}.items():
        make_scenes("classes", numbers, image=name + "/{}.png", mask=None)
    seen = dl.fit(
        dl.Classify(data="classes", model="test_vit", pretrained=False, image_size=160, steps=1, val_fraction=0)
    )
    with pytest.raises(dl.InputError, match="backbone has weights from"):
        dl.fit(dl.Segment(data="masks", backbone=seen))


def test_a_run_of_our_own_network_is_no_encoder(data, digits_run):
    with pytest.raises(dl.InputError, match="a run of a timm model"):
        dl.Segment(data=data, backbone=digits_run).plan()


@pytest.mark.slow
def test_two_processes_share_the_features(recipe):
    shared = dl.launch(recipe, nproc=2, devices="cpu").wait()
    assert 0.8 < dl.load(shared).evaluate()["miou"] == shared.history()["val/miou"].max()


@pytest.mark.slow
def test_the_default_learns_and_exports(data):
    try:
        run = dl.fit(dl.Segment(data=data, steps=100))
    except dl.InputError as error:
        unavailable(f"needs DINOv2 from the model hub: {error}")
    trained = dl.load(run)
    assert run.config["options"]["crop_size"] == 96 and trained.evaluate()["miou"] > 0.85
    trained.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    pixels = scene(0, tuple(run.config["options"]["image_size"]))[0]
    scores = session.run(None, {"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})[0]
    assert np.mean(scores[0].argmax(0) == trained.predict([pixels])["mask"][0]) > 0.999
