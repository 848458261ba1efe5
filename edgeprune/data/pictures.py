"""Image files as a source of batches, decoded on first use."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image, UnidentifiedImageError

from edgeprune.data.boxes.marks import Marks
from edgeprune.data.decode import BROKEN, read_mask, read_picture
from edgeprune.data.preprocess import Pixels
from edgeprune.data.split import Batch
from edgeprune.data.store import Store
from edgeprune.data.wording import listing
from edgeprune.errors import InputError

BROKEN_SHARE = 0.05
BROKEN_FLOOR = 5
THREADS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True, eq=False)
class Pictures:
    """Image files, each with a class number, a mask file, boxes or nothing."""

    paths: list[str]
    classes: np.ndarray | None = None
    masks: list[str] | None = None
    boxes: list[Marks] | None = None


class PictureSource:
    images = True

    def __init__(self, pictures: Pictures, pixels: Pixels) -> None:
        self.pictures, self.pixels = pictures, pixels
        self.strata = pictures.classes
        self.labelled = pictures.classes is not None or bool(pictures.masks or pictures.boxes)
        self._store = Store()
        self._broken: dict[int, str] = {}
        self._turned: set[int] = set()
        self._boxes: dict[int, np.ndarray] = {}  # In the input's pixels.
        # Spelt out for a whole picture: NumPy is several times slower when it broadcasts three channels.
        mean, std = np.array(pixels.mean), np.array(pixels.std)
        self._scale = np.full(pixels.shape, 1 / (255 * std), np.float32)
        self._shift = np.full(pixels.shape, mean / std, np.float32)

    def __len__(self) -> int:
        return len(self.pictures.paths)

    def readable(self, rows: np.ndarray) -> np.ndarray:
        wanted = rows.tolist()
        fresh = [row for row in dict.fromkeys(wanted) if row not in self._store and row not in self._broken]
        if fresh:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(self._decode_all, (fresh[n : n + 8] for n in range(0, len(fresh), 8))))
        return np.array([row in self._store for row in wanted], dtype=bool)

    def batch(self, rows: np.ndarray) -> Batch:
        self.readable(rows)
        inputs = np.empty((len(rows), *self.pixels.shape), np.float32)
        masks = np.empty((len(rows), *self.pixels.size), np.uint8) if self.pictures.masks else None
        stored = np.empty(self.pixels.shape, np.uint8)
        for n, (row, picture) in enumerate(zip(rows.tolist(), inputs, strict=True)):
            self._store.read(row, [stored] if masks is None else [stored, masks[n]])
            picture[...] = stored  # one picture at a time stays in the CPU's cache
            picture *= self._scale
            picture -= self._shift
        labels = self._padded_boxes(rows) if self.pictures.boxes else masks
        return Batch((inputs.transpose(0, 3, 1, 2),), labels if self.strata is None else self.strata[rows])

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """Class numbers; for masks, the values that occur in them, at full size."""
        if self.strata is not None:
            return self.strata[rows]
        counts = np.zeros(256, np.int64)
        for row in rows if (masks := self.pictures.masks or []) else ():
            with contextlib.suppress(*BROKEN):
                counts += read_mask(masks[row]).histogram()
        return np.flatnonzero(counts)

    def notes(self) -> list[str]:
        notes = []
        if self._broken:
            notes.append(
                f"Skipped {len(self._broken)} broken files: {listing(sorted(self._broken.values()))}."
            )
        if self._turned:
            where = os.path.commonpath([self.pictures.paths[row] for row in self._turned])
            notes.append(f"Turned {len(self._turned)} pictures upright by their EXIF orientation ({where}).")
        return notes

    def _padded_boxes(self, rows: np.ndarray) -> np.ndarray:
        """[pictures, objects, 6], made up with rows of -1."""
        found = [self._boxes[row] for row in rows.tolist()]
        padded = np.full((len(found), max(1, *map(len, found)), 6), -1, np.float32)
        for boxes, place in zip(found, padded, strict=True):
            place[: len(boxes)] = boxes
        return padded

    def _placed(self, marks: Marks, picture: Image.Image) -> np.ndarray:
        if marks.fault:
            raise ValueError(marks.fault)
        if marks.aspect and not _same_shape(marks.aspect, picture):
            raise ValueError("its labels state another shape than that of the upright picture")
        left, top, width, height = self.pixels.frame(*picture.size)
        return marks.rows * (1, width, height, width, height, 1) + (0, left, top, left, top, 0)

    def _decode_all(self, rows: list[int]) -> None:
        for row in rows:
            try:
                self._store.write(row, self._decode(row))
            except BROKEN as error:
                reason = "not an image" if isinstance(error, UnidentifiedImageError) else str(error)
                self._give_up_on(row, reason)

    def _decode(self, row: int) -> list[np.ndarray]:
        picture, turned = read_picture(self.pictures.paths[row], self.pixels)
        if turned:
            self._turned.add(row)
        if self.pictures.boxes:
            self._boxes[row] = self._placed(self.pictures.boxes[row], picture)
        if not self.pictures.masks:
            return [self.pixels.fit(picture)]
        try:
            mask = read_mask(self.pictures.masks[row])
        except BROKEN as error:
            raise ValueError(f"its mask cannot be read: {error}") from error
        if not _same_shape(mask.width / mask.height, picture):
            raise ValueError(f"its mask, {mask.height}x{mask.width}, is not the shape of the upright picture")
        return [self.pixels.fit(picture), self.pixels.fit(mask, "nearest")]

    def _give_up_on(self, row: int, reason: str) -> None:
        self._broken[row] = f"{self.pictures.paths[row]} ({reason})"
        # A few broken files that happen to come first must not stop a large, sound data set.
        tried = max(len(self._store) + len(self._broken), min(len(self), 1000))
        if len(self._broken) > max(BROKEN_FLOOR, BROKEN_SHARE * tried):
            raise InputError(
                f"Over {BROKEN_SHARE:.0%} of the pictures are broken: "
                f"{listing(sorted(self._broken.values()))}. Copy the data again, or remove those files."
            )


def _same_shape(aspect: float, picture: Image.Image) -> bool:
    return 0.95 < aspect / (picture.width / picture.height) < 1.05
