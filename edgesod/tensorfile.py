"""Arrays with a versioned JSON header, stored as safetensors: opening one never runs code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from edgesod.errors import InputError
from edgesod.files import check_format, format_header

Arrays = dict[str, NDArray[Any]]


def pack_arrays(kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bytes:
    metadata = {"edgesod": json.dumps(format_header(kind, version) | dict(header))}
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata)


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its JSON header."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_arrays(path: Path, kind: str, version: int) -> tuple[dict[str, Any], Arrays]:
    if not path.is_file():
        raise InputError(f"There is no {kind} at {path}.")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("edgesod", "null"))
            check_format(header, kind, version, path)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(
            f"{path} is truncated, or is not a safetensors file ({error}). Pass a {kind} that edgesod wrote."
        ) from error


def is_ours(path: Path) -> bool:
    """Whether `pack_arrays` wrote this file."""
    try:
        with safe_open(path, "numpy") as file:
            return "edgesod" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
