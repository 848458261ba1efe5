"""How channel ids pass through each op. An op with no rule here freezes the channels that it touches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from edgeprune.network.core import args_of, is_stored, op_name, shape_of
from edgeprune.network.layers import CONVS, TRANSPOSED_CONVS, channel_axis, groups_of, loses_whole_groups
from edgeprune.prune.tracer import ChannelTracer, Ids, compact, spread, varying_axes

Rule = Callable[[ChannelTracer, fx.Node], Ids | list[Ids]]


def trace(tracer: ChannelTracer, node: fx.Node) -> None:
    rule = RULES.get(op_name(node))
    if rule is None and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        rule = _elementwise
    if rule is None or not _is_plain(node, rule):
        return _unknown(tracer, node)
    if rule not in (_layer, _elementwise, _product, _attention, *_PER_CHANNEL):
        tracer.fixed.update(str(source.target) for source in node.all_input_nodes if is_stored(source))
    result = rule(tracer, node)
    if isinstance(result, list):
        tracer.sequences[node] = result
    else:
        tracer.tensors[node] = result
    return None


def _is_plain(node: fx.Node, rule: Rule) -> bool:
    """Whether the node is the ordinary use of its op that the rule describes."""
    if rule is _layer or rule in _PER_CHANNEL:
        return all(is_stored(source) or source.target == "training" for source in node.all_input_nodes[1:])
    if rule is _getitem:
        return op_name(args_of(node)[0]) in SEQUENCES
    if rule is _slice:
        return len(node.all_input_nodes) == 1
    if rule is _reduce:
        return "shape" in node.meta and len(node.args) > 1
    return "shape" in node.meta or op_name(node) in SEQUENCES or op_name(node) == "sym_size"


def _unknown(tracer: ChannelTracer, node: fx.Node) -> None:
    reason = (
        "sets the shape of an output"
        if node.op == "output"
        else f"no rule for {op_name(node)} at {node.name}"
    )
    for source in node.all_input_nodes:
        if is_stored(source):
            tracer.fixed.add(str(source.target))
        elif source in tracer.tensors:
            tracer.freeze(tracer.tensors[source], reason)


def _layer(tracer: ChannelTracer, node: fx.Node) -> Ids:
    source, weight, bias = args_of(node)[:3]
    axis, groups = channel_axis(node), groups_of(node)
    inputs, outputs = tracer.along(source, axis, node), tracer.fresh(shape_of(node)[axis])
    # Axis 0 of a weight spans all channels of one side; axis 1 spans one group of the other side.
    major, minor = (inputs, outputs) if op_name(node) in TRANSPOSED_CONVS else (outputs, inputs)
    by_group = inputs.reshape(groups, -1), outputs.reshape(groups, -1)
    if loses_whole_groups(node):
        for side in by_group:
            tracer.join(side, by_group[1][:, :1], node)
    else:
        for side in by_group:
            tracer.join(side, side[:1], node)
        tracer.tie(weight, 1, minor[: len(minor) // groups], node)
        tracer.consumers[node] = inputs
    tracer.producers[node] = outputs
    tracer.tie(weight, 0, major, node)
    if bias is not None:
        tracer.tie(bias, 0, outputs, node)
    return spread(outputs, len(shape_of(node)), axis)


def _per_channel(tracer: ChannelTracer, node: fx.Node, axis: int = 1) -> Ids:
    source = args_of(node)[0]
    channels = tracer.along(source, axis, node)
    for tensor in filter(is_stored, node.all_input_nodes):
        if shape_of(tensor) == channels.shape:
            tracer.tie(tensor, 0, channels, node)
    return spread(channels, len(shape_of(source)), axis)


def _group_norm(tracer: ChannelTracer, node: fx.Node) -> Ids:
    source, groups = args_of(node)[:2]
    by_group = tracer.along(source, 1, node).reshape(groups, -1)
    if groups == 1:
        tracer.normalised.append(by_group)
    else:
        tracer.join(by_group, by_group[:, :1], node)
    return _per_channel(tracer, node)


def _layer_norm(tracer: ChannelTracer, node: fx.Node) -> Ids:
    source, shape = args_of(node)[:2]
    ids = tracer.of(source)
    if len(shape) == 1 and varying_axes(ids) in ([], [ids.ndim - 1]):
        tracer.normalised.append(ids)
        return _per_channel(tracer, node, -1)
    tracer.fixed.update(str(tensor.target) for tensor in filter(is_stored, node.all_input_nodes))
    return tracer.mix(ids, list(range(-len(shape), 0)), node)


def _meet(tracer: ChannelTracer, node: fx.Node, operands: list[fx.Node], mixed: int = 0) -> Ids:
    """Join operands that broadcast against each other, after mixing their last `mixed` axes."""
    rank = len(shape_of(node))
    tracer.broadcasts += [(operand, node) for operand in operands if is_stored(operand)]
    parts = []
    for operand in operands:
        if not is_stored(operand) and "shape" in operand.meta:
            padding = (1,) * (rank - len(shape_of(operand)))
            ids = tracer.of(operand).reshape(padding + tracer.of(operand).shape)
            parts.append((tracer.mix(ids, list(range(-mixed, 0)), node), padding + shape_of(operand)))
    axes = {axis for ids, _ in parts for axis in varying_axes(ids)}
    result = None
    for ids, shape in parts:
        if any(
            shape[axis] > 1 for axis in axes
        ):  # Else it is a gate or a scalar, the same for every channel.
            result = ids if result is None else tracer.join(result, ids, node)
    return np.zeros((1,) * rank, np.int32) if result is None else result


def _elementwise(tracer: ChannelTracer, node: fx.Node) -> Ids:
    return _meet(tracer, node, node.all_input_nodes)


def _product(tracer: ChannelTracer, node: fx.Node) -> Ids:
    """Matrix products and attention lose whole matrices, which are heads."""
    if any(len(shape_of(source)) < 2 for source in node.all_input_nodes):
        _unknown(tracer, node)
        return tracer.of(node)
    return _meet(tracer, node, node.all_input_nodes, mixed=2)


def _attention(tracer: ChannelTracer, node: fx.Node) -> Ids:
    if len({shape_of(source)[:-2] for source in args_of(node)[:3]}) > 1:  # Heads that share keys.
        _unknown(tracer, node)
        return tracer.of(node)
    return _product(tracer, node)


def _move(tracer: ChannelTracer, node: fx.Node) -> Ids:
    """An op that only moves data: run it on the ids."""
    source = args_of(node)[0]
    if not varying_axes(tracer.of(source)):
        return tracer.of(node)
    ids = torch.from_numpy(tracer.of(source).copy()).expand(shape_of(source))
    function: Any = node.target
    if op_name(node) in ("reshape", "expand"):
        return compact(function(ids, shape_of(node)).numpy())
    return compact(function(ids, *node.args[1:]).numpy())


def _cat(tracer: ChannelTracer, node: fx.Node) -> Ids:
    sources, axis = args_of(node)[:2]
    if any(tracer.of(source).ndim != len(shape_of(node)) for source in sources) and op_name(node) != "stack":
        _unknown(tracer, node)
        return tracer.of(node)
    parts = [tracer.of(source) for source in sources]
    if op_name(node) == "stack":
        parts = [np.expand_dims(part, axis) for part in parts]
    shape = list(np.broadcast_shapes(*(np.take(part, [0], axis).shape for part in parts)))
    for index, source in enumerate(sources):
        shape[axis] = 1 if op_name(node) == "stack" else shape_of(source)[axis]
        parts[index] = np.broadcast_to(parts[index], shape)
    joined = compact(np.concatenate(parts, axis))
    elsewhere = np.prod(shape) > shape[axis]  # The channels lie along another axis than the one joined.
    return tracer.mix(joined, [axis], node) if elsewhere else joined


def _split(tracer: ChannelTracer, node: fx.Node) -> list[Ids]:
    source, axis = args_of(node)[0], args_of(node)[-1]
    ids = tracer.of(source)
    if op_name(node) == "unbind":
        return [tracer.mix(ids, [axis], node).squeeze(axis)] * shape_of(source)[axis]
    function: Any = node.target
    whole = torch.from_numpy(ids.copy()).expand(shape_of(source))
    return [compact(part.numpy()) for part in function(whole, *node.args[1:])]


def _getitem(tracer: ChannelTracer, node: fx.Node) -> Ids:
    sequence, index = args_of(node)
    return tracer.sequences[sequence][index] if sequence in tracer.sequences else tracer.of(node)


def _slice(tracer: ChannelTracer, node: fx.Node) -> Ids:
    source, axis, _, _, step = args_of(node)
    ids = tracer.of(source)
    return _move(tracer, node) if step == 1 and ids.shape[axis] > 1 else tracer.mix(ids, [axis], node)


def _reduce(tracer: ChannelTracer, node: fx.Node) -> Ids:
    """An op that works along the axes named in its arguments, keeping them or not."""
    source, axes = args_of(node)[0], args_of(node)[2 if "norm" in op_name(node) else 1]
    ids = tracer.of(source)
    axes = [axes] if isinstance(axes, int) else list(axes or range(ids.ndim))
    ids = tracer.mix(ids, axes, node)
    return ids if ids.ndim == len(shape_of(node)) else ids.squeeze(tuple(axes))


def _along(axes: Callable[[fx.Node], Any]) -> Rule:
    return lambda tracer, node: tracer.mix(tracer.of(args_of(node)[0]), list(axes(node)), node)


def _window(rank: int) -> Rule:
    return _along(lambda _: range(-rank, 0))


def _with_indices(rank: int) -> Rule:
    return lambda tracer, node: [tracer.mix(tracer.of(args_of(node)[0]), list(range(-rank, 0)), node)] * 2


def _padded_axes(node: fx.Node) -> list[int]:
    amounts = args_of(node)[1]
    return [-1 - index // 2 for index, amount in enumerate(amounts) if amount]


def _size(tracer: ChannelTracer, node: fx.Node) -> list[Ids]:
    return []  # The batch size, which pruning does not change.


_PER_CHANNEL = (_per_channel, _group_norm, _layer_norm)
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
_INDEXED = {f"adaptive_max_pool{rank}d": _with_indices(rank) for rank in (1, 2, 3)}
SEQUENCES = (*SPLITS, *_INDEXED)
_WINDOWS = """max_pool avg_pool adaptive_avg_pool upsample_nearest _upsample_nearest_exact upsample_linear
    upsample_bilinear upsample_bicubic upsample_trilinear""".split()
# Element-wise ops that torch does not tag as such.
_ACTIVATIONS = """relu6 hardtanh hardswish hardsigmoid leaky_relu elu selu celu gelu silu mish softplus
    log_sigmoid dropout feature_dropout alpha_dropout to _to_copy masked_fill where square""".split()

RULES: dict[str, Rule] = {
    **dict.fromkeys(("linear", *CONVS, *TRANSPOSED_CONVS), _layer),
    **dict.fromkeys(("batch_norm", "instance_norm", "prelu"), _per_channel),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(_ACTIVATIONS, _elementwise),
    **dict.fromkeys(("matmul", "bmm"), _product),
    **dict.fromkeys(("reshape", "flatten", "unsqueeze", "expand", "permute", "transpose", "movedim"), _move),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), _move),
    **dict.fromkeys(("cat", "concat", "stack"), _cat),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys(("mean", "sum", "amax", "amin", "var", "std", "softmax", "log_softmax"), _reduce),
    **dict.fromkeys(("select", "cumsum", "flip", "linalg_vector_norm"), _reduce),
    **{f"{name}{rank}d": _window(rank) for name in _WINDOWS for rank in (1, 2, 3)},
    **_INDEXED,
    **dict.fromkeys(("pad", "constant_pad_nd"), _along(_padded_axes)),
    "roll": _along(lambda node: args_of(node)[2] or range(len(shape_of(node)))),
    "scaled_dot_product_attention": _attention,
    "group_norm": _group_norm,
    "getitem": _getitem,
    "slice": _slice,
    "sym_size": _size,
}
