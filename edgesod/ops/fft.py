"""FFT: a discrete Fourier transform over the last one or two axes, on separate real and imaginary tensors.

    inputs      real, and imag unless the input is real
    outputs     real, and imag unless the transform is inverse and one-sided
    rank        1 or 2 axes
    inverse     1 for exp(+2πi·jk/n), 0 for exp(−2πi·jk/n)
    onesided    1 if the spectrum holds only frequencies 0 to length // 2 on the last axis
    length      the signal's length on the last axis, which a one-sided spectrum does not determine
    scale       the factor on the unnormalised sum

The expansion multiplies by each axis's DFT matrix. That is O(n) work per element, but it runs as dense matrix
products, which beat ONNX Runtime's DFT operator by far at the sizes of feature maps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import Builder, operand, shape

OP_TYPE = "FFT"


def reference(
    real: NDArray[Any],
    imag: NDArray[Any] | None = None,
    *,
    rank: int,
    inverse: int,
    onesided: int,
    length: int,
    scale: float,
) -> list[NDArray[Any]]:
    x, axes = real.astype(np.float64) if imag is None else real + 1j * imag.astype(np.float64), range(-rank, 0)
    if inverse and onesided:
        return [scale * np.fft.irfftn(x, (*x.shape[-rank:-1], length), axes, norm="forward")]
    y = np.fft.ifftn(x, axes=axes, norm="forward") if inverse else np.fft.fftn(x, axes=axes)
    y = scale * (y[..., : length // 2 + 1] if onesided else y)
    return [y.real, y.imag]


def _matrix(n: int, inverse: int) -> NDArray[np.complex128]:
    # Rounded so that zeros are exact, and the same on every machine.
    roots = np.round(np.exp((2j if inverse else -2j) * np.pi * np.arange(n) / n), 12) + 0j
    return np.asarray(roots[np.outer(np.arange(n), np.arange(n)) % n])


def _product(
    op: Builder, parts: list[ir.Value], matrix: NDArray[np.complex128], *, left: bool = False, real_only: bool = False
) -> list[ir.Value]:
    """The complex product of `parts` (real, and perhaps imaginary) with a constant matrix."""
    cos, sin = op.value(matrix.real.astype(np.float32)), op.value(matrix.imag.astype(np.float32))

    def times(x: ir.Value, factor: ir.Value | None) -> ir.Value:
        return op("MatMul", factor, x) if left else op("MatMul", x, factor)

    if len(parts) == 1:
        return [times(parts[0], cos), times(parts[0], sin)][: 1 if real_only else 2]
    real = op("Sub", times(parts[0], cos), times(parts[1], sin))
    return [real] if real_only else [real, op("Add", times(parts[0], sin), times(parts[1], cos))]


def mirror_counts(length: int) -> NDArray[Any]:
    """In a one-sided spectrum, each frequency stands for its mirror image too, except 0 and length / 2."""
    return np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2)


def transform(
    op: Builder, parts: list[ir.Value], sides: Sequence[int], inverse: int, onesided: int, scale: float
) -> list[ir.Value]:
    """The transform as standard ONNX. `sides` are the signal's last one or two."""
    length = sides[-1]
    rows = _matrix(sides[0], inverse) if len(sides) == 2 else None
    columns = _matrix(length, inverse) * scale
    kept = length // 2 + 1 if onesided else length
    if inverse and onesided:
        parts = parts if rows is None else _product(op, parts, rows, left=True)
        return _product(op, parts, columns[:kept] * mirror_counts(length)[:, None], real_only=True)
    parts = _product(op, parts, columns[:, :kept])
    return parts if rows is None else _product(op, parts, rows, left=True)


def expand(node: ir.Node, op: Builder, target: str) -> list[ir.Value]:
    rank, inverse, onesided, length = (
        node.attributes[key].as_int() for key in ("rank", "inverse", "onesided", "length")
    )
    parts = [operand(node, index) for index in range(len(node.inputs))]
    sides = (*shape(parts[0])[-rank:-1], length)
    return transform(op, parts, sides, inverse, onesided, node.attributes["scale"].as_float())
