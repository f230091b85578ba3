"""Products of stacks of matrices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from edgesod.native import moves
from edgesod.native.arithmetic import as_float, integers
from edgesod.native.expressions import FLOAT, SHORT, WORD, Apply, Expr, Load, apply, fold, is_op, known
from edgesod.native.loops import Nest
from edgesod.native.program import Program, allocate, is_stored, spaced
from edgesod.native.symmetry import Symmetry, find_symmetry
from edgesod.runtime.executable import Cpu

#: Integers are turned into floats ahead of a product that reads each of them more often than this.
MAX_REREADS = 4
#: In cycles for each element of a result that is stored, and not handed straight to what follows.
REREADING = 0.3
#: The longest sum of products of bytes that fits 32 bits, and the fewest rows and columns that repay making shorts.
MAX_SHORTS, MIN_SIDE = 2**31 // 255**2, 32


def product(left: Expr, right: Expr) -> Expr:
    """Of operands as they lie: floats, or words that hold two shorts each."""
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (moves.spread(x, (*stack, *x.shape[-2:])) for x in (left, right))
    shape, rank = (*left.shape[:-1], right.shape[-1], left.shape[-1]), len(left.shape)
    first = moves.spread(left, shape, [*range(rank - 1), rank])
    second = moves.spread(right, shape, [*range(rank - 2), rank, rank - 1])
    return fold("shorts", rank, first, second) if left.dtype == WORD else fold("add", rank, first * second)


def _row_factors(x: Expr) -> tuple[Expr, Expr | None]:
    """`x` without a factor for each row, such as a softmax leaves, and a column of those factors."""
    if isinstance(x, Apply) and is_op(x, "mul") and is_stored(x.args[0]):
        factors = x.args[1]
        if isinstance(factors, Load) and not np.ptp(factors.tables[-1]):
            return x.args[0], moves.take(factors, len(x.shape) - 1, np.arange(1))
    return x, None


def operand(program: Program, x: Expr, rereads: int) -> Expr:
    return program.copy(x) if integers(x) and rereads > MAX_REREADS else program.settle(x)


def _best_copy(program: Program, operands: Sequence[Expr]) -> tuple[tuple[int, int] | None, float]:
    """The operand that is worth copying, if any, with its new innermost axis. And the cycles of it all."""
    best, least = None, program.cycles(product(*operands))
    for side, innermost in ((1, -1), (0, -2)):
        if (copying := program.cycles(x := operands[side], innermost)) < least / 2:
            pair = [spaced(x.shape, x.dtype, innermost) if at == side else one for at, one in enumerate(operands)]
            if (cycles := copying + program.cycles(product(*pair))) < 0.8 * least:
                best, least = (side, innermost), cycles
    return best, least


def _turned(x: Expr) -> Expr:
    return moves.transpose(x, [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])


def _in_groups(cpu: Cpu, x: Expr, symmetry: Symmetry, innermost: int) -> tuple[Load, list[Nest]]:
    """The product, and its kernels: one for the sums of all groups, and one for each group's columns."""
    last, members = len(x.shape) - 1, symmetry.rows.T
    target = allocate((*x.shape[:-1], sum(len(group.columns) for group in symmetry.groups)), FLOAT, innermost)
    parts, stores, nests = [moves.take(x, last, rows) for rows in members], [], []
    for group in symmetry.groups:
        terms = (
            part * moves.spread(known(signs), part.shape) for part, signs in zip(parts, group.signs.T, strict=True)
        )
        stores.append((sums := allocate(parts[0].shape, FLOAT, innermost), reduce(Expr.__add__, terms)))
        nests.append(Nest([(target.at(last, group.columns), product(sums, known(group.weights)))], cpu))
    return target, [Nest(stores, cpu), *nests]


def _by_symmetry(program: Program, x: Expr, matrix: Expr, limit: float) -> Expr | None:
    """x·matrix, if that is a constant whose symmetry brings the cycles under the limit."""
    if not isinstance(matrix, Load) or matrix.buffer.data is None or math.prod(matrix.shape[:-2]) > 1:
        return None
    found = find_symmetry(matrix.buffer.data[moves.joined(matrix.tables) // 4].reshape(matrix.shape[-2:]))
    if found is None:
        return None
    axes = [axis for axis, side in enumerate(x.shape[:-1]) if side >= program.cpu.lanes]
    options = [_in_groups(program.cpu, x, found, innermost) for innermost in axes]
    costs = [sum(nest.cycles for nest in nests) + REREADING * math.prod(target.shape) for target, nests in options]
    if min(costs, default=limit) >= limit:
        return None
    target, nests = options[costs.index(min(costs))]
    program.kernels += nests
    return target


def _in_pairs(program: Program, source: Expr, zero: int) -> Load:
    """Bytes less their zero point, with neighbours along the last axis in one word."""
    shorts = program.store(apply("convert", source, dtype=SHORT) - zero, -1)
    return replace(shorts.at(len(source.shape) - 1, slice(None, None, 2)), dtype=WORD)


def _of_integers(program: Program, left: Expr, right: Expr) -> Expr | None:
    """The product of two large matrices that are both rounded, as an exact sum of shorts."""
    (count, length), (first, second) = left.shape[-2:], (integers(left), integers(right))
    if not (first and second) or length % 2 or length > MAX_SHORTS or min(count, right.shape[-1]) < MIN_SIDE:
        return None
    if (right, WORD) not in program.copies:
        program.copies[right, WORD] = program.copy(_turned(_in_pairs(program, _turned(second[0]), second[2])), -1)
    sums = product(_in_pairs(program, first[0], first[2]), program.copies[right, WORD])
    return as_float(sums) * (first[1] * second[1])


def multiply(program: Program, left: Expr, right: Expr) -> Expr:
    if exact := _of_integers(program, left, right):
        return exact
    left, factors = _row_factors(left)
    left, right = operand(program, left, right.shape[-1]), operand(program, right, left.shape[-2])
    copy, cycles = _best_copy(program, [left, right])
    if (result := _by_symmetry(program, left, right, 0.8 * cycles)) is None:
        turned = _by_symmetry(program, _turned(right), _turned(left), 0.8 * cycles)
        pair = (program.copy(x, copy[1]) if copy and side == copy[0] else x for side, x in enumerate((left, right)))
        result = _turned(turned) if turned else product(*pair)
    return result * moves.spread(factors, result.shape) if factors else result
