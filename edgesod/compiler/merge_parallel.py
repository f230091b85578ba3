"""Sum parallel convolutions of one map in their kernels: A∗x + B∗x + x = (A + B + δ)∗x, centred on one another.

They must keep the map's size and share groups and dilation. The merged kernel may have no more taps than they had.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, name, only_consumer, operand, shape, tidy, typed


def _terms(value: ir.Value, root: bool = False) -> list[ir.Value]:
    node = value.producer()
    if node is None or node.op_type != "Add" or not (root or only_consumer(value)):
        return [value]
    parts = [operand(node, 0), operand(node, 1)]
    return (
        [term for part in parts for term in _terms(part)] if all(shape(p) == shape(value) for p in parts) else [value]
    )


def _centred(value: ir.Value) -> Convolution | None:
    conv = Convolution.of(value.producer()) if only_consumer(value) and len(value.uses()) == 1 else None
    if conv is None or conv.strides != (1, 1) or not all(side % 2 for side in conv.taps):
        return None
    return conv if conv.pads == tuple(conv.taps[i] // 2 * conv.dilations[i] for i in (0, 1)) * 2 else None


def _sum(convs: list[Convolution], identities: int) -> Convolution | None:
    first, (rows, columns) = convs[0], np.max([conv.taps for conv in convs], 0).tolist()
    if len(convs) + identities < 2 or rows * columns > sum(conv.taps[0] * conv.taps[1] for conv in convs):
        return None
    kernel = np.zeros((*first.kernel.shape[:2], rows, columns))
    for conv in convs:
        top, left = (rows - conv.taps[0]) // 2, (columns - conv.taps[1]) // 2
        kernel[:, :, top : rows - top, left : columns - left] += conv.kernel
    outputs = np.arange(len(kernel))
    kernel[outputs, outputs % kernel.shape[1], rows // 2, columns // 2] += identities
    pads = (rows // 2 * first.dilations[0], columns // 2 * first.dilations[1]) * 2
    return replace(first, kernel=kernel, bias=np.sum([conv.bias for conv in convs], 0), pads=pads)


def _merge(total: ir.Value, op: Builder) -> None:
    terms = _terms(total, root=True)
    count, families = len(terms), dict[object, dict[ir.Value, Convolution]]()
    for term in terms:
        if conv := _centred(term):
            families.setdefault((conv.source, conv.group, conv.dilations), {})[term] = conv
    for family in families.values():
        convs = list(family.values())
        # Beside a dense kernel, δ would use up the range of its INT8 weights.
        skips = [term for term in terms if term is convs[0].source and convs[0].kernel.shape[1] == 1]
        if merged := _sum(convs, len(skips)):
            terms = [term for term in terms if term not in family and term not in skips]
            terms.append(result := merged.emit(op))
            result.name = f"{name(next(iter(family)))}.merged"

    def add(left: ir.Value, right: ir.Value) -> ir.Value:
        return typed(op("Add", left, right), shape(total), label=f"{name(total)}.to_{terms.index(right)}")

    if len(terms) < count:
        op.replace(total, reduce(add, terms))


def merge_parallel(model: ir.Model) -> None:
    op, seen = Builder(model.graph), set[ir.Value]()
    for node in reversed(list(model.graph)):
        if node.op_type == "Add":
            if node.outputs[0] not in seen:
                _merge(node.outputs[0], op)
            seen.update(value for value in node.inputs if value is not None and only_consumer(value))
    tidy(model)
