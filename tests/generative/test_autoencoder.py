"""The autoencoder, ours or diffusers', and diffusion on its latents."""

import json
import shutil

import pytest
import timm
import torch
from helpers import TINY_UNET, everything, make_images, same_weights, stopped_at, unavailable
from torch.distributions import Normal, kl_divergence

import dltoolkit as dl
from dltoolkit.errors import InputError
from dltoolkit.generative.latents import Latents, Posteriors


def tiny(**options):
    return dl.Autoencoder(**{"data": "digits", "width": 8, "batch_size": 16, "steps": 6} | options)


def latent(autoencoder, **options):
    return dl.Diffusion(**{"data": "digits", "steps": 6, "autoencoder": autoencoder} | TINY_UNET | options)


def batches(recipe, training=True):
    plan = recipe.plan()
    return plan.recipe.build_batches(plan, "train", training)


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    return dl.fit(tiny(steps=60, ema=0.9), out=tmp_path_factory.mktemp("autoencoder") / "run", devices="cpu")


def test_the_loss_is_l1_and_the_kl_divergence_for_each_pixel():
    plan = tiny(kl_weight=0.5).plan()
    task, batch = plan.recipe.build_task(plan, fresh=True), next(batches(plan.recipe).epoch())
    result, (mean, log_variance) = task(batch), task.model.encode(batch[0])
    divergence = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum((1, 2, 3))
    torch.testing.assert_close(result.losses, result.outputs["l1"] + 0.5 * divergence / 64)


def test_the_stored_scale_gives_latents_a_deviation_of_one(autoencoder):
    states = torch.cat([batch[0] for batch in batches(latent(autoencoder)).epoch()])
    assert states.shape == (1295, 4, 4, 4) and states.std() == pytest.approx(1, abs=0.02)
    trained = dl.load(autoencoder)
    assert abs(trained.latent_scale - 1) > 0.05 and len(list(autoencoder.path.glob("samples/reconstructions*"))) == 2
    images = next(batches(tiny()).epoch())[0]
    assert (trained.decode(trained.encode(images)) / 127.5 - 1 - images).abs().mean() < 0.25


@pytest.mark.slow
def test_with_a_discriminator_it_resumes_exactly_and_its_best_is_after_the_start(monkeypatch):
    recipe = tiny(steps=40, discriminator=True, discriminator_start=10, eval_every=5, log_every=1, micro_batch_size=6)
    whole, broken = dl.fit(recipe, out="whole", devices="cpu"), stopped_at(12, recipe, "broken", monkeypatch)
    assert broken.status == "stopped" and same_weights(
        everything(whole), everything(broken.resume(devices="cpu").wait())
    )
    history = whole.history().set_index("step")
    assert history["train/discriminator_loss"].first_valid_index() == 11
    assert history["val/loss_with_discriminator"].first_valid_index() == 15 <= dl.load(whole).step


@pytest.mark.slow
def test_two_processes_train_the_same_autoencoder_and_the_same_latent_model(autoencoder):
    shared = {"steps": 10, "batch_size": 13, "optimizer": "sgd", "flip": True}
    for recipe in (tiny(discriminator=True, **shared), latent(autoencoder, **shared)):
        two = dl.launch(recipe, nproc=2, devices="cpu").wait()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DLTOOLKIT_CACHE", "another-cache")
            torch.testing.assert_close(everything(two), everything(dl.fit(recipe, devices="cpu")), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_perceptual_term_is_minimised_and_its_network_is_not_saved():
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except Exception as error:
        unavailable(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    run = dl.fit(tiny(steps=30, eval_every=10, perceptual="resnet18", perceptual_weight=2))
    scores = run.history().dropna(subset="val/loss")
    assert scores["val/perceptual"].is_monotonic_decreasing
    assert scores["val/loss"].tolist() == pytest.approx((scores["val/l1"] + 2 * scores["val/perceptual"]), abs=1e-3)
    assert everything(run).keys() == everything(dl.fit(tiny())).keys()


def test_images_are_encoded_once_and_give_the_states_of_encoding_at_each_step(autoencoder, tmp_path, monkeypatch):
    monkeypatch.setenv("DLTOOLKIT_CACHE", str(tmp_path / "cache"))
    encoded, encode = [], Latents.posteriors
    monkeypatch.setattr(Latents, "posteriors", lambda self, images: encoded.append(len(images)) or encode(self, images))

    def states(**options):
        encoded.clear()
        made = batches(latent(autoencoder, data="photos", flip=True, **options))
        return torch.cat([batch[0] for epoch in range(3) for batch in made.epoch(epoch)]), sum(encoded)

    make_images(tmp_path, {"photos": 20})
    first, count = states()
    assert count == 2 * 18 and len(first.unique(dim=0)) == 3 * 18
    again, count = states()
    assert count == 0 and torch.equal(first, again)
    assert states(resize="patch")[1] == 3 * 18
    with monkeypatch.context() as patch:
        patch.setattr(Posteriors, "has_room", lambda self: False)
        torch.testing.assert_close(states(), (first, 3 * 18), atol=1e-4, rtol=0)
    make_images(tmp_path, {"photos": 20}, seed=1)
    assert states()[1] == 2 * 18


@pytest.mark.slow
def test_a_latent_model_outlives_its_autoencoder_s_run(autoencoder, monkeypatch):
    shutil.copytree(autoencoder.path, "earlier")
    recipe = latent("earlier", steps=40, log_every=1, preview_samples=8)
    whole, broken = dl.fit(recipe, out="whole", devices="cpu"), stopped_at(3, recipe, "broken", monkeypatch)
    samples = dl.load(whole).sample(4, trajectory=True)
    assert samples.trajectory.shape == (4, 4, 1, 8, 8)

    dl.Run("earlier").resume(steps=120, devices="cpu").wait()
    with pytest.raises(InputError, match="its autoencoder has changed since"):
        dl.fit(recipe, out="whole")
    again = dl.Recipe.from_file("whole/config.json")
    assert again.plan().facts["input_digests"] == whole.config["input_digests"]
    assert dl.fit(again, out="whole") == dl.fit(recipe.replace(autoencoder=autoencoder), out="whole") == whole
    for builds_on_it in (again, recipe.replace(autoencoder=None, init_from="whole")):
        with pytest.raises(InputError, match="would delete this run's"):
            dl.fit(builds_on_it, out="whole", if_exists="overwrite")
    shutil.rmtree("earlier")
    with pytest.raises(InputError, match="earlier, which does not exist"):
        dl.fit(recipe)
    assert same_weights(everything(whole), everything(broken.resume(devices="cpu").wait()))
    shutil.move("whole", "moved")
    assert torch.equal(dl.load("moved").sample(4), samples)
    assert dl.check(latent(None, init_from="moved"))["train/loss"] > 0

    shutil.rmtree("moved/inputs")
    with pytest.raises(InputError, match="lost its copy of autoencoder"):
        dl.load("moved")


@pytest.mark.parametrize("place", ["model", "model/vae"])
def test_a_diffusers_autoencoder_takes_its_place(place, tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    theirs = AutoencoderKL(**blocks, block_out_channels=[8, 8], norm_num_groups=4, scaling_factor=2.0, shift_factor=0.3)
    theirs.save_pretrained(place)
    make_images(tmp_path, {"photos": 12}, size=(9, 9))
    run = dl.fit(latent("model", data="photos"))
    shutil.rmtree("model")

    trained, images = dl.load(run), torch.rand(2, 3, 8, 8)
    states = 2 * (theirs.encode(images).latent_dist.mean - 0.3)
    torch.testing.assert_close(trained._states(images), states, atol=1e-5, rtol=0)
    expected = 127.5 * (theirs.decode(states / 2 + 0.3).sample.clamp(-1, 1) + 1)
    assert (trained.decode(states) - expected).abs().max() < 0.51 and trained.sample(2).shape == (2, 3, 8, 8)


@pytest.mark.slow
def test_stable_diffusion_s_autoencoder_encodes_and_decodes_as_in_diffusers(tmp_path):
    from diffusers import AutoencoderKL
    from sklearn.datasets import load_sample_images

    name = "stabilityai/sd-vae-ft-mse"
    try:
        theirs = AutoencoderKL.from_pretrained(name).requires_grad_(False)
    except OSError as error:
        unavailable(f"needs {name} from the model hub: {error}")
    trained = dl.load(dl.fit(latent(name, data=make_images(tmp_path / "photos", {"a": 12}, size=(32, 32)))))
    photos = torch.stack(
        [torch.tensor(each[200:232, 300:332]).permute(2, 0, 1) for each in load_sample_images().images]
    )
    states = 0.18215 * theirs.encode(photos / 127.5 - 1).latent_dist.mean
    torch.testing.assert_close(trained._states(photos / 127.5 - 1), states, atol=1e-4, rtol=0)
    expected = 127.5 * (theirs.decode(states / 0.18215).sample.clamp(-1, 1) + 1)
    assert (trained.decode(states) - expected).abs().max() < 0.52 and trained.sample(2).shape == (2, 3, 32, 32)


def test_presets_have_the_published_settings(autoencoder, tmp_path):
    make_images(tmp_path, {"tiles": 12})
    first = dl.Autoencoder(data="tiles", preset="histodiffusion", perceptual="none").plan()
    assert "Each image becomes 3 × 64 × 64 latents." in first.notes
    assert (first.recipe.width, first.recipe.kl_weight, first.recipe.discriminator) == (128, 1e-6, True)
    second = dict(latent(autoencoder, preset="histodiffusion").plan().recipe)
    published = {"schedule": "scaled_linear", "beta_start": 0.0015, "beta_end": 0.0155, "loss": "l1", "ema": 0.9999}
    assert second.items() >= (published | {"objective": "noise", "sampler": "ddim", "eta": 1}).items()
    assert latent(autoencoder, preset="histodiffusion", sampler="heun", loss="l2").plan().recipe.loss == "l2"


def test_a_form_keeps_options_that_a_preset_would_change(autoencoder):
    recipe = latent(autoencoder, preset="histodiffusion", loss="l2", sampler="ddim", eta=0)
    form = dl.LaunchPanel(recipe)
    try:
        assert form.recipe.plan().recipe == recipe.plan().recipe
        form.preview()
    finally:
        form.close()


def test_runs_with_other_losses_are_compared_with_a_warning():
    with pytest.warns(UserWarning, match="perceptual_weight has no effect"):
        tiny(perceptual_weight=3).plan()
    runs = [dl.fit(tiny(steps=1, kl_weight=weight, monitor="l1")) for weight in (0, 1)]
    assert "differ in kl_weight" in dl.compare(*runs).warnings[0]


@pytest.mark.parametrize("header", ["path", "path,label"])
def test_a_table_needs_no_labels(header, tmp_path):
    make_images(tmp_path, {"images": 10})
    rows = [f"images/{number}.png" + (",a" if number < 3 else ",") * ("," in header) for number in range(10)]
    (tmp_path / "table.csv").write_text("\n".join([header, *rows]))
    assert dl.inspect_data(tiny(data="table.csv")).counts.sum().tolist() == [9, 1]


def test_what_does_not_fit_an_autoencoder_is_named(autoencoder, digits_run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    for recipe, cause in [
        (latent(autoencoder, image_size=9), "multiple of 2"),
        (latent(autoencoder, channels=3), "the autoencoder takes 1"),
        (latent(autoencoder, clip=True), "clip is for pixels"),
        (latent(digits_run), "should be a run of autoencoder"),
        (latent("runs/mistyped"), "does not exist"),
        (latent("empty"), "no run and no diffusers model"),
        (latent("unet"), "not an AutoencoderKL"),
        (latent(autoencoder.path / "checkpoints/best.pt"), "Give the folder of a run"),
        (tiny(multipliers=[1, 2, 2], image_size=10), "multiple of 4"),
        (tiny(discriminator=True, discriminator_start=6), "before the run's end"),
        (tiny(monitor="accuracy"), "is not measured"),
        (tiny(perceptual="convnet"), "needs a pretrained model"),
    ]:
        with pytest.raises(InputError, match=cause):
            dl.launch(recipe)
    assert not (tmp_path / "runs").exists()
