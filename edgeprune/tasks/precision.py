"""Mean average precision over IoU 0.5 to 0.95, from COCO's evaluator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from edgeprune.tasks.metrics import ClassScore

FOLDS = 16


class Scored(NamedTuple):
    """One image's detections, best first, and its labels."""

    found: np.ndarray
    truth: np.ndarray
    similarities: np.ndarray | None = None  # Of each pair, where they are not compared as boxes.

    def of_class(self, kind: float) -> "Scored":
        ours, theirs = self.found[:, 0] == kind, self.truth[:, 0] == kind
        chosen = None if self.similarities is None else self.similarities[np.ix_(ours, theirs)]
        return Scored(self.found[ours, :6], self.truth[theirs, :6], chosen)


def mean_average_precision(scored: Iterable[tuple]) -> tuple[np.ndarray, int, dict[int, ClassScore]]:
    """Return points for each of a few folds, whose mean is the mAP; the number of images; and each class's AP.

    The mAP is no sum over images. Disjoint folds show how it varies, and let two models be compared in pairs.
    """
    images = [Scored(*image) for image in scored]
    count = min(FOLDS, len(images))
    classes, whole = _by_class(images)
    if not len(whole):
        return np.zeros(count), len(images), {}
    # A fold counts for each class by its fraction of that class's objects.
    shifts, weights = np.zeros((2, count, len(classes)))
    for fold in range(count):
        present, precisions = _by_class(part := images[fold::count])
        objects = np.concatenate([image.truth[:, 0] for image in part])
        columns = np.searchsorted(classes, present)
        shifts[fold, columns], weights[fold, columns] = precisions, (objects[:, None] == present).sum(0)
    rows = zip(classes.tolist(), whole.tolist(), weights.sum(0).tolist(), strict=True)
    by_class = {int(number): ClassScore(value, int(objects)) for number, value, objects in rows}
    weights /= weights.mean(0)
    return whole.mean() + (weights * (shifts - (weights * shifts).mean(0))).mean(1), len(images), by_class


def _by_class(images: Sequence[Scored]) -> tuple[np.ndarray, np.ndarray]:
    """The classes that have objects, and the average precision of each in points."""
    labels = np.concatenate([truth[:, :6] for _, truth, _ in images])
    counted = (labels[:, 5] == 0) & (labels[:, 0] >= 0)
    classes = np.unique(labels[counted, 0])
    return classes, np.array([_average_precision(images, kind) for kind in classes])


def _average_precision(images: Sequence[Scored], kind: float) -> float:
    """One class at a time, since the evaluator takes a dict for every box."""
    from faster_coco_eval import COCO, COCOeval_faster

    images = [one for image in images if len((one := image.of_class(kind)).found) or len(one.truth)]
    shared = {"images": [{"id": n} for n in range(len(images))], "categories": [{"id": 0}]}
    found, truth = (
        COCO({**shared, "annotations": _annotations([image[:2][side] for image in images], last)})
        for side, last in enumerate(("score", "iscrowd"))
    )
    evaluator = COCOeval_faster(truth, found, "bbox", print_function=lambda *_: None)
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.params.maxDets = [max(1, *(len(rows) for rows, _, _ in images))]
    if images[0].similarities is not None:
        evaluator.computeIoU = lambda image, _: (
            images[image].similarities if all(map(len, images[image][:2])) else []
        )
    evaluator.evaluate()
    evaluator.accumulate()
    return 100 * evaluator.eval["precision"].mean()


def _annotations(images: list[np.ndarray], last: str) -> list[dict]:
    rows = ((index, *row) for index, array in enumerate(images) for row in array.tolist())
    return [
        {
            "id": number,
            "image_id": image,
            "category_id": 0,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": 0,
            last: value if last == "score" else int(value),
        }
        for number, (image, _, left, top, right, bottom, value) in enumerate(rows, 1)
    ]
