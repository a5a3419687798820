"""The papers' presets, planned at their full size on made-up data."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import torchvision
from helpers import make_images

import dltoolkit as dl

FINDINGS = ["Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion"]
FULL_SIZE = ["scoreseg", "autoencoder", "denoiser", "guide", "fsddim", "chexpert", "domainnet", "token-refinement"]


def without_downloads(monkeypatch):
    """LPIPS, around a VGG-16 of random weights."""
    pytest.importorskip("lpips")
    features = torchvision.models.vgg.make_layers
    layers = torchvision.models.vgg.cfgs["D"]
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: torch.nn.ModuleDict({"features": features(layers)}))


def chest_table(rows=300):
    make_images(Path("chest"), {"images": rows}, size=(40, 32))
    table = pd.DataFrame({"Path": [f"images/{number}.png" for number in range(rows)]})
    for column, name in enumerate(FINDINGS):
        table[name] = [int(number % (column + 2) == 0) for number in range(rows)]
    table.to_csv("chest/train.csv", index=False)
    return "chest/train.csv"


def _latents():
    """Thin networks, whose latents have the published shape."""
    data = {"data": "tiles", "batch_size": 1, "steps": 1, "max_val_steps": 1}
    thin = {"image_size": 256, "width": 4, "multipliers": [1, 1, 1], "latent_channels": 3}
    return dl.fit(dl.Autoencoder(**data, **thin, max_steps_per_epoch=1), out="autoencoder"), data


def full_size_plan(name, monkeypatch, **options):
    """Only a GPU gets enough images for whole batches."""
    many = 150 if torch.cuda.is_available() else 4
    tiles = make_images(Path("tiles"), dict.fromkeys("ab", min(20, many)))
    small = torch.randint(256, (2 * many, 3, 32, 32), dtype=torch.uint8), torch.arange(2 * many) % 2
    if name == "autoencoder":
        without_downloads(monkeypatch)
        recipe = dl.Autoencoder(data=tiles, preset="histodiffusion-paper", discriminator_start=0 if options else None)
    elif name == "denoiser":
        recipe = dl.Diffusion(data=tiles, autoencoder=_latents()[0], preset="histodiffusion-paper")
    elif name == "guide":
        autoencoder, data = _latents()
        thin = {"width": 4, "multipliers": [1], "preview_samples": 0, "attention": "none"}
        recipe = dl.Guide(
            diffusion=dl.fit(dl.Diffusion(autoencoder=autoencoder, **data, **thin)), preset="histodiffusion-paper"
        )
    elif name == "chexpert":
        recipe = dl.Classify(data=chest_table(2 * many + 20), preset="chexpert-paper", pretrained=False)
    else:
        recipe = {
            "scoreseg": dl.Diffusion(data=tiles, preset="scoreseg-paper"),
            "fsddim": dl.SpikingDiffusion(data=small, preset="fsddim-8-paper", micro_batch_size=64),
            "domainnet": dl.Classify(data=tiles, preset="domainnet-paper", pretrained=False),
            "token-refinement": dl.ExitHeads(
                backbone="deit_tiny_patch16_224",
                pretrained=False,
                data=small,
                image_size=224,
                preset="token-refinement-paper",
            ),
        }[name]
    return recipe.replace(**options).plan()
