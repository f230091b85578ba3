"""An integer convolution with fewer multiplications, by a minimal filter along each axis. The sums stay exact.

The map is cut into tiles. One kernel transforms their inputs, a second multiplies a matrix for each place of a tile,
and a third transforms the sums. The factors fit 16 bits, which x86 without VNNI multiplies nearly as fast as bytes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.expressions import ITEM, SHORT, WORD, Buffer, Expr, Load, apply, fold, known, view
from edgesod.native.filters import Filter, Transform, filters
from edgesod.native.loops import PANEL, Chain, Nest
from edgesod.native.program import CHANNELS, Program
from edgesod.native.windows import Windows
from edgesod.runtime.executable import ALIGNMENT

#: In cycles: for each product of bytes and of shorts, for each number that a transform handles, and for each weight.
BYTES, SHORTS, TRANSFORM, WEIGHT = 1 / 32, 1 / 24, 0.3, 0.3
#: A piece's transformed inputs and sums take about this many bytes, or else as many as the weights.
PIECE = 1 << 17
#: The tiles of a matrix product that stay in registers.
ROWS = 6


@dataclass(frozen=True)
class Tiling:
    """A filter along one axis. A tile's rows lie `step` apart, from one of the `starts`."""

    filter: Filter
    starts: NDArray[Any]
    step: int

    def at(self, index: int) -> NDArray[Any]:
        return self.starts + index * self.step


def _tilings(windows: Windows, axis: int) -> list[Tiling]:
    """The last tile of each run overlaps the one before it if it must."""
    side, step = windows.shape[axis + 2], windows.dilations[axis]
    runs, tilings = [np.arange(first, side, step) for first in range(step)], []
    for own in filters(windows.taps[axis]):
        if own.outputs <= max(side // step, 1):
            starts = [run[min(at, len(run) - own.outputs)] for run in runs for at in range(0, len(run), own.outputs)]
            tilings.append(Tiling(own, np.sort(starts), step))
    return tilings


@dataclass(frozen=True)
class Method:
    rows: Tiling
    columns: Tiling
    #: For each product, output and input.
    weights: NDArray[np.int16]
    #: Each product's place in the tile. A place whose weights outgrow 16 bits has several, which share them out.
    places: Sequence[int]
    #: For each place, the part of G that would not have fitted 16 bits. It multiplies the sums.
    factors: Sequence[int]

    @property
    def gain(self) -> int:
        """What is left of the filters': the odd part comes off exactly, by its inverse modulo 2³²."""
        return _even_part(self.rows.filter.gain * self.columns.filter.gain)


def _even_part(gain: int) -> int:
    return gain & -gain


def _method(kernel: NDArray[Any], rows: Tiling, columns: Tiling) -> Method:
    mixing = np.kron(rows.filter.rows, columns.filter.rows).astype(np.float32)
    weights = (mixing @ kernel.reshape(-1, mixing.shape[1]).T.astype(np.float32)).reshape(-1, *kernel.shape[:2])
    factors = np.kron(rows.filter.factors, columns.filter.factors)
    early = np.where(np.abs(mixing).sum(1) * 128 * np.abs(factors) < 2**15, factors, 1)
    shares, places = [], []
    for place, own in enumerate(weights):
        own = own.astype(np.int32) * int(early[place])
        count = int(np.abs(own).max()) // (2**15 - 1) + 1
        shares += [((own + share) // count).astype(np.int16) for share in range(count)]
        places += [place] * count
    return Method(rows, columns, np.array(shares), places, (factors // early).tolist())


def choose(kernel: NDArray[Any], windows: Windows) -> Method | None:
    """The quickest, if any beats the plain sum. Sums may wrap around on the way, but the last must fit 32 bits."""
    if windows.group > 1 or max(windows.strides) > 1:
        return None
    (outputs, inputs), (batch, _, *sides) = kernel.shape[:2], windows.shape

    def cycles(pair: Sequence[Tiling]) -> float:
        places, tiles = math.prod(len(one.filter.rows) for one in pair), math.prod(len(one.starts) for one in pair)
        each = inputs * outputs * SHORTS + (max(inputs, 16) + 2 * max(outputs, 8)) * TRANSFORM
        return places * (batch * tiles * each + inputs * outputs * WEIGHT)

    plain = kernel.size * (batch * math.prod(sides) * BYTES + WEIGHT / 2)
    for pair in sorted(product(_tilings(windows, 0), _tilings(windows, 1)), key=cycles):
        if cycles(pair) >= plain:
            break
        extremes = (255 * kernel.clip(*bounds).sum((1, 2, 3), int) for bounds in ((None, 0), (0, None)))
        if np.abs(list(extremes)).max() * _even_part(math.prod(one.filter.gain for one in pair)) < 2**31:
            return _method(kernel, *pair)
    return None


def _across(parts: Sequence[Expr], sides: Sequence[int], transforms: Sequence[Transform]) -> list[Expr]:
    """A grid of expressions, in order, with a transform along each of its axes."""
    grid = np.array(parts, object).reshape(sides)
    for axis, transform in enumerate(transforms):
        grid = np.apply_along_axis(lambda line, how: np.array(how(*line), object), axis, grid, transform)
    return list(grid.ravel())


def _places(x: Load, method: Method, sides: Sequence[int], tiles: NDArray[Any]) -> list[Load]:
    """Each place of a tile, as those `tiles` by channels. The map's rows and columns have even strides."""
    places = []
    for row, column in product(*map(range, sides)):
        table = moves.joined([x.tables[0], x.tables[2][method.rows.at(row)], x.tables[3][method.columns.at(column)]])
        places.append(view(x.buffer, x.dtype, [table[tiles], x.tables[CHANNELS]]))
    return places


def _between(dtype: str, places: int, pieces: int, tiles: int, channels: int) -> Load:
    """By piece, place, tile and channel. The places lie an odd number of cache lines apart, so they share no set."""
    item = ITEM[dtype].itemsize
    apart = (-(-tiles * channels * item // ALIGNMENT) | 1) * ALIGNMENT
    steps = zip((pieces, places, tiles, channels), (0, apart, channels * item, item), strict=True)
    return view(Buffer(places * apart, private=pieces > 1), dtype, [np.arange(side) * step for side, step in steps])


def _by_place(x: Load) -> list[Load]:
    tiles = moves.joined([x.tables[0], x.tables[2]])
    return [view(x.buffer, x.dtype, [tiles + place, x.tables[3]]) for place in x.tables[1]]


def _cut(count: int, method: Method) -> tuple[int, int]:
    """The number of pieces, and of tiles in each. A small map stays whole if each would read many weights."""
    (places, outputs, inputs), size = method.weights.shape, method.weights.nbytes
    wanted = max(PIECE, size) / (places * (2 * inputs + 4 * outputs))
    if count < ROWS or (size > PANEL and count < 2 * wanted):
        return 1, count

    def steps(pieces: int) -> float:
        return pieces * (math.ceil(count / pieces / ROWS) + 0.2)

    pairs = math.ceil(count / wanted / 2)
    pieces = min(range(2 * pairs, 4 * pairs + 1, 2), key=steps)
    return pieces, math.ceil(count / pieces)


def convolve(program: Program, padded: Load, method: Method, finish: Callable[[Expr], Expr], target: Load) -> None:
    """Write `finish` of the sums, which are `method.gain` times too large, to `target`."""
    pair, (places, outputs, inputs) = (method.rows.filter, method.columns.filter), method.weights.shape
    count = target.shape[0] * len(method.rows.starts) * len(method.columns.starts)
    sides, (pieces, each) = [len(one.rows) for one in pair], _cut(count, method)
    tiles = np.arange(pieces * each).clip(max=count - 1)
    factors, sums = (_between(dtype, places, pieces, each, side) for dtype, side in ((SHORT, inputs), (WORD, outputs)))

    shorts = [apply("convert", part, dtype=SHORT) for part in _places(padded, method, sides, tiles)]
    transformed = _across(shorts, sides, [one.before for one in pair])

    words = replace(moves.take(factors, 3, np.arange(0, inputs, 2)), dtype=WORD)
    weights = known(np.pad(method.weights, [(0, 0), (0, 0), (0, inputs % 2)]).view(np.int32), WORD)
    shape = (*sums.shape, words.shape[3])
    products = fold("shorts", 4, moves.spread(words, shape, [0, 1, 2, 4]), moves.spread(weights, shape, [1, 3, 4]))

    totals = dict[int, Expr]()
    for place, share in zip(method.places, _by_place(sums), strict=True):
        totals[place] = totals[place] + share if place in totals else share
    scaled = [totals[place] * factor if factor != 1 else totals[place] for place, factor in enumerate(method.factors)]
    inverse = pow(pair[0].gain * pair[1].gain // method.gain, -1, 2**32)
    results = [finish(x * inverse if inverse > 1 else x) for x in _across(scaled, sides, [one.after for one in pair])]
    stages = [
        [(own, transformed[place]) for own, place in zip(_by_place(factors), method.places, strict=True)],
        [(sums, products)],
        list(zip(_places(target, method, [one.outputs for one in pair], tiles), results, strict=True)),
    ]
    nests = [Nest(stores, program.cpu, pinned=int(pieces > 1)) for stores in stages]
    program.kernels += [Chain(pieces, nests)] if pieces > 1 else nests
