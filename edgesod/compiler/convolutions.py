"""A 2-D convolution with fixed weights as a value, which passes can compute with and write back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import Builder, constant, ints, operand, shape, typed, weights

_LISTS = ("pads", "strides", "dilations")


@dataclass(frozen=True)
class Convolution:
    source: ir.Value
    #: Both in float64.
    kernel: NDArray[Any]
    bias: NDArray[Any]
    #: Top, left, bottom, right.
    pads: tuple[int, ...] = (0, 0, 0, 0)
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    group: int = 1

    @classmethod
    def of(cls, node: ir.Node | None) -> "Convolution | None":
        if node is None or node.op_type != "Conv" or (kernel := weights(node)) is None or kernel.ndim != 4:
            return None
        attributes, biased = node.attributes, len(node.inputs) > 2 and node.inputs[2] is not None
        bias = constant(node.inputs[2]) if biased else np.zeros(len(kernel))
        if bias is None or kernel.dtype != np.float32 or attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
            return None
        lists = {key: tuple(attributes.get_ints(key, getattr(cls, key))) for key in _LISTS}
        return cls(
            operand(node, 0), kernel.astype("f8"), bias.astype("f8"), group=attributes.get_int("group", 1), **lists
        )

    @classmethod
    def required(cls, node: ir.Node) -> "Convolution":
        conv = cls.of(node)
        assert conv is not None
        return conv

    @property
    def taps(self) -> tuple[int, int]:
        return self.kernel.shape[2], self.kernel.shape[3]

    @property
    def is_pointwise(self) -> bool:
        return self.taps == (1, 1) and not any(self.pads) and self.strides == (1, 1)

    @property
    def is_depthwise(self) -> bool:
        return self.kernel.shape[:2] == (self.group, 1)

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, _, *sides = shape(self.source)
        spans = [self.dilations[i] * (self.taps[i] - 1) + 1 for i in (0, 1)]
        padded = [sides[i] + self.pads[i] + self.pads[i + 2] for i in (0, 1)]
        return batch, len(self.kernel), *((padded[i] - spans[i]) // self.strides[i] + 1 for i in (0, 1))

    @property
    def macs(self) -> int:
        batch, _, height, width = self.output_shape
        return batch * height * width * self.kernel.size

    def times_outputs(self, factors: NDArray[Any]) -> "Convolution":
        return replace(self, kernel=self.kernel * factors[:, None, None, None], bias=self.bias * factors)

    def times_inputs(self, factors: NDArray[Any]) -> "Convolution":
        return replace(self, kernel=scale_inputs(self.kernel, factors))

    def dense(self) -> "Convolution":
        """The same without groups."""
        kernel = np.zeros((len(self.kernel), self.group, *self.kernel.shape[1:]))
        outputs = np.arange(len(kernel))
        kernel[outputs, outputs // (len(kernel) // self.group)] = self.kernel
        return replace(self, kernel=kernel.reshape(len(kernel), -1, *self.taps), group=1)

    def widened(self, pixels: int) -> "Convolution":
        """That many neighbours in a row at once. Channels-last, the output has the same values in the same order."""
        shifted = [np.pad(self.kernel, [(0, 0)] * 3 + [(shift, pixels - 1 - shift)]) for shift in range(pixels)]
        kernel, bias = np.concatenate(shifted), np.tile(self.bias, pixels)
        return replace(self, kernel=kernel, bias=bias, strides=(self.strides[0], pixels))

    @property
    def can_widen(self) -> bool:
        return self.group == self.dilations[1] == self.strides[1] == 1

    @property
    def attributes(self) -> dict[str, Any]:
        return {"group": self.group} | {key: list(getattr(self, key)) for key in _LISTS}

    def emit(self, op: Builder) -> ir.Value:
        arrays = self.kernel.astype(np.float32), self.bias.astype(np.float32)
        return typed(op("Conv", self.source, *arrays, **self.attributes), self.output_shape)

    def store_in(self, node: ir.Node, op: Builder) -> None:
        """Give a convolution's node this kernel and bias. Its output keeps its name."""
        node.resize_inputs(3)
        for index, array in enumerate((self.kernel, self.bias), 1):
            node.replace_input_with(index, op.value(array.astype(np.float32)))


def scale_inputs(kernel: NDArray[Any], factors: NDArray[Any]) -> NDArray[Any]:
    """A kernel, in groups or not, with the weights of each input channel multiplied by its factor."""
    groups = len(factors) // kernel.shape[1]
    grouped = kernel.reshape(groups, -1, *kernel.shape[1:]) * factors.reshape(groups, 1, -1, 1, 1)
    return np.asarray(grouped.reshape(kernel.shape))


def resize_like(resize: ir.Node, x: ir.Value, sides: tuple[int, ...], op: Builder) -> ir.Value:
    """`x`, enlarged to `sides` by the rule and the factor of another node."""
    by_size = len(resize.inputs) > 3 and resize.inputs[3] is not None
    sizing = (
        [None, ints(*(sides[axis] for axis in resize.attributes.get_ints("axes", range(4))))]
        if by_size
        else [resize.inputs[2]]
    )
    return typed(op.again(resize, x, None, *sizing), sides)
