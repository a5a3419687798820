"""Fixup's ResNets, against torchvision's shapes and the published starting weights."""

import math

import pytest
import torch
import torchvision

import dltoolkit as dl
from dltoolkit.models.convnets import FIXUP_DEPTHS, FixupResNet


@pytest.mark.parametrize("depth", FIXUP_DEPTHS)
def test_fixup_has_the_kernels_of_torchvision_s_resnet(depth):
    with torch.device("meta"):
        ours, theirs = FixupResNet(depth, 1000), getattr(torchvision.models, f"resnet{depth}")()
    shapes = [[each.shape for each in model.parameters() if each.ndim > 1] for model in (ours, theirs)]
    assert shapes[0] == shapes[1] and not list(ours.buffers())


def test_fixup_152_starts_as_published_and_its_activations_stay_bounded():
    torch.manual_seed(0)
    model, sizes = FixupResNet(152, 10), []
    for block in (block for stage in range(1, 5) for block in getattr(model, f"layer{stage}")):
        block.register_forward_hook(lambda module, inputs, output: sizes.append(output.square().mean().sqrt().item()))
    with torch.no_grad():
        assert not model(torch.randn(2, 3, 64, 64)).any()
    assert len(sizes) == 50 and 0.02 < min(sizes) < max(sizes) < 1
    block, basic = model.layer3[0], FixupResNet(18, 10).layer3[0]
    assert block.conv2.weight.std().item() == pytest.approx(math.sqrt(2 / (256 * 9)) * 50**-0.25, rel=0.02)
    assert basic.conv1.weight.std().item() == pytest.approx(math.sqrt(2 / (256 * 9)) * 8**-0.5, rel=0.02)
    assert block.downsample.weight.std().item() == pytest.approx(math.sqrt(2 / 1024), rel=0.02)
    assert not block.conv3.weight.any() and not basic.conv2.weight.any()


def test_only_fixup_s_scalars_train_at_a_tenth():
    table = dl.parameter_table(dl.Classify(data="digits", model="fixup_resnet18", lr=0.5))
    assert table["lr"].tolist() == [0.05 if shape == (1,) else 0.5 for shape in table["shape"]]
    assert table["lr"]["fc.bias"] == 0.5
