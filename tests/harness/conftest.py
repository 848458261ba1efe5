import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def write_classifier(path, layers=1, batch="n", sign=1, width=4):
    """Picks the largest of its inputs (the smallest if `sign` is -1). More layers only take more time."""
    weights = [np.eye(4, width) * sign, *[np.eye(width)] * (layers - 1), np.eye(width, 4)]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(len(weights))]
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, [batch, 4])] for n in (0, len(weights))]
    tensors = [numpy_helper.from_array(w.astype(np.float32), f"w{n}") for n, w in enumerate(weights)]
    graph = helper.make_graph(nodes, "classifier", *ends, tensors)
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.fixture
def model(tmp_path):
    return write_classifier(tmp_path / "model.onnx")


@pytest.fixture
def data(tmp_path):
    """Labels that the classifier gets right 90 times in 100."""
    x = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    y = x.argmax(1)
    y[:10] = np.argsort(x[:10])[:, 2]
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return tmp_path / "data.npz"
