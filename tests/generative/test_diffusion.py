"""Training the diffusion recipe."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY_UNET, cli, everything, make_images, same_weights, stopped_at, wait_until, weights
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn

import dltoolkit as dl
from dltoolkit.errors import InputError
from dltoolkit.runs.status import read_status


def tiny(**options):
    return dl.Diffusion(**{"data": "digits", "steps": 6} | TINY_UNET | options)


@pytest.mark.slow
def test_600_default_steps_draw_the_digit_that_is_asked_for(tmp_path):
    done = cli("train", "diffusion", "--data", "digits", "--conditional", "--steps", 600, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert cli("sample", "run", "--n", 1000, "--out", "samples").returncode == 0
    files, real = sorted(tmp_path.glob("samples/*")), load_digits()
    drawn = np.array([np.asarray(Image.open(file)).flatten() for file in files]) * (16 / 255)
    meant = np.array([int(file.stem[-1]) for file in files])
    agreement = SVC().fit(real.data, real.target).score(drawn, meant)
    spreads = [(drawn[meant == k].var(0).sum() / real.data[real.target == k].var(0).sum()) ** 0.5 for k in range(10)]
    print(f"agreement {agreement:.3f}, spread {min(spreads):.2f} to {max(spreads):.2f}")
    assert agreement >= 0.9 and min(spreads) >= 0.6


def test_a_stopped_run_resumes_exactly(digits_run, monkeypatch):
    scoring = {"score_samples": 8, "final_score_samples": 8, "extractor": digits_run, "eval_every": 8}
    recipe = tiny(steps=16, conditional=True, dropout=0.1, flip=True, micro_batch_size=6, log_every=1, **scoring)
    whole, broken = dl.fit(recipe, out="whole", devices="cpu"), stopped_at(3, recipe, "broken", monkeypatch)
    assert broken.status == "stopped" and read_status(broken.path).step < 16 and not broken.final_scores
    dl.fit(recipe, out="broken", if_exists="resume", devices="cpu")
    assert same_weights(everything(whole), everything(broken)) and whole.final_scores == broken.final_scores
    columns = ["step", "train/loss", "val/loss", "val/frechet_distance"]
    assert whole.history()[columns].equals(broken.history()[columns])


@pytest.mark.slow
def test_two_processes_do_the_same_experiment_as_one(digits_run):
    scoring = {"score_samples": 21, "final_score_samples": 9, "extractor": digits_run}
    recipe = tiny(
        steps=12, conditional=True, flip=True, batch_size=13, optimizer="sgd", conditioning="level", **scoring
    )
    two = dl.launch(recipe, out="two", nproc=2, devices="cpu").wait()
    one = dl.fit(recipe, out="one", devices="cpu")
    torch.testing.assert_close(everything(one), everything(two), atol=1e-5, rtol=0)
    first, second = (run.history().iloc[-1] for run in (one, two))
    assert first["val/loss"] == pytest.approx(second["val/loss"], rel=1e-5)
    assert first["val/frechet_distance"] == pytest.approx(second["val/frechet_distance"], rel=1e-2)
    assert one.final_scores["frechet_distance"] == pytest.approx(two.final_scores["frechet_distance"], rel=1e-2)
    assert two.final_scores["n_a"] == 9


def test_validation_and_previews_use_fixed_noise():
    run = dl.fit(tiny(lr=1e-30, eval_every=2, preview_samples=4))
    losses = run.history()["val/loss"].dropna()
    assert len(losses) == 3 and losses.nunique() == 1 and run.history()["train/loss"].nunique() == 6
    previews = [file.read_bytes() for file in run.path.glob("samples/*.png")]
    assert len(previews) == 3 and len(set(previews)) == 1
    assert dl.load(run).evaluate()["loss"] == pytest.approx(losses.iloc[0])


@pytest.mark.slow
def test_the_score_chooses_the_checkpoint_and_outlives_its_extractor(digits_run):
    shutil.copytree(digits_run.path, "classifier")
    scoring = {"score_samples": 16, "score_every": 10, "final_score_samples": 24, "extractor": "classifier"}
    run = dl.fit(tiny(steps=20, eval_every=5, **scoring), out="run")
    shutil.rmtree("classifier")
    scores = run.resume(steps=30).wait().history().set_index("step")["val/frechet_distance"].dropna()
    assert scores.index.tolist() == [10, 20, 30]
    assert dl.load(run).step == scores.idxmin() == run.final_scores["step"]
    assert run.final_scores["n_a"] == 24 and run.final_scores["extractor"].startswith("classifier")


@pytest.mark.slow
def test_a_stop_during_the_closing_score_is_prompt_and_leaves_it_to_do(digits_run):
    run = dl.launch(tiny(final_score_samples=10**6, extractor=digits_run), nproc=2, devices="cpu")
    wait_until(lambda: read_status(run.path).phase == "scoring")
    assert run.stop().status == "stopped" and not run.final_scores
    run.resume(devices="cpu")
    wait_until(lambda: read_status(run.path).phase == "scoring")


def test_several_flat_folders_are_one_set(tmp_path):
    make_images(tmp_path, {"first": 6, "other, too/deep": 9}, size=(14, 11))
    run = dl.fit(tiny(data=["first", tmp_path / "other, too"], val_fraction=0.2))
    manifest = json.loads((run.path / "manifest.json").read_text())
    assert [len(manifest[split]["ids"]) for split in ("train", "val")] == [12, 3]
    trained = dl.load(run)
    assert trained.sample(2).shape == (2, 3, 11, 11) and trained.evaluate(data="first")["n"] == 6


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "noise", "loss": "l1", "schedule": "scaled_linear", "loss_weighting": "min-snr"},
        {"objective": "x0", "schedule": "jsd", "timesteps": 50, "scale_shift": False, "attention": "none"},
        {"conditioning": "level", "sampling_schedule": "linear", "sampling_timesteps": 20, "precision": "bf16"},
    ],
)
def test_each_way_of_training_learns(options):
    run = dl.fit(tiny(steps=30, eval_every=10, **options))
    losses = run.history()["val/loss"].dropna()
    assert losses.iloc[-1] < 0.95 * losses.iloc[0] and dl.load(run).sample(4).float().std() > 10


@pytest.mark.slow
def test_a_network_loss_and_sampler_from_a_cell_reach_every_process():
    class Net(nn.Module):
        def __init__(self, in_channels, num_classes):
            super().__init__()
            self.conv, self.classes = (
                nn.Conv2d(in_channels, in_channels, 3, padding=1),
                nn.Embedding(num_classes + 1, 1),
            )

        def forward(self, x, t, labels):
            return self.conv(x) + self.classes(labels)[:, :, None, None]

    def grey(denoiser, x, levels):
        return torch.zeros_like(denoiser(x, levels[0]))

    recipe = dl.Diffusion(data="digits", conditional=True, steps=4, model=Net, loss=nn.SmoothL1Loss, sampler=grey)
    run = dl.launch(recipe, nproc=2, devices="cpu").wait()
    torch.testing.assert_close(weights(run), weights(dl.fit(recipe, devices="cpu")), atol=1e-5, rtol=0)
    assert (dl.load(run).sample(2) == 128).all() and (dl.load(run).sample(2, sampler="ddim") != 128).any()


def test_the_published_preset_gives_features(tmp_path):
    make_images(tmp_path, {"tiles": 12}, size=(40, 36))
    planned = dl.Diffusion(data="tiles", preset="score-pretraining").plan().recipe
    published = {"image_size": 256, "width": 128, "multipliers": [1, 2, 4, 8, 8], "attention": [16], "timesteps": 2000}
    assert {name: getattr(planned, name) for name in published} == published

    run = dl.fit(tiny(data="tiles", preset="score-pretraining", image_size=16, multipliers=[1, 2], blocks=1))
    trained, paths = dl.load(run), ["tiles/0.png", "tiles/1.png"]
    maps = trained.features(paths, [50, 300])
    assert [tuple(each.shape) for each in maps[50]["down"]] == [(2, 8, 16, 16)] * 2 + [(2, 8, 8, 8), (2, 16, 8, 8)]
    assert [each.shape[-1] for each in maps[300]["up"]] == [8, 8, 16, 16]
    assert torch.equal(maps[50]["up"][-1], trained.features(paths, 50)[50]["up"][-1])
    assert not torch.equal(maps[50]["up"][-1], maps[300]["up"][-1])


def test_a_training_step_needs_no_host_sync():
    plan = tiny(conditional=True, conditioning="level", loss_weighting="min-snr").plan()
    task = plan.recipe.build_task(plan, fresh=True).to("meta")
    losses = task(next(plan.recipe.build_batches(plan, "train", training=True).epoch(device=torch.device("meta"))))
    assert losses.shape == (16,) and losses.is_meta


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention": [5]}, "levels have the sizes"),
        ({"guidance": 3}, "guidance needs a conditional model"),
        ({"data": "flat", "conditional": True}, "leave conditional off"),
        ({"monitor": "frechet_distance"}, "score_samples"),
        ({"sampler": "euler"}, "one of dpmpp-2m"),
        ({"sampler": lambda x: x}, r"function of \(denoiser, x, levels\)"),
        ({"eta": 1}, "eta is for the sampler ddim"),
        ({"model": nn.Identity}, "shapes the built-in U-Net"),
        ({"data": [torch.full((1, 8, 8), 200.0)] * 20}, "floats from -1 to 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, cause, tmp_path):
    make_images(tmp_path, {"flat": 12})
    with pytest.raises(InputError, match=cause):
        dl.launch(tiny(**options))
    assert not (tmp_path / "runs").exists()


def test_the_quick_preset_works_at_half_the_side_and_so_does_what_starts_from_it():
    run = dl.fit(dl.Diffusion(data="digits", preset="quick", steps=4, preview_samples=0), out="run", devices="cpu")
    trained = dl.load(run)
    for sampler in ("dpmpp-2m", "ddpm"):
        assert trained.sample(2, sampler=sampler, sampling_steps=3).shape == (2, 1, 8, 8)
    assert trained.features(trained.sample(2, sampling_steps=2), steps=[5])[5]["down"][0].shape == (2, 24, 4, 4)
    trained.export("quick.safetensors")
    for start in ("run", "quick.safetensors"):
        options = dl.Diffusion(data="digits", init_from=start).plan().recipe
        assert (options.stem_stride, options.width) == (2, 24)
    guide = dl.Guide(diffusion=run, steps=2)
    assert guide.plan().recipe.pretrained and dl.check(guide)["val/loss"] > 0


def test_a_stem_stride_must_divide_the_side():
    with pytest.raises(InputError, match="stem_stride=3 should divide the side of the images or latents, which is 8"):
        tiny(stem_stride=3).plan()


def test_a_new_u_net_gets_muon_unless_the_options_presuppose_another_optimiser():
    def picked(**options):
        recipe = dl.Diffusion(data="digits", **options).plan().recipe
        return recipe.optimizer, recipe.lr, "nesterov" in recipe.optimizer_args

    assert picked() == picked(optimizer="muon") == ("muon", 4e-3, True)
    assert picked(preset="quick") == ("muon", 8e-3, True)
    assert picked(optimizer="adamw") == picked(optimizer_args={"amsgrad": True}) == ("adamw", 2e-3, False)
    assert picked(preset="quick", optimizer="adamw") == ("adamw", 4e-3, False)
    assert picked(preset="histodiffusion")[0] == "adamw"
