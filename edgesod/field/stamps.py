"""Every result says what it was made from. So a run can resume, and replaces nothing but its own earlier results."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from edgesod.data.images import TIFF_SUFFIXES
from edgesod.errors import InputError
from edgesod.files import sha256

#: A file's content is known by its size and this many bytes at each end. A stamp lies within a file's first bytes.
ENDS, HEAD = 1 << 16, 512
TIFF_TAG = "TIFFTAG_SOFTWARE"


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode())[:12]


class Stamp(NamedTuple):
    """Digests of the input's path, of its content, and of that with its time, the bundle and the options."""

    path: str
    content: str
    run: str

    def __str__(self) -> str:
        return f"edgesod {'-'.join(self)}"

    @classmethod
    def of_input(cls, path: Path, settings: object) -> "Stamp":
        try:
            with path.open("rb") as file:
                status, head = os.fstat(file.fileno()), file.read(ENDS)
                file.seek(max(status.st_size - ENDS, 0))
                content = _digest(status.st_size, sha256(head + file.read(ENDS)))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        return cls(_digest(str(path.resolve())), content, _digest(content, status.st_mtime_ns, settings))

    @classmethod
    def of_stream(cls, name: str) -> "Stamp":
        return cls(*[_digest(name)] * 3)

    @classmethod
    def on(cls, result: Path) -> "Stamp | None":
        if not result.is_file():
            return None
        if result.suffix in TIFF_SUFFIXES:
            from edgesod.data.geotiff import open_tiff

            try:
                with open_tiff(result) as dataset:
                    head = dataset.tags().get(TIFF_TAG, "").encode()
            except InputError:
                return None
        else:
            with result.open("rb") as file:
                head = file.read(HEAD)
        found = re.search(rb"edgesod (\w{12})-(\w{12})-(\w{12})", head)
        return cls(*map(bytes.decode, found.groups())) if found else None

    def is_done(self, result: Path, source: object) -> bool:
        """Whether `result` is up to date. Raises if writing it would destroy anything but an outdated version."""
        if not result.exists() or (result.is_file() and not result.stat().st_size):  # as a power cut can leave it
            return False
        earlier = Stamp.on(result)
        if earlier is None or (earlier.path != self.path and earlier.content != self.content):
            what = "" if earlier is None else ", which is the result of another input"
            raise InputError(f"The result of {source} would replace {result}{what}. Choose another --out.")
        return earlier.run == self.run
