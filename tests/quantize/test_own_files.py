"""ONNX files as other tools write them."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgeprune import graph, quantize
from edgeprune.errors import InputError
from edgeprune.graph.parity import relative_error
from tests.graph.builders import CPU, NANO, RTX, conv, images, ops
from tests.nets import Net
from tests.quantize.nets import decoder, mobile, residual, tokens

OPEN_SIZES = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(50, 32), nn.Linear(32, 32)

    def forward(self, ids, mask):
        scores = self.mix(self.embed(ids)).masked_fill(mask[..., None], -1e9)
        return scores.softmax(1), scores.sum((1, 2)) > 0


def shared_weights():
    return Net(lambda net, x: net.twice(net.twice(net.stem(x)).relu()), stem=conv(3, 16), twice=conv(16, 16))


def inner_output():
    return Net(
        lambda net, x: (net.last(inner := net.stem(x).relu()), inner), stem=conv(3, 16), last=conv(16, 16)
    )


def words():
    rng = np.random.default_rng(0)
    return [rng.integers(50, size=(16, 6)), rng.random((16, 6)) < 0.2]


CASES = {
    "opset 9": (residual, {"opset_version": 9, "keep_initializers_as_inputs": True}),
    "opset 11": (mobile, {"opset_version": 11}),
    "open sizes": (decoder, OPEN_SIZES),
    "open tokens": (tokens, OPEN_SIZES),
    "shared weights": (shared_weights, {}),
    "inner output": (inner_output, {}),
    "integer inputs": (Text, {}),
    "no layers": (nn.ReLU, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_compressed_for_every_kind_of_target(case):
    make, options = CASES[case]
    inputs, file = words() if make is Text else [images()], io.BytesIO()
    example = tuple(torch.from_numpy(array[:3]) for array in inputs)
    torch.onnx.export(make().eval(), example, file, dynamo=False, **options)
    own = onnx.load_from_string(file.getvalue())
    simple, notes = graph.simplify(own, inputs)
    assert not notes
    for target in (CPU, NANO, RTX):
        result = quantize.compress(simple, target, lambda: [inputs])
        onnx.checker.check_model(result.model, full_check=True)
        assert ("QuantizeLinear" in ops(result.model)) == (target is not NANO and case != "no layers")
        assert [value.name for value in result.model.graph.output] == [
            value.name for value in own.graph.output
        ]
        assert relative_error(graph.Runner(own)(inputs), graph.Runner(result.model)(inputs)) < 0.1


def test_a_custom_operator_is_bad_input():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "mine": 1]>
        custom (float[1] x) => (float[1] y) { y = mine.Deform(x) }
    """)
    with pytest.raises(InputError, match="Deform"):
        graph.simplify(model, [np.zeros(1, np.float32)])
