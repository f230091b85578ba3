"""A fair timer."""

import time
from collections.abc import Callable, Mapping

import numpy as np

#: Calls take at least this many turns, of at most this length.
MIN_TURNS, TURN_SECONDS = 4, 0.1


def time_calls(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, dict[str, float]]:
    """Percentiles of each call, run for `seconds` in all. They take turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {key: [] for key in calls}
    turns = max(MIN_TURNS, round(seconds / TURN_SECONDS))
    for turn in range(turns):
        for key, call in calls.items():
            if turn == 0 or times[key][-1] < 500:
                call()  # warms the caches that the last turn took over
            until = time.perf_counter() + seconds / turns
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times[key].append((end - start) * 1000)
                if end >= until:
                    break
    return {
        key: {**{f"p{q}_ms": float(np.percentile(values, q)) for q in (50, 90, 99)}, "runs": len(values)}
        for key, values in times.items()
    }
