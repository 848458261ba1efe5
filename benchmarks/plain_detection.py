"""Feeds plain_training.py's loop for a YOLO: ultralytics' loss, on mosaics that are made on the device."""

from functools import cache

import numpy as np
import torch
from plain_training import DEVICE, Feed, autocast, resampled, signs, uniform
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import loss
from ultralytics.utils.tal import make_anchors

GREY = 114
MOSAICS_UNTIL = 0.85  # Of the schedule. ultralytics also ends on whole images.


@cache
def anchors(shapes, strides):
    return make_anchors([torch.empty(1, 1, *shape, device=DEVICE) for shape in shapes], strides)


# The loss would make them on the host in every step, and wait for six copies.
loss.make_anchors = lambda maps, strides, _: anchors(tuple(one.shape[2:] for one in maps), strides)


class PaddedLoss(loss.v8DetectionLoss):
    """Takes boxes that are already padded and in pixels, which saves waiting on the host for their counts."""

    def __init__(self, detector):
        detector.args = get_cfg()
        super().__init__(detector)
        self.stride = tuple(self.stride.tolist())

    def preprocess(self, targets, batch_size, scale_tensor):
        return targets[:, 1:].reshape(batch_size, -1, 5)

    def of(self, raw, classes, corners):
        raw = raw | {key: raw[key].float() for key in ("boxes", "scores")}
        labels = {"batch_idx": classes.flatten(), "cls": classes.flatten(), "bboxes": corners.reshape(-1, 4)}
        return self(raw, labels)[0].sum() / len(classes)


class Mosaics(Feed):
    """With ultralytics' usual zoom and shift, changes of saturation and brightness, and both flips."""

    def __init__(self, split, batch):
        super().__init__(len(split), batch)
        (images,), labels = split.batch(np.arange(len(split)))
        self.images = torch.from_numpy(np.rint(images * 255).astype(np.uint8)).to(DEVICE)
        labels, self.side = torch.from_numpy(labels).to(DEVICE), images.shape[-1]
        self.classes, self.corners = labels[..., 0], labels[..., 1:5].unflatten(-1, (2, 2))
        self.places = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]], device=DEVICE) * self.side
        self.model = self.criterion = None

    def coloured(self, rows):
        images = self.images[rows].float()
        grey = images.mean(1, keepdim=True)
        saturation, brightness = (uniform(len(rows), 1 - by, 1 + by).view(-1, 1, 1, 1) for by in (0.5, 0.3))
        return ((grey + (images - grey) * saturation) * brightness).clamp(0, 255)

    def tiled(self, rows):
        quarters = [rows.roll(n) for n in range(4)]
        images = [self.coloured(one) for one in quarters]
        canvas = torch.cat([torch.cat(images[:2], 3), torch.cat(images[2:], 3)], 2)
        corners = [self.corners[one] + self.places[n] for n, one in enumerate(quarters)]
        return canvas, torch.cat([self.classes[one] for one in quarters], 1), torch.cat(corners, 1)

    def sample(self, mosaic):
        """Images, classes and corners. A box that is padding or barely in view is all zeros."""
        rows, count = self.rows(), self.batch
        canvas, classes, corners = (
            self.tiled(rows) if mosaic else (self.coloured(rows), self.classes[rows], self.corners[rows])
        )
        zoom, reach = (0.5, 0.6) if mosaic else (0.2, 0.2)
        half = self.side / canvas.shape[-1] / uniform(count, 1 - zoom, 1 + zoom)
        centres = torch.stack([uniform(count, -reach, reach) for _ in "xy"])
        halves = torch.stack([half * signs(count) for _ in "xy"])
        images = (resampled(canvas - GREY, self.side, centres, halves, "zeros") + GREY) / 255
        moved = (corners * 2 / canvas.shape[-1] - 1 - centres.T[:, None, None]) / halves.T[:, None, None]
        moved = (moved + 1) * self.side / 2
        whole = torch.stack([moved.amin(2), moved.amax(2)], 2)
        seen = whole.clamp(0, self.side)
        sides, whole_sides = (one[:, :, 1] - one[:, :, 0] for one in (seen, whole))
        area, whole_area = (one[..., 0] * one[..., 1] for one in (sides, whole_sides))
        kept = (classes >= 0) & (sides.amin(-1) > 2) & (area > 0.1 * whole_area)
        return images, classes * kept, seen.flatten(2) * kept[..., None]

    def loss(self, model, done):
        detector = next(one for one in model.modules() if isinstance(one, DetectionModel))
        if model is not self.model:
            self.model, self.criterion = model, PaddedLoss(detector)
        images, classes, corners = self.sample(done < MOSAICS_UNTIL)
        with autocast():
            raw = model(images.contiguous(memory_format=torch.channels_last))
        detector.model[-1].shape = None  # Or it would keep anchors in bf16.
        return self.criterion.of(raw[1] if isinstance(raw, tuple) else raw, classes, corners)
