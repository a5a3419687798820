"""Spiking neurons and layers, against snnTorch."""

import pytest
import snntorch
import torch
from snntorch.surrogate import custom_surrogate
from torch import nn

from dltoolkit.models.neurons import LIF, Neuron, PooledConv, SpikeConv, ThresholdNorm, counting
from dltoolkit.models.spiking_unet import SpikingUNet

SLOPES = {
    "triangle": lambda d: (1 - 2 * d.abs()).clamp(min=0),
    "rectangle": lambda d: (d.abs() < 0.5).to(d),
    "arctan": lambda d: 1 / (1 + 3 * d**2),
}


@pytest.mark.parametrize("reset", ["hard", "soft"])
@pytest.mark.parametrize("surrogate", SLOPES)
@pytest.mark.parametrize(("threshold", "decay"), [(1.0, 0.8), (0.5, 0.25)])
def test_spikes_and_gradients_are_snntorch_s(reset, surrogate, threshold, decay):
    torch.manual_seed(0)
    currents, wanted = (torch.randn(6, 50) + 0.4).requires_grad_(), torch.randn(6, 50)
    ours = LIF(Neuron(6, threshold, decay, reset, surrogate, sharpness=3))(currents)
    slope = custom_surrogate(lambda distance, gradient, spikes: gradient * SLOPES[surrogate](distance))
    leaky = snntorch.Leaky(decay, threshold, slope, reset_mechanism="zero" if reset == "hard" else "subtract")
    theirs, potential = [torch.zeros(50)], torch.zeros(50)
    for current in currents:
        # Its soft reset takes the whole threshold off after the decay, and ours takes it off before.
        refund = (1 - decay) * threshold * theirs[-1].detach() * (reset == "soft")
        spikes, potential = leaky(current + refund, potential)
        theirs.append(spikes)
    theirs = torch.stack(theirs[1:])
    assert torch.equal(ours, theirs) and 0.1 < ours.mean() < 0.9
    torch.testing.assert_close(*(torch.autograd.grad(each, currents, wanted)[0] for each in (ours, theirs)))


def test_a_neuron_at_the_threshold_is_silent_and_each_call_starts_from_rest():
    neuron, other = LIF(Neuron(steps=2)), LIF(Neuron(steps=2, threshold=0.5))
    currents = torch.tensor([1.0, 0.1])
    assert [each(currents).tolist() for each in (neuron, other, neuron)] == [[0, 0], [1, 0], [0, 0]]


def test_the_norm_keeps_its_scale_as_sync_batchnorm():
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(SpikingUNet(1, Neuron(threshold=2), width=4))
    norms = [layer for layer in converted.modules() if isinstance(layer, ThresholdNorm)]
    assert all(isinstance(norm.norm, nn.SyncBatchNorm) for norm in norms)
    spreads = {round(norm(9 * torch.randn(64, norm.norm.num_features, 4, 4)).std().item(), 2) for norm in norms}
    assert spreads == {2, 1.41}


def test_work_is_counted_for_each_image():
    spikes = torch.zeros(2, 3, 1, 4, 4)  # steps, images
    spikes[:, 1, 0, 0], spikes[0, 2] = 1, 1
    layers = nn.ModuleList([SpikeConv(1, 5, 3), PooledConv(1, 5), nn.Conv2d(1, 5, 3, padding=1)])
    with counting(layers, images=3) as counts:
        for layer in layers:
            layer(spikes.flatten(0, 1))
    assert counts["0", "additions"].tolist() == [0, 8 * 9 * 5, 16 * 9 * 5]
    assert counts["1", "additions"].tolist() == [0, 8 * 2**2 * 5 / 2**2, 16 * 2**2 * 5 / 2**2]
    assert counts["2", "multiply_adds"].tolist() == [2 * 16 * 9 * 5] * 3
