"""Fusion, pricing, and the moves that they show to pay."""

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import graph, network, quantize
from edgeprune.gpus import MODULES
from edgeprune.latency import pricing
from edgeprune.latency.gpu import GpuCost, fitted
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.channels import analyse
from edgeprune.target import load_target
from tests.latency.nets import captured, cost_on
from tests.nets import Net, conv
from tests.prune.evidence import batches, probe_of


def fused(cost, model):
    return [" ".join(op.type for op in kernel.ops) for kernel in cost.kernels(model)]


def test_silu_and_a_residual_sum_are_part_of_their_layers_kernel(net):
    layer = "conv2d batch_norm silu"
    assert fused(cost_on("jetson-orin-nano"), net) == [
        *("reformat", layer, layer, f"{layer} add"),
        *("cat", "cat"),  # The two halves are copied. The sum is written into place.
        *(layer, layer, "mean", "conv2d sigmoid", "mul", f"{layer} add", layer, "mean", "linear", "reformat"),
    ]


def test_jetpack_4_runs_silu_as_a_kernel_of_its_own(net):
    assert fused(cost_on("jetson-nano"), net)[1:7] == [
        *("conv2d batch_norm", "silu") * 2,
        *("conv2d batch_norm", "silu add"),
    ]


@pytest.mark.parametrize("target", ["jetson-nano", "jetson-agx-orin"])
def test_a_network_and_its_onnx_file_get_one_estimate(net, target):
    cost, model = cost_on(target, batch_size=2), graph.export(net, network.example_inputs(net, 2), 13)
    assert cost.predict(model) == pytest.approx(cost.predict(net), rel=0.01)


def test_q_dq_nodes_are_no_kernels(net):
    target, cost = load_target("jetson"), cost_on("jetson", "int8")
    model = quantize.draft(graph.export(net, network.example_inputs(net), target.opset), target, "int8")
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    assert cost.predict(model) == pytest.approx(cost.predict(net), rel=0.05)


def test_every_gpu_has_coefficients_for_the_present_terms():
    assert fitted().terms == pricing.TERMS
    for module in MODULES.values():
        for precision in pricing.BYTES:
            assert GpuCost(module.gpu(), precision, (10, 3)).layer_ms(100, 9, 64, 64) > 0


def test_boards_modes_precisions_and_batches_fall_in_their_order(net):
    slowest_first = [
        cost_on("jetson-nano", "fp32"),
        cost_on("jetson-nano"),
        cost_on("jetson-orin-nano", power_mode="7W"),
        cost_on("jetson-orin-nano", power_mode="15W"),
        cost_on("jetson-orin-nano"),
        cost_on("jetson-orin-nano", "int8"),
        cost_on("jetson-agx-orin", "int8"),
    ]
    ms = [cost.predict(net) for cost in slowest_first]
    assert ms == sorted(set(ms), reverse=True)
    assert 1.5 * ms[4] < cost_on("jetson-orin-nano", batch_size=8).predict(net) < 8 * ms[4]


@pytest.mark.parametrize("seed", range(10))
def test_a_wider_or_larger_layer_is_never_quicker(seed):
    random = np.random.default_rng(seed)
    module, precision = random.choice(list(MODULES)), random.choice(list(pricing.BYTES))
    cost, taps = GpuCost(MODULES[module].gpu(), precision, (10, 3)), random.choice([1, 9])
    sizes = [int(random.integers(1, 3000)), *random.integers(1, 500, 2)]
    for axis in range(3):
        positions, inputs, outputs = (
            np.arange(1.0, 600) if n == axis else size for n, size in enumerate(sizes)
        )
        assert np.diff(cost.layer_ms(positions, taps, inputs, outputs)).min() > -1e-12


def test_one_tile_too_many_costs_a_whole_wave():
    cost = cost_on(
        "jetson-agx-orin"
    )  # Sixteen multiprocessors take 4,096 positions in one wave of 256 x 128.
    short, full, over = (cost.layer_ms(positions, 9, 512, 128) for positions in (4095, 4096, 4097))
    assert over - full > 100 * (full - short) and over > 1.1 * full


def test_a_width_saves_nothing_until_it_leaves_a_block_of_channels():
    net = captured(nn.Sequential(conv(3, 64), conv(64, 4)), size=96)
    costs = cost_on("jetson-orin-nano", "int8").costs(net, analyse(net))
    saved = costs.savings(costs.full, 0, np.array([56, 40, 32, 16])).sum(1)
    assert saved[0] == saved[1] == 0 < saved[2] == saved[3]


@pytest.fixture(scope="module")
def analysis(net):
    x = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    probe = probe_of(net, x)
    folded = network.layers.fold_batch_norms(net)
    return ImportanceAnalysis(
        Student.of(folded), WidthLimits(8, {}), batches(x, len(x)), probe, rectifies=True
    )


@pytest.mark.parametrize("target, swaps", [("jetson-orin-nano", False), ("jetson-nano", True)])
def test_silu_is_swapped_only_where_it_is_not_fused(analysis, target, swaps):
    *_, fastest = analysis.allocations(analysis.student.net, cost_on(target))
    assert analysis.statistics.activations and bool(fastest.rectified) == swaps


def test_each_allocation_is_as_fast_as_its_sliced_network_is_estimated_to_be(analysis):
    cost = cost_on("jetson-orin-nano")
    allocations = list(analysis.allocations(analysis.student.net, cost))
    assert len(allocations) > 8 and np.diff([one.latency_ms for one in allocations]).max() < 0
    for chosen in allocations[:: len(allocations) // 4]:
        # A dropped block leaves what was fused after it to another kernel.
        tolerance = 0.1 if chosen.dropped else 1e-6
        assert cost.predict(analysis.pruned(chosen, compensate=False).net) == pytest.approx(
            chosen.latency_ms, rel=tolerance
        )


def test_a_recurrent_layer_pays_a_launch_for_each_step():
    module = Net(
        lambda m, x: m.head(m.lstm(x)[0][:, -1]),
        lstm=nn.LSTM(8, 256, batch_first=True),
        head=nn.Linear(256, 2),
    )
    short, long = (network.capture(module.eval(), (torch.randn(1, steps, 8),)) for steps in (10, 40))
    for cost in (cost_on("jetson"), cost_on("cpu")):
        assert 2 < cost.predict(long) / cost.predict(short) < 4
    exported = graph.export(long, network.example_inputs(long), 17)
    assert cost_on("jetson").predict(exported) == pytest.approx(cost_on("jetson").predict(long), rel=0.15)
