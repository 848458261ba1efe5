"""Data sets that are asked for by name. Each is written once to the cache as class folders."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from edgeprune.files import cache_root

Labelled = Iterable[tuple[Image.Image, int]]

DOWNLOADS = ("cifar10", "cifar100", "fashionmnist", "food101", "kmnist", "mnist", "stl10", "svhn")


def named_folder(name: str) -> Path:
    return cache_root() / "datasets" / name.lower()


def write_class_folders(name: str, splits: Mapping[str, Labelled], classes: list[str]) -> Path:
    """Folder names lead with the class number, so that their sorted order is the data set's own."""
    folder = named_folder(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    digits = len(str(len(classes) - 1))
    names = [f"{n:0{digits}} {title}".replace("/", "-").strip() for n, title in enumerate(classes)]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for split, samples in splits.items():
            for n, (image, label) in enumerate(samples):
                path = Path(scratch, "data", split, names[label], f"{n}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path, compress_level=1)
        try:
            Path(scratch, "data").rename(folder)
        except OSError:
            if not folder.is_dir():  # else another process got there first
                raise
    return folder


def digits() -> Path:
    """The 1,797 handwritten 8x8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""
    if named_folder("digits").is_dir():
        return named_folder("digits")
    from sklearn.datasets import load_digits

    bunch = load_digits()
    images = map(Image.fromarray, np.rint(bunch.images * 255 / 16).astype(np.uint8))
    return write_class_folders("digits", {"train": zip(images, bunch.target, strict=True)}, [""] * 10)
