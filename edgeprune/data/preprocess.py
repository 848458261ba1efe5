"""The one definition of how a picture becomes a model input, and what the outputs mean: preprocess.json."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, PositiveInt

from edgeprune.errors import InputError
from edgeprune.files import validated

FORMAT = 1
FILE_NAME = "preprocess.json"

Arrays = Sequence[np.ndarray]
Run = Callable[[Arrays], Arrays]
Task = Literal["classification", "segmentation", "regression", "unlabelled"]


class Pixels(BaseModel):
    """Turn upright, convert to `colour`, resize to `size`, then (value / 255 - mean) / std, as NCHW."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[PositiveInt, PositiveInt]
    resize: Literal["crop", "stretch"] = "crop"
    crop_fraction: float = Field(1.0, gt=0, le=1)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    colour: Literal["RGB", "grey"] = "RGB"
    mean: tuple[FiniteFloat, ...] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, ...] = (0.229, 0.224, 0.225)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, 3 if self.colour == "RGB" else 1)

    def fit(self, image: Image.Image, interpolation: str | None = None) -> np.ndarray:
        """`image` at the input size. Only the part that survives the crop is resampled."""
        resample = Image.Resampling[(interpolation or self.interpolation).upper()]
        box = self._centre(image.width, image.height) if self.resize == "crop" else None
        return np.asarray(image.resize(self.size[::-1], resample, box))

    def _centre(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The source region that torchvision's Resize and CenterCrop keep, with their rounding."""
        rows, columns = self.size
        tall, wide = (int(side / self.crop_fraction) for side in self.size)
        tall, wide = max(tall, wide * height // width), max(wide, tall * width // height)
        left, top = round((wide - columns) / 2), round((tall - rows) / 2)
        return (
            left * width / wide,
            top * height / tall,
            (left + columns) * width / wide,
            (top + rows) * height / tall,
        )


class HoldOut(BaseModel):
    """How val was split off, so that later commands on the same data hold out the same samples."""

    seed: int
    total: int


class Preprocess(BaseModel):
    """What an application must know to feed the model and read its outputs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    image: Pixels | None = None  # None when the data were model-ready arrays
    task: Task = "unlabelled"
    classes: tuple[str, ...] = ()
    ignore_index: int | None = None
    hold_out: HoldOut | None = None


def read_preprocess(folder: Path) -> Preprocess | None:
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Mend it, or build again.") from error
    if isinstance(values, dict) and isinstance(found := values.get("format"), int) and found > FORMAT:
        raise InputError(f"{path} has format {found}; this edgeprune reads {FORMAT}. Upgrade edgeprune.")
    return validated(Preprocess, values, str(path))
