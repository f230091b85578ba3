"""Running a graph that `edgesod.native` compiled for this CPU."""

import copy
import ctypes
import itertools
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats
from edgesod.runtime.executable import ENTRY, FINISHED, LINE, Bytes, Executable, aligned, llvm
from edgesod.runtime.helper import beside
from edgesod.runtime.onnx_backend import check_shape

#: Each thread looks at every other's share of each kernel, so there is a limit to how many share an image.
MAX_THREADS = 16

_libraries = itertools.count()


@cache
def _linker() -> Any:
    # The older linker may put code and its literals further apart than an instruction can reach.
    return llvm().create_lljit_compiler(use_jit_link=True)


class NativeBackend:
    """Any number of callers may use one at once. The result does not depend on the number of `threads`."""

    def __init__(self, executable: Executable, threads: int) -> None:
        self._executable, self.input_shape = executable, tuple(executable.input_shape)
        self._threads, self._idle = min(threads, MAX_THREADS), list[Bytes]()
        self._regions, self._offsets = np.array(executable.operands).T
        builder = llvm().JITLibraryBuilder().add_object_img(executable.code).add_current_process().export_symbol(ENTRY)
        self._library = builder.link(_linker(), f"edgesod{next(_libraries)}")
        self._entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)(self._library[ENTRY])

    def alone(self) -> "NativeBackend":
        """The same code and memory, on each caller's own thread only."""
        narrow = copy.copy(self)
        narrow._threads = 1
        return narrow

    def _scratch(self) -> Bytes:
        try:
            return self._idle.pop()
        except IndexError:
            scratch = aligned(self._executable.scratch)
        for offset, length, word in self._executable.fills:
            scratch[offset : offset + 4 * length].view(np.int32)[:] = word
        return scratch

    def _run(self, operands: NDArray[np.int64], state: NDArray[np.int64], thread: int) -> None:
        self._entry(operands.ctypes.data, state.ctypes.data, thread, self._threads)

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        executable, batch = self._executable, np.ascontiguousarray(batch, np.float32)
        maps, scratch = np.empty(executable.output_shape, np.float32), self._scratch()
        bases = np.array([region.ctypes.data for region in (scratch, executable.constants, batch, maps)])
        operands = bases[self._regions] + self._offsets
        state = aligned(8 * LINE * (1 + executable.steps * self._threads)).view(np.int64)
        try:
            for thread in range(1, self._threads):
                beside(partial(self._run, operands, state, thread), thread)
            self._run(operands, state, 0)
        finally:
            state[0] = FINISHED  # or a helper would wait for ever if this thread was interrupted
        self._idle.append(scratch)
        return maps
