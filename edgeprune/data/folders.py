"""Recognises how a folder of pictures is laid out. It lists files and decodes none."""

import contextlib
import hashlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgeprune.data.decode import upright_size
from edgeprune.data.masks import LABELS, label_folders, pair
from edgeprune.data.pictures import Pictures
from edgeprune.data.preprocess import Task
from edgeprune.data.tree import children, entries, is_picture, nothing_in, splits, walk
from edgeprune.data.wording import listing
from edgeprune.errors import InputError

BOXES = "Box labels are not read: the pictures are used without labels, and no mAP is measured."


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
        """Of every file's path, size and time of change."""
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(b"|" if part.classes is None else part.classes.tobytes())
            for path in part.paths + (part.masks or []):
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    digest.update(
                        os.fsencode(f"{os.path.abspath(path)}/{status.st_size}/{status.st_ctime_ns}/")
                    )
        return digest.hexdigest()


def scan(*roots: Path) -> Layout:
    """The layout of one folder, or of a train folder and a val folder."""
    try:
        pairs = label_folders(list(roots) if len(roots) > 1 else splits(roots[0]))
        folders = [images for images, _ in pairs]
        if paired := _segmented(pairs):
            return paired
        layout = _classified(folders)
        if layout.task == "unlabelled" and (pairs[0][1] or _has_boxes(roots[0], folders[0])):
            layout.notes.append(BOXES)
        return layout
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error


def _has_boxes(root: Path, pictures: Path) -> bool:
    names = [entry.name.lower() for entry in entries(pictures)]
    one_each = sum(name.endswith((".xml", ".txt")) for name in names) > len(names) / 4
    return one_each or any(name.endswith("coco.json") for name in names) or bool(children(root, LABELS))


def _segmented(pairs: list[tuple[Path, list[Path]]]) -> Layout | None:
    parts, notes = [], []
    for images, candidates in pairs:
        if paired := pair(images, candidates):
            parts.append(paired[0])
            notes += paired[1]
        else:
            notes.append(f"{images} has no masks, so it is not used.")
    return Layout(parts, "segmentation", notes=notes) if parts else None


def _classified(folders: list[Path]) -> Layout:
    found = [_by_class(folder) for folder in folders]
    if len(found[-1]) == 1 and not set(found[-1]) <= set(found[0]):  # as in test/unknown/*.jpg
        found[-1] = {"": found[-1].popitem()[1]}
    # Sorted as text, as torchvision's ImageFolder does: that is the order the model was trained with.
    classes = sorted({name for groups in found for name in groups} - {""})
    if len(classes) < 2:
        return Layout([Pictures([path for paths in groups.values() for path in paths]) for groups in found])
    notes = list(_class_notes(folders, found, classes))
    if set(found[-1]) == {""}:
        notes.append(f"{folders[-1]} has no class folders, so it is not used.")
        found.pop()
    return Layout([_numbered(groups, classes) for groups in found], "classification", tuple(classes), notes)


def _by_class(folder: Path) -> dict[str, list[str]]:
    """The pictures of each subfolder, and under "" the loose ones."""
    groups: dict[str, list[str]] = {}
    for entry in entries(folder):
        if entry.is_dir():
            # macOS spells accents with two code points, other systems with one.
            name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))
            groups[name] = list(walk(entry.path))
        elif is_picture(entry):
            groups.setdefault("", []).append(entry.path)
    if not any(groups.values()):
        raise nothing_in(folder)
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
