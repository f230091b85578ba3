"""Concatenations that only 1×1 layers read.

Their parts keep their own grids, so nothing is rounded twice and a wide part does not coarsen a narrow one. A layer
reads every part as if it lay on the coarsest grid, where the true value is gain · that + offset; the gains go into its
weights and the offsets into its bias. Padding would break that, since it has one zero point for all channels.

Channels-last, joining channels copies a few bytes at a time. Parts of equal width are stacked row by row instead, and
the kernel is made as tall as there are parts.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, ints, shape
from edgesod.quantize.cpu_convolution import QUAD, Grid, IntegerConvolution, channels_last, filled, is_large, read_as
from edgesod.quantize.cpu_kernels import spread_gate, spreads


def is_open(node: ir.Node, integer: Collection[ir.Node]) -> bool:
    value = node.outputs[0]
    if node.op_type != "Concat" or node.attributes.get_int("axis") not in (1, -3) or value.is_graph_output():
        return False
    readers = [Convolution.of(user) if user in integer else None for user in value.consumers()]
    return all(conv is not None and conv.is_pointwise and conv.group == 1 for conv in readers)


def _stack_rows(op: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    batch, channels, height, width = shape(parts[0])
    rows = [op("Reshape", channels_last(op, part), ints(batch, height, width * channels)) for part in parts]
    return read_as(op, op("Concat", *rows, axis=2), (batch, channels, height * len(parts), width))


def _join_channels(op: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    batch, _, *sides = shape(parts[0])
    channels, last = sum(shape(part)[1] for part in parts), [channels_last(op, part) for part in parts]
    if missing := -channels % QUAD:
        last.append(op("Expand", np.uint8(0), ints(batch, *sides, missing)))
    return read_as(op, op("Concat", *last, axis=3), (batch, channels + missing, *sides))


class OpenJoin:
    def __init__(self, op: Builder, parts: Sequence[ir.Value], grids: Sequence[Grid], plain: bool) -> None:
        self._widths = [shape(part)[1] for part in parts]
        self._grid = grid = max(grids, key=lambda one: float(one.scale))
        self._gains = np.repeat([float(one.scale) / float(grid.scale) for one in grids], self._widths)
        self._offsets = np.repeat([one.scale * (int(grid.zero) - int(one.zero)) for one in grids], self._widths)
        sides = max(map(shape, parts))
        alike = all(shape(part) == sides or spreads(shape(part), sides) for part in parts)
        self._stacked = alike and is_large(sides) and sides[1] % QUAD == 0 and not plain
        if plain:
            self._source = op.join(parts, 1)
        elif self._stacked:
            self._source = _stack_rows(op, [spread_gate(op, part, grid, sides) for part in parts])
        else:
            self._source = _join_channels(op, parts)

    def read_by(self, conv: Convolution, means: NDArray[Any] | None) -> IntegerConvolution:
        kernel, bias = conv.kernel * self._gains[:, None, None], conv.bias + conv.kernel[..., 0, 0] @ self._offsets
        means = None if means is None else (means - self._offsets) / self._gains
        layer = IntegerConvolution.rounded(
            replace(conv, source=self._source, kernel=kernel, bias=bias), self._grid, means
        )
        if not self._stacked:
            return layer.reading(self._source)
        kernels = np.split(layer.conv.kernel, np.cumsum(self._widths)[:-1], 1)
        tall = np.concatenate([filled(one, max(self._widths)) for one in kernels], 2)
        return replace(layer, conv=replace(layer.conv, kernel=tall, strides=(len(kernels), 1)))
