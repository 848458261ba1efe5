"""Mean average precision over IoU 0.5 to 0.95, from COCO's evaluator."""

from collections.abc import Iterable, Sequence

import numpy as np

FOLDS = 16

Picture = tuple[np.ndarray, np.ndarray]  # Its detections and its labels.


def mean_average_precision(pictures: Iterable[Picture]) -> tuple[np.ndarray, int]:
    """Points for each of a few folds, whose mean is the mAP of all, and the number of pictures.

    The mAP is no sum over pictures. Disjoint folds show how it varies, and let two models be compared in pairs.
    """
    pictures = [(found, truth[truth[:, 0] >= 0]) for found, truth in pictures]
    count = min(FOLDS, len(pictures))
    classes, whole = _by_class(pictures)
    if not len(whole):
        return np.zeros(count), len(pictures)
    # A fold counts for each class by its share of that class's objects.
    shifts, weights = np.zeros((2, count, len(classes)))
    for fold in range(count):
        present, precisions = _by_class(part := pictures[fold::count])
        objects = np.concatenate([truth[:, 0] for _, truth in part])
        columns = np.searchsorted(classes, present)
        shifts[fold, columns], weights[fold, columns] = precisions, (objects[:, None] == present).sum(0)
    weights /= weights.mean(0)
    return whole.mean() + (weights * (shifts - (weights * shifts).mean(0))).mean(1), len(pictures)


def _by_class(pictures: Sequence[Picture]) -> tuple[np.ndarray, np.ndarray]:
    """The classes that have objects, and the average precision of each in points."""
    classes = np.unique(np.concatenate([truth[truth[:, 5] == 0, 0] for _, truth in pictures]))
    return classes, np.array([_average_precision(pictures, kind) for kind in classes])


def _average_precision(pictures: Sequence[Picture], kind: float) -> float:
    """One class at a time, since the evaluator takes a dict for every box."""
    from faster_coco_eval import COCO, COCOeval_faster

    pairs = ((found[found[:, 0] == kind], truth[truth[:, 0] == kind]) for found, truth in pictures)
    pictures = [pair for pair in pairs if any(map(len, pair))]
    shared = {"images": [{"id": n} for n in range(len(pictures))], "categories": [{"id": 0}]}
    found, truth = (
        COCO({**shared, "annotations": _annotations([picture[side] for picture in pictures], last)})
        for side, last in enumerate(("score", "iscrowd"))
    )
    evaluator = COCOeval_faster(truth, found, "bbox", print_function=lambda *_: None)
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.params.maxDets = [max(1, *(len(rows) for rows, _ in pictures))]
    evaluator.evaluate()
    evaluator.accumulate()
    return 100 * evaluator.eval["precision"].mean()


def _annotations(pictures: list[np.ndarray], last: str) -> list[dict]:
    rows = ((index, *row) for index, array in enumerate(pictures) for row in array.tolist())
    return [
        {
            "id": number,
            "image_id": picture,
            "category_id": 0,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": 0,
            last: value if last == "score" else int(value),
        }
        for number, (picture, _, left, top, right, bottom, value) in enumerate(rows, 1)
    ]
