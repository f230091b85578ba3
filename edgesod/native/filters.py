"""Winograd's minimal filters along one axis.

With t taps, n outputs are A·((G·taps) ⊙ (B·inputs)): n + t − 1 products in place of n·t. All three matrices hold whole
numbers here, so the outputs are `gain` times too large.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from edgesod.native.expressions import Expr

Transform = Callable[..., list[Expr]]


@dataclass(frozen=True)
class Filter:
    outputs: int
    #: G is these rows, each times its factor.
    rows: Sequence[Sequence[int]]
    factors: Sequence[int]
    gain: int
    #: B and A.
    before: Transform
    after: Transform


def _six_inputs(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, near_even, near_odd = e - c * 4, d - b * 4, e - c, d - b
    middle = [even + odd, even - odd, near_even + near_odd * 2, near_even - near_odd * 2]
    return [(a - c) * 4 + near_even, *middle, f - d - near_odd * 4]


def _four_outputs(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return [a + even + far_even, odd + far_odd * 2, even + far_even * 4, odd + far_odd * 8 + f]


def _two_outputs(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    return [a + b + c + d + e, (d - e) * 2 + b - c + f]


def _six_points(taps: int, after: Transform) -> Filter:
    """The taps as a polynomial at 0, ±1, ±2 and infinity."""
    rows = [[point**power for power in range(taps)] for point in (0, 1, -1, 2, -2)]
    return Filter(7 - taps, [*rows, [0] * (taps - 1) + [1]], (6, -4, -4, 1, 1, 24), 24, _six_inputs, after)


_FOUR_POINTS = Filter(
    2,
    [[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]],
    (2, 1, 1, 2),
    2,
    lambda a, b, c, d: [a - c, b + c, c - b, b - d],
    lambda a, b, c, d: [a + b + c, b - c - d],
)
_MINIMAL = {3: [_six_points(3, _four_outputs), _FOUR_POINTS], 5: [_six_points(5, _two_outputs)]}


def filters(taps: int) -> list[Filter]:
    """The last saves nothing: it has a product for each tap."""
    rows = np.eye(taps, dtype=int).tolist()
    plain = Filter(1, rows, (1,) * taps, 1, lambda *inputs: list(inputs), lambda *sums: [reduce(Expr.__add__, sums)])
    return [*_MINIMAL.get(taps, []), plain]
