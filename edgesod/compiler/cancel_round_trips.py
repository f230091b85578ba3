"""Remove a transform that undoes the one before it: IFFT(FFT(x)) = FFT(IFFT(x)) = n·x, before their scales.

A one-sided pair cancels only in that order. The other way round, the real signal has lost part of the spectrum.
"""

import math

import numpy as np
import onnx_ir as ir

from edgesod.compiler.fold_constants import fold_constants
from edgesod.graph import Builder, attributes_of, ints, operand, shape, tidy
from edgesod.ops import fft


def _cancels(first: ir.Node | None, second: ir.Node) -> bool:
    if first is None or first.op_type != fft.OP_TYPE or tuple(second.inputs) != tuple(first.outputs):
        return False
    one, other = attributes_of(first), attributes_of(second)
    same = all(one[key] == other[key] for key in ("rank", "onesided", "length"))
    return same and one["inverse"] != other["inverse"] and not (one["onesided"] and one["inverse"])


def cancel_round_trips(model: ir.Model) -> None:
    op, count = Builder(model.graph), len(model.graph)
    for node in list(model.graph):
        if node.op_type != fft.OP_TYPE or not _cancels(first := operand(node, 0).producer(), node):
            continue
        assert first is not None
        sides = shape(node.outputs[0])
        gain = math.prod(one.attributes["scale"].as_float() for one in (first, node))
        gain *= math.prod(sides[-node.attributes["rank"].as_int() :])
        for index, old in enumerate(node.outputs):
            if index >= len(first.inputs):
                op.replace(old, op("Expand", np.float32(0), ints(*sides)))
            elif math.isclose(gain, 1, rel_tol=1e-6):
                op.replace(old, op("Identity", first.inputs[index]))
            else:
                op.replace(old, op("Mul", first.inputs[index], np.float32(gain)))
    if len(model.graph) > count:
        tidy(model)
        fold_constants(model)
