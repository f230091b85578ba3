"""SpectralFilter: IFFT(FFT(x) · filter) over the last one or two axes, as one operator.

inputs      x, which is real; the filter's real part; and its imaginary part, unless the filter is real
outputs     real, and imag unless the transform is one-sided
rank        1 or 2 axes. The filter has the spectrum's size on them, and broadcasts with x on the others.
onesided    1 if the filter holds only frequencies 0 to length // 2 on the last axis
scale       the factor on both unnormalised sums together
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import Builder, operand, shape
from edgesod.ops import fft

OP_TYPE = "SpectralFilter"


def reference(
    x: NDArray[Any], real: NDArray[Any], imag: NDArray[Any] | None = None, *, rank: int, onesided: int, scale: float
) -> list[NDArray[Any]]:
    both = {"rank": rank, "onesided": onesided, "length": x.shape[-1]}
    a, b = fft.reference(x, inverse=0, scale=1.0, **both)
    product = (a + 1j * b) * (real if imag is None else real + 1j * imag.astype(np.float64))
    return fft.reference(product.real, product.imag, inverse=1, scale=scale, **both)


def expand(node: ir.Node, op: Builder, target: str) -> list[ir.Value]:
    x, real, *imag = (operand(node, index) for index in range(len(node.inputs)))
    rank, onesided = (node.attributes[key].as_int() for key in ("rank", "onesided"))
    a, b = fft.transform(op, [x], shape(x), rank, 0, onesided, 1.0)
    parts = [op("Mul", a, real), op("Mul", b, real)]
    if imag:
        parts = [op("Sub", parts[0], op("Mul", b, imag[0])), op("Add", parts[1], op("Mul", a, imag[0]))]
    return fft.transform(op, parts, shape(node.outputs[0]), rank, 1, onesided, node.attributes["scale"].as_float())
