"""On a GPU, a variant is proposed only where the latency model shows that it pays."""

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import models
from edgeprune.prune import stems
from edgeprune.recipe import Recipe
from edgeprune.search.proposals import Proposer
from edgeprune.search.pruner import Pruner
from tests.latency.nets import cost_on
from tests.nets import conv, head, stripes


@pytest.fixture(scope="module")
def pruner(tmp_path_factory):
    """Its stem has a 9 x 9 kernel at the full resolution, and is a few microseconds' work for one image."""
    np.savez(
        path := tmp_path_factory.mktemp("x") / "x.npz",
        x=stripes(40, size=32)[0],
    )
    torch.manual_seed(0)
    module = nn.Sequential(
        conv(3, 16, 9), nn.MaxPool2d(4), conv(16, 32, stride=4), head(32, 1024), nn.Linear(1024, 64)
    )
    subject = models.prepare(module.eval(), path)
    return Pruner(subject.model, subject.dataset, Recipe(model=None, data=None, target="jetson"), 8)


@pytest.mark.parametrize(
    "target, batch_size, keys, resizes, replaces_stem",
    [
        ("jetson-agx-orin", 1, {}, False, False),  # It is bound by launches, and either would add one.
        ("jetson-agx-orin", 256, {}, True, True),
        ("jetson-agx-orin", 256, {"dla_core": 0}, True, False),
    ],
)
def test_the_model_decides_on_resolutions_and_stems(
    pruner, monkeypatch, target, batch_size, keys, resizes, replaces_stem
):
    monkeypatch.setattr(stems, "STEPS", 2)
    proposer = Proposer(pruner, pruner.dense, cost_on(target, "fp16", batch_size, **keys), new_stem=True)
    tried = [variant for series in proposer._series for variant in series]
    assert (
        any(one.resolution for one in tried) == resizes and any(one.patch for one in tried) == replaces_stem
    )


@pytest.mark.parametrize("batch_size, pays", [(1, False), (256, True)])
def test_a_layer_is_split_only_where_that_saves_more_than_a_launch(tmp_path, batch_size, pays):
    np.savez(tmp_path / "x.npz", x=stripes(20, size=8)[0])
    subject = models.prepare(nn.Sequential(conv(3, 64), conv(64, 64), head(64)).eval(), tmp_path / "x.npz")
    pruner = Pruner(subject.model, subject.dataset, Recipe(model=None, data=None, target="jetson"), 8)
    assert bool(pruner.factoring(pruner.dense).ranks(1e9, cost_on("jetson", "fp16", batch_size), 8)) == pays
