"""Recognises how a folder of pictures is laid out. It lists files and opens none."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgeprune.data.decode import SUFFIXES, upright_size
from edgeprune.data.pictures import Pictures
from edgeprune.data.preprocess import Task
from edgeprune.data.wording import listing
from edgeprune.errors import InputError

_SPLIT = r"(?:.+[-_ ])?(?:{})(?:[-_ ]?(?:set|data|images|\d+))?"
TRAIN, VAL, TEST = map(_SPLIT.format, ("train|training", "val|valid|validation|eval|dev", "test|testing"))
IMAGES = r"images?|imgs?|img_dir|jpegimages"
MASKS = r"masks?|labels?|annotations?|ann_dir|segmentationclass"
LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True, eq=False)
class Layout:
    """The pictures to train on and, where they are kept apart, those to validate on."""

    parts: list[Pictures]
    task: Task = "unlabelled"
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    def common_size(self) -> tuple[int, int] | None:
        """The size of the pictures, if 64 from across each part agree."""
        paths = [path for part in self.parts for path in part.paths[:: len(part.paths) // 64 + 1]]
        sizes = set(map(upright_size, paths)) - {None}
        return sizes.pop() if len(sizes) == 1 else None

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in (path for part in self.parts for path in part.paths + (part.masks or [])):
            status = os.lstat(path) if not os.path.exists(path) else os.stat(path)
            digest.update(os.fsencode(f"{path}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return digest.hexdigest()


def scan(*roots: Path) -> Layout:
    """The layout of one folder, or of a train folder and a val folder."""
    try:
        folders = list(roots) if len(roots) > 1 else _splits(roots[0])
        if all(_child(folder, IMAGES) for folder in folders):
            return _annotated(folders)
        return _classified(folders)
    except OSError as error:
        raise InputError(
            f"Cannot list {error.filename}: {error.strerror}. Check the path and its rights."
        ) from error


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name not in LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def _walk(folder: Path | str, seen: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every picture under `folder`. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in seen:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, seen | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _child(folder: Path, pattern: str) -> Path | None:
    """The subfolder whose name matches; the plainest name wins, so `train` beats `train_images`."""
    names = [e.name for e in _entries(folder) if e.is_dir() and re.fullmatch(pattern, e.name, re.IGNORECASE)]
    return folder / min(names, key=len) if names else None


def _splits(root: Path) -> list[Path]:
    train, val = _child(root, TRAIN), _child(root, VAL) or _child(root, TEST)
    if train and val:
        return [train, val]
    children = [Path(entry.path) for entry in _entries(root) if entry.is_dir()]
    alone = train or val
    # "train" is also a class, beside "car" and "ship"; as a split it has folders of its own.
    if alone and (len(children) == 1 or any(entry.is_dir() for entry in _entries(alone))):
        return [alone]
    if len(children) == 1 and any(entry.is_dir() for entry in _entries(children[0])):
        wrapped = not children[0].is_symlink() and not _child(root, IMAGES)
        return _splits(children[0]) if wrapped else [root]  # the extra level that unzipping leaves
    return [root]


def _nothing_in(folder: Path) -> InputError:
    return InputError(
        f"There are no pictures in {folder}. Give --data a folder of {listing(SUFFIXES[:4])} or similar files, "
        "with a subfolder for each class if they have labels."
    )


def _classified(folders: list[Path]) -> Layout:
    found = [_by_class(folder) for folder in folders]
    # Sorted as text, as torchvision's ImageFolder does: that is the order the model was trained with.
    classes = sorted({name for groups in found for name in groups} - {""})
    if len(classes) < 2:
        return Layout([Pictures([path for paths in groups.values() for path in paths]) for groups in found])
    notes = list(_class_notes(folders, found, classes))
    if set(found[-1]) == {""}:
        notes.append(f"{folders[-1]} has no class folders, so it is not used.")
        found.pop()
    parts = [_numbered(groups, classes) for groups in found]
    return Layout(parts, "classification", tuple(classes), notes)


def _by_class(folder: Path) -> dict[str, list[str]]:
    """The pictures of each subfolder, and under "" the loose ones."""
    groups: dict[str, list[str]] = {}
    for entry in _entries(folder):
        if entry.is_dir():
            # macOS spells accents with two code points, other systems with one.
            groups[unicodedata.normalize("NFC", entry.name)] = list(_walk(entry.path))
        elif entry.name.lower().endswith(SUFFIXES):
            groups.setdefault("", []).append(entry.path)
    if not any(groups.values()):
        raise _nothing_in(folder)
    return {name: paths for name, paths in groups.items() if paths}


def _numbered(groups: dict[str, list[str]], classes: list[str]) -> Pictures:
    if set(groups) == {""}:
        return Pictures(groups[""])
    paths = [path for name in classes for path in groups.get(name, [])]
    return Pictures(
        paths, np.repeat(np.arange(len(classes)), [len(groups.get(name, [])) for name in classes])
    )


def _class_notes(folders: list[Path], found: list[dict[str, list[str]]], classes: list[str]) -> Iterator[str]:
    for folder, groups in zip(folders, found, strict=True):
        if set(groups) == {""}:
            continue
        if "" in groups:
            yield f"Left out {len(groups[''])} pictures that lie beside the class folders of {folder}."
        if lacking := [name for name in classes if name not in groups]:
            yield f"{folder} has no pictures of {listing(lacking)}; classes are matched by name."
    if all(name.isdecimal() for name in classes) and classes != sorted(classes, key=int):
        yield (
            f"Classes are in text order, as in torchvision's ImageFolder: {listing(classes)}. "
            "If the model was trained in numeric order, pad the folder names with zeros."
        )


def _annotated(folders: list[Path]) -> Layout:
    """`images/` beside `masks/` or box files, with the splits above or below them."""
    pairs = [(_child(folder, IMAGES) or folder, _child(folder, MASKS)) for folder in folders]
    if len(pairs) == 1:
        images, masks = pairs[0]
        names = [split.relative_to(images) for split in _splits(images)]
        pairs = [(images / name, masks and _counterpart(masks, name)) for name in names]
    parts = [_paired(images, masks) for images, masks in pairs]
    if parts[0][0].masks:
        notes = [note for _, part_notes in parts for note in part_notes]
        return Layout([part for part, _ in parts if part.masks], "segmentation", notes=notes)
    boxes = "Box labels are not read: the pictures are used without labels, and no mAP is measured."
    return Layout([Pictures(part.paths) for part, _ in parts], notes=[boxes] if pairs[0][1] else [])


def _counterpart(masks: Path, split: Path) -> Path:
    return _child(masks, re.escape(split.name)) or masks


def _paired(images: Path, masks: Path | None) -> tuple[Pictures, list[str]]:
    paths = list(_walk(images))
    if not paths:
        raise _nothing_in(images)
    by_name = {_stem(path, masks): path for path in _walk(masks)} if masks else {}
    if not by_name:
        return Pictures(paths), [f"{images} has no masks, so it is not used."]
    matched = {path: by_name[stem] for path in paths if (stem := _stem(path, images)) in by_name}
    if not matched:
        raise InputError(f"No picture in {images} has a mask in {masks}. Name each mask after its picture.")
    lonely = [path for path in paths if path not in matched]
    notes = [f"Left out {len(lonely)} pictures that have no mask: {listing(lonely)}."] if lonely else []
    return Pictures(list(matched), masks=list(matched.values())), notes


def _stem(path: str, folder: Path) -> str:
    stem = os.path.splitext(path[len(str(folder)) :])[0]
    return unicodedata.normalize("NFC", stem).lower().removesuffix("_mask")
