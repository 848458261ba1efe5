"""The first convolution, and any very narrow one, reshaped for ONNX Runtime's quick integer kernel.

That kernel needs input channels in fours and 16 output channels, and pays for every kernel position of
every pixel. A strided convolution over 3 channels is an unstrided one over blocks, with fewer positions.
"""

import numpy as np
import onnx_ir as ir

from edgeprune.graph import layers
from edgeprune.graph.edit import add, attribute, dims, follow, operand, set_attributes, set_input
from edgeprune.quantize.upsampling import TO_CHANNELS_FIRST, TO_CHANNELS_LAST

_FEWEST_OUTPUTS = 16


def rewrite(layer: ir.Node) -> None:
    source, result = dims(operand(layer, 0)), dims(layer.outputs[0])
    if layer.op_type != "Conv" or len(source) != 4 or len(result) != 4 or not all(source[1:]):
        return
    plain = attribute(layer, "group", 1) == 1 and set(attribute(layer, "dilations", [1])) == {1}
    if not plain or attribute(layer, "auto_pad", "NOTSET") != "NOTSET":
        return
    first = source[1] < 4
    if first and any(size % 2 for size in (*attribute(layer, "strides", [1, 1]), *source[2:])):
        _pad_channels(layer, 4 - source[1])
    elif first:
        _gather_blocks(layer, source, result)
    narrow = _FEWEST_OUTPUTS // 2 <= result[1] < _FEWEST_OUTPUTS or (first and result[1] == _FEWEST_OUTPUTS)
    if narrow and result[1] % 4 == result[3] % 2 == 0 and dims(operand(layer, 1))[3] > 1:
        _pair_pixels(layer, result)


def _pad_channels(layer: ir.Node, extra: int) -> None:
    set_input(layer, 0, add(layer, "Pad", layer.inputs[0], np.array([0, 0, 0, 0, 0, extra, 0, 0])))
    set_input(layer, 1, np.pad(layers.weight(layer), [(0, 0), (0, extra), (0, 0), (0, 0)]))


def _gather_blocks(layer: ir.Node, source: list[int], result: list[int]) -> None:
    values = layers.weight(layer)
    before = np.array(attribute(layer, "pads", [0] * 4)[:2])
    # Zero taps make the kernel start and end on the edge of a 2 x 2 block.
    taps = [(pad % 2, (size + pad) % 2) for pad, size in zip(before, values.shape[2:], strict=True)]
    values = np.pad(values, [(0, 0), (0, 0), *taps])
    outputs, channels, height, width = values.shape
    blocks = values.reshape(outputs, channels, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
    kernel, strides = np.array(blocks.shape[-2:]), np.array(attribute(layer, "strides")) // 2
    before = (before + 1) // 2
    after = (np.array(result[2:]) - 1) * strides + kernel - before - np.array(source[2:]) // 2
    pads = [*before.tolist(), *after.clip(0).tolist()]
    set_attributes(layer, kernel_shape=kernel.tolist(), strides=strides.tolist(), pads=pads)
    set_input(layer, 0, add(layer, "SpaceToDepth", layer.inputs[0], blocksize=2))
    set_input(layer, 1, blocks.reshape(outputs, 4 * channels, *kernel))


def _pair_pixels(layer: ir.Node, result: list[int]) -> None:
    """Compute two neighbouring pixels as one of twice the channels, for little more than the cost of one."""
    values, (down, across) = layers.weight(layer), attribute(layer, "strides", [1, 1])
    paired = np.concatenate([np.pad(values, [(0, 0)] * 3 + [taps]) for taps in ((0, across), (across, 0))])
    set_input(layer, 2, np.tile(layers.bias(layer), 2))
    set_input(layer, 1, paired)
    set_attributes(layer, kernel_shape=paired.shape[2:], strides=[down, 2 * across])
    # ONNX Runtime keeps channels last, so it cancels both transposes, and the reshape moves nothing.
    output, (_, channels, height, width) = layer.outputs[0], result
    rows = add(layer, "Transpose", output, perm=TO_CHANNELS_LAST)
    pixels = add(layer, "Reshape", rows, np.array([-1, height, width, channels]))
    follow(output, rows, add(layer, "Transpose", pixels, perm=TO_CHANNELS_FIRST))
    output.shape = None
