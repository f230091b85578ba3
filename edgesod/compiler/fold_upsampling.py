"""Run a large kernel on the map before its bilinear doubling.

Each doubled pixel is ¾ of its own source pixel and ¼ of the nearest other. So for each of the four positions in a
2×2 cell, a k×k kernel on the doubled map is a smaller one on the source: 5×5 for 7×7, which halves the work. Within
(k + 1) / 2 pixels of the border, clamping and padding break that, and those strips are computed as before.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution, resize_like
from edgesod.compiler.interpolation import whole_factors
from edgesod.graph import Builder, name, only_consumer, operand, shape, tidy, typed

#: The new form must save at least this share, to pay for its copies.
MIN_SAVING = 0.2


def _interior(conv: Convolution, x: ir.Value, reach: int) -> Convolution:
    side = conv.taps[0]
    spread = np.zeros((2, side, 2 * reach + 1))  # position in the cell, old tap, new tap
    for phase, tap in product((0, 1), range(side)):
        own, odd = divmod(phase + tap - side // 2, 2)
        spread[phase, tap, [reach + own, reach + own + (1 if odd else -1)]] = 0.75, 0.25
    kernel = np.einsum("oiyx,pyu,qxv->pqoiuv", conv.kernel, spread, spread, optimize=True)
    return Convolution(x, kernel.reshape(-1, *kernel.shape[3:]), np.tile(conv.bias, 4))


def _fold(result: ir.Value, conv: Convolution, resize: ir.Node, op: Builder) -> None:
    x, pad, label = operand(resize, 0), conv.taps[0] // 2, name(result)
    reach = pad // 2 + 1
    edge, (batch, channels, height, width) = 2 * reach, shape(result)
    inner = (height - 2 * edge) * (width - 2 * edge) / (height * width)
    if min(height, width) <= 4 * edge or inner * (1 - ((2 * reach + 1) / conv.taps[0]) ** 2) < MIN_SAVING:
        return

    def strip(axis: int, last: bool) -> ir.Value:
        """The first or last `edge` rows, or those columns between them."""
        end, needed = f"{label}.edge_{axis}_{int(last)}", slice(-edge - pad, None) if last else slice(edge + pad)
        near = op.cut(x, axis, slice(-2 * reach - 1, None) if last else slice(2 * reach + 1))
        grown = resize_like(resize, near, (*shape(near)[:2], 2 * shape(near)[2], 2 * shape(near)[3]), op)
        grown.name = f"{end}.grown"
        part, pads = op.cut(grown, axis, needed), [0, pad, 0, pad] if axis == 2 else [0] * 4
        pads[axis - 2 + 2 * last] = pad
        part = part if axis == 2 else op.cut(part, 2, slice(edge - pad, pad - edge))
        (y := replace(conv, source=part, pads=tuple(pads)).emit(op)).name = end
        return y

    (cells := _interior(conv, x, reach).emit(op)).name = f"{label}.cells"
    sides = batch, channels, height - 2 * edge, width - 2 * edge
    middle = typed(op("DepthToSpace", cells, blocksize=2), sides, label=f"{label}.middle")
    rows = op.join([strip(3, False), middle, strip(3, True)], 3, f"{label}.rows")
    op.replace(result, op.join([strip(2, False), rows, strip(2, True)], 2))


def fold_upsampling(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        conv = Convolution.of(node)
        if not conv or not (resize := conv.source.producer()) or not only_consumer(conv.source):
            continue
        side = conv.taps[0]
        plain = (conv.taps, conv.pads, conv.strides, conv.dilations) == ((side, side), (side // 2,) * 4, (1, 1), (1, 1))
        if plain and side % 2 and conv.group == 1 and whole_factors(resize) == (2, 2):
            _fold(node.outputs[0], conv, resize, op)
    tidy(model)
