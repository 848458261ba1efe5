import numpy as np
import onnx
import pytest
from torch import nn

from edgeprune import graph, quantize
from edgeprune.quantize import passes
from edgeprune.quantize.equalize import equalize
from edgeprune.target import load_target
from tests.graph.builders import CPU, conv, exported, images, kernels, ops, run, stored
from tests.quantize.nets import compressed, decoder, error, mobile, residual, tokens

NETS = {
    "residual": residual,
    "hardswish": mobile,
    "silu": lambda: mobile(nn.SiLU, nn.Sigmoid),
    "relu6": lambda: mobile(nn.ReLU6),
    "decoder": decoder,
    "tokens": tokens,
}
SLOW = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "MatMul", "Relu", "Clip", "HardSigmoid", "Sigmoid"}


@pytest.mark.parametrize("name", NETS)
def test_onnx_runtime_runs_it_in_integer_kernels(name, tmp_path):
    module, x = NETS[name](), images()
    model = compressed(module, x, CPU).model
    onnx.checker.check_model(model, full_check=True)
    running = kernels(model, tmp_path)
    assert running["QLinearConv"] and not SLOW & set(running)
    assert error(model, module, images(seed=1)) < 0.08
    drafted = kernels(quantize.draft(exported(module, x), CPU, "int8"), tmp_path)
    # A draft's scales are all equal, so ONNX Runtime 1.22 can leave out a conversion from one to another.
    assert not drafted - running and set(running - drafted) <= {"QuantizeLinear", "DequantizeLinear"}


@pytest.mark.parametrize("name", ["residual", "hardswish", "relu6"])
def test_a_convolutional_net_is_quantized_and_transposed_only_at_its_ends(name, tmp_path):
    running = kernels(compressed(NETS[name](), images(), CPU).model, tmp_path)
    assert running["QuantizeLinear"] == 1 and running["DequantizeLinear"] <= 1 and running["Transpose"] <= 2


@pytest.mark.parametrize("name", NETS)
def test_equalizing_and_preparing_keep_the_function(name):
    module, x = NETS[name](), images()
    model = passes.plain(exported(module, x), CPU.opset)
    evened = equalize(
        model, CPU, [[x]], sensitive={output for node in model.graph.node for output in node.output}
    )
    assert error(passes.prepare(evened, CPU), module, images(seed=1)) < 1e-5


@pytest.mark.parametrize("seed", range(24))
def test_any_stem_keeps_its_function_and_gets_channels_in_fours(seed):
    rng = np.random.default_rng(seed)
    channels, width = int(rng.integers(1, 4)), int(rng.choice([8, 16, 32]))
    kernel, padding = rng.integers(1, 8, 2).tolist(), rng.integers(0, 4, 2).tolist()
    stem = nn.Conv2d(
        channels, width, kernel, rng.choice([1, 2, 2, 2, 4], 2).tolist(), padding, bias=seed % 2 == 0
    )
    x = images(2, channels, int(rng.choice([15, 16, 18, 20])))
    prepared = passes.prepare(exported(stem, x), CPU)
    (weights,) = (values for values in stored(prepared).values() if values.ndim == 4)
    assert weights.shape[1] % 4 == 0
    assert error(prepared, stem, x) < 1e-5


@pytest.mark.parametrize("outputs, in_float", [(16, 1), (64, 0)])
def test_a_thin_layer_reads_its_patches_in_float(outputs, in_float, tmp_path):
    module, x = nn.Sequential(nn.Conv2d(3, outputs, 4, 4), conv(outputs, 32)), images()
    running = kernels(compressed(module, x, CPU).model, tmp_path)
    assert (running["Conv"], running["QLinearConv"]) == (in_float, 2 - in_float)


def test_layers_of_8_channels_are_computed_as_16(tmp_path):
    module, x = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8), nn.ReLU(), conv(8, 16)), images()
    model = compressed(module, x, CPU).model
    assert [len(values) for values in stored(model).values() if values.ndim == 4] == [16] * 3
    assert kernels(model, tmp_path)["Transpose"] == 2
    assert error(model, module, x) < 0.05


@pytest.mark.parametrize("size", [(16, 16), (14, 12), (18, 11)])
def test_a_reduced_input_is_resized_by_products(size):
    module, x = nn.Sequential(nn.Upsample(size, mode="bilinear"), conv(3, 16, 3, 2)), images(2, size=20)
    prepared = passes.prepare(exported(module, x), CPU)
    assert ("Resize" in ops(prepared)) == (size == (18, 11))
    assert error(prepared, module, x) < 1e-5


@pytest.mark.parametrize("size", [(10, 10), (9, 10)])
def test_a_nearest_upsampling_copies_pixels_though_its_last_block_is_cut_short(size):
    module, x = nn.Sequential(conv(3, 16, 3, 2), nn.Upsample(size)), images(2, size=10)
    prepared = passes.prepare(exported(module, x), CPU)
    assert "Resize" not in ops(prepared) and error(prepared, module, x) < 1e-5


@pytest.mark.parametrize("bias", [False, True])
def test_an_expectation_over_a_softmax_is_one_product(bias):
    module, x = nn.Sequential(conv(3, 16), nn.Softmax(1), nn.Conv2d(16, 1, 1, bias=bias)), images(2, size=16)
    prepared = passes.prepare(exported(module, x), CPU)
    assert ("ReduceSum" in ops(prepared)) == bias and error(prepared, module, x) < 1e-5


def test_depthwise_widths_become_multiples_of_16():
    prepared = passes.prepare(exported(mobile(width=24), images(1)), CPU)
    assert [
        item.i
        for node in prepared.graph.node
        for item in node.attribute
        if item.name == "group" and item.i > 1
    ] == [32]


@pytest.mark.parametrize(("target", "largest"), [(load_target("cpu"), 64), (CPU, 127)])
def test_weights_cannot_saturate_a_cpu_that_may_lack_vnni(target, largest):
    model = compressed(residual(), images(), target).model
    assert (
        max(np.abs(values).max() for values in stored(model).values() if values.dtype == np.int8) == largest
    )


@pytest.mark.parametrize("target", [CPU, load_target("jetson-agx-orin")], ids=lambda target: target.name)
def test_ranges_from_a_dense_model_fit_a_narrower_one(target):
    x = images()
    ranges = quantize.calibrate(exported(residual(32), x), target, lambda: [[x]])
    narrow = exported(residual(16), x)
    frozen, doubled = (
        quantize.apply_ranges(
            narrow, target, {name: (low * k, high * k) for name, (low, high) in ranges.items()}
        )
        for k in (1, 2)
    )
    assert graph.check_parity("frozen", run(narrow, x), run(frozen, x), tolerance=0.5) > 0
    assert not np.array_equal(run(frozen, x), run(doubled, x))
