"""A calibration record: what real imagery showed about one set of weights, so that export can do without it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgesod.data.preprocess import Preprocessing
from edgesod.quantize.search import Part, Plan
from edgesod.quantize.statistics import BINS, Statistics
from edgesod.tensorfile import Arrays, pack_arrays, read_arrays

KIND, FORMAT_VERSION = "calibration-record", 1


@dataclass
class Record:
    #: The checkpoint's digest; None for untrained weights.
    weights: str | None
    preprocessing: Preprocessing
    #: The name of the imagery, and how many images were run.
    data: str
    images: int
    tensors: dict[str, Statistics]
    #: The plans that the search tried, by target.
    plans: dict[str, list[Plan]] = field(default_factory=dict)
    sensitivity: dict[str, list[Part]] = field(default_factory=dict)
    #: Drift that was measured with labels, by the fingerprint of the graph.
    drift: dict[str, dict[str, Any]] = field(default_factory=dict)

    def mismatch(self, weights: str | None, preprocessing: Preprocessing) -> str | None:
        """Why this record does not describe that network, if it does not."""
        own = self.preprocessing
        if weights is None or weights != self.weights:
            return "was made for other weights"
        if own.size != preprocessing.size:
            return f"was made for input size {own.height}x{own.width}, not {preprocessing.height}x{preprocessing.width}"
        return None if own == preprocessing else "was made for another normalisation"

    def to_bytes(self) -> bytes:
        arrays: Arrays = {"extremes": np.array([[s.low, s.high] for s in self.tensors.values()], np.float32)}
        for index, statistics in enumerate(self.tensors.values()):
            if statistics.histogram is not None:
                bins = np.flatnonzero(statistics.histogram)
                arrays[f"bins/{index}"] = bins.astype(np.uint16)
                arrays[f"counts/{index}"] = statistics.histogram[bins].astype(np.float32)
            if statistics.means is not None:
                arrays[f"means/{index}"] = statistics.means
            if statistics.maxima is not None:
                arrays[f"maxima/{index}"] = statistics.maxima
        header = {
            "weights": self.weights,
            "preprocessing": asdict(self.preprocessing),
            "data": self.data,
            "images": self.images,
            "tensors": list(self.tensors),
            "plans": {target: [asdict(plan) for plan in plans] for target, plans in self.plans.items()},
            "sensitivity": {target: list(map(asdict, parts)) for target, parts in self.sensitivity.items()},
            "drift": self.drift,
        }
        return pack_arrays(KIND, FORMAT_VERSION, header, arrays)

    @classmethod
    def read(cls, path: Path) -> "Record":
        header, arrays = read_arrays(path, KIND, FORMAT_VERSION)
        tensors = {}
        for index, (key, (low, high)) in enumerate(zip(header["tensors"], arrays["extremes"].tolist(), strict=True)):
            tensors[key] = Statistics(low, high, None, arrays.get(f"means/{index}"), arrays.get(f"maxima/{index}"))
            if f"bins/{index}" in arrays:
                counts = np.bincount(arrays[f"bins/{index}"], arrays[f"counts/{index}"], BINS)
                tensors[key].histogram = counts.astype(np.float64)
        plans = {target: [Plan(**plan) for plan in plans] for target, plans in header["plans"].items()}
        parts = {target: [Part(**part) for part in parts] for target, parts in header.get("sensitivity", {}).items()}
        preprocessing = Preprocessing.from_json(header["preprocessing"])
        return cls(
            header["weights"], preprocessing, header["data"], header["images"], tensors, plans, parts, header["drift"]
        )
