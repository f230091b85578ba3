"""softmax(scores)·values, for a few queries at a time, so that their scores never leave the cache."""

import math

import numpy as np

from edgesod.native import matrices, moves, reductions, shorts
from edgesod.native.expressions import FLOAT, Expr, Literal, Load
from edgesod.native.loops import Chain
from edgesod.native.program import Piecewise, Program, allocate

#: A piece has about this many scores, or else this many queries.
SCORES, QUERIES = 2048, 24


def _for_pieces(x: Expr) -> Expr:
    return moves.reshape(x, (*x.shape[:-2], 1, *x.shape[-2:]))


def _in_pieces(program: Program, scores: Expr, values: Expr, steps: Expr | None, target: Load) -> Chain:
    """With `steps`, the values are shorts."""
    count, keys = scores.shape[-2:]
    size = min(math.ceil(count / math.ceil(count / max(SCORES // keys, QUERIES)) / 12) * 12, count)
    rows = np.add.outer(np.arange(0, count, size).clip(max=count - size), np.arange(size))
    scores, places = (moves.take(x, len(scores.shape) - 2, rows) for x in (scores, target))
    assert isinstance(places, Load)
    values, steps, chains = _for_pieces(values), steps and _for_pieces(steps), []
    for innermost in (-1, -2):
        piece = Piecewise(program.cpu, scores.shape[:-2])
        powers, factors = reductions.softmax_parts(piece, piece.store(scores, innermost), -1)
        if steps:
            shares = shorts.in_pairs(powers * moves.spread(factors, powers.shape) * shorts.LARGEST)
            sums = matrices.product(piece.store(shares, innermost), values)
            piece.write([(places, matrices.scaled(sums, steps, Literal(FLOAT, (1,), 1 / shorts.LARGEST)))])
        else:
            piece.write([(places, matrices.product(powers, values) * moves.spread(factors, places.shape))])
        chains.append(piece.chain())
    return min(chains, key=lambda chain: chain.cycles)


def _by_rows(program: Program, x: Expr) -> Expr:
    if isinstance(x, Load) and (x.buffer.data is not None or (np.diff(x.tables[-1]) == 4).all()):
        return x
    return program.copy(x, -1)


def attend(program: Program, scores: Expr, values: Expr) -> Expr:
    """The values' stack is no larger than the scores'."""
    if math.prod(scores.shape) < 4 * SCORES or math.prod(scores.shape[:-1]) < 2 * QUERIES:
        return matrices.multiply(program, reductions.softmax(program, scores, -1), values)
    target = allocate((*scores.shape[:-1], values.shape[-1]), FLOAT)
    if matrices.suits_shorts(program, scores.shape[-2], values):
        values, steps = shorts.right_factor(program, values)
    else:
        values, steps = _by_rows(program, matrices.operand(program, values, scores.shape[-2])), None
    try:
        program.kernels.append(_in_pieces(program, scores, values, steps, target))
    except moves.TangledError:
        program.kernels.append(_in_pieces(program, program.store(scores, -1), values, steps, target))
    return target
