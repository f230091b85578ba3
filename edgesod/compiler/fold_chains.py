"""Fold two convolutions with no activation between them into one, where that is less work.

    k×k, then 1×1     B·(A∗x + a) + b = (B·A)∗x + B·a + b
    1×1, then k×k     B∗(A·x + a) + b = (B·A)∗x + B∗(a inside the map, 0 in its padding) + b

In the second, the bias is smaller along the border, where taps meet padding; a constant map adds that difference.
Two spatial kernels are left alone: their product has more taps, and differs at the border by more than a constant.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, name, only_consumer, shape, tidy, typed

#: What adding one element of a border map costs, in multiply-accumulates of a convolution.
MACS_PER_ADDITION = 256
#: Elements. A larger border map would weigh more in the bundle than it saves.
MAX_BORDER = 1 << 21


def _border(second: Convolution, per_tap: NDArray[Any]) -> NDArray[Any]:
    """What the taps in the padding must give back, 1×C×H×W. `per_tap` is the first bias through each, C×k×k."""
    inside = []
    for i in (0, 1):
        starts = np.arange(second.output_shape[2 + i]) * second.strides[i] - second.pads[i]
        positions = starts + np.arange(second.taps[i])[:, None] * second.dilations[i]
        inside.append((positions >= 0) & (positions < shape(second.source)[2 + i]))
    return (inside[0].T @ per_tap @ inside[1] - per_tap.sum((1, 2), keepdims=True))[None]


def _folded(first: Convolution, second: Convolution) -> tuple[Convolution, NDArray[Any] | None] | None:
    spatial, elements = first if second.is_pointwise else second, math.prod(second.output_shape)
    macs = elements * shape(first.source)[1] * math.prod(spatial.taps)
    padded = not second.is_pointwise and any(second.pads) and first.bias.any()
    if not (first.is_pointwise or second.is_pointwise) or (padded and elements > MAX_BORDER * second.output_shape[0]):
        return None
    if macs + padded * elements * MACS_PER_ADDITION >= first.macs + second.macs:
        return None
    a, b = first.dense(), second.dense()
    kernel = np.einsum("omyx,miyx->oiyx", b.kernel, a.kernel, optimize=True)  # one of them broadcasts
    per_tap = np.einsum("omyx,m->oyx", b.kernel, a.bias)
    conv = replace(spatial, source=first.source, kernel=kernel, bias=b.bias + per_tap.sum((1, 2)), group=1)
    return conv, _border(second, per_tap) if padded else None


def _fold_all(model: ir.Model, pointwise_last: bool) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        result = node.outputs[0]
        while (second := Convolution.of(result.producer())) and second.is_pointwise == pointwise_last:
            first = Convolution.of(second.source.producer()) if only_consumer(second.source) else None
            if not first or not (folded := _folded(first, second)):
                break
            new = folded[0].emit(op)
            if folded[1] is not None:
                new.name = f"{name(result)}.inside"
                new = typed(op("Add", new, folded[1].astype(np.float32)), shape(new))
            op.replace(result, new)
            op.discard(result)
            result = new
    tidy(model)


def fold_chains(model: ir.Model) -> None:
    """Trailing 1×1 convolutions go first, since they need no border map."""
    for pointwise_last in (True, False):
        _fold_all(model, pointwise_last)
