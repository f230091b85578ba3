"""Running a graph that export cut into steps, some of which have two parts that run side by side."""

import io
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

from numpy.typing import NDArray

from edgesod.bundle import INPUT, OUTPUT
from edgesod.data.images import Floats
from edgesod.runtime.helper import beside
from edgesod.runtime.onnx_backend import check_shape, open_session

Values = dict[str, NDArray[Any]]


def pack_steps(steps: Sequence[Sequence[bytes]]) -> bytes:
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for number, step in enumerate(steps):
            for index, graph in enumerate(step):
                archive.writestr(ZipInfo(f"{number}-{index}.onnx"), graph)
    return content.getvalue()


def unpack_steps(content: bytes | Path) -> list[list[bytes]]:
    with ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
        steps = groupby(archive.namelist(), lambda name: name.partition("-")[0])
        return [list(map(archive.read, names)) for _, names in steps]


class _Part:
    def __init__(self, graph: bytes, threads: int) -> None:
        self._session = open_session(graph, threads)
        self.inputs = {one.name: tuple(one.shape) for one in self._session.get_inputs()}
        self._outputs = [one.name for one in self._session.get_outputs()]

    def __call__(self, values: Values) -> Values:
        results = self._session.run(self._outputs, {name: values[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


def _side_by_side(longer: _Part, shorter: _Part, values: Values) -> Values:
    """The caller takes the longer part, so it seldom waits."""
    other = beside(partial(shorter, values))
    return longer(values) | other()


class SteppedBackend:
    """`content` is from `pack_steps`. Two parts share the `threads`, of which there are at least two."""

    def __init__(self, content: bytes | Path, threads: int) -> None:
        shares = {1: [threads], 2: [threads - threads // 2, threads // 2]}
        self._steps = [list(map(_Part, step, shares[len(step)])) for step in unpack_steps(content)]
        self.input_shape = self._steps[0][0].inputs[INPUT]

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        values: Values = {INPUT: batch}
        for first, *other in self._steps:
            values |= _side_by_side(first, other[0], values) if other else first(values)
        return values[OUTPUT]
