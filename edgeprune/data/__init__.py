"""Files and arrays to model-ready batches. Nothing here imports torch."""

from edgeprune.data.finished import open_for_model
from edgeprune.data.labels import IGNORE
from edgeprune.data.preprocess import Arrays, Preprocess, Run, Task
from edgeprune.data.reference import write_preprocess
from edgeprune.data.split import Batch, Dataset, Split

__all__ = [
    "IGNORE",
    "Arrays",
    "Batch",
    "Dataset",
    "Preprocess",
    "Run",
    "Split",
    "Task",
    "open_for_model",
    "write_preprocess",
]
