"""The model and its data, ready for the pipeline."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeprune.data import Dataset
from edgeprune.data.named import DOWNLOADS, named_folder
from edgeprune.data.opening import find
from edgeprune.models.spec import function, parse

if TYPE_CHECKING:
    import onnx

    from edgeprune.network import Network

Numbers = float | tuple[float, ...] | list[float]


@dataclass(frozen=True)
class Subject:
    model: "Network | onnx.ModelProto"
    dataset: Dataset
    notes: list[str]  # about the model; the data's are `dataset.notes`


def prepare(
    model: Any,
    data: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    input_size: tuple[int, int] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    seed: int = 0,
    new_head: bool = False,
    allow_pickle: bool = False,
    ignore_index: int | None = None,
    metric: Any = None,
    loss: Any = None,
) -> Subject:
    """Load both and fit them to each other, or raise InputError. A module that is passed is not changed."""
    spec = parse(model, weights, allow_pickle)
    metric, loss = function(metric, "--metric"), function(loss, "--loss")
    if (
        isinstance(data, str)
        and data.lower() in DOWNLOADS
        and not (Path(data).exists() or named_folder(data).exists())
    ):
        from edgeprune.models.zoo import download_dataset

        download_dataset(data)
    found = find(data)
    from edgeprune.models.fitting import Request, fit
    from edgeprune.models.functions import as_loss, as_metric

    settings = {
        key: value for key, value in (("size", input_size), ("mean", mean), ("std", std)) if value is not None
    }
    own = (as_metric(metric) if metric else None, as_loss(loss) if loss else None)
    return Subject(*fit(spec, Request(found, settings, seed, new_head, ignore_index, *own)))


def prepare_alone(
    model: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    input_size: tuple[int, int] | None = None,
    allow_pickle: bool = False,
) -> "Network | onnx.ModelProto":
    """The model with no data, for looking at its structure."""
    spec = parse(model, weights, allow_pickle)
    from edgeprune.models.fitting import capture_alone

    return capture_alone(spec, input_size)
