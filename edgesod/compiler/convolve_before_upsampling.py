"""Apply a 1×1 convolution before the upsampling that feeds it, where the map is small.

Interpolation weights add up to one and are the same for all channels, so W·↑x + b = ↑(W·x + b). Where an upsampled
map is joined with others, W·[↑x, y] = ↑(W₁·x) + W₂·y. The upsampling may not get more channels than it had.

A layer with few outputs takes every part of a join apart. Its sums are then smaller than the join, and in INT8 each
part keeps a scale of its own.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution, resize_like
from edgesod.graph import MIN_CHANNELS, Builder, name, only_consumer, operand, shape, tidy, typed


def _upsampling(value: ir.Value, outputs: int) -> ir.Node | None:
    node = value.producer()
    if node is None or node.op_type != "Resize" or not only_consumer(value):
        return None
    before, after = shape(node.inputs[0]), shape(value)
    return node if before[:2] == after[:2] and math.prod(before) < math.prod(after) and outputs <= after[1] else None


def _move(result: ir.Value, conv: Convolution, op: Builder) -> None:
    join = conv.source.producer()
    joined = (
        join and join.op_type == "Concat" and join.attributes.get_int("axis") in (1, -3) and only_consumer(conv.source)
    )
    parts = [operand(join, index) for index in range(len(join.inputs))] if join and joined else [conv.source]
    kernels = np.split(conv.kernel, np.cumsum([shape(part)[1] for part in parts])[:-1], 1)
    terms, kept, bias = [], [], conv.bias
    for index, (part, kernel) in enumerate(zip(parts, kernels, strict=True)):
        if (resize := _upsampling(part, len(kernel))) is None:
            kept.append((part, kernel))
            continue
        small = replace(conv, source=operand(resize, 0), kernel=kernel, bias=bias).emit(op)
        small.name, bias = f"{name(result)}.small_{index}", 0 * bias
        terms.append(resize_like(resize, small, shape(result), op))
        terms[-1].name = f"{name(result)}.grown_{index}"
    apart = len(conv.kernel) < MIN_CHANNELS and len(parts) > 1
    if not terms and not apart:
        return
    for index, group in enumerate([kept] if kept and not apart else [[one] for one in kept]):
        others, kernel = [part for part, _ in group], np.concatenate([kernel for _, kernel in group], 1)
        source = op.join(others, 1, f"{name(result)}.others") if len(others) > 1 else others[0]
        terms.append(replace(conv, source=source, kernel=kernel, bias=bias).emit(op))
        terms[-1].name, bias = f"{name(result)}.large_{index}", 0 * bias
    total = terms[0]
    for index, term in enumerate(terms[1:]):
        total = typed(op("Add", term, total), shape(result), label=f"{name(result)}.sum_{index}")
    op.replace(result, total)


def convolve_before_upsampling(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if (conv := Convolution.of(node)) and conv.is_pointwise and conv.group == 1:
            _move(node.outputs[0], conv, op)
    tidy(model)
