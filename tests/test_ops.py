"""Each special operator's expansions against its reference, on one table of cases."""

import numpy as np
import onnx_ir as ir
import pytest

from cases import CASES
from edgesod.compiler.lower_special import expand_special
from edgesod.graph import DOMAIN, IR_VERSION, OPSET, serialise
from edgesod.ops import SPECIAL
from edgesod.runtime.onnx_backend import open_session


@pytest.mark.parametrize("target", ["cpu", "jetson"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_expansion_equals_the_reference(case, target):
    op_type, _, attributes = case
    feeds = {f"x{i}": array for i, array in enumerate(case.inputs())}
    expected = SPECIAL[op_type].reference(*feeds.values(), **attributes)
    inputs = [ir.val(name, ir.DataType.FLOAT, array.shape) for name, array in feeds.items()]
    outputs = [ir.val(f"y{i}", ir.DataType.FLOAT, array.shape) for i, array in enumerate(expected)]
    node = ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": OPSET, DOMAIN: 1}, name="case")
    expand_special(model := ir.Model(graph, ir_version=IR_VERSION), target)
    for actual, wanted in zip(open_session(serialise(model)).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5, equal_nan=False)  # FP32 sums of hundreds of terms
