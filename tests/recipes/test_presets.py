"""The papers' presets: their settings, and their networks at full size, which hold no values here."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import TINY_UNET, make_images, same_weights, weights
from papers import chest_table, full_size_plan, without_downloads
from PIL import Image, ImageOps
from scipy.ndimage import convolve
from torch import nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.data.preprocessing import Preprocessing
from dltoolkit.diffusion.noising import schedule_of
from dltoolkit.generative.drawing import levels_for
from dltoolkit.generative.latents import autoencoder_network
from dltoolkit.models.unet import unet_of
from dltoolkit.training.task import Progress

pytestmark = pytest.mark.filterwarnings("ignore:The backbone is frozen with random weights")


def size(module):
    return sum(weight.numel() for weight in module.parameters())


def has(plan, **settings):
    assert {name: getattr(plan.recipe, name) for name in settings} == settings


def test_scoreseg(monkeypatch):

    plan = full_size_plan("scoreseg", monkeypatch)
    has(plan, lr=1e-5, steps=200_000, dropout=0.2, attention=[16], heads=1, sampler="ddpm", max_grad_norm=None)
    assert len(levels_for(plan.recipe, schedule_of(plan.recipe))) == 2001
    with torch.device("meta"):
        maps = unet_of(dict(plan.recipe), plan.facts["model_offer"]).features(
            torch.zeros(1, 3, 256, 256), torch.ones(1)
        )
    assert [each.shape[1:3] for each in maps["up"][2::3]] == [(1024, 16), (1024, 32), (512, 64), (256, 128), (128, 256)]

    small = plan.recipe.replace(width=8, multipliers=[1, 2], image_size=32).plan()
    kernel = small.recipe.build_task(small, fresh=True).model.down[0].second[2].weight.flatten(1)
    torch.testing.assert_close(kernel @ kernel.T, torch.eye(8))


def test_histodiffusion_s_networks_are_as_large_as_diffusers_(monkeypatch):
    from diffusers import AutoencoderKL, UNet2DModel

    coder, denoiser, guide = (full_size_plan(name, monkeypatch) for name in ("autoencoder", "denoiser", "guide"))
    has(coder, lr=4.5e-6, optimizer_args={"betas": [0.5, 0.9]}, discriminator_start=50_000, perceptual="lpips")
    has(denoiser, lr=5e-5, warmup=10_000, attention=[64, 32, 16, 8], ema=0.9999, loss="l1", eta=1)
    has(guide, lr=5e-5, steps=300_000, batch_size=32, weight_decay=0.05, attention=[8, 4], scheduler="linear")
    classifier = guide.recipe.build_task(guide, fresh=False).model.to("meta")
    with torch.device("meta"):
        halves = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
        theirs = AutoencoderKL(**halves, block_out_channels=[128, 256, 512], layers_per_block=2, latent_channels=3)
        ours = autoencoder_network(dict(coder.recipe))
        assert size(ours) == size(theirs) and ours.encode(torch.zeros(1, 3, 256, 256))[0].shape == (1, 3, 64, 64)

        theirs = UNet2DModel(
            block_out_channels=[192, 384, 384, 768, 768],
            down_block_types=["AttnDownBlock2D"] * 4 + ["DownBlock2D"],
            up_block_types=["ResnetUpsampleBlock2D"] + ["AttnUpBlock2D"] * 4,
            resnet_time_scale_shift="scale_shift",
            attn_norm_num_groups=32,
            downsample_type="resnet",
            upsample_type="resnet",
        )
        ours, latents = unet_of(dict(denoiser.recipe), denoiser.facts["model_offer"]), torch.zeros(1, 3, 64, 64)
        assert size(ours) == size(theirs) == 294_963_459 and ours(latents, torch.ones(1)).shape == latents.shape
        assert classifier(latents, torch.ones(1))[1].shape == (1, 512)


def test_the_adaptive_weight_and_lpips(monkeypatch):
    without_downloads(monkeypatch)
    thin = {"width": 8, "multipliers": [1, 2], "image_size": 32, "batch_size": 2, "steps": 2, "discriminator_start": 0}
    recipe = dl.Autoencoder(data=make_images(Path("d"), {"a": 6}), preset="histodiffusion-paper", **thin)
    scores = dl.fit(recipe).history().iloc[-1]
    assert scores["train/perceptual"] > 0 and scores["train/discriminator_loss"] > 0

    plan = recipe.replace(perceptual="none", kl_weight=0).plan()
    task = plan.recipe.build_task(plan, fresh=True)
    task.progress = Progress()
    batch, last = next(plan.recipe.build_batches(plan, "train", training=True).epoch()), task.model.decoder[-1].weight
    made = task._reconstructed(batch)[0]
    summed, rival = (made - batch[0]).abs().sum() / 2, -task.discriminator(made).mean()
    own, other = (torch.autograd.grad(each, last, retain_graph=True)[0].norm() for each in (summed, rival))
    published = summed + 0.5 * (own / (other + 1e-4)).clamp(0, 1e4) * rival
    assert size(task.discriminator) == 2_765_633
    assert task(batch).losses.mean().item() * 3 * 32 * 32 == pytest.approx(published.item(), rel=1e-4)


def test_the_spiking_u_net_has_the_published_layout(monkeypatch):
    plan = full_size_plan("fsddim", monkeypatch)
    has(plan, lr=5e-4, batch_size=256, epochs=1500, ema=0, flip=False, spike_steps=8, loss_weighting="snr", guidance=1)
    unet = plan.recipe.build_task(plan, fresh=False).model.unet.to("meta")
    seen = []
    for part in [*unet.down, unet.falls, unet.middle, *unet.up, unet.rises, [unet.last]]:
        for layer in part:
            layer.register_forward_hook(lambda _, given, made: seen.append((given[0].shape[1], *made.shape[1:3])))
    currents = torch.zeros(8, 1, 3, 32, 32, device="meta")
    assert unet(currents, torch.ones(1, device="meta")).shape == currents.shape
    levels = [
        (128, 128, 32),
        (128, 128, 16),
        (128, 128, 16),
        (128, 256, 8),
        (256, 256, 8),
        (256, 384, 4),
        (384, 384, 4),
        (384, 512, 4),
    ]
    assert [each for at, each in enumerate(seen[:12]) if at % 3] == levels
    levels = [
        (896, 512, 4),
        (512, 384, 8),
        (640, 384, 8),
        (384, 256, 16),
        (384, 256, 16),
        (256, 128, 32),
        (256, 128, 32),
        (128, 128, 32),
    ]
    assert [each for at, each in enumerate(seen[14:26]) if at % 3] == levels and seen[26:] == [(256, 128, 32)]
    assert sum(tap.in_channels for tap in unet.taps) == 768


@pytest.mark.slow
def test_the_spiking_preset_scores_against_the_test_split(digits_run, fashion_root):
    recipe = dl.SpikingDiffusion(data="digits", preset="fsddim-4-paper", extractor=digits_run)
    has(recipe.plan(), final_score_samples=10_000, final_score_split="test")
    has(recipe.replace(data="fashion-mnist", data_root=fashion_root).plan(), lr=1e-3, flip=False)
    run = dl.fit(recipe.replace(**TINY_UNET, image_size=8, steps=2, final_score_samples=8))
    assert run.final_scores["n_b"] == 359 and len(dl.load(run).cost(2))


def test_chexpert_and_domainnet(monkeypatch):
    plan = full_size_plan("chexpert", monkeypatch)
    has(plan, lr=0.1, epochs=400, batch_size=256, weight_decay=1e-4, scheduler="constant", eval_first=True)
    has(dl.Classify(data=chest_table(28), preset="chexpert-paper").plan(), lr=0.02, head_lr=0.02, epochs=200)
    has(full_size_plan("domainnet", monkeypatch), lr=0.0125, mixup=0.7, scheduler_args={"step_size": 30, "gamma": 0.1})
    train = plan.manifest["train"]
    assert train["weights"] == [1 + ("1" in (marks[0], marks[2])) for marks in train["labels"]]
    assert size(plan.recipe.build_task(plan, fresh=False)) == 23_508_032 + 2049 * 5

    grey = (np.add.outer(np.arange(160), np.arange(224)) // 4 + 20).astype(np.uint8)
    expected = np.pad(np.array(ImageOps.equalize(Image.fromarray(grey))), ((32, 32), (0, 0)), constant_values=128)
    expected = (convolve(expected.astype(float), np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="mirror") - 128) / 64
    preprocessing = Preprocessing(**plan.facts["preprocessing"])
    made = preprocessing.normalize(preprocessing.frame(torch.from_numpy(grey).expand(1, 3, -1, -1)))
    assert np.abs(made[0].numpy() - expected).max() < 0.51 / 64


class TheirHead(nn.Module):
    """As the authors have it: one convolution and one norm, used twice."""

    def __init__(self, width):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.token_fc = nn.Linear(width, width)
        self.bn.running_mean.normal_()

    def forward(self, tokens):
        patches = tokens[:, 1:].mT.unflatten(2, (2, 2))
        refined = functional.relu(self.bn(self.conv(functional.relu(self.bn(self.conv(patches))))) + patches)
        return refined.mean((2, 3)) + self.token_fc(tokens[:, 0])


@pytest.mark.parametrize("option", ["backbone", "init_from"])
def test_the_authors_exit_heads_load_and_give_their_scores(option, monkeypatch):
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 3}
    vit = timm.create_model("deit_tiny_patch16_224", num_classes=10, **shape)
    torch.save(vit.state_dict(), "plain.pth")
    vit.transformerheads = nn.Sequential(TheirHead(12), TheirHead(12))
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(vit).state_dict()}, "theirs.pth")
    files = {"backbone": "plain.pth"} | {option: "theirs.pth"}
    recipe = dl.ExitHeads(data="digits", model="deit_tiny_patch16_224", model_args=shape, eval_only=True, **files)
    run = dl.fit(recipe.replace(preset="token-refinement-paper"))
    assert run.config["options"]["augment"] == "inception" and run.history()["step"].tolist() == [0]

    images, ours = torch.randn(4, 3, 8, 8), dl.load(run).model
    stages = vit.cpu().eval().get_intermediate_layers(images, 3, return_prefix_tokens=True, norm=True)
    for number, head in enumerate(vit.transformerheads):
        patches, token = stages[number]
        torch.testing.assert_close(ours(images, number + 1), vit.head(head(torch.cat([token, patches], 1))))


def test_an_evaluation_before_the_first_step_changes_no_weight():
    recipe = dl.Classify(data="digits", steps=4, eval_every=2, model_args={"width": 4})
    plain, first = dl.fit(recipe), dl.fit(recipe.replace(eval_first=True))
    assert first.history().dropna(subset="val/loss")["step"].tolist() == [0, 2, 4]
    assert same_weights(weights(plain), weights(first))
    again = dl.fit(recipe.replace(init_from=plain.path / "checkpoints/last.pt", eval_only=True))
    assert again.status == "finished" and same_weights(weights(again, "best"), weights(plain))
    assert again.history()["val/loss"].tolist() == [plain.history()["val/loss"].iloc[-1]]
    assert dl.load(again).evaluate()["step"] == 0 and "Confusion" in dl.save_html(again).read_text()


def test_the_line_between_two_runs(digits_run):
    tuned, scratch = (
        dl.fit(dl.Classify(data="digits", steps=30, seed=1, init_from=start, lr=1e-3)) for start in (digits_run, None)
    )
    near, far = (dl.interpolate(digits_run, other, points=3) for other in (tuned, scratch))
    ends = [dl.load(run).evaluate()["loss"] for run in (digits_run, scratch)]
    assert far.scores["loss"][[0, 1]].tolist() == ends and far.barrier > 10 * near.barrier

    middle = dl.load(digits_run)
    first, second = weights(digits_run, "best"), weights(scratch, "best")
    middle.model.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    assert far.scores["loss"][0.5] == pytest.approx(middle.evaluate()["loss"], rel=1e-5)
    assert far.plot().axes[0].lines[0].get_ydata().tolist() == far.scores["accuracy"].tolist()
    with pytest.raises(dl.InputError, match="different networks"):
        dl.interpolate(digits_run, dl.fit(dl.Classify(data="digits", steps=1, model_args={"width": 4})))


def test_blocks_are_shuffled_alike_in_training_evaluation_and_prediction():
    def first(training, **options):
        plan = dl.Classify(data="digits", **options).plan()
        return next(plan.recipe.build_batches(plan, "train", training).epoch())[0]

    orders = []
    for training in (True, False):
        plain, shuffled = (
            functional.unfold(first(training, shuffle_blocks=side), 2, stride=2).flatten(0, 1).T for side in (None, 2)
        )
        orders.append([[torch.equal(block, each) for each in plain].index(True) for block in shuffled])
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(16))

    images = torch.randint(256, (20, 1, 8, 8), dtype=torch.uint8)
    labels = torch.arange(20) % 2
    run = dl.fit(dl.Classify(data=(images.flip(2), labels), val_data=(images, labels), shuffle_blocks=4, steps=1))
    logits = torch.tensor(run.predictions("val")[["score_0", "score_1"]].to_numpy())
    assert dl.load(run).predict(images)["prob_1"].tolist() == pytest.approx(logits.softmax(1)[:, 1].tolist(), abs=1e-6)
    with pytest.raises(dl.InputError, match="should divide"):
        first(True, shuffle_blocks=3)
