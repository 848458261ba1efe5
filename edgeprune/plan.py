"""plan.json: every decision that a timing or the clock made, so that a build can be repeated with neither."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from edgeprune.files import read_record

FORMAT = 1
FILE_NAME = "plan.json"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Prune(Frozen):
    kind: Literal["prune"] = "prune"
    units: tuple[PositiveInt, ...]  # The channels, or heads, that each group keeps.
    dropped_blocks: tuple[str, ...] = ()
    relus: tuple[str, ...] = ()  # The smooth activations that become ReLU.
    resolution: tuple[PositiveInt, ...] | None = None
    patch: PositiveInt | None = None  # The side of the patches that a fitted stem reads.
    pooling: str | None = None  # The node after which a transformer's tokens are pooled.


class Factor(Frozen):
    kind: Literal["factor"] = "factor"
    ranks: dict[str, PositiveInt]


class Repair(Frozen):
    kind: Literal["repair"] = "repair"
    expired_checks: tuple[int, ...] = ()  # See `clock.Deadline`. A refit checks once for each layer.


class Sparsify(Frozen):
    kind: Literal["sparsify"] = "sparsify"
    amount: Literal["2:4"] | float


class Run(Frozen):
    """One run of the optimizer. A training that was stopped and carried on has several."""

    learning_rate: float
    steps: tuple[NonNegativeInt, ...]  # For each phase of the schedule that was begun.


class FineTune(Frozen):
    kind: Literal["fine-tune"] = "fine-tune"
    runs: tuple[Run, ...]
    expected_epochs: float  # Of all the build's training. The feature loss is weighted by it.
    batch_size: PositiveInt
    slimming: bool = False
    strong: bool = False  # Whether a live teacher answered for strongly augmented images.


Step = Annotated[Prune | Factor | Repair | Sparsify | FineTune, Field(discriminator="kind")]


class Quantization(Frozen):
    precision: Annotated[str, Field(pattern="^(int8|fp16|fp32)$")]
    tolerance: float
    expired_checks: tuple[int, ...] = ()
    qat_steps: tuple[NonNegativeInt, ...] = ()
    unbuildable: tuple[str, ...] = ()  # The layers that TensorRT could not build in INT8.


class Plan(Frozen):
    format: int = FORMAT
    recipe: dict[str, Any]
    model_digest: str
    train_samples: int
    steps: tuple[Step, ...]  # From the dense model to the one that was deployed.
    quantization: Quantization
    baseline_quantization: Quantization


def read_plan(path: Path) -> Plan:
    return read_record(Plan, path / FILE_NAME if path.is_dir() else path, FORMAT, "plan")
