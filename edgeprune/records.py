"""What a build found, as report.json holds it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgeprune.errors import InputError
from edgeprune.files import validated

FORMAT = 1
FILE_NAME = "report.json"

StageName = Literal["baseline", "quantized baseline", "pruned", "final"]


class Accuracy(BaseModel):
    """In points from 0 to 100, on the held-out split, with its 95% interval."""

    metric: str
    value: float
    low: float
    high: float
    count: int
    basis: Literal["measured", "simulated"]  # Simulated: on the host, in float, for a target out of reach.


class Speed(BaseModel):
    """The median. An estimate comes from the cost model, and has no interval."""

    ms: float
    low_ms: float | None = None
    high_ms: float | None = None
    p99_ms: float | None = None
    basis: Literal["measured", "estimated"]


class Stage(BaseModel):
    name: StageName
    precision: str
    accuracy: Accuracy
    latency: Speed | None
    memory_bytes: int | None
    size_bytes: int
    macs: int
    parameters: int


class Layer(BaseModel):
    name: str
    width_before: int  # Output channels.
    width_after: int  # 0 for a layer of a dropped block.
    inputs_before: int
    inputs_after: int
    rank: int | None = None  # The width between its two factors, if it was split.
    sparsity: float  # The share of weights that are zero.
    frozen: str | None  # Why its outputs could not be pruned.


class Trial(BaseModel):
    """One model that pruning tried, judged on training data that was set aside."""

    seconds: float  # Since the build began.
    latency_ms: float | None
    macs: int
    drop: float
    chosen: bool = False


class Check(BaseModel):
    name: str
    passed: bool | None  # None where it could not be measured.
    detail: str


class Report(BaseModel):
    format: int = FORMAT
    target: str
    recipe: dict[str, Any]
    command: str  # Repeats the build.
    stages: list[Stage]
    checks: list[Check]
    layers: list[Layer]
    precisions: dict[str, str]  # By layer.
    trials: list[Trial]
    parity: dict[str, float]  # Each stage's relative change to the outputs.
    compressed_bytes: int  # model.onnx after deflate, which is where zeroed weights pay.
    seconds: dict[str, float]  # By step.
    device: dict[str, Any]
    versions: dict[str, str]
    notes: list[str]
    folder: Path = Field(default=Path(), exclude=True)  # Where the results are.

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    @property
    def baseline(self) -> Stage:
        return self.stages[0]

    @property
    def final(self) -> Stage:
        return self.stages[-1]


def read_report(folder: Path) -> Report:
    path = folder / FILE_NAME
    try:
        values = json.loads(path.read_bytes())
        newer = values["format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a build's report: {error}") from error
    if newer:
        raise InputError(f"{path} is in format {values['format']}, from a newer edgeprune. Upgrade it.")
    return validated(Report, {**values, "folder": folder}, str(path))
