"""Running a graph that export cut into steps, some of which have two parts that run side by side."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from itertools import groupby
from queue import SimpleQueue
from threading import Thread
from typing import Any
from zipfile import ZipFile, ZipInfo

from numpy.typing import NDArray

from edgesod.bundle import INPUT, OUTPUT
from edgesod.data.images import Floats
from edgesod.runtime.onnx_backend import check_shape, open_session

Values = dict[str, NDArray[Any]]
Job = tuple[Future[Values], Callable[[], Values]]


def pack_steps(steps: Sequence[Sequence[bytes]]) -> bytes:
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for number, step in enumerate(steps):
            for index, graph in enumerate(step):
                archive.writestr(ZipInfo(f"{number}-{index}.onnx"), graph)
    return content.getvalue()


def unpack_steps(content: bytes) -> list[list[bytes]]:
    with ZipFile(io.BytesIO(content)) as archive:
        steps = groupby(archive.namelist(), lambda name: name.partition("-")[0])
        return [list(map(archive.read, names)) for _, names in steps]


def _do(future: Future[Values], work: Callable[[], Values]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:  # the caller raises it
            future.set_exception(error)


@cache
def _helper(process: int) -> SimpleQueue[Job]:
    """The jobs of one thread. An executor would hang in a forked process, and refuse once the main thread ends."""
    jobs = SimpleQueue[Job]()

    def serve() -> None:
        while True:
            _do(*jobs.get())

    Thread(target=serve, name="edgesod-helper", daemon=True).start()
    return jobs


class _Part:
    def __init__(self, graph: bytes, threads: int) -> None:
        self._session = open_session(graph, threads)
        self.inputs = {one.name: tuple(one.shape) for one in self._session.get_inputs()}
        self._outputs = [one.name for one in self._session.get_outputs()]

    def __call__(self, values: Values) -> Values:
        results = self._session.run(self._outputs, {name: values[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


def _side_by_side(longer: _Part, shorter: _Part, values: Values) -> Values:
    """The caller takes the longer part, so it seldom waits. It takes the other too if the helper has been busy."""
    _helper(os.getpid()).put((pending := Future[Values](), partial(shorter, values)))
    return longer(values) | (shorter(values) if pending.cancel() else pending.result())


class SteppedBackend:
    """`content` is from `pack_steps`. Two parts share the `threads`, of which there are at least two."""

    def __init__(self, content: bytes, threads: int) -> None:
        shares = {1: [threads], 2: [threads - threads // 2, threads // 2]}
        self._steps = [list(map(_Part, step, shares[len(step)])) for step in unpack_steps(content)]
        self.input_shape = self._steps[0][0].inputs[INPUT]

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        values: Values = {INPUT: batch}
        for first, *other in self._steps:
            values |= _side_by_side(first, other[0], values) if other else first(values)
        return values[OUTPUT]
