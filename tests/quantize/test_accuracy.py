import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import quantize
from edgeprune.clock import Deadline
from edgeprune.errors import InputError
from edgeprune.quantize.ranges import METHODS, Histogram, choose
from tests.graph.builders import CPU, ORIN, RTX, answers, conv, exported, images, ops, run
from tests.nets import Net
from tests.quantize.nets import compressed, error, mobile, residual

both_forms = pytest.mark.parametrize("target", [CPU, ORIN], ids=lambda target: target.name)


def test_a_nearly_dead_filter_keeps_its_bias():
    module = nn.Sequential(conv(3, 16), conv(16, 16, groups=16))
    with torch.no_grad():
        module[1].weight[0], module[1].bias[0] = 1e-8, 5
    x = images() / 1000
    np.testing.assert_allclose(run(compressed(module, x, CPU).model, x)[0][:, 0], 5, rtol=0.02)


@both_forms
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Hardswish])
def test_channels_of_very_different_size_are_evened_out_and_stay_int8(activation, target):
    module, x = mobile(activation), images(32)
    with torch.no_grad():
        module.expand.weight[:2] *= 100
        module.depthwise.weight[:2] /= 100
    model = exported(module, x)
    untuned = quantize.apply_ranges(model, target, quantize.calibrate(model, target, lambda: [[x]]))
    result = compressed(module, x, target)
    assert error(result.model, module, x) < error(untuned, module, x) / 2
    assert result.layers["expand"] == result.layers["depthwise"] == "int8"


def fragile():
    """One layer takes a small difference between two large channels, which no scaling can save."""
    module = nn.Sequential(*(conv(3 if index == 0 else 16, 16, 1) for index in range(6)))
    with torch.no_grad():
        module[2].weight[:2] += 1000 * module[2].weight[2]
        module[3].weight[:, 1] = -module[3].weight[:, 0]
    return module


@both_forms
def test_only_the_layers_that_need_it_stay_in_float(target):
    result = compressed(fragile(), images(), target)
    floats = {name for name, precision in result.layers.items() if precision != "int8"}
    assert "3" in floats and not floats & {"0", "4", "5"}
    assert result.error <= 0.15 and "3" in result.notes[0]


def test_with_no_time_to_mend_int8_auto_ships_float_and_says_why():
    result = compressed(fragile(), images(), CPU, precision="auto", deadline=Deadline(0))
    assert result.precision == "fp32" and "INT8 changes the outputs" in result.notes[0]


@pytest.mark.parametrize("target", [CPU, ORIN, RTX], ids=lambda target: target.name)
def test_scores_survive_beside_boxes(target):
    def wiring(net, x):
        x = net.body(x).relu()
        sides = net.expect(net.boxes(x).reshape(-1, 16, 4, 256).softmax(1)).flatten(1, 2)
        return torch.cat([sides * 40, net.scores(x).sigmoid().flatten(2)], 1)

    expect = nn.Conv2d(16, 1, 1, bias=False)
    expect.weight.data = torch.arange(16.0).reshape(1, 16, 1, 1)
    module = Net(wiring, body=conv(3, 16), boxes=conv(16, 64, 1), scores=conv(16, 16, 1), expect=expect)
    x = images()
    result = compressed(module, x, target, tolerance=np.inf)
    assert np.abs(run(result.model, x)[0] - answers(module, x)[0])[:, 4:].mean() < 0.01
    assert result.layers["scores"] == "int8" != result.layers["expect"]


@pytest.mark.parametrize(("times", "winner"), [([1.0, 2.0], "int8"), ([2.0, 1.0], "fp16")])
def test_auto_ships_the_faster_precision(times, winner):
    result = compressed(residual(), images(), RTX, precision="auto", time_models=lambda models: times)
    assert result.precision == winner
    assert ("QuantizeLinear" in ops(result.model)) == (winner == "int8")
    assert any(note.startswith("FP16 wins") for note in result.notes) == (winner == "fp16")


def test_layers_are_pinned_by_module_name_or_glob():
    result = compressed(residual(), images(), CPU, keep_float=["blocks.1", "st*"])
    floats = [name for name, precision in result.layers.items() if precision == "fp32"]
    assert floats == ["stem", "blocks.1.0", "blocks.1.2"]
    with pytest.raises(InputError, match="Did you mean 'stem'"):
        quantize.check_keep_float(exported(residual(), images(1)), ["stme"])


def test_no_samples_or_a_quantized_model_is_refused():
    x = images()
    with pytest.raises(InputError, match="no samples"):
        quantize.compress(exported(residual(), x), CPU, list)
    with pytest.raises(InputError, match="already in INT8"):
        quantize.compress(compressed(residual(), x, CPU).model, CPU, lambda: [[x]])


def test_the_same_data_gives_the_same_file_and_the_input_is_untouched():
    x = images()
    model = exported(mobile(), x)
    before = model.SerializeToString()
    first, second = (quantize.compress(model, CPU, lambda: [[x]]).model.SerializeToString() for _ in range(2))
    assert first == second and model.SerializeToString() == before


def test_calibration_memory_does_not_grow_with_the_samples():
    model = exported(residual(), images(1, size=32))

    def peak(batches):
        tracemalloc.start()
        quantize.calibrate(model, CPU, lambda: ([images(8, size=32, seed=seed)] for seed in range(batches)))
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(40) - peak(4) < images(8 * 36, size=32).nbytes / 4


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_range_holds_zero_and_all_but_the_outliers(seed, symmetric):
    rng, histogram = np.random.default_rng(seed), Histogram()
    values = (rng.standard_t(4, (20, 10_000)) * 10.0 ** rng.integers(-6, 6)).astype(np.float32)
    values[0, :2] = np.nan, -np.inf
    for row in values:
        histogram.add(row, rng)
    for method in METHODS:
        low, high = choose(histogram, method, symmetric)
        assert -np.inf < low <= 0 <= high
        outside = ((values[1:] < low) | (values[1:] > high)).mean()
        assert outside == 0 if method == "minmax" else outside < 1e-3
