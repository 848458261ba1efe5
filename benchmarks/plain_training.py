"""A plain PyTorch loop for the baselines and the peer, with uint8 images kept and augmented on the device."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from edgeprune import tasks

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
CPU_BATCH_DIVISOR = 4
PHOTO_SIDE = 224  # Larger images are stored at this size.
WARM_UP = 0.05

torch.backends.cudnn.allow_tf32 = False  # Only scoring runs in float.


def autocast():
    return torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU or torch.cpu._is_avx512_bf16_supported())


def uniform(count, low, high):
    return torch.empty(count, device=DEVICE).uniform_(low, high)


def signs(count):
    return (uniform(count, 0, 1) < 0.5) * 2.0 - 1


def resampled(images, side, centres, halves, padding):
    """Windows by their centres and half sides, x then y, where an image spans -1 to 1. A negative side flips."""
    line = (torch.arange(side, device=DEVICE) * 2 + 1) / side - 1
    x, y = (centre[:, None] + half[:, None] * line for centre, half in zip(centres, halves, strict=True))
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


class Feed:
    """Shuffled batches of one size."""

    def __init__(self, count, batch):
        self.count, self.batch = count, min(count, batch if ON_GPU else batch // CPU_BATCH_DIVISOR)
        self.order = torch.empty(0)

    def rows(self):
        if len(self.order) < self.batch:
            self.order = torch.rand(self.count, device=DEVICE).argsort()
        rows, self.order = self.order[: self.batch], self.order[self.batch :]
        return rows


def decoded(paths, side):
    """Whole images squeezed into squares, and each one's true width over its height."""
    images, aspects = np.empty((len(paths), side, side, 3), np.uint8), np.empty(len(paths), np.float32)

    def read(rows):
        for row in rows:
            with Image.open(paths[row]) as image:
                images[row] = image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
                aspects[row] = image.width / image.height

    threads = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, np.array_split(np.arange(len(paths)), threads)))
    return torch.from_numpy(images).to(DEVICE), torch.from_numpy(aspects).to(DEVICE)


class Crops(Feed):
    """Class folders, with a random resized crop and a flip for each sample."""

    def __init__(self, folder, preprocess, batch, least_area):
        found = [
            (p, n) for n, name in enumerate(preprocess.classes) for p in sorted((folder / name).iterdir())
        ]
        super().__init__(len(found), batch)
        pixels, (paths, labels) = preprocess.image, zip(*found, strict=True)
        self.side, self.least_area, self.labels = pixels.size[0], least_area, torch.tensor(labels).to(DEVICE)
        with Image.open(paths[0]) as first:
            self.images, self.aspects = decoded(paths, PHOTO_SIDE if min(first.size) > 64 else self.side)
        self.mean, self.std = (
            255 * torch.tensor(one, device=DEVICE).view(3, 1, 1) for one in (pixels.mean, pixels.std)
        )

    def windows(self, rows):
        count = len(rows)
        if self.least_area is None:
            reach, whole = self.side // 8, torch.ones(count, device=DEVICE)
            return torch.randint(-reach, reach + 1, (2, count), device=DEVICE) * 2 / self.side, (whole, whole)
        area = uniform(count, self.least_area, 1)
        shape = uniform(count, math.log(3 / 4), math.log(4 / 3)).exp() / self.aspects[rows]
        halves = (area * shape).sqrt().clamp(max=1), (area / shape).sqrt().clamp(max=1)
        return [uniform(count, -1, 1) * (1 - half) for half in halves], halves

    def loss(self, model, done):
        rows = self.rows()
        centres, (wide, tall) = self.windows(rows)
        images = self.images[rows].permute(0, 3, 1, 2).float()
        images = resampled(images, self.side, centres, (wide * signs(len(rows)), tall), "reflection")
        with autocast():
            scores = model(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(scores.float(), self.labels[rows], label_smoothing=0.1)


def train(model, feed, rate, seconds, epochs=math.inf, frozen_norms=False):
    """AdamW with warm-up and cosine decay, over the seconds or the epochs, whichever end first. Gives the epochs run."""
    begun, seen = time.monotonic(), 0
    model.train().to(DEVICE, memory_format=torch.channels_last)
    for module in model.modules():
        if frozen_norms and isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.05},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, foreach=True)
    while seconds > 0 and (done := max((time.monotonic() - begun) / seconds, seen / epochs)) < 1:
        for group in optimizer.param_groups:
            group["lr"] = rate * min(done / WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        feed.loss(model, done).backward()
        torch.nn.utils.clip_grad_norm_(weights, 10)
        optimizer.step()
        seen += feed.batch / feed.count
    model.zero_grad()
    return round(seen, 1)


@torch.no_grad()
def score(model, dataset):
    """On val, in float, by the scorer that the ONNX files get."""
    model.eval().to(DEVICE)

    def results():
        for (images,), labels in dataset.val.batches(256 if ON_GPU else 16):
            output = model(torch.from_numpy(images).to(DEVICE))
            yield [(output[0] if isinstance(output, tuple) else output).cpu().numpy()], [labels]

    return tasks.scoring.score_outputs(results(), dataset.task, True, dataset.preprocess.image.size)
