"""Progress on standard error, so that standard output holds only results."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("edgesod")


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Yield `items` under a bar, which shows only on a terminal and only for work that lasts."""
    return tqdm(items, desc=label, total=total, disable=None, delay=0.5, leave=False)
