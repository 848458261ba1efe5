"""Scores a model on a split: against its labels or, with none, against a reference model."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from edgeprune import progress
from edgeprune.cache import as_bytes
from edgeprune.data import Arrays, Run, Split, Task
from edgeprune.errors import InputError
from edgeprune.tasks.detection import detections
from edgeprune.tasks.metrics import (
    ClassScore,
    closeness,
    leads,
    matches,
    mean_iou,
    predicted_classes,
    recalls,
)
from edgeprune.tasks.precision import mean_average_precision

Z = 1.96
OWN_METRIC = "score"
SOFTNESS = 0.2  # Of the typical lead.
BATCH_VALUES = 1 << 21

Results = Iterator[tuple[Arrays, Arrays]]


class Score(BaseModel):
    """A metric with its 95% interval: in points from 0 to 100, unless it is the user's own.

    `value` is the mean of `per_sample`, which for mAP has an entry for each fold of the samples.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    metric: str
    value: float
    low: float
    high: float
    count: int
    chance: float | None = None  # what guessing would score; None without class labels
    per_sample: np.ndarray = Field(default_factory=lambda: np.empty(0), exclude=True, repr=False)
    # Like `per_sample`, but a narrow win or miss counts in part. Paired differences have half the variance.
    smoothed: np.ndarray = Field(default_factory=lambda: np.empty(0), exclude=True, repr=False)
    by_class: dict[int, ClassScore] = Field(default={}, exclude=True, repr=False)  # Recall, IoU or AP.
    # A classifier's rows of true class and predicted class, for each readable sample.
    answers: np.ndarray = Field(default_factory=lambda: np.empty((0, 2), int), exclude=True, repr=False)


def _to_bytes(score: Score) -> bytes:
    return json.dumps(dict(score), default=lambda array: array.tolist()).encode()


def _from_bytes(data: bytes) -> Score:
    values = json.loads(data)
    return Score(**values | {key: np.array(values[key]) for key in ("per_sample", "smoothed", "answers")})


StoredScore = Annotated[Score, as_bytes(_to_bytes, _from_bytes)]


def evaluate(run: Run, split: Split, task: Task, reference: Run | None = None) -> Score:
    """Labels are compared with the model's first output. `reference` is called only where there are none."""
    results = _results(run, split, reference)
    if task.metric:
        return _by_own_metric(task.metric, results)
    if task.boxes and split.labelled:
        size = split.batch([0]).inputs[0].shape[2:]
        found = (zip(detections(task.boxes, ours, size), labels[0], strict=True) for ours, labels in results)
        points, count, by_class = mean_average_precision(chain.from_iterable(found))
        return _score("mAP50-95", points, 0).model_copy(update={"count": count, "by_class": by_class})
    if task.kind == "classification":
        return _top1(results, split.labelled)
    if task.kind != "segmentation":
        pairs = ((ours[: len(truth)], truth) for ours, truth in results)
        return _score("R2" if split.labelled else "closeness", closeness(pairs))
    if not split.labelled:
        winners = ((predicted_classes(ours[0]), predicted_classes(theirs[0])) for ours, theirs in results)
        return _score("pixel agreement", matches(winners))
    points, chance, by_class = mean_iou((predicted_classes(ours[0]), labels[0]) for ours, labels in results)
    return _score("mIoU", points, chance).model_copy(update={"by_class": by_class})


def _top1(results: Results, labelled: bool) -> Score:
    """With no labels, the reference model's classes stand in for them."""
    pairs = ((ours[0], truth[0] if labelled else predicted_classes(truth[0])) for ours, truth in results)
    columns = ((predicted_classes(ours).ravel(), truth.ravel(), leads(ours, truth)) for ours, truth in pairs)
    guesses, labels, lead = (np.concatenate(column) for column in zip(*columns, strict=True))
    points, by_class = matches([(guesses, labels)]), recalls(guesses, labels)
    details = {"by_class": by_class, "answers": np.column_stack([labels, guesses])}
    if not labelled:
        return _score("top-1 agreement", points).model_copy(update=details)
    smoothed = 50 + 50 * np.tanh(lead / (SOFTNESS * np.median(abs(lead)) + 1e-30))
    score = _score("top-1", points, 100 / max(len(by_class), 2))
    return score.model_copy(update={**details, "smoothed": smoothed})


def check_above_chance(score: Score) -> None:
    """Refuse a baseline that does little better than guessing: whatever is built on it would be worthless."""
    if score.chance is None:
        return
    lead, room = score.value - score.chance, 100 - score.chance
    # On few samples a small lead can be luck.
    if lead > max(min(score.chance / 2, room / 10), 1) and (score.low > score.chance or lead > room / 4):
        return
    raise InputError(
        f"The model scores {score.value:.1f} {score.metric} on {score.count} samples, "
        f"and guessing scores {score.chance:.1f}. Check that it has trained weights (--weights), "
        "that --input-size, --mean and --std are those of its training, "
        "and that the classes are in its order."
    )


def check_direction(run: Run, split: Split, task: Task) -> None:
    """Refuse a metric of the user's that likes worse outputs: a search would take damage for progress."""
    random = np.random.default_rng(0)

    def noisy(amount: float) -> Run:
        return lambda inputs: [
            (output + amount * output.std() * random.standard_normal(output.shape)).astype(output.dtype)
            for output in run(inputs)
        ]

    # A little noise, since a metric such as PSNR has no value where the output is exact.
    sound, harmed = (evaluate(noisy(amount), split, task, run).value for amount in (0.01, 3))
    if harmed >= sound:
        raise InputError(
            f"--metric gives {sound:.4g} for the model, and {harmed:.4g} with noise on its outputs. "
            "Higher must be better: for an error, return its negative."
        )


def bounds(metric: str) -> tuple[float, float]:
    return (-np.inf, np.inf) if metric == OWN_METRIC else (0, 100)


def _by_own_metric(metric: Callable[..., float], results: Results) -> Score:
    points = [
        metric(*([array[n : n + 1] for array in side] for side in (ours, truth)))
        for ours, truth in results
        for n in range(len(ours[0]))
    ]
    return _score(OWN_METRIC, np.array(points))


def _results(run: Run, split: Split, reference: Run | None) -> Results:
    """The model's outputs and what they should be, batch by batch."""
    if not split.labelled and reference is None:
        raise InputError("The data have no labels, and there is no reference model to compare with.")
    with progress.bar("Scoring", len(split)) as advance:
        split = split.readable()
        size = min(max(BATCH_VALUES // sum(array.size for array in split.batch([0]).inputs), 1), 256)
        for n, (inputs, labels) in enumerate(split.batches(size), 1):
            outputs = run(inputs)
            if labels is not None:
                yield outputs, [labels]
            elif reference:
                yield outputs, reference(inputs)
            advance(n * size)


def _score(metric: str, points: np.ndarray, chance: float | None = None) -> Score:
    count, value = len(points), points.mean()
    centre, margin = value, Z * points.std() / np.sqrt(max(count - 1, 1))
    if metric.startswith("top-1"):  # Wilson's interval, which stays honest near 0 and 100
        centre = (count * value + 50 * Z**2) / (count + Z**2)
        margin = Z * np.sqrt(count * value * (100 - value) + (50 * Z) ** 2) / (count + Z**2)
    value, low, high = np.clip([value, centre - margin, centre + margin], *bounds(metric)).tolist()
    return Score(
        metric=metric,
        value=value,
        low=low,
        high=high,
        count=count,
        chance=chance,
        per_sample=points,
        smoothed=points,
    )
