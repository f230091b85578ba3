"""The processes of a run: one, or as many as `torchrun` started. Only the first touches the run's folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from edgesod.errors import InputError

T = TypeVar("T")

#: The others wait while the first process downloads, validates and saves.
PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process. Every process gets its result, or its refusal."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        if self.size > 1:
            distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def mean(self, value: Tensor) -> float:
        if self.size > 1:
            distributed.all_reduce(value)
        return value.item() / self.size


@contextmanager
def join_group() -> Iterator[Group]:
    """On this process's GPU if there is one. A group that the caller has set up is used, and left standing."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
    if ours := int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        several = distributed.is_available() and distributed.is_initialized()
        yield Group(distributed.get_rank(), distributed.get_world_size(), device) if several else Group(device=device)
    finally:
        if ours:
            distributed.destroy_process_group()
