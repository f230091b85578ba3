"""The last step for each target: special operators become standard ONNX, or TensorRT plugin nodes."""

import onnx_ir as ir

from edgesod.graph import DOMAIN, Builder, tidy
from edgesod.ops import SPECIAL


def expand_special(model: ir.Model, target: str) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            for old, new in zip(node.outputs, SPECIAL[node.op_type].expand(node, op, target), strict=True):
                op.replace(old, new)
    tidy(model, infer=target != "cpu")  # simulating the Jetson needs every value's type


def mark_plugins(model: ir.Model) -> None:
    """TensorRT's parser finds a plugin by op type and these attributes; before 10.10 it ignores the domain."""
    for node in model.graph:
        if node.domain == DOMAIN:
            node.attributes.add(ir.AttrString("plugin_version", "1"))
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
