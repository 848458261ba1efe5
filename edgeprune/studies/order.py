"""Prune then quantize, or the reverse. Both orders get the same widths, samples, recovery and quantizer."""

import onnx
import torch

from edgeprune import quantize
from edgeprune.network.core import Network, clone, op_name, tensor_of
from edgeprune.network.layers import TRANSPOSED_CONVS, groups_of, layers_of
from edgeprune.prune.analysis import Student
from edgeprune.quantize.ranges import Range
from edgeprune.studies.lab import Lab
from edgeprune.studies.results import DENSE, FROZEN, PRUNE_FIRST, PRUNED, QUANTIZED, RECALIBRATED
from edgeprune.target import Target


def order(lab: Lab) -> None:
    lab.record(DENSE, 0, lab.plain)
    dense_ranges = _calibrate(lab, lab.plain)
    _record(lab, QUANTIZED, 0, lab.plain, dense_ranges)
    rounded = with_rounded_weights(lab.dense, lab.device.target)
    for level in lab.levels:
        with lab.attempting(level):
            first, second = (lab.prune(net, level, "int8") for net in (lab.dense, rounded))
            plain = lab.export(first.net)
            lab.record(PRUNED, level, plain)
            _record(lab, PRUNE_FIRST, level, plain, _calibrate(lab, plain))
            _record_quantized_first(lab, level, lab.export(second.net), dense_ranges)
            if first.unrepaired and second.unrepaired:
                lab.notes.append(
                    f"At ratio {level:g} and seed {lab.recipe.seed}, the two orders have "
                    f"{_overlap(first.unrepaired, second.unrepaired):.0%} of their removed channels in common."
                )


def _record_quantized_first(lab: Lab, level: float, plain: onnx.ModelProto, frozen: dict[str, Range]) -> None:
    fresh = _calibrate(lab, plain)
    # A narrow layer, or one that the repair gave a bias, is laid out differently for the integer kernels.
    if new := fresh.keys() - frozen.keys():
        lab.notes.append(
            f"At {lab.design.varies} {level:g}, {len(new)} of {len(fresh)} quantized tensors are not in the "
            "dense model's graph, so they have no scale to freeze and are calibrated."
        )
    _record(lab, FROZEN, level, plain, fresh | frozen)
    _record(lab, RECALIBRATED, level, plain, fresh)


@torch.no_grad()
def with_rounded_weights(net: Network, target: Target) -> Network:
    """A copy whose weights lie on the target's INT8 grid, with a scale for each output channel."""
    net = clone(net)
    for layer in layers_of(net):
        weight = tensor_of(net, layer.args[1])
        depthwise = groups_of(layer) > 1 and weight.shape[1] == 1
        levels = target.weight_levels(depthwise)
        rows = weight.transpose(0, 1) if op_name(layer) in TRANSPOSED_CONVS else weight
        step = rows.abs().amax(tuple(range(1, rows.ndim)), keepdim=True).clamp(min=1e-30) / levels
        rows.div_(step).round_().mul_(step)
    return net


def _calibrate(lab: Lab, plain: onnx.ModelProto) -> dict[str, Range]:
    with lab.stopwatch.step("quantize"):
        return quantize.calibrate(plain, lab.device.target, lab.deployer.batches)


def _record(lab: Lab, name: str, level: float, plain: onnx.ModelProto, ranges: dict[str, Range]) -> None:
    """In INT8 with no tuning, which would treat each arm differently."""
    lab.record(name, level, plain, quantize.apply_ranges(plain, lab.device.target, ranges), "int8")


def _overlap(first: Student, second: Student) -> float:
    ours, theirs = (~torch.cat(list(student.kept.values())) for student in (first, second))
    return float((ours & theirs).sum() / ours.sum())
