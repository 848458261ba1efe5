"""Keeps the pruned model in the cache, so that a failure further on does not cost the training."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from edgeprune import cache, network
from edgeprune.data import Dataset
from edgeprune.device import Device
from edgeprune.network import Network
from edgeprune.recipe import Recipe
from edgeprune.records import Trial

_TRIALS = "trials.json"
# The model and the data are known by their contents, and the target by what pruning takes from it.
_NOT_INGREDIENTS = {"model", "weights", "data", "out", "target", "host"}


class Pruned(NamedTuple):
    net: Network | None  # None where the dense model is the answer.
    trials: list[Trial]


def place(dense: Network, dataset: Dataset, recipe: Recipe, device: Device, precision: str) -> Path:
    """A ratio depends on the target only through its alignment, so another target may reuse the model."""
    target = str(device.target.alignment[precision])
    if recipe.searches:
        target = f"{device.target!r} {precision} {device.can_run and device.state().identity}"
    weights = safetensors.torch.save(
        {name: tensor.contiguous() for name, tensor in dense.state_dict().items()}
    )
    settings = recipe.model_dump_json(exclude=_NOT_INGREDIENTS)
    return cache.entry(dense.code, weights, dataset.fingerprint, settings, target, torch.__version__)


def recall(path: Path) -> Pruned | None:
    if not (path / _TRIALS).exists():
        return None
    trials = [Trial(**trial) for trial in json.loads((path / _TRIALS).read_bytes())]
    return Pruned(network.load(path) if any(trial.chosen for trial in trials) else None, trials)


def keep(path: Path, pruned: Pruned) -> None:
    with cache.filling(path) as folder:
        if pruned.net:
            network.save(pruned.net, folder)
        (folder / _TRIALS).write_text(json.dumps([trial.model_dump() for trial in pruned.trials]))


def forget(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
