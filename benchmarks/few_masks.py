"""Do a diffusion model's features help to segment real scenes from 5 or 20 masks?

The set has train/, val/ and test/, each with images/ and masks/. Every seed draws its own masks, and all contestants
get those. Each is scored at its last step, so no further masks choose a checkpoint. A second call goes on where the
first one stopped.
"""

import argparse
import functools
import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

import dltoolkit as dl
from dltoolkit.diffusion.noising import Noiser
from dltoolkit.diffusion.schedules import noise_schedule
from dltoolkit.segmentation.networks import DiffusionFeatures

HEIGHT, WIDTH, PATCH = 96, 128, 32
CLASSES = [str(number) for number in range(11)]


@functools.cache
def published_unet() -> nn.Module:
    from diffusers import UNet2DModel

    return UNet2DModel.from_pretrained("google/ddpm-cifar10-32").eval().to(memory_format=torch.channels_last)


class PublishedFeatures(DiffusionFeatures):
    """Our decoder on that U-Net. It is dear, so it sees each frame once, in patches of the size that it knows."""

    pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}  # noqa: RUF012

    def __init__(self, num_classes: int) -> None:
        stand_in = nn.Module()
        stand_in.level_widths = [128, 256, 256, 256]
        super().__init__(stand_in, Noiser(noise_schedule("linear"), "step"), [25, 75, 150], num_classes)

    @torch.no_grad()
    def _maps(self, images: Tensor, step: int) -> list[Tensor]:
        frames = [self._of_frame(image, step) for image in images]
        return [torch.stack(level).float() for level in zip(*frames, strict=True)]

    def _of_frame(self, image: Tensor, step: int) -> list[Tensor]:
        file = Path("features", f"{hashlib.sha256(image.contiguous().numpy()).hexdigest()}-{step}.pt")
        if file.exists():
            return torch.load(file)
        state = self.noiser(image[None], torch.tensor([step]), step).state[0]
        patches = state.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(1, 2).transpose(0, 1)
        unet, maps = published_unet(), []
        lasts = [(getattr(block, "attentions", None) or block.resnets)[-1] for block in unet.up_blocks]
        hooks = [layer.register_forward_hook(lambda _, __, output: maps.append(output)) for layer in lasts]
        with torch.autocast("cpu"):
            unet(patches, step)
        for hook in hooks:
            hook.remove()
        joined = [torch.cat([torch.cat(list(row), 2) for row in level.split(WIDTH // PATCH)], 1) for level in maps]
        file.parent.mkdir(exist_ok=True)
        torch.save([level.bfloat16() for level in joined], file)
        return torch.load(file)


def pretrained_on(frames: list[Path]) -> dl.Run:
    small = np.stack([Image.open(frame).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC) for frame in frames])
    patches = {"image_size": PATCH, "resize": "patch", "flip": True, "batch_size": 16}
    images = torch.from_numpy(small).permute(0, 3, 1, 2)
    length = {"steps": 2500, "eval_every": 2500, "preview_samples": 0}
    return dl.fit(dl.Diffusion(data=images, val_data=images[:4].flip(2), **patches, **length), out="runs/diffusion")


def some_of(split: Path, count: int, seed: int) -> str:
    folder = Path(f"{split.name}-{count}-{seed}")
    for frame in np.random.default_rng(seed).permutation(sorted((split / "images").iterdir()))[:count]:
        for file in (frame, split / "masks" / f"{frame.stem}.png"):
            (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
            if not (copy := folder / file.parent.name / file.name).exists():
                shutil.copy2(file, copy)
    return str(folder)


def contestants(default: dl.Segment, diffusion: dl.Run) -> dict[str, dl.Segment]:
    small = default.replace(image_size=[HEIGHT, WIDTH], resize="squeeze")
    frozen = small.replace(steps=200, batch_size=2)
    return {
        "diffusion": frozen.replace(backbone=diffusion),
        "untrained": frozen.replace(backbone=diffusion, pretrained=False),
        "scratch": small.replace(backbone="resnet18", pretrained=False, steps=400, batch_size=4),
        "cifar": frozen.replace(model=PublishedFeatures, augment="none"),
        "default": default,
    }


def main(scenes: Path, masks: list[int], seeds: list[int]) -> None:
    diffusion, scores = pretrained_on(sorted((scenes / "train/images").iterdir())), {}
    for count, seed in [(count, seed) for seed in seeds for count in masks]:
        data = {"data": some_of(scenes / "train", count, seed), "val_data": some_of(scenes / "val", 2, 0)}
        default = dl.Segment(**data, classes=CLASSES, seed=seed, eval_every=10**6)
        for name, recipe in contestants(default, diffusion).items():
            run = dl.fit(recipe, out=f"runs/{name}-{count}-{seed}")
            scores[count, name, seed] = dl.load(run).evaluate("test", data=str(scenes / "test"))["miou"]
            print(f"{name}, {count} masks, seed {seed}: a test mean IoU of {scores[count, name, seed]:.3f}", flush=True)
    print(pd.Series(scores).unstack().agg(["mean", "min", "max"], axis=1).round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=lambda path: Path(path).resolve())
    parser.add_argument("--masks", type=int, nargs="+", default=[5, 20])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    main(**vars(parser.parse_args()))
