"""Small models, and ways to look into the ONNX that they become."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from edgeprune import graph
from edgeprune.target import load_target

CPU = load_target("cpu").model_copy(update={"reduce_range": False})
NANO, XAVIER, ORIN, RTX = map(load_target, ("jetson-nano", "jetson-xavier-nx", "jetson-agx-orin", "rtx"))


def conv(inputs, outputs, kernel=3, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def images(count=16, channels=3, size=16, seed=0):
    return np.random.default_rng(seed).normal(size=(count, channels, size, size)).astype(np.float32)


def exported(module, x, opset=17, **options):
    return graph.export(module.eval(), (torch.from_numpy(x[:1]),), opset, **options)


def answers(module, x):
    with torch.no_grad():
        return [module.eval()(torch.from_numpy(x)).numpy()]


def run(model, x):
    return graph.Runner(model, threads=1)([x])


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def stored(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def feeders(model, node):
    """The type of the node that makes each input."""
    makers = {output: other.op_type for other in model.graph.node for output in other.output}
    return [makers.get(name) for name in node.input]


def kernels(model, folder):
    """What ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return ops(onnx.load(options.optimized_model_filepath))
