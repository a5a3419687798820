import math

import pytest
import torch
from helpers import cli, everything, same_weights, stopped_at
from torch import nn

import dltoolkit as dl
from dltoolkit.data import read_image
from dltoolkit.data.preprocessing import as_pixels
from dltoolkit.generative.drawing import image_seeds, levels_for
from dltoolkit.models.neurons import LIF, SpikeConv, SpikeLinear
from dltoolkit.utils.rng import normal


def tiny(**options):
    usual = {"width": 8, "batch_size": 16, "sampling_steps": 3, "preview_samples": 0, "steps": 6, "max_val_steps": 1}
    return dl.SpikingDiffusion(data="digits", **usual | options)


def task_and_batch(device="cpu", **options):
    torch.manual_seed(0)
    plan = tiny(**options).plan()
    task = plan.recipe.build_task(plan, fresh=True)
    for tap in task.model.unet.taps:
        nn.init.normal_(tap.weight, std=0.2)
    return task.to(device), next(plan.recipe.build_batches(plan, "train", training=True).epoch(device=device))


@pytest.fixture(scope="module")
def spiking_run(tmp_path_factory):
    return dl.fit(tiny(steps=30, conditional=True, preview_samples=8), out=tmp_path_factory.mktemp("spiking") / "run")


@pytest.mark.parametrize("precision", [None, torch.bfloat16])
def test_every_neuron_fires_zeros_and_ones_and_layers_counted_as_fed_spikes_are(precision):
    (task, batch), seen = task_and_batch(multipliers=[1, 2, 2], blocks=2, image_size=10, conditional=True), {}
    for name, layer in task.named_modules():
        if isinstance(layer, LIF):
            layer.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: output}))
        elif isinstance(layer, SpikeConv | SpikeLinear):
            layer.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: inputs[0]}))
    with torch.autocast("cpu", precision, enabled=bool(precision)):
        losses = task(batch).losses
    losses.mean().backward()
    assert len(seen) > 60 and all(values.unique().tolist() == [0, 1] for values in seen.values())
    assert all(parameter.grad.any() for parameter in task.parameters())


def factors(alpha_bars, objective):
    """a, b, p and q of each step."""
    now, after = alpha_bars, torch.cat([alpha_bars.new_ones(1), alpha_bars[:-1]])
    a, b = {
        "v": (-(1 - now).sqrt(), now.sqrt()),
        "noise": (-(1 / now - 1).sqrt(), 1 / now.sqrt()),
        "x0": (torch.ones_like(now), torch.zeros_like(now)),
    }[objective]
    q = ((1 - after) / (1 - now)).sqrt()
    return a, b, after.sqrt() - now.sqrt() * q, q


@pytest.mark.parametrize("objective", ["v", "noise", "x0"])
def test_the_three_losses_follow_their_formulas(objective):
    options = {"losses": "spike,reconstruction", "spike_weight": 2, "reconstruction_weight": 3, "loss_weighting": "snr"}
    (task, batch), seen = task_and_batch(objective=objective, schedule="linear", **options), []
    task.model.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs[:2], output]))
    result, (currents, time, output) = task(batch), seen
    bar = task.schedule.alpha_bars[time.long()].view(-1, 1, 1, 1)
    noise = (currents[0] - bar.sqrt() * batch[0]) / (1 - bar).sqrt()
    target, weight = {
        "v": (bar.sqrt() * noise - (1 - bar).sqrt() * batch[0], bar),
        "noise": (noise, 1),
        "x0": (batch[0], bar / (1 - bar)),
    }[objective]
    a, _, p, _ = factors(task.schedule.alpha_bars, objective)
    share = ((a * p).abs() / (a * p).abs().max())[time.long()]
    expected = {
        "image_loss": (weight * (output.mean(0) - target) ** 2).mean((1, 2, 3)),
        "spike_loss": (weight * (output - target) ** 2).mean((0, 2, 3, 4)),
        "reconstruction_loss": share * output.var(0, correction=0).mean((1, 2, 3)),
    }
    torch.testing.assert_close(result.outputs, expected, rtol=1e-3, atol=1e-7, check_dtype=False)
    assert torch.allclose(
        result.losses.double(), 2 * expected["spike_loss"] + 3 * expected["reconstruction_loss"], 1e-3
    )


class Smooth(nn.Module):
    """Differs from step to step, and has no threshold that rounding could tip."""

    def forward(self, currents, time, labels):
        return (currents.cumsum(0) * (1 + time.view(-1, 1, 1, 1) / 20)).tanh()


@pytest.mark.parametrize("objective", ["v", "noise", "x0"])
def test_sampling_is_the_published_recursion_on_currents(objective):
    task, _ = task_and_batch(objective=objective, schedule="linear", timesteps=20, beta_end=0.2, sampling_steps=20)
    task.model.unet = Smooth()
    a, b, p, q = factors(task.schedule.alpha_bars, objective)
    state = normal(image_seeds(5, torch.arange(3)), (1, 8, 8), "start").double().expand(4, 3, 1, 8, 8)
    for t in reversed(range(20)):
        state = a[t] * p[t] * Smooth()(state, torch.full((3,), t), None) + (b[t] * p[t] + q[t]) * state
    drawn = task.generate(5, torch.arange(3), None, task.sampling)[:, -1]
    assert (drawn.int() - as_pixels(state.mean(0))).abs().max() <= 1 and drawn.float().std() > 20


def test_a_training_step_and_an_evaluation_need_no_host_sync():
    task, batch = task_and_batch("meta", conditional=True)
    assert task(batch).losses.is_meta and task.eval()(batch).outputs["additions"].shape == (16,)


def test_the_losses_and_the_work_are_logged(spiking_run):
    last = spiking_run.history().iloc[-1]
    for split in ("train", "val"):
        assert last[f"{split}/loss"] == pytest.approx(
            last[f"{split}/image_loss"] + last[f"{split}/reconstruction_loss"]
        )
        assert last[f"{split}/spike_loss"] > last[f"{split}/image_loss"]
    assert 0.01 < last["val/firing_rate"] < 0.6 and list(spiking_run.path.glob("samples/*.png"))
    cost = dl.load(spiking_run).cost(4, sampling_steps=5, guidance=1)
    assert cost.loc["(total)", "multiply_adds"] == 5 * last["val/multiply_adds"]
    assert cost.loc["stem", "multiply_adds"] == 5 * 4 * 64 * 9 * 8
    assert cost.loc["(total)", "additions"] == pytest.approx(5 * last["val/additions"], rel=0.3)


@pytest.mark.slow
def test_sampling_is_shared_with_diffusion(spiking_run, tmp_path):
    trained = dl.load(spiking_run, device="cpu")
    where = "--nproc", 2, "--batch-size", 1, "--device", "cpu"
    done = cli("sample", spiking_run.path, "--n", 5, "--out", "drawn", "--seed", 2, *where)
    assert done.returncode == 0, done.stderr
    written = torch.stack([read_image(file)[:1] for file in sorted(tmp_path.glob("drawn/*"))])
    assert (written.int() - trained.sample(5, seed=2, batch_size=1)).abs().max() <= 1
    for sampler in ("ddpm", "heun", "dpmpp-2m"):
        assert trained.sample(2, sampler=sampler, label=3, guidance=2, trajectory=True).trajectory.shape == (
            2,
            4,
            1,
            8,
            8,
        )
    assert trained.decode(torch.zeros(2, 4, 1, 8, 8)).shape == (2, 1, 8, 8)
    for wrong, cause in [({"clip": True}, "currents"), ({"guide": "run"}, "cannot steer")]:
        with pytest.raises(dl.InputError, match=cause):
            trained.sample(1, **wrong)


def test_an_autoencoder_s_code_scores_the_run_and_a_resume_is_exact(monkeypatch):
    judge = dl.fit(dl.Autoencoder(data="digits", width=8, steps=2, max_val_steps=1), out="judge")
    recipe = tiny(extractor=judge, score_samples=8, final_score_samples=8, eval_every=2, micro_batch_size=8)
    whole = dl.fit(recipe, out="whole", devices="cpu")
    scores = whole.history().dropna().set_index("step")["val/frechet_distance"]
    assert dl.load(whole).step == scores.idxmin() and whole.final_scores["extractor"].startswith("autoencoder")
    stopped_at(3, recipe, "broken", monkeypatch)
    assert same_weights(everything(dl.fit(recipe, out="broken", if_exists="resume", devices="cpu")), everything(whole))
    first, second = torch.randint(256, (2, 200, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
    codes = [dl.load(judge).encode(each).flatten(1).double().cpu() for each in (first, second // 2)]
    expected = dl.metrics.frechet_distance(*(part for each in codes for part in (each.mean(0), each.T.cov())))
    assert dl.fid(first, second // 2, extractor=judge)["frechet_distance"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_an_encoder_and_a_decoder_of_your_own_train_at_their_own_rates():
    class Gains(nn.Module):
        def __init__(self, spike_steps, decodes=False):
            super().__init__()
            self.gains, self.decodes = nn.Parameter(torch.ones(spike_steps, 1, 1, 1, 1)), decodes

        def forward(self, x):
            return (self.gains * x).mean(0) if self.decodes else self.gains * x

    rates = {"encoder": 1e-2, "decoder": 1e-5}
    recipe = tiny(encoder=Gains, decoder=Gains, decoder_args={"decodes": True}, model_lrs=rates, spike_steps=2, ema=0)
    trained = dl.load(dl.launch(recipe, nproc=2, devices="cpu", out="run"))
    moved = {name: (getattr(trained.model, name).gains - 1).abs().max() for name in rates}
    assert all(rate / 2 < moved[name] < 10 * rate for name, rate in rates.items())
    assert trained.sample(2).shape == (2, 1, 8, 8)


def test_the_presets_have_the_published_settings():
    for steps in (4, 8):
        options = dl.SpikingDiffusion(data="digits", preset=f"fsddim-{steps}").plan().recipe
        assert (options.spike_steps, options.width, options.multipliers, options.blocks) == (
            steps,
            128,
            [1, 2, 3, 4],
            2,
        )
        assert (options.optimizer, options.lr, options.batch_size, options.epochs) == ("adam", 5e-4, 256, 1500)
    task, _ = task_and_batch(preset="fsddim-4", multipliers=[1], sampling_steps=None)
    assert torch.allclose(levels_for(task.sampling, task.schedule)[:-1], task.schedule.sigmas.flip(0))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"objective": "noise"}, "Prefer objective='v'"),
        ({"objective": "x0"}, "Prefer objective='v'"),
        ({"spike_weight": 2}, "no effect without spike among losses"),
    ],
)
def test_poor_choices_are_warned_of(options, warning):
    with pytest.warns(UserWarning, match=warning):
        tiny(**options).plan()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"losses": []}, "losses"),
        ({"spike_decay": math.pi}, "spike_decay"),
        ({"encoder": nn.Identity}, r"encoder should turn .* into \[4, 2, 1, 8, 8\]"),
        ({"decoder": nn.Identity}, "decoder should turn"),
        ({"encoder_args": {"gain": 2}}, "encoder is not set"),
        ({"clip": True}, "currents"),
        ({"monitor": "accuracy"}, "not measured"),
    ],
)
def test_mistakes_are_refused_at_launch(options, cause):
    with pytest.raises(dl.InputError, match=cause):
        tiny(**options).plan()


def test_a_conditional_model_is_guided_unless_it_is_a_preset_or_cannot_be():
    recipe = dl.SpikingDiffusion(data="digits", conditional=True)
    changes = [{}, {"guidance": 1}, {"conditional": False}, {"label_dropout": 0}, {"preset": "fsddim-4"}]
    assert [recipe.replace(**each).plan().recipe.guidance for each in changes] == [1.5, 1, 1, 1, 1]
