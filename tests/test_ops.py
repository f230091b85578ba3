"""Each special operator's expansions against its reference, on one table of cases."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
from helpers import noise

from edgesod.compiler.lower_special import expand_special
from edgesod.graph import DOMAIN, IR_VERSION, OPSET, serialise
from edgesod.ops import SPECIAL
from edgesod.runtime.onnx_backend import open_session


def fft_cases():
    for (height, width), rank, inverse, onesided in itertools.product(
        [(8, 8), (7, 9), (11, 22), (3, 1)], (1, 2), (0, 1), (0, 1)
    ):
        attributes = {"rank": rank, "inverse": inverse, "onesided": onesided, "length": width, "scale": 0.25}
        stored = width // 2 + 1 if inverse and onesided else width
        for parts in [1 + inverse] if onesided else [1, 2]:
            yield "FFT", [(2, 3, height, stored)] * parts, attributes


CASES = [
    *fft_cases(),
    ("DynamicConv", [(1, 1, 6, 7), (1, 1, 3, 3)], {"dilations": [1, 1]}),
    ("DynamicConv", [(3, 4, 6, 7), (3, 4, 3, 5)], {"dilations": [2, 1]}),
    ("DynamicConv", [(2, 1, 2, 2), (2, 1, 3, 3)], {"dilations": [3, 3]}),
]


@pytest.mark.parametrize("target", ["cpu", "jetson"])
@pytest.mark.parametrize(("op_type", "shapes", "attributes"), CASES)
def test_the_expansion_equals_the_reference(op_type, shapes, attributes, target):
    feeds = {f"x{i}": noise(*sides, seed=i) for i, sides in enumerate(shapes)}
    expected = SPECIAL[op_type].reference(*feeds.values(), **attributes)
    inputs = [ir.val(name, ir.DataType.FLOAT, array.shape) for name, array in feeds.items()]
    outputs = [ir.val(f"y{i}", ir.DataType.FLOAT, array.shape) for i, array in enumerate(expected)]
    node = ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": OPSET, DOMAIN: 1}, name="case")
    expand_special(model := ir.Model(graph, ir_version=IR_VERSION), target)
    for actual, wanted in zip(open_session(serialise(model)).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5, equal_nan=False)  # FP32 sums of 242 terms
