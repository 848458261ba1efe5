"""Small networks and data for the pruning, recovery and pipeline tests."""

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    """A module from a forward function and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def conv(inputs, outputs, size=3, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.5, 1.5)
    norm.weight.data.uniform_(0.5, 1.5), norm.bias.data.normal_(0, 0.2)
    return nn.Sequential(layer, norm, nn.ReLU(inplace=True))


def residual(width):
    body = nn.Sequential(conv(width, width), conv(width, width)[:2])
    return Net(lambda m, x: (x + m.body(x)).relu(), body=body)


def head(width, classes=4):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def classifier(width=32):
    return nn.Sequential(
        conv(3, width, stride=2), residual(width), conv(width, 2 * width, stride=2), head(2 * width)
    )


def stripes(count, seed=0, size=16):
    """Noisy images of four classes: stripes that run across or down, in the first or the second colour."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 4
    images = random.normal(0, 1, (count, 3, size, size)).astype(np.float32)
    for image, label in zip(images, labels, strict=True):
        wave = np.sin(np.arange(size) * 0.9 + random.uniform(0, 6))
        image[label // 2] += wave if label % 2 else wave[:, None]
    return images, labels


def trained_classifier(width=32):
    torch.manual_seed(0)
    net, (x, y) = classifier(width), map(torch.from_numpy, stripes(2560, seed=9))
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for images, labels in zip(x.split(32), y.split(32), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval()
