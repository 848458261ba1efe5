import torch
from torch import nn


def colour_net(classes=3, channels=3):
    """Answers the brightest colour channel of an 8x8 image: perfect on `class_folders`."""
    net = nn.Sequential(
        nn.Conv2d(channels, 3, 1, bias=False),
        nn.BatchNorm2d(3),
        nn.AvgPool2d(8),
        nn.Flatten(),
        nn.Linear(3, classes),
    )
    with torch.no_grad():
        net[0].weight.copy_(torch.eye(3, channels)[..., None, None])
        net[4].weight.copy_(torch.eye(classes, 3))
        net[4].bias.zero_()
    return net
