"""Turn convolutions with computed weights into the DynamicConv operator.

Networks write a per-sample convolution by stacking the batch into the channels, 1×(N·C)×H×W with `groups=N·C`. At
batch 1 that looks like any depthwise layer, so the sign is a weight that is not constant. A convolution that mixes
planes, strides or changes the size stays a standard Conv with run-time weights.
"""

import onnx_ir as ir

from edgesod.graph import DOMAIN, Builder, constant, ints, operand, shape, tidy, typed
from edgesod.ops import dynamic_conv


def _is_per_plane(node: ir.Node) -> bool:
    x, kernels = shape(node.inputs[0]), shape(node.inputs[1])
    return (
        len(x) == 4
        and x[0] == 1
        and kernels[:2] == (x[1], 1)
        and all(side % 2 for side in kernels[2:])
        and set(node.attributes.get_ints("strides", [1])) == {1}
        and list(node.attributes.get_ints("pads", [0] * 4))
        == dynamic_conv.padding(kernels[2:], node.attributes.get_ints("dilations", [1, 1])) * 2
    )


def lower_dynamic_conv(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type != "Conv" or constant(node.inputs[1]) is not None or not _is_per_plane(node):
            continue
        x, (planes, _, *kernel) = operand(node, 0), shape(node.inputs[1])
        kernels = op("Reshape", node.inputs[1], ints(1, planes, *kernel))
        dilations = list(node.attributes.get_ints("dilations", [1, 1]))
        y = op(dynamic_conv.OP_TYPE, x, kernels, domain=DOMAIN, dilations=dilations)
        typed(y, shape(x))
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            y.name = f"{node.outputs[0].name}.unbiased"  # calibration records need a lasting name
            y = op("Add", y, op("Reshape", node.inputs[2], ints(1, planes, 1, 1)))
        op.replace(node.outputs[0], y)
        model.opset_imports[DOMAIN] = 1
    tidy(model, infer=True)
