"""Compute only half of a real signal's spectrum: X(−u, −v) is the conjugate of X(u, v).

The real part is even and the imaginary part odd. Pointwise steps keep such a symmetry, so they too run on the half,
and the other half is mirrored in as late as it can be. A spectrum on its way to an inverse transform is left whole,
for SpectralFilter.
"""

import numpy as np
import onnx_ir as ir

from edgesod.graph import Builder, constant, name, shape, tidy, typed, weights
from edgesod.ops import fft

#: Under this length, mirroring costs as much as it saves.
MIN_LENGTH = 32
_UNARY = {"Sqrt", "Log", "Exp", "Relu", "Sigmoid", "Tanh", "Gelu", "Erf", "Abs", "Neg"}
_BINARY = {"Add", "Sub", "Mul", "Div", "Pow"}


def _filtered(graph: ir.Graph) -> set[ir.Node]:
    """Nodes whose result reaches an inverse transform without passing a layer."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        users = [user for value in node.outputs for user in value.consumers() if weights(user) is None]
        if any(user in found or (user.op_type == fft.OP_TYPE and user.attributes["inverse"].value) for user in users):
            found.add(node)
    return found


def _sign(node: ir.Node, signs: dict[ir.Value, int], rank: int) -> int:
    """1 if the node's result is even, −1 if it is odd, and 0 if it is neither or nothing is known."""

    def of(value: ir.Value | None) -> int:
        if (array := constant(value)) is not None:
            return int(np.prod(array.shape[-rank:]) == 1)
        return signs.get(value, 0) if value is not None else 0

    own = [of(value) for value in node.inputs]
    if node.op_type in ("Mul", "Div"):
        return own[0] * own[1]
    if node.op_type == "Pow" and own[0] and np.all(constant(node.inputs[1]) == 2):
        return own[1]
    return int(node.op_type in _UNARY | _BINARY and set(own) == {1})


def _mirrored(half: ir.Value, sign: int, rank: int, length: int, op: Builder) -> ir.Value:
    other, label = op.cut(half, -1, slice((length - 1) // 2, 0, -1)), name(half)
    if rank == 2 and shape(half)[-2] > 1:
        other = op.join([op.cut(other, -2, slice(1)), op.cut(other, -2, slice(None, 0, -1))], -2, f"{label}.turned")
    if sign < 0:
        other = typed(op("Neg", other), shape(other), label=f"{label}.negated")
    return op.join([half, other], -1, f"{label}.whole")


def _halve(transform: ir.Node, later: list[ir.Node], op: Builder) -> None:
    rank, length = (transform.attributes[key].as_int() for key in ("rank", "length"))
    transform.attributes["onesided"] = ir.AttrInt64("onesided", 1)
    signs, halved = dict(zip(transform.outputs, (1, -1), strict=True)), set()
    for node in later:
        follows = any(value in signs for value in node.inputs) and not node.outputs[0].is_graph_output()
        if follows and (sign := _sign(node, signs, rank)):
            signs[node.outputs[0]] = sign
            halved.add(node)
    for value, sign in signs.items():
        typed(value, (*shape(value)[:-1], length // 2 + 1))
        if uses := [use for use in value.uses() if use.node not in halved]:
            whole = _mirrored(value, sign, rank, length, op)
            for user, index in uses:
                user.replace_input_with(index, whole)


def halve_real_spectra(model: ir.Model) -> None:
    op, nodes, filtered = Builder(model.graph), list(model.graph), _filtered(model.graph)
    for index, node in enumerate(nodes):
        if node.op_type != fft.OP_TYPE or len(node.inputs) > 1 or node in filtered:
            continue
        plain = not node.attributes["inverse"].value and not node.attributes["onesided"].value
        if plain and shape(node.inputs[0])[-1] >= MIN_LENGTH and not any(v.is_graph_output() for v in node.outputs):
            _halve(node, nodes[index + 1 :], op)
    tidy(model)
