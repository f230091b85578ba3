"""Drop the rows and columns of a kernel that only ever meet padding.

Tap i reads positions i·dilation − pad + stride·j, for each output j. If all of those lie outside the map, it adds
zero. A 3×3 kernel with dilation 12 on a 10×10 map is thus a 1×1 one.
"""

from dataclasses import replace

import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, shape, tidy


def _trimmed(conv: Convolution) -> Convolution | None:
    kernel, pads, dilations = conv.kernel, list(conv.pads), list(conv.dilations)
    for axis, (side, outputs) in enumerate(zip(shape(conv.source)[2:], conv.output_shape[2:], strict=True)):
        step, taps = conv.dilations[axis], conv.taps[axis]
        live = [i for i in range(taps) if -(outputs - 1) * conv.strides[axis] <= i * step - conv.pads[axis] < side]
        if not live:
            return None
        pads[axis] -= live[0] * step
        pads[axis + 2] -= (taps - 1 - live[-1]) * step
        kernel, dilations[axis] = kernel.take(live, axis + 2), step if len(live) > 1 else 1
    if kernel.shape == conv.kernel.shape or min(pads) < 0:
        return None
    return replace(conv, kernel=kernel, pads=tuple(pads), dilations=tuple(dilations))


def drop_dead_taps(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if (conv := Convolution.of(node)) and (trimmed := _trimmed(conv)):
            op.replace(node.outputs[0], trimmed.emit(op))
    tidy(model)
