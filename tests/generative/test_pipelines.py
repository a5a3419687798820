"""Starting from a diffusers pipeline, and exporting back to one."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, make_images, same_weights, unavailable

import dltoolkit as dl
from dltoolkit.diffusion import ddim

SHORT = {"batch_size": 4, "preview_samples": 0, "sampling_steps": 3}


def pipeline(scheduler=None, **changes):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[8, 8], norm_num_groups=4, layers_per_block=1, **blocks, **changes)
    DDPMPipeline(unet, DDPMScheduler(**scheduler or {})).save_pretrained("pipeline")


def assert_draws_as(trained, place):
    from diffusers import DDIMScheduler, DDPMPipeline

    theirs = DDPMPipeline.from_pretrained(place)
    scheduler = DDIMScheduler.from_config(theirs.scheduler.config, clip_sample=False)
    scheduler.set_timesteps(4)
    side = theirs.unet.config.sample_size
    expected = noise = torch.randn(2, 3, side, side)
    with torch.no_grad():
        for step in scheduler.timesteps:
            expected = scheduler.step(theirs.unet(expected, step).sample, step, expected).prev_sample
    levels = [*trained.schedule.sigmas[scheduler.timesteps].tolist(), 0]
    ours = ddim(trained.denoiser(), noise * (1 + levels[0] ** 2) ** 0.5, levels)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "scheduler", [{"beta_end": 0.012}, {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}]
)
def test_a_pipeline_is_sampled_fine_tuned_and_handed_back(scheduler):
    pipeline(scheduler)
    recipe = dl.Diffusion(data=make_images(Path("d"), {"a": 10}), init_from="pipeline", **SHORT)
    untouched = dl.load(dl.fit(recipe.replace(eval_only=True)))
    assert_draws_as(untouched, "pipeline")
    run = dl.fit(recipe.replace(steps=3, lr=1e-2), out="tuned")
    assert dl.fit(recipe.replace(steps=3, lr=1e-2), out="tuned").config["id"] == run.config["id"]
    assert run.config["options"]["init_from"] == str(Path("pipeline").resolve())
    with pytest.raises(dl.InputError, match="multiple of 2"):
        recipe.replace(image_size=9).plan()
    shutil.rmtree("pipeline")

    tuned = dl.load(dl.fit(recipe.replace(init_from=run, steps=1)))
    assert tuned.sample(2).shape == (2, 3, 8, 8) and not same_weights(
        tuned.model.state_dict(), untouched.model.state_dict()
    )
    assert cli("export", tuned.run.path, "--out", "back").returncode == 0
    assert_draws_as(tuned, "back")
    with pytest.raises(dl.InputError, match="not empty"):
        tuned.export("d")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out_channels": 6}, "predicts a variance"),
        ({"num_class_embeds": 3}, "takes classes"),
        ({"scheduler": {"rescale_betas_zero_snr": True}}, "schedule of its own"),
    ],
)
def test_a_pipeline_that_we_cannot_repeat_is_refused(changes, message):
    pipeline(**changes)
    with pytest.raises(dl.InputError, match=message):
        dl.fit(dl.Diffusion(data="digits", init_from="pipeline"))


@pytest.mark.slow
def test_a_published_pipeline_draws_as_in_diffusers():
    name = "google/ddpm-cifar10-32"
    try:
        run = dl.fit(dl.Diffusion(data=make_images(Path("d"), {"a": 4}), init_from=name, eval_only=True, **SHORT))
    except dl.InputError as error:
        unavailable(f"needs {name} from the model hub: {error}")
    assert run.config["options"]["init_from"] == name
    assert_draws_as(dl.load(run), name)
