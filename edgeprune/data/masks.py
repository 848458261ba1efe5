"""Pairs images with their segmentation masks."""

import os
import re
import unicodedata
from pathlib import Path

from edgeprune.data.images import Images
from edgeprune.data.tree import IMAGES, children, nothing_in, splits, walk
from edgeprune.data.wording import listing
from edgeprune.errors import InputError

LABELS = r"masks?|labels?|annot|annotations?|ann_dir|segmentationclass"


def label_folders(folders: list[Path]) -> list[tuple[Path, list[Path]]]:
    """For each split, the folder of its images and those that may hold their masks or boxes."""
    if all(children(folder, IMAGES) for folder in folders[:2]):
        pairs = [(images, children(one, LABELS)) for one in folders for images in children(one, IMAGES)[:1]]
        if len(pairs) > 1:
            return pairs
        images, labels = pairs[0]
        return [(split, [_counterpart(one, split.name) for one in labels]) for split in splits(images)]
    if len(folders) == 1:
        return [(folders[0], [])]
    return [(one, children(one.parent, rf"{re.escape(one.name)}[-_]?({LABELS})")) for one in folders]


def _counterpart(labels: Path, split: str) -> Path:
    return next(iter(children(labels, re.escape(split))), labels)


def pair(images: Path, candidates: list[Path]) -> tuple[Images, list[str]] | None:
    """The images that have a mask, and a note on those that have not. None if there are no masks."""
    masks = {_stem(path, folder): path for folder in reversed(candidates) for path in walk(folder)}
    if not masks:
        return None
    paths = list(walk(images))
    if not paths:
        raise nothing_in(images)
    matched = {path: masks[stem] for path in paths if (stem := _stem(path, images)) in masks}
    if not matched:
        raise InputError(
            f"No image in {images} has a mask in {candidates[0]}. Name each mask after its image."
        )
    lonely = [path for path in paths if path not in matched]
    notes = [f"Left out {len(lonely)} images that have no mask: {listing(lonely)}."] if lonely else []
    return Images(list(matched), masks=list(matched.values())), notes


def _stem(path: str, folder: Path) -> str:
    stem = os.path.splitext(path[len(str(folder)) :])[0]
    return unicodedata.normalize("NFC", stem).lower().removesuffix("_mask")
