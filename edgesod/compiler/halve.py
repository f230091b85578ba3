"""Compute a run of nodes for each half of a batch on its own.

However a tensor is reshaped, its images stay one after the other in memory. So it is halved along its first axis that
is longer than one, and a node can be halved if it does not mix values along that axis.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from edgesod.graph import Builder, attributes_of, constant, ints, operand, producer, shape, typed

#: From a node and the axis of its result that is halved: the halved axis of each input that is not read whole.
Rule = Callable[[ir.Node, int], dict[int, int] | None]


def _lead(value: ir.Value | None) -> int:
    return next((axis for axis, side in enumerate(shape(value)) if side > 1), -1)


def _rank(value: ir.Value | None) -> int:
    return len(shape(value))


def _broadcast(node: ir.Node, axis: int) -> dict[int, int]:
    axes = {index: axis - _rank(node.outputs[0]) + _rank(one) for index, one in enumerate(node.inputs) if one}
    return {index: own for index, own in axes.items() if own >= 0 and shape(node.inputs[index])[own] > 1}


def _along_one_axis(node: ir.Node, axis: int) -> dict[int, int] | None:
    own = node.attributes.get_int("axis", 0 if node.op_type in ("Split", "Gather") else -1) % _rank(node.inputs[0])
    return dict.fromkeys(range(len(node.inputs) if node.op_type == "Concat" else 1), axis) if axis < own else None


def _along_listed_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    axes = constant(dict(enumerate(node.inputs)).get(3 if node.op_type == "Slice" else 1))
    return {0: axis} if axes is not None and axes.size and axis < min(axes % _rank(node.inputs[0])) else None


def _per_image(node: ir.Node, axis: int) -> dict[int, int] | None:
    same = shape(node.inputs[0])[0] == shape(node.outputs[0])[0] and "axes" not in node.attributes
    return {0: 0} if same and axis == 0 else None


def _convolve(node: ir.Node, axis: int) -> dict[int, int] | None:
    """With a kernel per image, the batch is stacked along the channels."""
    if axis == 1 and shape(node.inputs[1])[:2] == (node.attributes.get_int("group", 1), 1):
        return {index: 0 if index else 1 for index, value in enumerate(node.inputs) if value}
    return _per_image(node, axis)


def _product(node: ir.Node, axis: int) -> dict[int, int] | None:
    rows = _rank(node.outputs[0]) - 2
    if axis > rows or min(map(_rank, node.inputs[:2])) < 2 or node.attributes.get_int("transA"):
        return None
    return {index: own for index, own in _broadcast(node, axis).items() if index != 1 or axis < rows}


_GROUPS: dict[str, Rule] = {
    "Add Sub Mul Div Pow Max Min Clip Abs Neg Sqrt Reciprocal Exp Log": _broadcast,
    "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Gelu QuantizeLinear DequantizeLinear": _broadcast,
    "Concat Split Gather Softmax LayerNormalization": _along_one_axis,
    "Slice ReduceSum ReduceMean ReduceMax ReduceL2": _along_listed_axes,
    "MaxPool AveragePool GlobalAveragePool DepthToSpace Resize": _per_image,
    "Expand": lambda node, axis: {index: own for index, own in _broadcast(node, axis).items() if index == 0},
    "Transpose": lambda node, axis: {0: node.attributes["perm"].as_ints()[axis]},
    "Reshape Squeeze Unsqueeze": lambda node, axis: {0: _lead(node.inputs[0])},
    "MatMul Gemm": _product,
    "Conv": _convolve,
}
_RULES = {operator: rule for operators, rule in _GROUPS.items() for operator in operators.split()}
#: The place of the input that spells out the result's shape.
_SIZES = {"Reshape": 1, "Expand": 1, "Resize": 3}


def _halved_inputs(node: ir.Node) -> list[int] | None:
    """Their places, or None if the node cannot be halved."""
    results, axis = [value for value in node.outputs if value.uses() or value.is_graph_output()], _lead(node.outputs[0])
    if node.op_type not in _RULES or axis < 0 or any(value.dtype == ir.DataType.INT64 for value in results):
        return None
    if (reads := _RULES[node.op_type](node, axis)) is None:
        return None
    cuts = [*((value, axis) for value in results), *((operand(node, index), own) for index, own in reads.items())]
    return list(reads) if all(_lead(value) == own and shape(value)[own] % 2 == 0 for value, own in cuts) else None


def can_halve(node: ir.Node) -> bool:
    return _halved_inputs(node) is not None


def _half_shape(value: ir.Value) -> list[int]:
    return [side // 2 if axis == _lead(value) else side for axis, side in enumerate(shape(value))]


class _Half:
    def __init__(self, op: Builder, nodes: Sequence[ir.Node], second: bool) -> None:
        self._op, self._second, self.made, before = op, second, dict[ir.Value, ir.Value](), len(op.graph)
        for node in nodes:
            self._again(node)
        self.nodes = set(list(op.graph)[before:])

    def _keep(self, old: ir.Value, new: ir.Value) -> None:
        assert old.dtype is not None
        self.made[old] = typed(new, _half_shape(old), old.dtype)

    def _fetch(self, value: ir.Value) -> ir.Value:
        if value not in self.made:
            node, side = value.producer(), shape(value)[_lead(value)]
            if node is not None and node.op_type == "DequantizeLinear" and not _rank(node.inputs[1]):
                # No slice may part it from the reader that it fuses with.
                self._keep(value, self._op.again(node, self._fetch(operand(node, 0)), *node.inputs[1:]))
            else:
                part = slice(side // 2, side) if self._second else slice(side // 2)
                self.made[value] = self._op.cut(value, _lead(value), part)
        return self.made[value]

    def _again(self, node: ir.Node) -> None:
        halved, attributes = _halved_inputs(node) or [], attributes_of(node)
        inputs = [self._fetch(one) if one and index in halved else one for index, one in enumerate(node.inputs)]
        if any(inputs[(place := _SIZES.get(node.op_type, len(inputs))) :]):
            inputs[place] = self._op.constant(ints(*_half_shape(node.outputs[0])))
        if node.op_type == "Conv" and 1 in halved:
            attributes["group"] //= 2
        again = self._op.node(node.op_type, inputs, attributes, outputs=len(node.outputs))
        for old, new in zip(node.outputs, again.outputs, strict=True):
            if old.uses() or old.is_graph_output():
                self._keep(old, new)


def halve(
    op: Builder, nodes: Sequence[ir.Node], results: Sequence[ir.Value]
) -> tuple[list[set[ir.Node]], set[ir.Node]]:
    """Let two halves take the place of `nodes`. Returns the nodes of each, and those that join their `results`."""
    halves, joins = [_Half(op, nodes, second) for second in (False, True)], set()
    for value in results:
        op.replace(value, joined := op.join([half.made[value] for half in halves], _lead(value)))
        joins.add(producer(joined))
    return [half.nodes for half in halves], joins
