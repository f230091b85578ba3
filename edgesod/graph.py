"""Small tools for reading and editing ONNX graphs. Every shape in our graphs is static."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

#: TensorRT 10.3 reads opset 20, and ONNX Runtime 1.23 reads IR version 9.
OPSET, IR_VERSION = 20, 9
#: The domain of the special operators, and their TensorRT plugin namespace.
DOMAIN = "edgesod"
#: With fewer channels than this on both sides, integer kernels are mostly padding and gain nothing.
MIN_CHANNELS = 16
#: Operators that move or select values of their first input and compute no new ones.
MOVES = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather", "Expand", "Identity"}
#: Permutations to channels-last, and back.
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]

Operand = ir.Value | NDArray[Any] | np.generic | None


def shape(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    assert value.shape is not None, f"{value} has no shape"
    return value.shape.numpy()


def name(value: ir.Value) -> str:
    assert value.name
    return value.name


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {key: attribute.value for key, attribute in node.attributes.items()}


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def activations(node: ir.Node) -> list[ir.Value]:
    """The node's float inputs that depend on the image."""
    return [value for value in node.inputs if value is not None and is_float(value) and value.const_value is None]


def weights(node: ir.Node) -> NDArray[Any] | None:
    """The learned matrix or kernel of a layer; None for any other node."""
    return constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None


def macs(node: ir.Node) -> int:
    """Multiply-accumulates of a Conv, ConvTranspose or MatMul."""
    if node.op_type == "ConvTranspose":
        return math.prod(shape(node.inputs[0])) * math.prod(shape(node.inputs[1])[1:])
    per_output = shape(node.inputs[1])[1:] if node.op_type == "Conv" else shape(node.inputs[0])[-1:]
    return math.prod(shape(node.outputs[0])) * math.prod(per_output)


def only_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


class Builder:
    """Adds nodes to a graph: `op("Add", x, array)`. Arrays become initializers. Call `tidy` when done."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        taken = [*graph.initializers, *(node.name for node in graph), *(v.name for node in graph for v in node.outputs)]
        suffixes = [(label or "").rpartition("_")[2] for label in taken]
        self._serial = itertools.count(1 + max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0))

    def value(self, source: Operand) -> ir.Value | None:
        return source if source is None or isinstance(source, ir.Value) else self.constant(source)

    def constant(self, source: NDArray[Any] | np.generic) -> ir.Value:
        label = f"constant_{next(self._serial)}"
        tensor = ir.tensor(np.asarray(source, order="C"), name=label)
        value = typed(ir.Value(name=label, const_value=tensor), source.shape, tensor.dtype)
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Operand], attributes: dict[str, Any], domain: str = "", outputs: int = 1
    ) -> ir.Node:
        results = [ir.Value(name=f"{op_type}_{next(self._serial)}") for _ in range(outputs)]
        values = [self.value(source) for source in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=results, name=results[0].name)
        self.graph.append(node)
        return node

    def __call__(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, domain).outputs[0]

    def again(self, node: ir.Node, *inputs: Operand) -> ir.Value:
        """The node's operator, with its attributes, on other inputs."""
        return self(node.op_type, *inputs, **attributes_of(node))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let the fresh value `new` take over the uses, name, shape and type of `old`."""
        new.name, old.name = old.name, new.name
        new.shape, new.type = old.shape, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def discard(self, value: ir.Value) -> None:
        """Remove the node that makes an unused value, and those before it that nothing else needs."""
        node = value.producer()
        if node is not None and node.graph and not any(one.uses() or one.is_graph_output() for one in node.outputs):
            sources = [source for source in node.inputs if source is not None]
            self.graph.remove(node, safe=True)
            for source in sources:
                self.discard(source)

    def cut(self, x: ir.Value, axis: int, part: slice) -> ir.Value:
        """x[part] along one axis."""
        kept, sides = range(shape(x)[axis])[part], list(shape(x))
        stop, sides[axis] = kept.stop if kept.stop >= 0 else -sides[axis] - 1, len(kept)
        assert x.dtype is not None
        return typed(self("Slice", x, ints(kept.start), ints(stop), ints(axis), ints(kept.step)), sides, x.dtype)

    def join(self, parts: Sequence[ir.Value], axis: int, label: str = "") -> ir.Value:
        sides, dtype = list(shape(parts[0])), parts[0].dtype
        sides[axis] = sum(shape(part)[axis] for part in parts)
        assert dtype is not None
        return typed(self("Concat", *parts, axis=axis), sides, dtype, label)


def tidy(model: ir.Model, infer: bool = False) -> None:
    """Order the nodes and drop what is unused. `infer` also gives new values their shape and type, which is slow."""
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    if infer:
        common.ShapeInferencePass()(model)


def typed(value: ir.Value, sides: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT, label: str = "") -> ir.Value:
    """`value`, with the shape and type that its maker knows. What calibration measures needs a lasting `label`."""
    value.name = label or value.name
    value.shape, value.type = ir.Shape(sides), ir.TensorType(dtype)
    return value


def serialise(model: ir.Model) -> bytes:
    return bytes(ir.to_proto(model).SerializeToString())


def fingerprint(model: ir.Model) -> str:
    """A hash of what the graph computes. Names, metadata and the order of nodes do not enter."""
    digests: dict[ir.Value | None, str] = {None: ""}

    def digest(*parts: object, content: bytes = b"") -> str:
        return hashlib.sha256(repr(parts).encode() + content).hexdigest()

    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        content = value.const_value.tobytes() if value.const_value is not None else b""
        digests[value] = digest(str(value.dtype), shape(value), content=content)
    for node in model.graph:
        attributes = sorted((key, np.asarray(attr.value).tolist()) for key, attr in node.attributes.items())
        for index, value in enumerate(node.outputs):
            digests[value] = digest(node.op_type, attributes, [digests[source] for source in node.inputs], index)
    return digest([digests[value] for value in model.graph.outputs])
