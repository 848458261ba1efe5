from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import graph, quantize
from edgeprune.clock import Deadline
from edgeprune.graph.parity import relative_error
from edgeprune.quantize import passes
from edgeprune.training import qat
from edgeprune.training.hardware import to_tensors
from edgeprune.training.loop import Length
from edgeprune.training.onnx_module import fault
from tests.data.samples import opened
from tests.data.scenes import YoloDouble
from tests.graph.builders import CPU, ORIN, conv, exported, images
from tests.quantize.nets import decoder, mobile, residual, tokens

both_forms = pytest.mark.parametrize("target", [CPU, ORIN], ids=lambda target: target.name)


def yolo():
    module = YoloDouble()
    module.model[-1].export = True
    return module


@both_forms
@pytest.mark.parametrize(
    "make", [residual, mobile, partial(mobile, nn.SiLU, nn.Sigmoid), decoder, tokens, yolo]
)
def test_training_sees_the_rounding_that_is_exported(make, target):
    torch.manual_seed(0)
    x = images(8)
    model = exported(make(), x)
    prepared, ranges = passes.prepare(model, target), quantize.calibrate(model, target, lambda: [[x]])
    dataset = opened(np.concatenate([x, x]))
    assert fault(prepared, [x]) is None
    objective = qat._Objective(passes.qat_graphs(prepared, target, ranges, ()), dataset.train, dataset.task)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        trained = [output.detach().cpu().numpy() for output in objective.outputs(to_tensors([x]))]
    exact, deployed = (
        graph.Runner(one)([x]) for one in (prepared, passes.quantize(prepared, target, ranges))
    )
    assert relative_error(deployed, trained) < 0.5 * relative_error(exact, deployed)


def coarse():
    """One huge weight in each filter, on an input that is always zero, leaves the others a few steps."""
    torch.manual_seed(0)
    module = nn.Sequential(
        conv(3, 16), nn.ReLU(), conv(16, 32), nn.ReLU(), conv(32, 16), nn.ReLU(), conv(16, 16, 1)
    )
    with torch.no_grad():
        module[0].weight[0], module[0].bias[0] = 0, -1
        module[2].weight[:, 0] = 250 * module[2].weight.std()
    return module


@both_forms
def test_training_recovers_what_calibration_cannot(target, monkeypatch):
    monkeypatch.setattr(qat, "RATE", 0.01)
    x = images(200)
    model, dataset = exported(coarse(), x), opened(x[32:])

    def train(graphs):
        return qat.train_quantized(graphs, dataset.train, dataset.task, Length(epochs=8), 0)[0]

    def compress(**options):
        settings = {"precision": "int8", "deadline": Deadline(0), "tolerance": 1e-3}
        return quantize.compress(model, target, lambda: [[x[:32]]], **settings, **options)

    plain, trained = compress(), compress(train=train)
    assert trained.error < 0.8 * plain.error and trained.layers == plain.layers
    assert "trained with its rounding" in trained.notes[0]
    assert [node.op_type for node in trained.model.graph.node] == [
        node.op_type for node in plain.model.graph.node
    ]


def test_a_graph_that_torch_cannot_run_is_left_untrained():
    x = images(8)
    model, dataset = exported(nn.Sequential(conv(3, 16), nn.Softplus()), x), opened(x)
    assert "Softplus" in fault(model, dataset.train.batch([0]).inputs)
