"""Prune then quantize, or the reverse. Both orders get the same widths, samples, recovery and quantizer."""

from collections.abc import Mapping

import onnx
import torch

from edgeprune import quantize
from edgeprune.network.core import Network, clone, op_name, tensor_of
from edgeprune.network.layers import TRANSPOSED_CONVS, groups_of, layers_of
from edgeprune.prune.survey import Student
from edgeprune.quantize.ranges import Range
from edgeprune.studies.lab import Lab
from edgeprune.studies.results import DENSE, FROZEN, PRUNE_FIRST, PRUNED, QUANTIZED, RECALIBRATED
from edgeprune.target import Target


def order(lab: Lab) -> None:
    lab.record(DENSE, 0, lab.plain)
    dense_ranges = _quantize(lab, QUANTIZED, 0, lab.plain)
    rounded = with_rounded_weights(lab.dense, lab.device.target)
    for level in lab.levels:
        with lab.attempting(level):
            first, second = (lab.prune(net, level, "int8") for net in (lab.dense, rounded))
            plain = lab.export(first.net)
            lab.record(PRUNED, level, plain)
            _quantize(lab, PRUNE_FIRST, level, plain)
            plain = lab.export(second.net)
            _quantize(lab, FROZEN, level, plain, dense_ranges)
            _quantize(lab, RECALIBRATED, level, plain)
            if first.cut and second.cut:
                lab.notes.append(
                    f"At ratio {level:g}, seed {lab.recipe.seed}, the two orders removed "
                    f"{_overlap(first.cut, second.cut):.0%} the same channels."
                )


@torch.no_grad()
def with_rounded_weights(net: Network, target: Target) -> Network:
    """A copy whose weights lie on the target's INT8 grid, with a scale for each output channel."""
    net = clone(net)
    for layer in layers_of(net):
        weight = tensor_of(net, layer.args[1])
        depthwise = groups_of(layer) > 1 and weight.shape[1] == 1
        levels = 64 if target.runtime == "onnxruntime" and target.reduce_range and not depthwise else 127
        rows = weight.transpose(0, 1) if op_name(layer) in TRANSPOSED_CONVS else weight
        step = rows.abs().amax(tuple(range(1, rows.ndim)), keepdim=True).clamp(min=1e-30) / levels
        rows.div_(step).round_().mul_(step)
    return net


def _quantize(
    lab: Lab, name: str, level: float, plain: onnx.ModelProto, ranges: Mapping[str, Range] | None = None
) -> Mapping[str, Range]:
    """With no tuning, which would treat each arm differently. Returns the activation ranges."""
    with lab.clock.step("quantize"):
        ranges = ranges or quantize.calibrate(plain, lab.device.target, lab.deployer.batches)
        model = quantize.apply_ranges(plain, lab.device.target, ranges)
    lab.record(name, level, plain, model, "int8")
    return ranges


def _overlap(first: Student, second: Student) -> float:
    ours, theirs = (~torch.cat(list(student.kept.values())) for student in (first, second))
    return float((ours & theirs).sum() / ours.sum())
