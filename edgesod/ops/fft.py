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

from edgesod.graph import Builder, ints, operand, shape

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


def _in_pairs(matrix: NDArray[np.complex128]) -> NDArray[np.float32]:
    """A complex matrix as a real one, indexed by the result's part and place, then the operand's part and place."""
    blocks = np.array([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]], np.float32)
    return blocks.transpose(0, 2, 1, 3)


def mirror_counts(length: int) -> NDArray[Any]:
    """In a one-sided spectrum, each frequency stands for its mirror image too, except 0 and length / 2."""
    return np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2)


def transform(
    op: Builder, parts: list[ir.Value], sides: Sequence[int], rank: int, inverse: int, onesided: int, scale: float
) -> list[ir.Value]:
    """The transform as standard ONNX. `sides` are the signal's.

    Both parts go through each product together. A row that holds them side by side is, in memory, a row of each.
    """
    length, real_result = sides[-1], inverse and onesided
    kept, columns = length // 2 + 1 if onesided else length, _matrix(length, inverse) * scale
    pairs = _in_pairs(columns[:, :kept] * mirror_counts(length) if real_result else columns[:kept])[:, :, : len(parts)]
    right = pairs.reshape(*pairs.shape[:2], -1).transpose(2, 0, 1)

    def joined(axis: int) -> ir.Value:
        return op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    if rank == 1:
        both = joined(-1)
        return [op("MatMul", both, right[:, part]) for part in range(1 if real_result else 2)]
    leading, height = sides[:-2], sides[-2]
    left = _in_pairs(_matrix(height, inverse))
    if real_result:
        rows = op("MatMul", left.transpose(1, 0, 2, 3).reshape(2 * height, -1), joined(-2))
        return [op("MatMul", op("Reshape", rows, ints(*leading, height, 2 * kept)), right[:, 0])]
    rows = op("Reshape", op("MatMul", joined(-1), right.reshape(-1, 2 * kept)), ints(*leading, 2 * height, kept))
    return [op("MatMul", left[part].transpose(0, 2, 1).reshape(height, -1), rows) for part in (0, 1)]


def expand(node: ir.Node, op: Builder, target: str) -> list[ir.Value]:
    rank, inverse, onesided, length = (
        node.attributes[key].as_int() for key in ("rank", "inverse", "onesided", "length")
    )
    parts = [operand(node, index) for index in range(len(node.inputs))]
    sides = (*shape(parts[0])[:-1], length)
    return transform(op, parts, sides, rank, inverse, onesided, node.attributes["scale"].as_float())
