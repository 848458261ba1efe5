"""From what the user gave as `data` to a Dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeprune.data import boxes
from edgeprune.data.arrays import TableSource
from edgeprune.data.folders import Layout, scan
from edgeprune.data.images import ImageSource
from edgeprune.data.named import digits, named_folder
from edgeprune.data.npz import read_npz
from edgeprune.data.objects import read_objects
from edgeprune.data.preprocess import HoldOut, Pixels, Preprocess
from edgeprune.data.split import Dataset, Source, Split
from edgeprune.data.tables import Table
from edgeprune.data.wording import dimensions
from edgeprune.errors import InputError, similar_file
from edgeprune.files import validated

VAL_FRACTION = 0.2
MAX_VAL = 5000
MAX_SIDE = 8192

Found = Layout | list[Table]
Shape = Sequence[int | None]


def find(data: Any) -> Found:
    """List the samples without decoding any; quick enough to come before the model is loaded."""
    parts = data if isinstance(data, tuple | list) and len(data) in (2, 3) else [data]
    if not all(isinstance(part, str | os.PathLike) for part in parts):
        return read_objects(data)
    paths = [_existing(part) for part in parts]
    if all(path.is_dir() for path in paths) or (
        len(paths) == 1 and paths[0].suffix.lower() in boxes.FILE_SUFFIXES
    ):
        return scan(*paths)
    if all(path.suffix.lower() == ".npz" for path in paths):
        return [table for path in paths for table in read_npz(path)][: max(len(paths), 3 * (len(paths) == 1))]
    raise InputError(
        f"{paths[-1]} is not a folder, an .npz, a data.yaml or a COCO file. Give --data the folder that holds the images."
    )


def _existing(data: str | os.PathLike[str]) -> Path:
    path = Path(data).expanduser()
    if str(data) and path.exists():
        return path
    if str(data) == "digits":
        return digits()
    if str(data).isalnum() and named_folder(str(data)).is_dir():
        return named_folder(str(data))
    raise InputError(
        f"There is no folder or file '{data}' to read data from.{similar_file(path) or ' Check --data.'}"
    )


def choose_pixels(layout: Layout, settings: dict[str, Any], *, settled: bool = False) -> Pixels:
    """Fill in what `settings` leaves open from the images themselves. `settled` ones came from training."""
    own = None if settled else layout.common_size()
    size = settings.get("size") or own
    if size is None:
        raise InputError(
            "The images differ in size and the model names none. Give --input-size, such as 224."
        )
    if max(size) > MAX_SIDE:
        raise InputError(f"An input size of {dimensions(size)} is over the limit of {MAX_SIDE} a side.")
    chosen = {"resize": "crop" if layout.task == "classification" else "stretch", **settings, "size": size}
    if layout.task == "segmentation":
        chosen |= {"resize": "stretch", "crop_fraction": 1.0}
    elif layout.task == "detection" and chosen["resize"] == "crop":
        chosen |= {"resize": "letterbox", "crop_fraction": 1.0}
    elif own == tuple(size):
        chosen["crop_fraction"] = 1.0
    channels = 1 if chosen.get("colour") == "grey" else 3
    for name in ("mean", "std"):
        usual = Pixels.model_fields[name].default
        values = np.atleast_1d(
            chosen.get(name, usual if channels == 3 else round(np.mean(usual), 3))
        ).tolist()
        if len(values) not in (1, channels):
            raise InputError(
                f"--{name} has {len(values)} values, but the model's input has {channels} channels."
            )
        if max(values) > 5:
            raise InputError(
                f"--{name} applies to pixels that run from 0 to 1. Divide {max(values):g} by 255."
            )
        chosen[name] = values * (channels // len(values))
    return validated(Pixels, chosen, "Preprocessing")


def open_dataset(
    found: Found, pixels: Pixels | None, inputs: Sequence[str], seed: int, earlier: HoldOut | None = None
) -> Dataset:
    """Splits of `found` for a model with these inputs. Labels are as stored until `match_outputs`."""
    dataset = unsplit(found, pixels, inputs)
    if dataset.val is not dataset.train:
        return dataset
    # Another seed would put samples that the model was trained on into val.
    same_data = earlier and earlier.total == len(dataset.train)
    return held_out(
        dataset, earlier if earlier and same_data else HoldOut(seed=seed, total=len(dataset.train))
    )


def unsplit(found: Found, pixels: Pixels | None, inputs: Sequence[str]) -> Dataset:
    """Where the data have no val split, val is train."""
    sources: list[Source]
    notes: tuple[str, ...]
    if isinstance(found, Layout):
        if len(inputs) != 1 or pixels is None:
            raise InputError(
                f"The model takes {len(inputs)} inputs, but a folder gives one. Use an .npz with x0, x1, ..."
            )
        sources = [ImageSource(part, pixels) for part in found.parts]
        preprocess = Preprocess(image=pixels, task=found.task, classes=found.classes)
        notes = tuple(found.notes)
    else:
        sources, preprocess, notes = [TableSource(table, inputs) for table in found], Preprocess(), ()
        shapes = [[array.shape[1:] for array in source.batch(np.array([0])).inputs] for source in sources]
        if len(sources) == 3 and (shapes[2], sources[2].labelled) != (shapes[1], sources[1].labelled):
            del sources[2], shapes[2]
            notes = ("The test split lacks val's labels or shape, so it is not used.",)
        if shapes[0] != shapes[-1] or sources[0].labelled > sources[-1].labelled:
            raise InputError(
                "Train and val differ in the shape of their inputs, or val lacks labels. Make them alike."
            )
    splits = [Split(source, np.arange(len(source))) for source in sources]
    test = splits.pop() if len(splits) == 3 else None
    return Dataset(splits[0], splits[-1], preprocess, lambda: _digest(found), notes, test=test)


def _digest(found: Found) -> str | None:
    digests = [found.digest()] if isinstance(found, Layout) else [table.digest() for table in found]
    return " ".join(map(str, digests)) if all(digests) else None


def held_out(dataset: Dataset, hold_out: HoldOut) -> Dataset:
    total = hold_out.total
    if total < 2:
        raise InputError("The data hold one sample. Give at least two, and some hundreds for a sound result.")
    train, val = dataset.train.partition(min(max(round(total * VAL_FRACTION), 1), MAX_VAL), hold_out.seed)
    note = f"There is no val split, so {len(val)} of {total} samples are held out (seed {hold_out.seed})."
    preprocess = dataset.preprocess.model_copy(update={"hold_out": hold_out})
    return replace(dataset, train=train, val=val, preprocess=preprocess, remarks=(*dataset.remarks, note))


def image_settings(shape: Shape) -> dict[str, Any]:
    """What an input of this shape, batch first, says about the images that it takes."""
    if len(shape) != 4 or shape[1] not in (1, 3, None):
        raise InputError(
            f"The model's input is {dimensions(shape)}, not images as Nx3xHxW or Nx1xHxW. "
            "Give --data an .npz of arrays in that shape."
        )
    return {"colour": "grey" if shape[1] == 1 else "RGB"} | (
        {"size": tuple(shape[2:])} if all(shape[2:]) else {}
    )


def check_shapes(dataset: Dataset, shapes: Sequence[Shape]) -> None:
    for array, shape in zip(dataset.val.batch([0]).inputs, shapes, strict=True):
        if len(shape) != array.ndim or any(
            a not in (None, b) for a, b in zip(shape[1:], array.shape[1:], strict=True)
        ):
            step = (
                "Leave out --input-size" if dataset.preprocess.image else "RowStore the arrays in that shape"
            )
            raise InputError(
                f"The model takes {dimensions(shape[1:])} for each sample, but the data are "
                f"{dimensions(array.shape[1:])}. {step}, or export the model again."
            )
