"""Threads that do a piece of work while their caller does another."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]


def _do(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:  # the caller raises it
            future.set_exception(error)


@cache
def _helper(process: int, number: int) -> SimpleQueue[Job]:
    """The jobs of one thread. An executor would hang in a forked process, and refuse once the main thread ends."""
    jobs = SimpleQueue[Job]()

    def serve() -> None:
        while True:
            _do(*jobs.get())

    Thread(target=serve, name="edgesod-helper", daemon=True).start()
    return jobs


def beside(work: Callable[[], T], helper: int = 1) -> Callable[[], T]:
    """Start `work`, and return what waits for its result. That does the work itself if the helper has been busy."""
    _helper(os.getpid(), helper).put((pending := Future[T](), work))
    return lambda: work() if pending.cancel() else pending.result()
