"""Augmentation: a mild kind that labels and remembered targets can follow, and a strong kind for a live teacher."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from edgeprune.data import IGNORE
from edgeprune.training.hardware import laid_out, uploaded

MAX_SHIFT = 0.125
ZOOMS = 0.55, 1.15  # The side of a strong view, over the image's. The least shows three tenths of its area.
MAX_STRETCH, MAX_BLEND = 1.15, 0.5


class Augmentation(NamedTuple):
    """A whole batch shifted and perhaps mirrored, with whatever else lies on the same grid."""

    down: float = 0  # As fractions of the image's height and width.
    right: float = 0
    mirrored: bool = False

    def image(self, tensor: Tensor) -> Tensor:
        return self._moved(tensor, "replicate", None)

    def labels(self, tensor: Tensor) -> Tensor:
        """A mask moves with its image; a class stays."""
        return self._moved(tensor, "constant", IGNORE) if tensor.ndim == 3 else tensor

    def features(self, tensor: Tensor, lag: float) -> Tensor:
        """A coarse map moves by a fraction of a cell. `lag` is how many cells its mirror image is off by."""
        if tensor.ndim != 4 or self == Augmentation():
            return tensor
        across = 2 * (self.mirrored * lag / tensor.shape[3] - self.right)
        affine = [[-1 if self.mirrored else 1, 0, across], [0, 1, -2 * self.down]]
        grid = F.affine_grid(
            uploaded(torch.tensor([affine], dtype=tensor.dtype)), [1, *tensor.shape[1:]], align_corners=False
        )
        return F.grid_sample(
            tensor, grid.expand(len(tensor), -1, -1, -1), padding_mode="border", align_corners=False
        )

    def _moved(self, tensor: Tensor, mode: str, fill: int | None) -> Tensor:
        down, right = round(self.down * tensor.shape[-2]), round(self.right * tensor.shape[-1])
        if down or right:
            tensor = F.pad(tensor, (right, -right, down, -down), mode, fill)
        return torch.flip(tensor, [-1]) if self.mirrored else tensor


class AugmentationPolicy(NamedTuple):
    """Which changes leave the right answer as it is."""

    shift: bool = False
    mirror: bool = False

    def draw(self, random: np.random.Generator, strength: float) -> Augmentation:
        """Training lets `strength` fall to zero, so that it ends on images like those it will be given."""
        down, right = random.uniform(-MAX_SHIFT, MAX_SHIFT, 2) * self.shift * strength
        return Augmentation(float(down), float(right), self.mirror and bool(random.integers(2)))

    def distorted(self, images: Tensor) -> Tensor:
        """Crop, zoom and perhaps mirror each image in its own way, and blend it with another (Beyer et al., 2022).

        No label holds for the result. It shows the student how the teacher answers between the training samples.
        """
        views = self._cropped(images) if self.shift else images
        blend = MAX_BLEND * torch.rand(len(images), 1, 1, 1, device=images.device)
        return laid_out(views.lerp(views.roll(1, 0), blend))

    def _cropped(self, images: Tensor) -> Tensor:
        zoom, stretch, mirror, across, down = torch.rand(5, len(images), device=images.device)
        zoom, stretch = ZOOMS[0] + zoom * (ZOOMS[1] - ZOOMS[0]), MAX_STRETCH ** (2 * stretch - 1)
        width, height, zero = zoom * stretch, zoom / stretch, torch.zeros_like(zoom)
        across = (2 * across - 1) * ((1 - width).abs() + MAX_SHIFT)
        down = (2 * down - 1) * ((1 - height).abs() + MAX_SHIFT)
        width = torch.where(mirror < 0.5 * self.mirror, -width, width)
        affine = torch.stack([width, zero, across, zero, height, down], 1).view(-1, 2, 3)
        grid = F.affine_grid(affine, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
