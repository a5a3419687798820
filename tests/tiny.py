"""Networks that train in a moment."""

from torch import nn


def net(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)
    )


def line(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, num_classes))
