"""Turn FFT → product → IFFT into one SpectralFilter, whose plugin never stores the spectrum.

With the spectrum a + ib, the inverse must read (a·f, b·f) for a real filter, or (a·f − b·g, a·g + b·f) for a complex
one. The signal must be real, and nothing else may read the spectrum or the product.
"""

import onnx_ir as ir

from edgesod.graph import DOMAIN, Builder, ints, only_consumer, operand, shape, tidy, typed
from edgesod.ops import fft, spectral_filter


def _operands(value: ir.Value, op_type: str) -> list[ir.Value]:
    """The two inputs of the `op_type` node that makes `value` for one reader, or else none."""
    node = value.producer()
    fits = node is not None and node.op_type == op_type and only_consumer(value) is not None
    return [operand(node, 0), operand(node, 1)] if node and fits else []


def _factor(product: ir.Value, part: ir.Value) -> ir.Value | None:
    """f, if `product` is part · f."""
    operands = _operands(product, "Mul")
    return operands[1 - operands.index(part)] if part in operands else None


def _filter(forward: ir.Node, inverse: ir.Node) -> list[ir.Value]:
    (a, b), real, imag = forward.outputs, operand(inverse, 0), operand(inverse, 1)
    if (f := _factor(real, a)) and f is _factor(imag, b):
        return [f]
    if (difference := _operands(real, "Sub")) and (total := _operands(imag, "Add")):
        f, g = _factor(difference[0], a), _factor(difference[1], b)
        if f and g and any(_factor(p, a) is g and _factor(q, b) is f for p, q in (total, total[::-1])):
            return [f, g] if shape(f) == shape(g) else []
    return []


def _fuse(forward: ir.Node, inverse: ir.Node, op: Builder) -> None:
    same = all(forward.attributes[key].value == inverse.attributes[key].value for key in ("rank", "onesided", "length"))
    parts = _filter(forward, inverse) if same else []
    if not parts or any(len(value.uses()) != len(parts) or value.is_graph_output() for value in forward.outputs):
        return
    x, rank, product = operand(forward, 0), forward.attributes["rank"].as_int(), shape(inverse.inputs[0])
    if product[-rank:] != shape(forward.outputs[0])[-rank:]:
        return

    def widened(value: ir.Value, last: tuple[int, ...]) -> ir.Value:
        """With as many axes as the product, and the sides `last` at the end."""
        sides = ((1,) * len(product) + shape(value))[-len(product) : -rank] + last
        assert value.dtype is not None
        return value if sides == shape(value) else typed(op("Expand", value, ints(*sides)), sides, value.dtype)

    inputs = [widened(x, shape(x)[-rank:]), *(widened(part, product[-rank:]) for part in parts)]
    scale = forward.attributes["scale"].as_float() * inverse.attributes["scale"].as_float()
    attributes = {"rank": rank, "onesided": forward.attributes["onesided"].as_int(), "scale": scale}
    fused = op.node(spectral_filter.OP_TYPE, inputs, attributes, DOMAIN, len(inverse.outputs))
    for old, new in zip(inverse.outputs, fused.outputs, strict=True):
        op.replace(old, new)


def fuse_spectral_filter(model: ir.Model) -> None:
    op, transforms = Builder(model.graph), [node for node in model.graph if node.op_type == fft.OP_TYPE]
    forwards = [node for node in transforms if not node.attributes["inverse"].value and len(node.inputs) == 1]
    for inverse in transforms:
        if inverse.attributes["inverse"].value and len(inverse.inputs) == 2:
            for forward in forwards:
                _fuse(forward, inverse, op)
    tidy(model)
