"""Complex operations on (real, imaginary) pairs.

Most of the arithmetic comes from PyTorch's `ComplexTensor`, which is private: this is the one file that imports it, and
the reason for the upper bound on torch. Our rules add the transforms, and keep real operands real.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.complex_tensor import ComplexTensor as ComplexTensor
from torch._subclasses.complex_tensor import WrapComplexMode
from torch.utils._pytree import tree_leaves

from edgesod.graph import DOMAIN
from edgesod.ops import fft
from edgesod.ops.resampling import antialiased, pool_to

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
    return [part for part in _pair(z) if part is not None]


def _pair(x: Any) -> tuple[Any, Any]:
    """The two parts of a tensor or number. That of a real one is None."""
    if isinstance(x, ComplexTensor):
        return x.re, None if isinstance(x, _Promoted) else x.im
    return (x.real, x.imag) if isinstance(x, complex) else (x, None)


def _joined(real: Tensor, imag: Any) -> ComplexTensor:
    """`imag` may be None, a number, or of a shape that broadcasts."""
    real = real.float()
    if not isinstance(imag, Tensor):
        return ComplexTensor(real, torch.full_like(real, imag or 0))
    return ComplexTensor(*torch.broadcast_tensors(real, imag.float()))


def _plus(a: Any, b: Any, sign: float = 1) -> Any:
    """a + sign · b, where None is zero."""
    if b is None:
        return a
    if a is None:
        return b if sign == 1 else b * sign
    return a + b if sign == 1 else a - b if sign == -1 else a + b * sign


def _add(x: Any, y: Any, alpha: float = 1) -> ComplexTensor:
    return _joined(*(_plus(a, b, alpha) for a, b in zip(_pair(x), _pair(y), strict=True)))


def _bilinear(product: Callable[[Any, Any], Tensor], x: Any, y: Any) -> ComplexTensor:
    (a, b), (c, d) = _pair(x), _pair(y)
    ac, bd, ad, bc = (None if p is None or q is None else product(p, q) for p, q in ((a, c), (b, d), (a, d), (b, c)))
    return _joined(_plus(ac, bd, -1), _plus(ad, bc))


def _divide(x: Any, y: Any) -> ComplexTensor:
    (a, b), (c, d) = _pair(x), _pair(y)
    if d is None:
        return _joined(a / c, None if b is None else b / c)
    return _divide(
        _bilinear(operator.mul, x, y.conjugate() if isinstance(y, complex) else _conjugate(y)), c * c + d * d
    )


def _conjugate(z: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(z.re, -z.im)


def _angle(z: ComplexTensor) -> Tensor:
    """In (−π, π], and 0 for 0. ONNX has only the arctangent of a ratio."""
    ratio = torch.atan(z.im / torch.where(z.re == 0, 1e-30, z.re))
    return torch.where(z.re >= 0, ratio, ratio + torch.where(z.im >= 0, math.pi, -math.pi))


def _power(z: ComplexTensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent not in (2, 3, 4):
        return NotImplemented
    return reduce(partial(_bilinear, operator.mul), [z] * int(exponent))


def _convert(x: Tensor, dtype: torch.dtype | None = None, **_: object) -> Any:
    """Everything is FP32 here. PyTorch drops the imaginary part on the way to a real type."""
    if dtype is not None and not dtype.is_complex:
        return _pair(x)[0].to(dtype) if isinstance(x, ComplexTensor) else NotImplemented
    if isinstance(x, ComplexTensor):
        return x
    return NotImplemented if dtype is None else _Promoted(x.float(), torch.zeros_like(x, dtype=torch.float32))


def _on_each_part(func: Any) -> Callable[..., Any]:
    def rule(z: ComplexTensor, *args: Any, **kwargs: Any) -> ComplexTensor:
        return ComplexTensor(func(z.re, *args, **kwargs), func(z.im, *args, **kwargs))

    return rule


def _copy(z: Tensor, source: Any, *_: object) -> Tensor:
    real, imag = _pair(source)
    if not isinstance(z, ComplexTensor):
        return aten.copy.default(z, real)
    return _joined(torch.zeros_like(z.re) + real, imag)


def _einsum(equation: str, tensors: Sequence[Tensor], path: object = None) -> Tensor:
    if len(tensors) != 2 or not any(isinstance(x, ComplexTensor) for x in tensors):
        return aten.einsum.default(equation, tensors)
    return _bilinear(partial(torch.einsum, equation), *tensors)


def _frequencies(n: int, d: float = 1.0, *, onesided: bool, **_: object) -> Tensor:
    steps = torch.arange(n // 2 + 1 if onesided else n)
    return (steps if onesided else torch.where(2 * steps < n, steps, steps - n)) / (n * d)


#: Real operators that ONNX or TensorRT lacks. They have an einsum, but the passes and INT8 know only matrix products.
HELPERS: dict[Any, Callable[..., Any]] = {
    aten.fft_fftfreq.default: partial(_frequencies, onesided=False),
    aten.fft_rfftfreq.default: partial(_frequencies, onesided=True),
    aten.einsum.default: _einsum,
    aten.adaptive_avg_pool2d.default: pool_to,
    aten._upsample_bilinear2d_aa.vec: partial(antialiased, cubic=False),
    aten._upsample_bicubic2d_aa.vec: partial(antialiased, cubic=True),
}
#: Taken ahead of dispatch, which would break them into steps that cost more.
SHORTCUTS: dict[Any, Callable[..., Any]] = HELPERS | {
    aten.real.default: lambda z: _pair(z)[0],
    aten.imag.default: lambda z: z.im,
    aten.conj.default: _conjugate,
    aten._conj.default: _conjugate,
    aten.matmul.default: partial(_bilinear, torch.matmul),
    aten.lift_fresh_copy.default: lambda z: z,
    aten.detach_.default: lambda z: z,
}
#: For operators that are real unless an argument is complex.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    aten.add: _add,
    aten.sub: lambda x, y, alpha=1: _add(x, y, -alpha),
    aten.rsub: lambda x, y, alpha=1: _add(y, x, -alpha),
    aten.mul: partial(_bilinear, operator.mul),
    aten.div: _divide,
    aten.reciprocal: partial(_divide, 1.0),
    aten.pow: _power,
    aten.abs: lambda z: (z.re * z.re + z.im * z.im).sqrt(),
    aten.angle: _angle,
    aten.exp: lambda z: _RULES[aten.polar.default](z.re.exp(), z.im),
    aten._conj: _conjugate,
    aten.copy: _copy,
    aten.fill: _copy,
    aten.roll: _on_each_part(aten.roll.default),
    aten.cat: lambda parts, dim=0: _on_all(torch.cat, parts, dim),
    aten.stack: lambda parts, dim=0: _on_all(torch.stack, parts, dim),
    aten.linalg_vector_norm: lambda z, *args, **kwargs: aten.linalg_vector_norm(
        _ARITHMETIC[aten.abs](z), *args, **kwargs
    ),
}
_RULES: dict[Any, Callable[..., Any]] = {
    aten._fft_r2c.default: lambda x, dims, norm, onesided: ComplexTensor(
        *_fft([x], dims, norm, False, onesided, x.shape[dims[-1]])
    ),
    aten._fft_c2c.default: lambda z, dims, norm, forward: ComplexTensor(
        *_fft(_parts(z), dims, norm, not forward, False, z.shape[dims[-1]])
    ),
    aten._fft_c2r.default: lambda z, dims, norm, length: _fft([z.re, z.im], dims, norm, True, True, length)[0],
    aten._to_copy.default: _convert,
    aten.complex.default: _joined,
    aten.polar.default: lambda radius, angle: _joined(radius * angle.cos(), radius * angle.sin()),
    aten.view_as_complex.default: lambda x: _joined(x.select(-1, 0), x.select(-1, 1)),
    aten.view_as_real.default: lambda z: torch.stack([z.re, z.im], -1),
}
_FILLS = {aten.zeros: 0, aten.empty: 0, aten.ones: 1, aten.zeros_like: 0, aten.empty_like: 0, aten.ones_like: 1}
_FILLS |= {aten.new_zeros: 0, aten.new_empty: 0, aten.new_ones: 1}


def _on_all(join: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int) -> ComplexTensor:
    pairs = [_joined(*_pair(tensor)) for tensor in tensors]
    return ComplexTensor(join([z.re for z in pairs], dim), join([z.im for z in pairs], dim))


def _filled(func: Any, args: Sequence[Any], dtype: torch.dtype | None) -> Tensor:
    size = args[-1].shape if isinstance(args[-1], Tensor) else args[-1]
    real = torch.full(size, _FILLS[func.overloadpacket], dtype=torch.float32)
    return _joined(real, None) if (dtype or args[0].dtype).is_complex else real.to(dtype)


class OnPairs(WrapComplexMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result: Any = NotImplemented
        is_complex = any(isinstance(x, ComplexTensor | complex) for x in tree_leaves(args))
        if func in _RULES:
            result = _RULES[func](*args, **kwargs)
        elif is_complex and func.overloadpacket in _ARITHMETIC:
            result = _ARITHMETIC[func.overloadpacket](*args, **kwargs)
        elif func.overloadpacket in _FILLS and (is_complex or getattr(kwargs.get("dtype"), "is_complex", False)):
            result = _filled(func, args, kwargs.get("dtype"))
        return super().__torch_dispatch__(func, types, args, kwargs) if result is NotImplemented else result
