"""Writing so that a kill or a full disk leaves nothing half-written under a final name."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psutil import pid_exists

from edgesod.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which replaces `path` in one step if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{sha256(os.fsencode(path.name))[:16]}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Delete what a killed process left of its `replacing`."""
    for path in folder.glob(".*.partial"):
        if (found := re.fullmatch(r"\.(\d{1,9})-[0-9a-f]{16}\.partial", path.name)) and not pid_exists(int(found[1])):
            path.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` in one step. A `durable` file survives a power cut too."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_whole(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def check_format(stored: Any, kind: str, version: int, path: Path) -> None:
    """Refuse a header that does not announce `kind`, or announces a later version than this code knows."""
    if not isinstance(stored, dict) or stored.get("format") != f"edgesod-{kind}":
        raise InputError(f"{path} is not an edgesod {kind}.")
    if stored.get("format_version") not in range(1, version + 1):
        raise InputError(
            f"{path} has {kind} format {stored.get('format_version')}, and this edgesod reads up to {version}. "
            "Upgrade edgesod."
        )


def format_header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"edgesod-{kind}", "format_version": version}


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def file_sha256(path: Path) -> str:
    """Without holding the file in memory. JetPack's Python has no `hashlib.file_digest`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgesod"
    except RuntimeError as error:  # as in a container that runs under a bare user number
        raise OSError("there is no home folder: set XDG_CACHE_HOME") from error


def packaged(name: str) -> Path:
    """Something that a checkout has beside the package, and a wheel inside it."""
    package = Path(__file__).parent
    return (package if (package / name).exists() else package.parent) / name
