"""What a build found, as report.json holds it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgeprune.files import read_record

FORMAT = 1
FILE_NAME = "report.json"

StageName = Literal["baseline", "quantized baseline", "pruned", "final"]


class Accuracy(BaseModel):
    """In points from 0 to 100, with its 95% interval."""

    metric: str
    value: float
    low: float
    high: float
    count: int
    basis: Literal["measured", "simulated"]  # Simulated: on the host, in float, for a target not connected.


class Interval(BaseModel):
    """A paired drop with its 95% interval. It is the baseline's score minus the model's, so a loss is positive."""

    points: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.points:.2f} [{self.low:.2f}, {self.high:.2f}]"


class TestResult(BaseModel):
    """The scores on the test split, which chose nothing."""

    baseline: Accuracy
    final: Accuracy
    drop: Interval


class ClassResult(BaseModel):
    """One class's recall, IoU or average precision on val."""

    name: str
    support: int  # The samples, images or objects that have it.
    baseline: float
    final: float
    abandoned: bool  # Whether it lost over half of its score, and more than chance explains.


class ChangedSample(BaseModel):
    sample: str
    label: str | None
    baseline: str
    final: str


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
    accuracy: Accuracy  # On val.
    drop: Interval | None = None  # On the same samples.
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
    sparsity: float  # The fraction of weights that are zero.
    frozen: str | None  # Why its outputs could not be pruned.


class Trial(BaseModel):
    """One candidate of a search, scored on val at the final precision."""

    seconds: float  # Since the build began, or 0 for a candidate of an earlier build.
    speedup: float | None = None  # Over the quantized baseline.
    latency_ms: float | None
    macs: int
    drop: float
    drop_low: float | None = None
    drop_high: float | None = None
    chosen: bool = False


class GoalCheck(BaseModel):
    name: str
    passed: bool | None  # None where it could not be measured.
    detail: str


class Report(BaseModel):
    format: int = FORMAT
    target: str
    recipe: dict[str, Any]
    command: str  # Repeats the build.
    stages: list[Stage]
    checks: list[GoalCheck]
    chosen_on: str | None = None  # The split that chose among candidates, if one did.
    test: TestResult | None = None
    classes: list[ClassResult] = []
    changed: list[ChangedSample] = []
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
    return read_record(Report, folder / FILE_NAME, FORMAT, "report").model_copy(update={"folder": folder})
