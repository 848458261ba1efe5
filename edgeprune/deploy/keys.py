"""The cache keys of models, data, options and devices."""

import onnx

from edgeprune.cache import Cache, digest
from edgeprune.data import Dataset
from edgeprune.device import Device
from edgeprune.network import Network
from edgeprune.network.store import serialized
from edgeprune.provenance import versions
from edgeprune.recipe import PLACES, SOURCES, Job


def cache_for(dataset: Dataset) -> Cache:
    """What the user's own loader or functions will return cannot be known, so with those nothing is kept."""
    return Cache(None if dataset.metric or dataset.loss else dataset.fingerprint).within(repr(versions()))


def model_key(model: Network | onnx.ModelProto) -> str:
    if isinstance(model, Network):
        return digest(model.code, serialized(model))
    return digest(model.SerializeToString(deterministic=True))


def settings_key(job: Job, *ignored: str) -> str:
    """The model and the data are known by their contents, and the target by what each stage takes from it."""
    return job.model_dump_json(exclude={*SOURCES, *PLACES, "weights", "target", "host", *ignored})


def device_key(device: Device) -> str:
    state = device.state() if device.can_run else None
    return repr((device.target, state and (state.identity, state.versions)))
