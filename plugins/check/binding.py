"""The C interface from Python, for the checks. As a script, it runs every case through a library built for the host."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from cases import CASES, LONG, Case, Sides


class _Shape(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("sides", c_int64 * 8))


class _Attribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("is_float", c_int32), ("count", c_int32), ("values", c_void_p))


class _Schema(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("count", c_int32), ("attributes", POINTER(_Attribute)))


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


class Library(ctypes.CDLL):
    def __init__(self, path: object) -> None:
        super().__init__(str(path))
        self.edgesod_schema.restype, self.edgesod_create.restype = POINTER(_Schema), c_void_p
        self.edgesod_last_error.restype = c_char_p

    def ensure(self, failed: object) -> None:
        if failed:
            raise ValueError(self.edgesod_last_error().decode())

    def schemas(self) -> dict[str, dict[str, bool]]:
        """Each operator's attributes, and whether they are floats."""
        found: dict[str, dict[str, bool]] = {}
        while schema := self.edgesod_schema(len(found)):
            attributes = schema[0].attributes[: schema[0].count]
            found[schema[0].name.decode()] = {one.name.decode(): bool(one.is_float) for one in attributes}
        return found


class Operator:
    """Created, and its shapes checked, with no CUDA call."""

    def __init__(self, library: Library, case: Case) -> None:
        self._library, self._handle = library, c_void_p()
        arrays = {
            key: _array(c_float if isinstance(value, float) else c_int32, np.ravel(value).tolist())
            for key, value in case.attributes.items()
        }
        given = [_Attribute(k.encode(), v._type_ is c_float, len(v), ctypes.addressof(v)) for k, v in arrays.items()]
        self._handle = c_void_p(library.edgesod_create(case.op_type.encode(), _array(_Attribute, given), len(given)))
        library.ensure(not self._handle)
        self._inputs = _array(_Shape, [_Shape(len(sides), sides) for sides in case.shapes]), len(case.shapes)
        library.ensure(library.edgesod_output_shape(self._handle, *self._inputs, ctypes.byref(shape := _Shape())))
        library.ensure(library.edgesod_workspace(self._handle, *self._inputs, ctypes.byref(size := c_size_t())))
        self.output_shapes: list[Sides] = [tuple(shape.sides[: shape.rank])] * library.edgesod_output_count(
            self._handle
        )
        self.workspace_bytes = size.value

    def prepare(self, half: bool) -> None:
        self._library.ensure(self._library.edgesod_prepare(self._handle, *self._inputs, half))

    def enqueue(self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int = 0) -> None:
        pointers = _array(c_void_p, inputs), _array(c_void_p, outputs), c_void_p(workspace), c_void_p(stream)
        self._library.ensure(self._library.edgesod_enqueue(self._handle, *pointers))

    def __del__(self) -> None:
        self._library.edgesod_destroy(self._handle)


def _run_on_host(library: Library, case: Case, dtype: type[np.floating[Any]]) -> Any:
    op, inputs = Operator(library, case), [array.astype(dtype) for array in case.inputs()]
    outputs = [np.full(sides, np.nan, dtype) for sides in op.output_shapes]
    workspace = np.full(op.workspace_bytes, 255, np.uint8)
    op.prepare(dtype is np.float16)
    op.enqueue([one.ctypes.data for one in inputs], [one.ctypes.data for one in outputs], workspace.ctypes.data)
    return np.stack(outputs)


if __name__ == "__main__":
    host, types = Library(sys.argv[1]), (np.float32, np.float16)
    results = {f"{i} {t.__name__}": _run_on_host(host, case, t) for i, case in enumerate(CASES + LONG) for t in types}
    np.savez(sys.argv[2], **results)
