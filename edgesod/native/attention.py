"""softmax(scores)·values, for a few queries at a time, so that their scores never leave the cache."""

import math

import numpy as np

from edgesod.native import matrices, moves, reductions
from edgesod.native.expressions import FLOAT, Expr, Load
from edgesod.native.loops import Chain
from edgesod.native.program import Piecewise, Program, allocate

#: A piece has about this many scores, or else this many queries.
SCORES, QUERIES = 2048, 24


def _in_pieces(program: Program, scores: Expr, values: Expr, target: Load) -> Chain:
    count, keys = scores.shape[-2:]
    size = min(math.ceil(count / math.ceil(count / max(SCORES // keys, QUERIES)) / 12) * 12, count)
    rows = np.add.outer(np.arange(0, count, size).clip(max=count - size), np.arange(size))
    scores, places = (moves.take(x, len(scores.shape) - 2, rows) for x in (scores, target))
    assert isinstance(places, Load)
    values, chains = moves.reshape(values, (*values.shape[:-2], 1, *values.shape[-2:])), []
    for innermost in (-1, -2):
        piece = Piecewise(program.cpu, scores.shape[:-2])
        powers, factors = reductions.softmax_parts(piece, piece.store(scores, innermost), -1)
        piece.write([(places, matrices.product(powers, values) * moves.spread(factors, places.shape))])
        chains.append(piece.chain())
    return min(chains, key=lambda chain: chain.cycles)


def attend(program: Program, scores: Expr, values: Expr) -> Expr:
    """The values' stack is no larger than the scores'."""
    if math.prod(scores.shape) < 4 * SCORES or math.prod(scores.shape[:-1]) < 2 * QUERIES:
        return matrices.multiply(program, reductions.softmax(program, scores, -1), values)
    values = matrices.operand(program, values, scores.shape[-2])
    if not (isinstance(values, Load) and (values.buffer.data is not None or (np.diff(values.tables[-1]) == 4).all())):
        values = program.copy(values, -1)
    target = allocate((*scores.shape[:-1], values.shape[-1]), FLOAT)
    try:
        program.kernels.append(_in_pieces(program, scores, values, target))
    except moves.TangledError:
        program.kernels.append(_in_pieces(program, program.store(scores, -1), values, target))
    return target
