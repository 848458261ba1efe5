"""A model's score on validation data, from its outputs on the device."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from edgeprune.data import Split, open_for_model
from edgeprune.device import Device
from edgeprune.errors import InputError
from edgeprune.harness.paths import PathLike
from edgeprune.harness.results import Accuracy
from edgeprune.tasks import evaluate


def score(
    model: Path, data: PathLike, device: Device, batch_size: int, reference: Path | None
) -> tuple[Accuracy, list[str]]:
    """The accuracy and the data's notes. Data with no labels scores closeness to `reference`."""
    with ExitStack() as stack:
        session = stack.enter_context(device.open(model, batch_size=batch_size))
        dataset = open_for_model(data, model, [each.shape for each in session.inputs])
        if dataset.val.labelled:
            reference = None
        elif reference is None:
            raise InputError(
                f"{data} has no labels, and there is no second model to compare {model} with. "
                "Give labelled data, or a baseline model."
            )
        run_reference = stack.enter_context(device.open(reference, batch_size)).run if reference else None
        result = evaluate(session.run, dataset.val, dataset.task, run_reference)
    return Accuracy(score=result, fingerprint=_fingerprint(dataset.val, reference)), dataset.notes


def unpruned(model: Path) -> Path | None:
    """The baseline.onnx of the build folder that holds `model`, if it is in one."""
    path = model.with_name("baseline.onnx")
    return path if path.is_file() and model.with_name("report.json").is_file() else None


def _fingerprint(split: Split, reference: Path | None) -> str:
    """Of the contents, since every CI checkout gives the same files new paths and dates."""
    digest = hashlib.sha256(reference.read_bytes() if reference else b"")
    for inputs, labels in split.readable().batches(16):
        for array in inputs if labels is None else (*inputs, labels):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
