"""Products of stacks of matrices."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from edgesod.native import moves, shorts
from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import FLOAT, ITEM, WORD, Apply, Expr, Literal, Load, fold, is_op, known, walk
from edgesod.native.loops import Nest
from edgesod.native.program import Program, allocate, is_stored, spaced
from edgesod.native.rounding import integers
from edgesod.native.shorts import turned
from edgesod.native.symmetry import Symmetry, find_symmetry
from edgesod.runtime.executable import Cpu

#: Integers are turned into floats ahead of a product that reads each of them more often than this.
MAX_REREADS = 4
#: In cycles for each element of a result that is stored, and not handed straight to what follows.
REREADING = 0.3
#: The fewest terms, rows and columns that repay making shorts.
MIN_LENGTH, MIN_ROWS, MIN_SIDE = 16, 48, 16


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


def _is_interleaved(x: Expr) -> bool:
    """Whether neither the rows nor the columns of its matrices lie side by side."""
    leaves = (part for part in walk(x) if isinstance(part, Load) and part.buffer.data is None)
    return any(min(np.ptp(table[:2]) for table in leaf.tables[-2:]) > ITEM[leaf.dtype].itemsize for leaf in leaves)


def suits_shorts(program: Program, rows: int, right: Expr) -> bool:
    """Whether a product with that many rows repays making shorts. A float graph never has them."""
    length, columns = right.shape[-2:]
    return program.rounds and MIN_LENGTH <= length <= shorts.MAX_LENGTH and columns >= MIN_SIDE and rows >= MIN_ROWS


def scaled(sums: Expr, *steps: Expr) -> Expr:
    """A product of shorts as floats."""
    numbers = [one.value for one in steps if isinstance(one, Literal)]
    others = [moves.spread(one, sums.shape) for one in steps if not isinstance(one, Literal)]
    result = reduce(Expr.__mul__, others, as_float(sums))
    return result * math.prod(numbers) if numbers else result


def multiply(program: Program, left: Expr, right: Expr, is_scores: bool = False) -> Expr:
    """Attention's scores may be computed in shorts."""
    if (is_scores or (integers(left) and integers(right))) and suits_shorts(program, left.shape[-2], right):
        (first, rows), (second, columns) = shorts.left_factor(program, left), shorts.right_factor(program, right)
        return scaled(product(first, second), rows, columns)
    left, factors = _row_factors(left)
    left, right = operand(program, left, right.shape[-1]), operand(program, right, left.shape[-2])
    if is_scores:  # which are computed a head at a time
        left, right = (program.copy(x, -1) if _is_interleaved(x) else x for x in (left, right))
    copy, cycles = _best_copy(program, [left, right])
    if (result := _by_symmetry(program, left, right, 0.8 * cycles)) is None:
        other = _by_symmetry(program, turned(right), turned(left), 0.8 * cycles)
        pair = (program.copy(x, copy[1]) if copy and side == copy[0] else x for side, x in enumerate((left, right)))
        result = turned(other) if other else product(*pair)
    return result * moves.spread(factors, result.shape) if factors else result
