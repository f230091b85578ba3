"""Rows of a constant matrix that differ only in their signs, as those of a Fourier transform do.

Their inputs can be added up first, with the signs that a column gives them. Columns that agree on all signs share those
sums. With k and N − k, and k and k + N/2, a transform takes a quarter of the multiplications.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Relative to a column's largest entry: what rounding to 32 bits leaves of a symmetry.
TOLERANCE = 2e-7
#: Relative to the largest entry of all: what rounding to 64 bits leaves of a column of zeros.
ZERO = 1e-11
MAX_GROUPS = 8


@dataclass(frozen=True)
class Group:
    """In these columns, x·M is Σ over c of weights[c] · (Σ over j of signs[c, j] · x[rows[c, j]])."""

    columns: NDArray[Any]
    signs: NDArray[Any]
    weights: NDArray[Any]


@dataclass(frozen=True)
class Symmetry:
    #: The members of each class of rows. A small class has some again, with no sign.
    rows: NDArray[Any]
    groups: list[Group]


def _classes(matrix: NDArray[Any]) -> list[NDArray[Any]]:
    """The rows that seem alike, by a weighted mean of their magnitudes."""
    marks = np.average(np.abs(matrix), 1, np.random.default_rng(0).random(matrix.shape[1]))
    order = np.argsort(marks)
    runs = np.split(order, np.flatnonzero(np.diff(marks[order]) > TOLERANCE) + 1)
    return sorted(map(np.sort, runs), key=min)


def _groups(patterns: NDArray[Any]) -> list[list[int]] | None:
    """Of columns whose signs do not contradict each other. Those with many zeros fit most, so they come last."""
    groups = list[list[int]]()
    for column in np.argsort((patterns == 0).sum((1, 2)), stable=True).tolist():
        if fitting := next((group for group in groups if (patterns[group] * patterns[column] >= 0).all()), None):
            fitting.append(column)
        else:
            groups.append([column])
        if len(groups) > MAX_GROUPS:
            return None
    return groups


def find_symmetry(matrix: NDArray[Any]) -> Symmetry | None:
    if not 0 < (largest := (reach := np.abs(matrix).max(0)).max()) < np.inf:
        return None
    classes = _classes(unit := matrix.astype(float) / np.where(reach > ZERO * largest, reach, largest))
    width = max(map(len, classes))
    if not 1 < width <= MAX_GROUPS:
        return None
    rows = np.array([np.resize(own, width) for own in classes])
    counted = np.arange(width) < np.array([[len(own)] for own in classes])
    plain = np.sign(unit) * (np.abs(unit) > TOLERANCE / 4)
    patterns = np.moveaxis(plain[rows] * plain[rows[:, :1]], -1, 0).astype(np.int8) * counted
    if np.ptp(np.abs(unit[rows]), 1).max() > TOLERANCE or (groups := _groups(patterns)) is None:
        return None
    columns = map(np.sort, groups)
    return Symmetry(rows, [Group(own, np.sign(patterns[own].sum(0)), matrix[rows[:, :1], own]) for own in columns])
