"""The guide, and sampling with it."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY_UNET, cli, everything, make_images, same_weights, stopped_at, weights
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, recall_score
from sklearn.svm import SVC

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.data import read_image
from dltoolkit.diffusion import classifier_guided, ddim, ddpm, dpmpp_2m, heun, noise_levels, noise_schedule
from dltoolkit.errors import InputError


def diffusion_run(out=None, **options):
    return dl.fit(dl.Diffusion(**{"data": "digits", "steps": 2} | TINY_UNET | options), out=out, devices="cpu")


def tiny(diffusion, **options):
    return dl.Guide(**{"diffusion": diffusion, "width": 8, "batch_size": 16, "steps": 6} | options)


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    return diffusion_run(tmp_path_factory.mktemp("diffusion") / "run", steps=20)


@pytest.fixture(scope="module")
def guide(diffusion, tmp_path_factory):
    recipe = tiny(diffusion, steps=150, batch_size=64, width=16, lr=0.005)
    return dl.fit(recipe, out=tmp_path_factory.mktemp("guide") / "run", devices="cpu")


@pytest.mark.parametrize("sampler", [ddpm, ddim, heun, dpmpp_2m])
def test_an_exact_classifier_at_scale_one_gives_its_class_of_a_mixture(sampler):
    means, spread = torch.tensor([-1.0, 1.0]), 0.4

    def logits(x, sigma):
        return -((x - means) ** 2) / (2 * (spread**2 + sigma**2))

    def mixture(x, sigma):
        each = means + (x - means) * spread**2 / (spread**2 + sigma**2)
        return (logits(x, sigma).softmax(1) * each).sum(1, keepdim=True)

    levels, labels = noise_levels(noise_schedule(), 400), torch.zeros(10_000, dtype=torch.int64)
    with torch.random.fork_rng(), torch.inference_mode():
        torch.manual_seed(0)
        end = sampler(classifier_guided(mixture, logits, labels, scale=1), levels[0] * torch.randn(10_000, 1), levels)
    assert (end.mean().item(), end.std().item()) == pytest.approx((-1, spread), abs=0.02)


def test_its_scores_are_over_whole_windows_and_by_noise_level(guide):
    kept, last = guide.predictions("val"), guide.history().iloc[-1]
    truth, decided = kept["target"].astype(int), kept.filter(like="score").to_numpy().argmax(1)
    assert last["val/f1_weighted"] == pytest.approx(f1_score(truth, decided, average="weighted"))
    assert last["val/sensitivity_macro"] == pytest.approx(recall_score(truth, decided, average="macro"))
    assert last["val/accuracy_at_step_0"] > max(0.5, last["val/accuracy_at_step_800"] + 0.2)
    rates = guide.history().query("step > 10")
    assert np.corrcoef(rates["step"], rates["lr"])[0, 1] == pytest.approx(-1)


@pytest.mark.parametrize("pooling", ["attention", "adaptive", "spatial"])
def test_micro_batches_change_neither_the_weights_nor_the_logged_scores(diffusion, pooling):
    recipe = tiny(diffusion, pooling=pooling, optimizer="sgd", log_every=3, noised=pooling != "spatial")
    whole, cut = dl.fit(recipe), dl.fit(recipe.replace(micro_batch_size=5))
    torch.testing.assert_close(everything(whole), everything(cut), atol=1e-5, rtol=0)
    columns = [
        f"train/{name}" for name in ("n", "accuracy", "f1_weighted", "sensitivity_weighted", "specificity_weighted")
    ]
    assert whole.history()[columns].equals(cut.history()[columns]) and whole.history()["train/n"].tolist() == [48, 48]


@pytest.mark.slow
def test_it_resumes_exactly_after_its_diffusion_run_is_deleted(monkeypatch):
    dl.fit(dl.Autoencoder(data="digits", width=8, steps=2), out="autoencoder")
    recipe = tiny(diffusion_run("diffusion", autoencoder="autoencoder"), steps=40, log_every=1)
    whole, broken = dl.fit(recipe, out="whole", devices="cpu"), stopped_at(3, recipe, "broken", monkeypatch)
    for name in ("autoencoder", "diffusion"):
        shutil.rmtree(name)
    assert same_weights(everything(whole), everything(broken.resume(devices="cpu").wait()))
    assert dl.load(broken).features(torch.zeros(3, 8, 8, dtype=torch.uint8)).shape == (1, 16)


@pytest.mark.slow
def test_guided_files_are_the_same_from_two_processes_and_are_not_mixed_with_others(diffusion, guide, tmp_path):
    trained, flags = dl.load(diffusion), ["--guide", str(guide.path), "--label", "7", "--guide-scale", "5"]
    assert main(["sample", str(diffusion.path), "--n", "5", "--out", "out", "--nproc", "2", *flags]) == 0
    written = torch.stack([read_image(file)[:1] for file in sorted(tmp_path.glob("out/*-7.png"))])
    assert (written.int() - trained.sample(5, guide=guide, label=7, guide_scale=5)).abs().max() <= 1
    assert torch.equal(trained.sample(5, guide=guide, guide_scale=0), trained.sample(5, spacing="karras"))
    assert not torch.equal(written, trained.sample(5, spacing="karras")) and trained.classes == []
    with pytest.raises(InputError, match="was drawn with guide_scale 5"):
        trained.save_samples(9, "out", guide=guide, label=7)


@pytest.mark.filterwarnings("ignore:.*images are few")
@pytest.mark.slow
def test_guided_samples_are_scored_alike_by_one_process_and_by_two(diffusion, guide, digits_run):
    plain, one, two = (
        dl.fid(diffusion, "digits", extractor=digits_run, n=20, spacing="karras", **options)
        for options in ({}, {"guide": guide}, {"guide": guide, "nproc": 2})
    )
    assert two["frechet_distance"] == pytest.approx(one["frechet_distance"], rel=1e-2)
    assert plain["frechet_distance"] != one["frechet_distance"] and one["a"]["guide_scale"] == 3


def test_a_guide_that_does_not_fit_is_refused_with_the_difference(diffusion, guide, tmp_path):
    dl.fit(dl.Autoencoder(data="digits", width=8, steps=2), out="autoencoder")
    make_images(tmp_path, {"flat": 12, "sorted/a": 10, "sorted/b": 10}, size=(8, 8))
    for options, cause in [
        ({"autoencoder": "autoencoder"}, r"its autoencoder \(none, not \w+\)"),
        ({"schedule": "linear"}, r"its schedule \(cosine, not linear\)"),
        ({"timesteps": 500, "image_size": 12}, r"timesteps \(1000, not 500\) and image_size \(8, not 12\)"),
        ({"data": "sorted", "conditional": True, "channels": 1}, "classes are not those"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.load(diffusion_run(**options)).sample(2, guide=guide)
    for recipe, cause in [
        (tiny(diffusion, image_size=16), r"image_size \(16, not 8\)"),
        (tiny(guide), "should be a run of diffusion"),
        (tiny("moved"), "does not exist"),
        (tiny(diffusion, data="flat"), "needs labelled images"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.launch(recipe)
    for options, cause in [({"guide_scale": 2}, "needs a guide"), ({"guide": guide, "guidance": 2}, "guide_scale")]:
        with pytest.raises(InputError, match=cause):
            dl.load(diffusion).sample(2, **options)


@pytest.mark.slow
def test_the_whole_pipeline_on_digits_draws_what_an_independent_classifier_agrees_with(tmp_path):
    for command in [
        "train autoencoder --data digits --width 16 --steps 400 --out autoencoder",
        "train diffusion --data digits --autoencoder autoencoder --steps 600 --out diffusion",
        "train guide --diffusion diffusion --steps 500 --out guide",
        "sample diffusion --guide guide --n 300 --out samples",
        "select samples --classifier guide --per-class 10 --out kept",
        "train classify --data digits --extra-data kept --epochs 2 --out classifier",
    ]:
        assert (done := cli(*command.split())).returncode == 0, done.stderr
    manifest = json.loads((tmp_path / "classifier/manifest.json").read_text())
    assert [len(manifest[split]["ids"]) for split in ("train", "val", "extra")] == [1295, 143, 100]

    judge, trained = SVC().fit(*load_digits(return_X_y=True)), dl.load("diffusion")
    for sampler in ("dpmpp-2m", "heun", "ddim", "ddpm"):
        samples = trained.sample(200, guide="guide", sampler=sampler, sampling_steps=25)
        agreement = judge.score(samples.flatten(1).numpy() * (16 / 255), np.array(samples.labels, int))
        print(f"{sampler}: {agreement:.3f}")
        assert agreement >= 0.8


def test_a_guide_of_the_denoiser_s_shape_starts_from_its_weights():
    diffusion = diffusion_run(conditional=True, ema=0)
    start, theirs = weights(dl.fit(dl.Guide(diffusion=diffusion, eval_only=True))), weights(diffusion)
    shared = [key for key in start if not key.startswith(("pool.", "head."))]
    assert len(shared) > 20 and all(torch.equal(start[key], theirs[key]) for key in shared)
    assert not dl.Guide(diffusion=diffusion, width=16).plan().recipe.pretrained
    with pytest.raises(InputError, match="a guide of the same shape"):
        dl.Guide(diffusion=diffusion, width=16, pretrained=True).plan()
