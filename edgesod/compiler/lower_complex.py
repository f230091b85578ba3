"""Rewrite a captured program so that no tensor is complex and every FFT is our FFT operator.

Each node that takes or gives a complex value is traced again on (real, imaginary) pairs, and the trace takes its
place. The arithmetic comes from PyTorch's `ComplexTensor`, which is private: this is the one file that touches it,
and the reason for the upper bound on torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.complex_tensor import ComplexTensor, WrapComplexMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from edgesod.errors import InputError
from edgesod.graph import DOMAIN
from edgesod.ops import fft

aten = torch.ops.aten


def _fft(
    parts: list[Tensor], dims: Sequence[int], norm: int, inverse: bool, onesided: bool, length: int
) -> list[Tensor]:
    """Transform `dims`, two at a time. `length` and `onesided` concern the last of them."""
    if len(dims) > 2:
        rest = (dims[:-2], norm, inverse, False, parts[0].shape[dims[-3]])
        last = (dims[-2:], norm, inverse, onesided, length)
        return _fft(_fft(parts, *rest), *last) if inverse else _fft(_fft(parts, *last), *rest)
    order = [axis for axis in range(parts[0].ndim) if axis not in dims] + list(dims)
    parts = [part.permute(order) for part in parts]
    to_real = inverse and onesided
    size = [*parts[0].shape[:-1], length // 2 + 1 if onesided and not inverse else length]
    points = math.prod(size[-len(dims) : -1]) * length
    attributes = {"rank": len(dims), "inverse": int(inverse), "onesided": int(onesided), "length": length}
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{fft.OP_TYPE}",
        parts,
        attributes | {"scale": points ** (-norm / 2)},  # ATen's norm is 0, 1 or 2 for 1, 1/√n or 1/n
        dtypes=[torch.float32] * (2 - to_real),
        shapes=[size] * (2 - to_real),
        version=1,
    )
    return [outputs[i].permute([order.index(axis) for axis in range(len(order))]) for i in range(2 - to_real)]


class _Promoted(ComplexTensor):
    """A real tensor on its way into a complex transform, which need not multiply its zeros."""


def _parts(z: ComplexTensor) -> list[Tensor]:
    return [z.re] if isinstance(z, _Promoted) else [z.re, z.im]


#: Taken ahead of dispatch, which would stack both parts only to select one.
_SHORTCUTS: dict[Any, Callable[..., Tensor]] = {aten.real.default: lambda z: z.re, aten.imag.default: lambda z: z.im}
_RULES: dict[Any, Callable[..., Tensor]] = {
    aten._fft_r2c.default: lambda x, dims, norm, onesided: ComplexTensor(
        *_fft([x], dims, norm, False, onesided, x.shape[dims[-1]])
    ),
    aten._fft_c2c.default: lambda z, dims, norm, forward: ComplexTensor(
        *_fft(_parts(z), dims, norm, not forward, False, z.shape[dims[-1]])
    ),
    aten._fft_c2r.default: lambda z, dims, norm, length: _fft([z.re, z.im], dims, norm, True, True, length)[0],
    aten.complex.default: lambda real, imag: ComplexTensor(*torch.broadcast_tensors(real, imag)),
    aten.polar.default: lambda radius, angle: ComplexTensor(radius * angle.cos(), radius * angle.sin()),
    aten.view_as_complex.default: lambda x: ComplexTensor(x.select(-1, 0), x.select(-1, 1)),
    aten.view_as_real.default: lambda z: torch.stack([z.re, z.im], -1),
}


def _is_real(x: object) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Tensor) and not x.is_complex())


class _OnPairs(WrapComplexMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RULES:
            return _RULES[func](*args)
        if func is aten._to_copy.default and kwargs.get("dtype") == torch.complex64 and not args[0].is_complex():
            return _Promoted(args[0], torch.zeros_like(args[0]))
        if func is aten.abs.default and isinstance(z := args[0], ComplexTensor):
            return (z.re * z.re + z.im * z.im).sqrt()
        if func is aten.mul.Tensor and isinstance(args[1], ComplexTensor) and _is_real(args[0]):
            args = args[::-1]
        if func in (aten.mul.Tensor, aten.div.Tensor) and isinstance(z := args[0], ComplexTensor) and _is_real(args[1]):
            return ComplexTensor(func(z.re, args[1]), func(z.im, args[1]))
        return super().__torch_dispatch__(func, types, args, kwargs)


def _is_complex(node: fx.Node) -> bool:
    return any(isinstance(value, Tensor) and value.is_complex() for value in tree_flatten(node.meta.get("val"))[0])


def _retrace(node: fx.Node, pairs: dict[fx.Node, list[fx.Node]]) -> list[fx.Node]:
    """Insert the real-valued form of `node` ahead of it. Returns its result: one node, or a pair."""
    leaves, structure = tree_flatten((node.args, node.kwargs))
    sources = [part for leaf in leaves if isinstance(leaf, fx.Node) for part in pairs.get(leaf, [leaf])]

    def run(*tensors: Tensor) -> list[Tensor]:
        supply = iter(tensors)

        def stand_in(source: fx.Node) -> Tensor:
            return ComplexTensor(next(supply), next(supply)) if source in pairs else next(supply)

        args, kwargs = tree_unflatten([stand_in(x) if isinstance(x, fx.Node) else x for x in leaves], structure)
        with _OnPairs():  # type: ignore[no-untyped-call]
            result = _SHORTCUTS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]
        return [result.re, result.im] if isinstance(result, ComplexTensor) else [result]

    examples = [torch.empty(source.meta["val"].shape, dtype=source.meta["val"].dtype) for source in sources]
    trace = make_fx(run, tracing_mode="fake")(*examples).graph
    if trace.find_nodes(op="get_attr"):
        raise NotImplementedError("it needs a complex constant")
    trace.eliminate_dead_code()
    copies = dict(zip(trace.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(trace, copies)
    for copy in set(copies.values()) - set(sources):
        copy.meta = node.meta | {"val": copy.meta.get("val")}
    return list(results)  # type: ignore[arg-type]


def lower_complex(program: torch.export.ExportedProgram) -> None:
    graph = program.graph
    pairs: dict[fx.Node, list[fx.Node]] = {}
    replaced = []
    for node in list(graph.nodes):
        if not _is_complex(node) and not any(source in pairs for source in node.all_input_nodes):
            continue
        replaced.append(node)
        if node.target is aten._assert_tensor_metadata.default:
            continue
        try:
            if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
                raise NotImplementedError("complex parameters, outputs and in-place changes are not supported")
            result = _retrace(node, pairs)
        except (NotImplementedError, RuntimeError, TypeError) as error:
            module = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0] or "the top module"
            raise InputError(f"Cannot lower the complex operation {node.target} in {module}: {error}") from error
        if _is_complex(node):
            pairs[node] = result
        else:
            node.replace_all_uses_with(result[0])
    for node in reversed(replaced):
        graph.erase_node(node)
    program.graph_module.recompile()
