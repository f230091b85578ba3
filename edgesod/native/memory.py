"""Where each buffer lies. One takes over the memory of another that no later kernel reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgesod.native.expressions import Buffer
from edgesod.runtime.executable import ALIGNMENT, CONSTANTS, IMAGE, MAPS, PRIVATE, SCRATCH


def _rounded(size: int) -> int:
    """With room to spare, since a layer reads its channels in whole words."""
    return (size + 3) // ALIGNMENT * ALIGNMENT + ALIGNMENT


@dataclass
class Memory:
    #: Each buffer's region, and its offset there.
    places: dict[Buffer, tuple[int, int]]
    constants: bytearray = field(default_factory=bytearray)
    scratch: int = 0
    private: int = 0
    #: The offset, length in words and word of each stretch of scratch that must be filled once.
    fills: list[tuple[int, int, int]] = field(default_factory=list)

    def add_constant(self, buffer: Buffer, earlier: dict[bytes, int]) -> None:
        assert buffer.data is not None
        if (content := buffer.data.tobytes()) not in earlier:
            earlier[content] = len(self.constants)
            self.constants += content.ljust(_rounded(len(content)), b"\0")
        self.places[buffer] = CONSTANTS, earlier[content]

    def add_plain(self, buffer: Buffer, live: Iterable[Buffer]) -> None:
        """In the first gap that holds it."""
        start, size = 0, _rounded(buffer.size)
        for other, length in sorted((self.places[one][1], _rounded(one.size)) for one in live):
            if start + size <= other:
                break
            start = other + length
        self.places[buffer], self.scratch = (SCRATCH, start), max(self.scratch, start + size)

    def add_private(self, buffers: Iterable[Buffer]) -> None:
        """Those of one kernel."""
        end = 0
        for buffer in buffers:
            self.places[buffer], end = (PRIVATE, end), end + _rounded(buffer.size)
        self.private = max(self.private, end)

    def add_framed(self, buffer: Buffer, idle: list[Buffer]) -> None:
        """A margin is filled only once, so its memory passes only to a buffer of the very same layout."""
        assert buffer.margin
        for other in reversed(idle):
            alike = (other.size, other.margin, other.dtype) == (buffer.size, buffer.margin, buffer.dtype)
            if alike and all(map(np.array_equal, other.tables, buffer.tables)):
                self.places[buffer] = self.places[idle.pop(idle.index(other))]
                return
        word = np.full(4, buffer.margin.fill, buffer.dtype).view(np.int32)[0]
        self.places[buffer] = SCRATCH, self.scratch
        self.fills.append((self.scratch, _rounded(buffer.size) // 4, int(word)))
        self.scratch += _rounded(buffer.size)


def lay_out(kernels: Sequence[Sequence[Buffer]], image: Buffer, maps: Buffer) -> Memory:
    """`kernels` are the buffers that each one touches, in order."""
    memory, constants = Memory({image: (IMAGE, 0), maps: (MAPS, 0)}), dict[bytes, int]()
    last = {buffer: index for index, buffers in enumerate(kernels) for buffer in buffers}
    for buffers in kernels:
        memory.add_private(dict.fromkeys(buffer for buffer in buffers if buffer.private))
    for framed in (False, True):
        live, idle = list[Buffer](), list[Buffer]()
        for index, buffers in enumerate(kernels):
            for buffer in buffers:
                if buffer in memory.places or framed != bool(buffer.margin):
                    continue
                if buffer.data is not None:
                    memory.add_constant(buffer, constants)
                    continue
                if framed:
                    memory.add_framed(buffer, idle)
                else:
                    memory.add_plain(buffer, live)
                live.append(buffer)
            idle += [buffer for buffer in live if last[buffer] == index]
            live = [buffer for buffer in live if last[buffer] > index]
    return memory
