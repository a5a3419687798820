import json
import subprocess
import sys

import pytest
import torch
from helpers import TINY_UNET, code_on, make_images
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import dltoolkit as dl
from dltoolkit.cli.main import main

VIT = {"model": "vit_tiny_patch16_224", "model_args": {"depth": 1, "embed_dim": 24}}


def description(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["dltoolkit"])


@pytest.mark.parametrize("options", [{"model": "resnet18", "ema": 0.5}, VIT | {"resize": "squeeze"}])
@pytest.mark.slow
def test_the_page_s_code_gives_what_predict_does_with_no_dltoolkit(tmp_path, options):
    make_images(tmp_path / "photos", {"crème": 10, "<b>": 10, "c": 10}, size=(131, 90), suffix=".jpg")
    run = dl.fit(dl.Classify(data="photos", pretrained=False, image_size=48, steps=4, **options), devices="cpu")
    assert main(["export", str(run.path), "--out", "model.safetensors"]) == 0
    (tmp_path / "photos/c/0.jpg").rename("new.jpg")
    code = "import sys; sys.modules['dltoolkit'] = None\n" + code_on("how-to/deploy")[2]
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    ours = dl.load(run, device="cpu").predict("new.jpg").iloc[0]
    assert theirs == pytest.approx({name: ours[f"prob_{name}"] for name in ("<b>", "c", "crème")}, abs=1e-5)
    assert str(tmp_path) not in json.dumps(description("model.safetensors"))


def test_the_page_s_graph_gives_the_convnet_s_scores(digits_run):
    exec(code_on("how-to/deploy")[3], made := {"dl": dl, "torch": torch, "run": digits_run})
    inputs = torch.randn(1, 1, 8, 8)
    torch.testing.assert_close(made["model"](inputs), made["trained"].model(inputs))


def test_an_export_is_a_warm_start(digits_run):
    file = dl.load(digits_run).export("new/folder/digits.safetensors")
    assert description(file)["timm"] is None
    assert dl.check(dl.Classify(data="digits", init_from=file))["val/accuracy"] > 0.8


def test_tied_weights_and_a_diffusion_model_load_strictly():
    class Tied(dl.Task):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(*[nn.Linear(2, 2)] * 2)

        def forward(self, batch):
            return self.model(batch[0]) ** 2

    for recipe in [dl.Custom(task=Tied, data=torch.ones(4, 2)), dl.Diffusion(data="digits", **TINY_UNET)]:
        trained = dl.load(dl.fit(recipe.replace(steps=2), devices="cpu"), device="cpu")
        file = trained.export("model.safetensors")
        torch.testing.assert_close(load_file(file), dict(trained.model.state_dict()), rtol=0, atol=0)
    assert description(file)["options"]["objective"] == "v"


def test_an_export_that_cannot_be_written_says_why_and_replaces_nothing(digits_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, words in [("notes.txt", "ends in .safetensors"), ("notes.txt/a.safetensors", "Cannot write")]:
        with pytest.raises(dl.InputError, match=words):
            dl.load(digits_run).export(out)
    assert (tmp_path / "notes.txt").read_text() == "mine"
