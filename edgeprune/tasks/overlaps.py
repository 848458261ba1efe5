"""How alike two sets of objects are, from 0 to 1: as boxes, oriented boxes, keypoints or masks.

Each measure follows ultralytics' validator, since that is where the users of these models know their scores from.
"""

import numpy as np
from PIL import Image, ImageDraw

from edgeprune.data import Boxes
from edgeprune.errors import InputError

# COCO's spread of each of a person's 17 keypoints, relative to the person's size.
_PERSON_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_AREA_OF_BOX = 0.53  # The fraction of its box that an object is taken to cover.
_TINY = 1e-7


def similarities(
    boxes: Boxes, found: np.ndarray, labels: np.ndarray, second: np.ndarray, size: tuple[int, ...]
) -> np.ndarray:
    """Compare one image's detections, with their details, to its labels. `second` is the model's last output."""
    points = labels[:, 6:].reshape(len(labels), (labels.shape[1] - 6) // 3, 3)
    if not (len(found) and len(labels)):
        return np.zeros((len(found), len(labels)))
    if boxes.keypoint_shape:
        return _keypoint_similarities(found[:, 6:].reshape(-1, *boxes.keypoint_shape), points, labels[:, 1:5])
    if boxes.details == "angle":
        return oriented_overlaps(rotated(found), np.array(list(map(_gaussian_of, points, labels[:, 1:5]))))
    ours, truth = _predicted_masks(found, second, size), _drawn_masks(points, second.shape[1:], size)
    shared = ours @ truth.T
    return shared / (ours.sum(1)[:, None] + truth.sum(1) - shared + _TINY)


def box_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of corners."""
    (left, top, right, bottom), other = first.T[..., None], second.T
    across = (np.minimum(right, other[2]) - np.maximum(left, other[0])).clip(0)
    shared = across * (np.minimum(bottom, other[3]) - np.maximum(top, other[1])).clip(0)
    return shared / (
        (right - left) * (bottom - top) + (other[2] - other[0]) * (other[3] - other[1]) - shared + _TINY
    )


def rotated(found: np.ndarray) -> np.ndarray:
    """Return each oriented detection as the Gaussian of its area: mean x and y, both variances, and the covariance."""
    sides = found[:, 3:5] - found[:, 1:3]
    variances = np.square(sides) / 12
    along, across = variances.T
    cos, sin = np.cos(found[:, 6]), np.sin(found[:, 6])
    spread = [
        along * cos**2 + across * sin**2,
        along * sin**2 + across * cos**2,
        (along - across) * cos * sin,
    ]
    return np.column_stack([(found[:, 1:3] + found[:, 3:5]) / 2, *spread])


def oriented_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ProbIoU (Llerena et al., 2021): 1 minus the Hellinger distance of each pair of Gaussians."""
    (dx, dy), (a, b, c) = first.T[:2, :, None] - second.T[:2, None], first.T[2:, :, None] + second.T[2:, None]
    own = [(one[:, 2] * one[:, 3] - one[:, 4] ** 2).clip(0) for one in (first, second)]
    joint = (a * b - c**2).clip(_TINY)
    distance = (b * dx**2 + a * dy**2 - 2 * c * dx * dy) / joint / 4
    distance += np.log(joint / (4 * np.sqrt(np.outer(*own)) + _TINY)) / 2
    return 1 - np.sqrt(1 - np.exp(-distance.clip(0)))


def _gaussian_of(points: np.ndarray, box: np.ndarray) -> tuple[float, ...]:
    """A rectangle's area has a third of the covariance of its four corners."""
    corners = points[points[:, 2] > 0, :2]
    if len(corners) not in (0, 4):
        raise InputError(f"An oriented box needs four corners, and a label has {len(corners)}.")
    corners = corners if len(corners) else box[[[0, 1], [2, 1], [2, 3], [0, 3]],]
    (a, c), (_, b) = np.cov(corners.T, bias=True) / 3
    return (*corners.mean(0), a, b, c)


def _keypoint_similarities(ours: np.ndarray, truth: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return COCO's OKS: the mean over visible keypoints of exp(-d^2 / (2 * area * (2 * sigma)^2))."""
    if (count := ours.shape[1]) != truth.shape[1]:
        raise InputError(f"The model gives {count} keypoints, and the labels have {truth.shape[1]}.")
    sigmas = _PERSON_SIGMAS if ours.shape[1:] == (17, 3) else np.full(count, 1 / count)
    areas, seen = _AREA_OF_BOX * (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdims=True), truth[..., 2] > 0
    found, labelled = ours[:, None, :, :2], truth[..., :2]
    offsets = found - labelled
    squares = np.square(offsets).sum(3)
    return (np.exp(-squares / (8 * sigmas**2 * areas + _TINY)) * seen).sum(2) / (seen.sum(1) + _TINY)


def _predicted_masks(found: np.ndarray, prototypes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return flat masks on the prototypes' grid, each cut to its box."""
    rows, columns = prototypes.shape[1:]
    left, top, right, bottom = (found[:, 1:5] * np.tile([columns / size[1], rows / size[0]], 2)).T[
        ..., None, None
    ]
    y, x = np.ogrid[:rows, :columns]
    masks = np.tensordot(found[:, 6:].astype(np.float32), prototypes, 1) > 0
    return (
        (masks & (x >= left) & (x < right) & (y >= top) & (y < bottom))
        .reshape(len(found), -1)
        .astype(np.float32)
    )


def _drawn_masks(outlines: np.ndarray, grid: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    """Return flat masks on that grid. A pixel that two objects share goes to the smaller."""
    masks = np.array([_drawn(outline, grid, size) for outline in outlines])
    order = np.argsort(masks.sum(1), kind="stable")
    masks[order] &= masks[order].cumsum(0) == 1
    return masks.astype(np.float32)


def _drawn(outline: np.ndarray, grid: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    canvas = Image.new("L", (size[1], size[0]))
    for part in np.split(outline, np.flatnonzero(outline[:, 2] <= 0)):
        if len(corners := part[part[:, 2] > 0, :2].astype(int)) > 2:
            ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), fill=255, outline=255)
    small = canvas.transform(
        (grid[1], grid[0]), Image.Transform.EXTENT, (0, 0, *canvas.size), Image.Resampling.BILINEAR
    )
    return np.ravel(np.asarray(small) >= 127)
