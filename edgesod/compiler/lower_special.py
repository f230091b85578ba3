"""The last step for each target: special operators become standard ONNX, or TensorRT plugin nodes."""

import onnx_ir as ir

from edgesod.graph import DOMAIN, Builder, tidy
from edgesod.ops import SPECIAL


def expand_special(model: ir.Model, target: str) -> ir.Model:
    model = model.clone()
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            for old, new in zip(node.outputs, SPECIAL[node.op_type].expand(node, op, target), strict=True):
                op.replace(old, new)
    return tidy(model)


def mark_plugins(model: ir.Model) -> ir.Model:
    """TensorRT's parser finds a plugin by op type and these attributes; before 10.10 it ignores the domain."""
    model = model.clone()
    for node in model.graph:
        if node.domain == DOMAIN:
            node.attributes.add(ir.AttrString("plugin_version", "1"))
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
    return model
