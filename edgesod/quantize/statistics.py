"""Streaming statistics of a tensor, in memory that does not grow with the number of images.

The histogram's bins are the leading bits of a float32: sign, exponent and four bits of mantissa. They are fixed in
advance and at most 6% wide, so one pass is enough, nothing is ever rebinned, and the order of images is irrelevant.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats

BITS = 13
BINS = 1 << BITS


@dataclass
class Statistics:
    low: float = np.inf
    high: float = -np.inf
    #: Counts per bin. Kept only for tensors that may become INT8.
    histogram: NDArray[np.float64] | None = None
    #: The mean and the maximum of each channel. Kept only for the inputs of convolutions.
    means: NDArray[Any] | None = None
    maxima: NDArray[Any] | None = None

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def widen(self, low: float, high: float) -> None:
        self.low, self.high = float(np.minimum(self.low, low)), float(np.maximum(self.high, high))

    def count(self, tensor: Floats) -> None:
        self.widen(float(tensor.min()), float(tensor.max()))
        upper_halves = np.ascontiguousarray(tensor).view(np.uint16).reshape(-1, tensor.shape[-1], 2)
        counts = cv2.calcHist([upper_halves], [1], None, [BINS], [0, 1 << 16]).ravel().astype(np.float64)
        self.histogram = counts if self.histogram is None else self.histogram + counts

    def add_channels(self, maps: Floats, seen: int) -> None:
        """Fold the `seen`th N×C×H×W batch into the channels' means and maxima."""
        self.maxima = np.maximum(-np.inf if self.maxima is None else self.maxima, maps.max((0, 2, 3)))
        before = 0.0 if self.means is None else self.means
        self.means = before + (maps.mean((0, 2, 3)).astype(np.float64) - before) / seen

    def settle(self) -> None:
        """Round to the precision that a record stores, so that a record gives the same scales as its run did."""
        if self.histogram is not None:
            self.histogram = self.histogram.astype(np.float32).astype(np.float64)
        if self.means is not None:
            self.means = self.means.astype(np.float32)

    def bins(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """The lower edge, upper edge and count of each occupied bin, ascending. Zeros are left out."""
        assert self.histogram is not None
        index = np.flatnonzero(self.histogram).astype(np.uint32)
        index = index[index % (BINS // 2) != 0]
        edges = (np.stack([index, index + 1]) << (32 - BITS)).view(np.float32).astype(np.float64)
        lower, upper = np.sort(edges, axis=0).clip(self.low, self.high)
        order = np.argsort(lower)
        return lower[order], upper[order], self.histogram[index][order]
