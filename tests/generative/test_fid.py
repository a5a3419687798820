"""Scores between sets of images, their extractors, and their files."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import TINY_UNET, make_images, unavailable
from PIL import Image

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.errors import InputError
from dltoolkit.generative import extractors
from dltoolkit.generative import frechet as measuring
from dltoolkit.metrics import frechet_distance
from dltoolkit.utils.rng import CPU, fork_rng

pytestmark = pytest.mark.filterwarnings("ignore:.*images are few")


def pixels(seed, count, side=8):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def test_clean_resizing_is_pillow_s_bicubic_without_rounding():
    for side in (20, 500):
        image = pixels(0, 1, side)[0, :1]
        expected = Image.fromarray(image[0].float().numpy()).resize((299, 299), Image.Resampling.BICUBIC)
        resized = extractors.clean_resize([image], 299, CPU)
        assert resized.shape == (1, 3, 299, 299) and np.allclose(resized, np.clip(expected, 0, 255), atol=0.05)


def test_the_score_between_arrays_is_that_of_the_classifier_s_features(digits_run):
    first, second, trained = pixels(0, 400), pixels(1, 300) // 2, dl.load(digits_run)
    scores = dl.fid(first, second.numpy(), extractor=digits_run)
    a, b = (trained.features(each).double().numpy() for each in (first, second))
    expected = frechet_distance(a.mean(0), np.cov(a.T), b.mean(0), np.cov(b.T))
    assert scores["frechet_distance"] == pytest.approx(expected, rel=1e-4)
    assert (scores["n_a"], scores["n_b"]) == (400, 300) and "fid" not in scores


def test_saved_statistics_stand_in_for_their_set_and_no_other_extractor_s(digits_run, tmp_path, capsys):
    def command(*words):
        return main(["fid", *map(str, words)]), *capsys.readouterr()

    make_images(tmp_path / "photos", {"a": 20, "b/deep": 20})
    assert command("digits", "--save", "digits.npz", "--extractor", digits_run.path)[0] == 0
    direct, saved = (
        json.loads(command("photos", real, "--extractor", digits_run.path, "--kid", "--json")[1])
        for real in ("digits", "digits.npz")
    )
    for key in ("frechet_distance", "kernel_distance", "weights", "n_a", "n_b"):
        assert direct[key] == saved[key]
    assert direct["n_a"] == 40 and direct["frechet_distance"] > 1

    other = dl.fit(dl.Classify(data="digits", steps=1), out="other")
    dl.save_statistics("digits", "other.npz", extractor=other)
    np.savez("bare.npz", mu=np.zeros(2), sigma=np.eye(2))
    (tmp_path / "torn.npz").write_bytes((tmp_path / "digits.npz").read_bytes()[:500])
    for words, cause in [
        (["photos", "digits.npz", "--extractor", "other"], "differ in extractor"),
        (["other.npz", "digits.npz"], "differ in extractor"),
        (["bare.npz", "digits.npz"], "does not say which extractor"),
        (["torn.npz", "digits.npz"], "damaged"),
        (["photos", "other", "--extractor", "other"], "draws no images"),
        (["photos", "nowhere", "--extractor", "other"], "nowhere"),
        (["photos"], "two sets"),
    ]:
        code, out, error = command(*words)
        assert (code, out) == (2, "") and cause in error


def test_both_sets_are_framed_alike_or_refused(digits_run, tmp_path):
    make_images(tmp_path, {"photos": 12}, size=(24, 24))
    dl.fit(
        dl.Diffusion(data="photos", val_data=make_images(tmp_path / "v", {"a": 2}), image_size=4, steps=1, **TINY_UNET),
        out="run",
    )

    def score(first, second, **options):
        return dl.fid(first, second, extractor=digits_run, n=4, **options)["frechet_distance"]

    for name, size in [("whole.npz", None), ("small.npz", 4)]:
        dl.save_statistics("photos", name, extractor=digits_run, image_size=size)
    assert max(score("run/train", "photos"), score("small.npz", "photos"), score("whole.npz", "photos")) < 0.01
    assert score("run", "small.npz") == pytest.approx(score("run", "photos"))
    for first, second, options in [
        ("run", "whole.npz", {}),
        ("small.npz", "whole.npz", {}),
        ("run", "photos", {"image_size": 8}),
    ]:
        with pytest.raises(InputError, match="has image_size="):
            score(first, second, **options)
    shutil.move("photos", "moved")
    assert score("run/train", "small.npz", data_root="moved") < 0.01


def test_statistics_are_cached_until_the_images_or_their_framing_change(digits_run, tmp_path, monkeypatch):
    measured, measure = [], measuring._measured
    monkeypatch.setattr(measuring, "_measured", lambda *given: measured.append(given[0].count) or measure(*given))
    make_images(tmp_path, {"a": 5, "b": 6})

    def score(**options):
        measured.clear()
        return dl.fid("a", "b", extractor=digits_run, **options)["frechet_distance"], list(measured)

    first, counts = score()
    assert counts == [5, 6] and score() == (first, [])
    assert score(image_size=12)[1] == [5, 6]
    shutil.copy("b/0.png", "a/0.png")
    changed, counts = score()
    assert counts == [5] and changed != first


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.linspace(-1, 1, 768).view(4, 3, 8, 8), "from -1 to 1. Give a batch of uint8"),
        (pixels(0, 4) % 2, "No pixel of an array is above 1"),
        (pixels(0, 1), "two images or more"),
    ],
)
def test_images_that_cannot_be_scored_are_refused(digits_run, images, cause):
    with pytest.raises(InputError, match=cause):
        dl.fid(images, pixels(1, 4), extractor=digits_run)


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    """torch-fidelity's network, with generated weights, and their file."""
    from torch_fidelity import feature_extractor_inceptionv3 as library

    with pytest.MonkeyPatch.context() as patch, fork_rng(0):
        patch.setattr(library, "load_state_dict_from_url", lambda *given, **named: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *given, **named: None)
        network = library.FeatureExtractorInceptionV3("inception", ["2048"])
        for layer in (layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), file := tmp_path_factory.mktemp("inception") / "weights.pth")
    return network, file


def test_inception_s_features_are_torch_fidelity_s(inception):
    network, file = inception
    clean, legacy = (extractors.inception_extractor(str(file), resize, CPU) for resize in ("clean", "legacy"))
    full_size, small = pixels(0, 2, 299), pixels(1, 2, 32)
    assert torch.allclose(clean.features(full_size), network(full_size)[0], rtol=1e-3, atol=1e-3)
    assert torch.allclose(legacy.features(small), network(small)[0], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(clean.features(small), legacy.features(small), rtol=1e-2)


@pytest.mark.slow
def test_only_the_standard_weights_give_a_score_called_fid(inception, monkeypatch):
    import hashlib

    sets, file = (pixels(0, 3), pixels(1, 3) // 2), inception[1]
    assert {"fid", "kid"}.isdisjoint(dl.fid(*sets, extractor_weights=file, kid=True))
    monkeypatch.setattr(extractors, "_STANDARD_SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    scores = dl.fid(*sets, extractor_weights=file, kid=True)
    assert (scores["fid"], scores["kid"]) == (scores["frechet_distance"], scores["kernel_distance"])


def test_wrong_or_missing_weights_are_found_before_anything_is_trained(tmp_path, monkeypatch):
    torch.save({"weight": torch.zeros(1)}, "wrong.pth")
    url = "torch_fidelity.feature_extractor_inceptionv3.URL_INCEPTION_V3"
    monkeypatch.setattr(url, "http://[not-an-address/weights.pth")
    for weights, cause in [
        ("wrong.pth", "does not hold the weights"),
        ("none.pth", "no such file"),
        (None, "resnet18"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.launch(dl.Diffusion(data="digits", final_score_samples=50_000, extractor_weights=weights), out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_pretrained_model_ranks_blur_and_noise_as_further_off(fashion_root):
    from torchvision.datasets import FashionMNIST

    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except Exception as error:
        unavailable(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    real, other = FashionMNIST(fashion_root).data[:200, None].chunk(2)
    blurred = torch.nn.functional.avg_pool2d(other.float(), 4, 1).byte()
    dl.save_statistics(real, "real.npz", extractor="resnet18")
    near, soft, far = (
        dl.fid(images, "real.npz", extractor="resnet18", kid=True) for images in (other, blurred, pixels(0, 100, 28))
    )
    for key in ("frechet_distance", "kernel_distance"):
        assert near[key] < soft[key] < far[key]
    assert near["extractor"] == "resnet18.a1_in1k" and "fid" not in near


@pytest.mark.slow
def test_dinov2_has_the_features_that_transformers_gives():
    from sklearn.datasets import load_sample_images
    from transformers import AutoModel

    from dltoolkit.generative.extractors import clean_resize, timm_extractor

    try:
        theirs, ours = AutoModel.from_pretrained("facebook/dinov2-small"), timm_extractor("DINOv2-small", None, "cpu")
    except (OSError, InputError) as error:
        unavailable(f"needs DINOv2 from the model hub: {error}")
    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    with torch.no_grad():
        wanted = theirs((clean_resize(photos, 224, "cpu") / 255 - mean) / std).pooler_output
    torch.testing.assert_close(ours.features(photos), wanted, atol=1e-3, rtol=0)
    assert dl.fid(pixels(0, 3, 28), pixels(1, 3, 28), extractor="dinov2-small")["extractor"] == "dinov2-small"
