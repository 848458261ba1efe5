"""Further images with no labels, which the dense model labels during distillation."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from edgeprune.data.folders import Layout
from edgeprune.data.images import Images, ImageSource
from edgeprune.data.separation import shared
from edgeprune.data.split import Dataset, Split
from edgeprune.data.tree import walk
from edgeprune.errors import InputError


def with_unlabelled(dataset: Dataset, folder: Path) -> Dataset:
    """Add every image under `folder` that no split has. One of val's would hide the loss that val is there to show."""
    train = dataset.train.source
    if not isinstance(train, ImageSource) or not train.images:
        raise InputError("--unlabelled needs --data to be image files, and a model that takes them as NCHW.")
    if not folder.is_dir() or not (paths := list(walk(folder))):
        raise InputError(f"There are no images in {folder}. Give --unlabelled a folder of them.")
    images = Images(paths)
    extra, identities = (
        Split(ImageSource(images, train.pixels), np.arange(len(paths))),
        cache(lambda one: one.identities()),
    )
    splits = filter(None, (dataset.train, dataset.val, dataset.test))
    if (known := np.any([shared(extra, split, identities) for split in splits], 0)).all():
        raise InputError(f"Every image in {folder} is in --data already. Give --unlabelled further ones.")
    notes = [f"Left out {known.sum():,} unlabelled images that are also in the data."] if known.any() else []
    return replace(
        dataset,
        unlabelled=extra.subset(np.flatnonzero(~known)),
        digest=lambda: f"{dataset.digest()} {Layout([images]).digest()}",
        remarks=(*dataset.remarks, *notes),
    )
