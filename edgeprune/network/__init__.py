"""A model as an editable graph of ATen calls, which needs none of the model's source code."""

from edgeprune.network.capture import capture
from edgeprune.network.core import Network, annotate, example_inputs, flatten
from edgeprune.network.store import load, save

__all__ = ["Network", "annotate", "capture", "example_inputs", "flatten", "load", "save"]
