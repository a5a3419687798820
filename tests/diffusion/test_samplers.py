"""Schedules and samplers, against closed forms and diffusers."""

import math

import numpy as np
import pytest
import torch
from helpers import unavailable

from dltoolkit.diffusion import (
    NoiseSchedule,
    as_denoiser,
    classifier_free_guided,
    ddim,
    ddpm,
    dpmpp_2m,
    heun,
    noise_levels,
    noise_schedule,
)
from dltoolkit.diffusion.noising import Noiser, loss_weights
from dltoolkit.errors import InputError
from dltoolkit.utils.rng import normal

MEAN, SPREAD = 0.3, 0.5
SPACINGS = ["uniform", "quadratic", "log-snr", "karras"]


def gaussian(x, sigma):
    """The exact denoiser of N(MEAN, SPREAD²)."""
    return MEAN + (x - MEAN) * SPREAD**2 / (SPREAD**2 + sigma**2)


def seeded_noise():
    generator = torch.Generator().manual_seed(0)
    return lambda like: torch.randn(like.shape, dtype=like.dtype, generator=generator)


def test_schedules_have_their_published_values():
    assert noise_schedule("cosine").alpha_bars[499] == pytest.approx(0.493844, abs=5e-7)
    for name in ("scaled_linear", "quad"):
        alpha_bars = noise_schedule(name, 1000, 0.0015, 0.0155).alpha_bars
        assert alpha_bars[[499, 999]].tolist() == pytest.approx([0.151077, 6.68665e-4], rel=5e-6)


def test_the_other_schedules_follow_their_definitions():
    def betas(name):
        return noise_schedule(name, 100, 0.01, 0.05).betas.numpy()

    assert betas("linear") == pytest.approx(np.linspace(0.01, 0.05, 100))
    assert betas("const") == pytest.approx(0.05)
    assert betas("warmup10") == pytest.approx([*np.linspace(0.01, 0.05, 10), *[0.05] * 90])
    assert betas("warmup50") == pytest.approx([*np.linspace(0.01, 0.05, 50), *[0.05] * 50])
    assert betas("jsd") == pytest.approx([*1 / np.arange(100, 1, -1), 0.999])
    high, low, at = (1 / (1 + np.exp(-value)) for value in (3, -3, 6 * np.arange(1, 100) / 100 - 3))
    assert np.cumprod(1 - betas("sigmoid"))[:-1] == pytest.approx((high - at) / (high - low))


@pytest.mark.parametrize("spacing", SPACINGS)
def test_levels_are_even_in_the_measure_that_they_name(spacing):
    schedule = noise_schedule("cosine")
    *levels, last = noise_levels(schedule, 12, spacing, sigma_max=80).tolist()
    measure = {
        "uniform": schedule.step_at,
        "quadratic": lambda sigma: schedule.step_at(sigma) ** 0.5,
        "log-snr": math.log,
        "karras": lambda sigma: sigma ** (1 / 7),
    }[spacing]
    gaps = np.diff([measure(sigma) for sigma in levels])
    assert gaps == pytest.approx(gaps.mean(), rel=1e-4)
    assert (len(levels), levels[0], levels[-1], last) == pytest.approx((12, 80, schedule.sigmas[0].item(), 0))


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("sampler", [ddpm, ddim, "ddim with eta", heun, dpmpp_2m])
def test_each_sampler_recovers_a_gaussian(sampler, spacing):
    levels, noise = noise_levels(noise_schedule("linear"), 500, spacing), seeded_noise()
    extra = {ddpm: {"noise": noise}, "ddim with eta": {"noise": noise, "eta": 0.5}}.get(sampler, {})
    start = noise(torch.empty(20_000)) * (1 + levels[0].item() ** 2) ** 0.5
    end = (sampler if callable(sampler) else ddim)(gaussian, start, levels, **extra)
    assert (end.mean().item(), end.std().item()) == pytest.approx((MEAN, SPREAD), abs=0.015)


@pytest.mark.parametrize(("sampler", "order"), [(ddim, 1), (heun, 2), (dpmpp_2m, 2)])
def test_deterministic_samplers_show_their_order(sampler, order):
    start = torch.tensor([-25.0, 10.0], dtype=torch.float64)
    exact = MEAN + (start - MEAN) * math.sqrt((SPREAD**2 + 0.05**2) / (SPREAD**2 + 20**2))
    coarse, fine = (
        (sampler(gaussian, start, np.geomspace(20, 0.05, steps + 1)) - exact).abs().max() for steps in (200, 400)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_a_ddpm_step_draws_from_the_posterior():
    schedule, t = noise_schedule("linear"), 400
    beta, bar, before = (float(value) for value in (schedule.betas[t], *schedule.alpha_bars[[t, t - 1]]))
    x_t, clean, noise = torch.tensor([[0.7, -1.2], [0.1, 0.5], [1.5, -0.3]], dtype=torch.float64)
    mean = (beta * before**0.5 * clean + (1 - before) * (1 - beta) ** 0.5 * x_t) / (1 - bar)
    stepped = ddpm(lambda x, sigma: clean, x_t / bar**0.5, schedule.sigmas[[t, t - 1]], noise=lambda like: noise)
    assert torch.allclose(stepped * before**0.5, mean + (beta * (1 - before) / (1 - bar)) ** 0.5 * noise)


@pytest.mark.parametrize("objective", ["noise", "x0", "v"])
@pytest.mark.parametrize("conditioning", ["step", "level"])
def test_a_network_that_gives_its_training_target_denoises_exactly(objective, conditioning):
    schedule, clean = noise_schedule("cosine"), torch.linspace(-1, 1, 12).view(1, 3, 2, 2)
    noised = Noiser(schedule, conditioning)(clean, torch.tensor([5]))

    def network(x_t, time):
        assert torch.allclose(x_t, noised.state, atol=1e-5) and torch.allclose(time, noised.time, rtol=1e-4)
        return noised.target(objective)

    denoiser = as_denoiser(network, schedule, objective, conditioning)
    assert torch.allclose(denoiser(noised.state / noised.signal, noised.snr.item() ** -0.5), clean, atol=1e-4)


def test_each_image_draws_its_own_level_between_two_steps():
    noised = Noiser(schedule := noise_schedule("cosine", 4), "level")(torch.zeros(8000, 1), torch.arange(8000))
    edges = np.array([*schedule.alpha_bars.sqrt().flip(0), 1])
    halves = np.sort([*edges, *(edges[1:] + edges[:-1]) / 2])
    assert np.histogram(noised.time, halves)[0] == pytest.approx(1000, abs=120)


def test_seeded_noise_is_normal_and_independent():
    from scipy import stats

    noise = normal(torch.arange(2000), [51], "test")
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.T.corrcoef() - torch.eye(51)).abs().max() < 0.1


def test_min_snr_weights():
    snr = torch.tensor([0.5, 20.0])
    expected = {"noise": [1, 0.25], "x0": [0.5, 5], "v": [0.5 / 1.5, 5 / 21]}
    for objective, weights in expected.items():
        assert loss_weights("min-snr", snr, objective, cap=5).tolist() == pytest.approx(weights)


def test_guidance_extrapolates_from_the_unconditional_estimate():
    conditional, unconditional = (lambda x, sigma: x + 3), (lambda x, sigma: x + 1)
    assert [
        classifier_free_guided(conditional, unconditional, scale)(torch.zeros(()), 1.0) for scale in (0, 1, 2.5)
    ] == [1, 3, 6]


@pytest.mark.parametrize("levels", [[], [1.0], [1.0, 2.0], [1.0, -1.0], [math.nan, 0.0], [1.0, 1.0, 0.0]])
def test_levels_that_do_not_fall_are_refused(levels):
    with pytest.raises(InputError, match="each lower than the one before"):
        heun(gaussian, torch.zeros(1), levels)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ddim, dpmpp_2m])
def test_samplers_match_diffusers_on_a_published_model(sampler):
    import diffusers

    name, steps = "google/ddpm-cifar10-32", list(range(900, -1, -100))
    try:
        network, config = diffusers.UNet2DModel.from_pretrained(name), diffusers.DDPMScheduler.load_config(name)
    except OSError as error:
        unavailable(f"needs {name} from the model hub: {error}")
    if sampler is ddim:
        theirs = diffusers.DDIMScheduler.from_config(config, clip_sample=False, set_alpha_to_one=True)
        theirs.set_timesteps(10)
    else:
        theirs = diffusers.DPMSolverMultistepScheduler.from_config(config, final_sigmas_type="zero")
        theirs.set_timesteps(timesteps=steps)
    assert theirs.timesteps.tolist() == steps
    expected = noise = seeded_noise()(torch.empty(2, 3, 32, 32))
    with torch.no_grad():
        for step in theirs.timesteps:
            expected = theirs.step(network(expected, step).sample, step, expected).prev_sample

    schedule = NoiseSchedule(theirs.betas)
    levels = [*schedule.sigmas[steps].tolist(), 0]
    ours = sampler(as_denoiser(network, schedule), noise * (1 + levels[0] ** 2) ** 0.5, levels)
    print(f"largest difference: {(ours - expected).abs().max():.2g}")
    assert (ours - expected).abs().max() < 1e-3 < expected.std()
