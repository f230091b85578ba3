"""A strided layer that reads the image.

The image comes as three planes, and interleaving them byte by byte is slow. Four neighbours of each plane are moved at
once instead, and count as four channels. The layer then gives all the outputs of those four columns together.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, ints, shape
from edgesod.quantize.cpu_convolution import (
    QUAD,
    Grid,
    IntegerConvolution,
    channels_last,
    is_large,
    least_scales,
    read_as,
)
from edgesod.quantize.scales import LEVELS, largest_pairs, round_convolution


def is_stem(conv: Convolution) -> bool:
    (_, channels, _, width), sides = shape(conv.source), conv.output_shape
    plain = conv.group == conv.dilations[1] == 1 and conv.taps[1] > conv.pads[1]
    fits = conv.strides[1] in (2, QUAD) and width % QUAD == 0 and width == conv.strides[1] * sides[3]
    return conv.source.is_graph_input() and channels < QUAD and plain and fits and is_large(sides)


def stem(op: Builder, conv: Convolution, grid: Grid, means: NDArray[np.float32] | None, result: Grid) -> ir.Value:
    """`conv` reads integers on `grid`. Returns its output on the grid `result`."""
    (batch, channels, height, width), sides = shape(conv.source), conv.output_shape
    # The weights that x86 adds in 16 bits are neighbours in a row here.
    floor = np.maximum(least_scales(conv.bias, grid), largest_pairs(conv.kernel) / LEVELS)
    conv, scales = round_convolution(conv, means, floor, np.float32)

    lead = -conv.pads[1] % QUAD
    shifts, before = range(lead, lead + QUAD, conv.strides[1]), (lead + conv.pads[1]) // QUAD
    quads = -(-(shifts[-1] + conv.taps[1]) // QUAD)
    kernels = [np.pad(conv.kernel, [(0, 0)] * 3 + [(shift, quads * QUAD - conv.taps[1] - shift)]) for shift in shifts]
    kernel = np.concatenate(kernels).reshape(-1, channels, conv.taps[0], quads, QUAD).transpose(0, 1, 4, 2, 3)

    moved = op("Transpose", op("Reshape", conv.source, ints(batch, channels, -1, QUAD)), perm=[0, 2, 1, 3])
    wide = Convolution(
        read_as(op, moved, (batch, channels * QUAD, height, width // QUAD)),
        kernel.reshape(len(kernel), channels * QUAD, conv.taps[0], quads),
        np.tile(conv.bias, len(shifts)),
        pads=(conv.pads[0], before, conv.pads[2], quads - 1 - before),
        strides=(conv.strides[0], 1),
        dilations=conv.dilations,
    )
    integers = IntegerConvolution(wide, grid, np.tile(scales, len(shifts))).emit(op, result)
    return read_as(op, channels_last(op, integers), sides)
