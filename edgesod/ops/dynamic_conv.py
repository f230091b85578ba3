"""DynamicConv: each plane is cross-correlated with its own kernel, given at run time.

inputs      x, N×C×H×W, and kernels, N×C×kh×kw with odd sides
outputs     N×C×H×W; x is padded with zeros to keep its size
dilations   the spacing of the taps, [rows, columns]
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import Builder, ints, operand, shape

OP_TYPE = "DynamicConv"


def padding(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """Zeros on each side of the rows, and of the columns."""
    return [side // 2 * step for side, step in zip(kernel, dilations, strict=True)]


def reference(x: NDArray[Any], kernels: NDArray[Any], *, dilations: Sequence[int]) -> list[NDArray[Any]]:
    rows, columns = padding(kernels.shape[2:], dilations)
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (rows, rows), (columns, columns)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * rows + 1, 2 * columns + 1), (2, 3))
    return [np.einsum("nchwij,ncij->nchw", windows[..., :: dilations[0], :: dilations[1]], kernels)]


def expand(node: ir.Node, op: Builder, target: str) -> list[ir.Value]:
    """One convolution with run-time weights on a CPU; for TensorRT, a sum of shifted copies, all pointwise."""
    x, kernels = operand(node, 0), operand(node, 1)
    (batch, channels, height, width), kernel = shape(x), shape(kernels)[2:]
    dilations = list(node.attributes["dilations"].as_ints())
    pads = padding(kernel, dilations)
    if target == "cpu":
        planes = batch * channels
        stacked = op("Reshape", x, ints(1, planes, height, width)) if batch > 1 else x
        filters = op("Reshape", kernels, ints(planes, 1, *kernel))
        y = op("Conv", stacked, filters, group=planes, pads=pads * 2, dilations=dilations)
        return [op("Reshape", y, ints(*shape(x))) if batch > 1 else y]

    def window(source: ir.Value, top: int, left: int, rows: int, columns: int) -> ir.Value:
        return op("Slice", source, ints(top, left), ints(top + rows, left + columns), ints(2, 3))

    padded = op("Pad", x, ints(0, 0, *pads, 0, 0, *pads))
    taps = [
        op("Mul", window(padded, i * dilations[0], j * dilations[1], height, width), window(kernels, i, j, 1, 1))
        for i, j in np.ndindex(*kernel)
    ]
    return [reduce(lambda total, tap: op("Add", total, tap), taps)]
