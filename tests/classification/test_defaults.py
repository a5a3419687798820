"""What is picked for small images and for photos, and the options that make training quicker."""

import json

import pytest
import torch
from helpers import everything, make_images, same_weights, stopped_at, weights
from PIL import Image, JpegImagePlugin
from sklearn.datasets import load_sample_image

import dltoolkit as dl
from dltoolkit.data.trivial_augment import trivially_augmented
from dltoolkit.recipes.resolver import planning_for
from dltoolkit.runs.devices import Placement
from dltoolkit.training.optim import make_optimizer
from dltoolkit.utils.files import write_json

CPU = Placement(1, "cpu", ["cpu"])
GPU = Placement(1, "cuda", ["cuda:0"])


def noise(count, side):
    pixels = torch.randint(256, (count, 3, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return pixels, torch.arange(count) % 2


def picked(side, where=None, **options):
    with planning_for(where):
        return dl.Classify(data=noise(40, side), **options).plan().recipe


@pytest.mark.parametrize(
    ("side", "where", "options", "model"),
    [
        (28, None, {}, "fastnet"),
        (28, None, {"freeze": "^features.0"}, "fastnet"),
        (16, None, {}, "convnet"),
        (28, None, {"model_args": {"width": 8}}, "convnet"),
        (80, CPU, {}, "resnet18.a1_in1k"),
        (80, GPU, {}, "resnet50.a1_in1k"),
        (80, GPU, {"pretrained": False}, "resnet18.a1_in1k"),
    ],
)
def test_the_model_suits_the_images_the_options_and_the_device(side, where, options, model):
    assert picked(side, where, **options).model == model


def test_fastnet_widens_with_the_length_and_takes_bf16_only_where_that_is_known_to_be_quick(monkeypatch):
    long = {"steps": 20_000}
    assert [picked(32, *each).model_args["widths"][0] for each in [(CPU,), (GPU,)]] == [24, 24]
    assert [picked(32, where, **long).model_args["widths"][0] for where in (CPU, GPU)] == [32, 64]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert picked(32, CPU, **long).precision == "bf16"
    elsewhere = Placement(1, "cpu", ["cpu"], slurm={})
    for recipe in [picked(32, CPU), picked(32, elsewhere, **long), picked(32, CPU, precision="fp32", **long)]:
        assert recipe.precision == "fp32"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert picked(32, CPU, **long).precision == "fp32"


def test_the_cifar_preset_gives_way_to_options():
    recipe = picked(32, preset="cifar10", steps=3, model_args={"depth": 1})
    assert (recipe.batch_size, recipe.epochs, recipe.model_args) == (1024, None, {"widths": [64, 256, 256], "depth": 1})


@pytest.mark.parametrize("options", [{"augment": "trivial"}, {"precision": "bf16", "image_size": (24, 40)}])
def test_fastnet_resumes_exactly(options, monkeypatch):
    recipe = dl.Classify(data=noise(40, 24), model_args={"widths": [8, 8]}, steps=4, log_every=1, **options)
    stopped_at(1, recipe, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(recipe, out="cut", if_exists="resume")), everything(dl.fit(recipe)))


def test_fastnet_s_run_and_its_export_start_another_run():
    recipe = dl.Classify(data=noise(40, 24), eval_only=True)
    first = dl.fit(recipe.replace(eval_only=False, steps=2, model_args={"widths": [8, 12]}))
    export = dl.load(first).export("first.safetensors")
    for options in [{"init_from": first}, {"init_from": first, "model": "fastnet"}, {"init_from": export}]:
        assert same_weights(weights(dl.fit(recipe.replace(**options))), weights(first))


def test_trivial_augment_follows_each_image_s_seed_alone():
    images, seeds = noise(1, 16)[0].expand(30, -1, -1, -1), torch.arange(30)
    before = torch.get_rng_state()
    whole = trivially_augmented(images, seeds)
    assert torch.equal(whole[20:], trivially_augmented(images[20:], seeds[20:]))
    assert len(whole.unique(dim=0)) > 15 and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("shape", [(3, 24, 40), (1, 33, 20)])
def test_trivial_augment_is_torchvision_s(shape):
    from torchvision.transforms import InterpolationMode, v2

    images = torch.randint(20, 256, (1500, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    theirs = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR, fill=128)
    whole = trivially_augmented(images, torch.arange(1500))
    for seed, ours in enumerate(whole):
        torch.manual_seed(seed)
        assert (ours.int() - theirs(images[seed]).int()).abs().max() <= 1, seed
    alone = [trivially_augmented(images[seed : seed + 1], torch.tensor([seed])) for seed in range(150)]
    assert torch.equal(torch.cat(alone), whole[:150])


def rates_and_decays(task):
    groups = make_optimizer(task.parameter_groups(), dl.Classify(data="digits", lr=1, weight_decay=0.1)).param_groups
    settings = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    return {name: settings[parameter] for name, parameter in task.model.named_parameters() if parameter in settings}


def test_fastnet_s_biases_keep_their_rate_when_batchnorm_is_synchronized():
    from timm.layers import convert_sync_batchnorm

    plan = dl.Classify(data=noise(40, 24), model="fastnet").plan()
    task = plan.recipe.build_task(plan, fresh=True)
    before = rates_and_decays(task)
    assert (8, 0) in before.values() and rates_and_decays(convert_sync_batchnorm(task)) == before


def test_what_is_spared_from_decay_is_what_timm_spares():
    from timm.optim import param_groups_weight_decay

    plan = dl.Classify(data=noise(40, 32), model="xcit_nano_12_p16_224", model_args={"depth": 1}).plan()
    task = plan.recipe.build_task(plan, fresh=True)
    groups = param_groups_weight_decay(task.model, 0.1, no_weight_decay_list=task.model.no_weight_decay())
    decays = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    ours = rates_and_decays(task)
    assert all(ours[name][1] == decays[parameter] for name, parameter in task.model.named_parameters())


def test_a_run_from_before_wildcards_resumes_with_its_own_groups(monkeypatch):
    recipe = dl.Classify(data=noise(40, 32), model="xcit_nano_12_p16_224", model_args={"depth": 1}, steps=3)
    earlier = recipe.replace(legacy_groups=True, log_every=1)
    run = stopped_at(1, earlier, "cut", monkeypatch)
    config = run.config
    for part in ("options", "launched_with", "given"):
        del config[part]["legacy_groups"]
    (run.path / "config.json").write_text(json.dumps(config))
    resumed = dl.fit(recipe.replace(log_every=1), out="cut", if_exists="resume")
    assert same_weights(everything(resumed), everything(dl.fit(earlier)))


def test_layer_decay_halves_the_rate_from_block_to_block():
    shape = {"patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 1}
    vit = {"model": "vit_tiny_patch16_224", "model_args": shape, "pretrained": False}
    rates = dl.parameter_table(dl.Classify(data="digits", **vit, lr=0.8, layer_decay=0.5, head_lr=0.3))["lr"]
    names = ["patch_embed.proj.weight", *(f"blocks.{number}.attn.qkv.weight" for number in range(3)), "head.weight"]
    assert rates[names].tolist() == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.3])


def test_only_random_crops_come_from_a_reduced_jpeg_and_they_are_nearly_the_same(tmp_path, monkeypatch):
    folder = make_images(tmp_path / "d", {"a": 6, "b": 6}, suffix=".jpg")
    photo = Image.fromarray(load_sample_image("china.jpg"))
    for number, file in enumerate(sorted(folder.glob("*/*.jpg"))):
        photo.rotate(10 * number).save(file)
    plan = dl.Classify(data=folder, image_size=64, augment="crop").plan()
    sizes, draft = [], JpegImagePlugin.JpegImageFile.draft
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "draft", lambda image, *given: (draft(image, *given), sizes.append(image.size))
    )

    def first(split):
        return next(plan.recipe.build_batches(plan, split, training=split == "train").epoch())[0]

    first("val")
    assert not sizes
    reduced = first("train")
    assert set(sizes) == {(160, 107)}
    del plan.facts["least_decoded_side"]  # as in a run from before there was one
    assert 0 < (first("train") - reduced).abs().mean() * 0.25 * 255 < 3


def test_a_layer_decay_that_had_no_effect_on_an_earlier_run_is_not_claimed():
    run = dl.fit(dl.Classify(data="digits", steps=1, transform=torch.nn.Identity()))
    config = run.config | {"warnings": ["layer_decay has no effect."]}  # as an earlier release stored it
    config["options"]["layer_decay"] = 0.5
    write_json(run.path / "config.json", config)
    said = dl.load(run).methods()
    assert "layer_decay" not in said and "transform=our own Identity" in said


def test_a_default_crop_that_drops_most_of_each_image_is_warned_of(tmp_path):
    recipe = dl.Classify(data=make_images(tmp_path / "strips", {"a": 6, "b": 6}, size=(64, 16)))
    assert "16 × 64, and only its middle 25%" in " ".join(recipe.plan().facts["warnings"])
    for cure in [{"image_size": (16, 64)}, {"resize": "squeeze"}, {"resize": "pad"}]:
        assert "its middle" not in " ".join(recipe.replace(**cure).plan().facts["warnings"])
