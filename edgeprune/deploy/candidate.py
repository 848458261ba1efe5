"""A model that is ready to deploy, as the stages hand it on and the cache keeps it."""

from typing import NamedTuple

from edgeprune.onnx_file import StoredOnnx
from edgeprune.plan import Quantization
from edgeprune.prune.analysis import Student
from edgeprune.quantize import Compressed


class Exported(NamedTuple):
    model: StoredOnnx  # It is in float32, simplified, and fitted to the target.
    parity: dict[str, float]  # Each stage's relative change to the outputs.
    notes: list[str]


class Candidate(NamedTuple):
    exported: Exported
    compressed: Compressed
    quantization: Quantization
    seconds: float  # What quantizing it took.
    student: Student | None = None  # It is None for the unpruned model.
    speedup: float = 1  # Over the quantized baseline.
    finished_at: float = 0  # In seconds since its build began.
