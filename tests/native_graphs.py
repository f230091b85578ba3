"""Small graphs for the tests of machine code."""

import math

import numpy as np
import onnx_ir as ir
from helpers import assert_close, native, noise

from edgesod.graph import IR_VERSION, OPSET, Builder, serialise, tidy, typed
from edgesod.native.compile import plan
from edgesod.native.expressions import Apply, walk
from edgesod.quantize.cpu_convolution import Grid, layer_constants
from edgesod.runtime.onnx_backend import OnnxBackend

f32 = np.float32
GRID = Grid(f32(1 / 32), np.uint8(101))


def graph_of(function, sides):
    x = typed(ir.Value(name="image"), sides)
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name="g"), ir_version=IR_VERSION)
    model.graph.outputs.append(function(Builder(model.graph), x))
    tidy(model, infer=True)
    return model


def check(function, *sides, tolerance=2e-5, detours=False):
    model, x = graph_of(function, sides), noise(*sides)
    expected = OnnxBackend(serialise(model))(x)
    assert np.ptp(expected) > 0
    assert_close(native(model, detours=detours)(x), expected, tolerance * max(np.abs(expected).max(), 1))
    return {node.op_type for node in model.graph}


def nests(model, cpu):
    return [nest for work in plan(model, cpu)[0].kernels for nest in getattr(work, "stages", [work])]


def operators(model, cpu):
    """Those of every kernel."""
    parts = walk(*(x for nest in nests(model, cpu) for _, x in nest.stores))
    return {part.op for part in parts if isinstance(part, Apply)}


def integer_layer(op, x, kernel, **geometry):
    """Its scales are powers of two, so that every runtime rounds alike."""
    scales = np.full(len(kernel), 2.0 ** -round(math.log2(kernel[0].size) / 2 + 5), f32)
    constants = layer_constants(op, kernel, 0, scales, noise(len(kernel)), GRID)
    return GRID.restore(op, GRID.quantize(op, op("Conv", x, *constants, **geometry)))
