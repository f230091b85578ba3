"""What a rule sees of its node: its operands as expressions, its constants and its attributes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import constant, only_consumer, operand, shape
from edgesod.native.expressions import BYTE, FLOAT, Expr, Margin, Shape, UnsupportedError, known
from edgesod.native.program import Program
from edgesod.native.rounding import Grid

#: What kernels compute with. Other tensors, such as indices, only pass from one detour to another.
KINDS = {ir.DataType.FLOAT: FLOAT, ir.DataType.BOOL: FLOAT, ir.DataType.UINT8: BYTE}


def suits_kernels(value: ir.Value) -> bool:
    return value.dtype in KINDS and value.shape is not None and value.shape.is_static() and 0 not in shape(value)


def sides(value: ir.Value) -> Shape:
    """A number has one axis."""
    if value.shape is None or not value.shape.is_static() or 0 in shape(value):
        raise UnsupportedError("a tensor that is empty, or whose shape is not fixed")
    return shape(value) or (1,)


def is_constant(value: ir.Value | None) -> bool:
    """Weights may be stored in fewer bits, behind a node that widens them."""
    maker = value.producer() if value is not None else None
    widened = maker is not None and maker.op_type in ("DequantizeLinear", "Cast") and is_constant(maker.inputs[0])
    return widened or constant(value) is not None


def varying(node: ir.Node) -> list[ir.Value]:
    """The inputs that depend on the image."""
    return [value for value in node.inputs if value is not None and not is_constant(value)]


def stored_array(value: ir.Value | None) -> NDArray[Any] | None:
    if value is None or not is_constant(value) or (maker := value.producer()) is None:
        return constant(value)
    source, *grid = (np.asarray(stored_array(one)) for one in maker.inputs)
    if not grid:
        return source.astype(ir.DataType(maker.attributes["to"].as_int()).numpy())
    along = [-1 if axis == maker.attributes.get_int("axis", 1) else 1 for axis in range(source.ndim)]
    scale, zero = (one.reshape(along) for one in [*grid, np.zeros(1)][:2])
    return np.asarray((source.astype(np.float64) - zero) * scale, np.float32)


def rounds(model: ir.Model) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph)


def grid_of(node: ir.Node) -> Grid:
    """The scale and zero point of a node that rounds activations, or restores them."""
    scale, zero = (constant(one) for one in [*node.inputs[1:], None][:2])
    if scale is None or zero is None or scale.size > 1 or zero.dtype != np.uint8:
        raise UnsupportedError("activations that are not unsigned bytes on one grid")
    return scale.item(), zero.item()


def margin_for(value: ir.Value, fill: int = 0) -> Margin | None:
    """The padding that the convolutions which read a map will want, so that it is stored only once."""
    wanted = []
    for node in value.consumers():
        if node.op_type == "Conv" and node.inputs[0] is value and len(sides(value)) == 4:
            pads = node.attributes.get_ints("pads", [0, 0])
            wanted.append(Margin(max(pads[0::2]), max(pads[1::2]), fill))
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear", "Slice", "Split"):
            own = grid_of(node)[1] if node.op_type == "DequantizeLinear" else fill
            wanted += filter(None, (margin_for(result, own) for result in node.outputs))
    if not wanted:
        return None
    return Margin(max(one.rows for one in wanted), max(one.columns for one in wanted), wanted[0].fill)


@dataclass(frozen=True)
class Call:
    node: ir.Node
    program: Program
    values: dict[ir.Value, Expr]

    @property
    def shape(self) -> Shape:
        return sides(self.node.outputs[0])

    @property
    def next_grid(self) -> Grid | None:
        """The one to which the result is rounded before anything else reads it."""
        after = only_consumer(self.node.outputs[0])
        return grid_of(after) if after is not None and after.op_type == "QuantizeLinear" else None

    @property
    def margin(self) -> Margin | None:
        return margin_for(self.node.outputs[0])

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.node.attributes[key].value if key in self.node.attributes else default

    def array(self, index: int) -> NDArray[Any]:
        if (array := stored_array(self.node.inputs[index])) is None:
            raise UnsupportedError(f"a {self.node.op_type} whose settings depend on the image")
        return array

    def __getitem__(self, index: int) -> Expr:
        if (value := operand(self.node, index)) in self.values:
            return self.values[value]
        array = self.array(index)
        return known(array.reshape(sides(value)), BYTE if array.dtype == np.uint8 else FLOAT)

    def operands(self) -> list[Expr]:
        return [self[index] for index in range(len(self.node.inputs)) if self.has(index)]


#: A result is reshaped to its value's shape, so a rule need only give the elements in order.
Rule = Callable[[Call], Expr | list[Expr]]
