"""A bundle: the folder that export writes and every other command reads. docs/formats.md describes it."""

import ctypes
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError
from edgesod.files import PathLike, check_format, file_sha256, format_header, sha256, write_json, write_whole

FORMAT_VERSION = 1
MANIFEST, REPORT, RECORD, DEVICES = "manifest.json", "report.html", "calibration.safetensors", "devices"
CPU_GRAPH, PLUGIN_GRAPH, NATIVE_GRAPH = "cpu.onnx", "tensorrt.onnx", "tensorrt-native.onnx"
PLAIN_GRAPH, REFERENCE, CURVES = "cpu-plain.onnx", "reference.npz", "curves.json"
#: The names of every graph's input and output.
INPUT, OUTPUT = "image", "probability"


def describe(model: str, size: str, options: Mapping[str, str]) -> str:
    return f"{model} ({', '.join([size, *(f'{key}={value}' for key, value in options.items())])})"


def title(manifest: Mapping[str, Any]) -> str:
    size = manifest["size"] + ("" if manifest["trained"] else ", untrained")
    return f"{describe(manifest['model'], size, manifest['options'])} in {manifest['precision'].upper()}"


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return title(self.manifest)

    @property
    def verdict(self) -> str:
        """One of "within", "unconfirmed" and "untrained"."""
        return str(self.manifest["verdict"])

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.from_json(self.manifest["preprocessing"])

    @property
    def identity(self) -> str:
        """The same for any copy of the bundle, and for another export of the very same graphs."""
        graphs = sorted(
            (name, file["sha256"]) for name, file in self.manifest["files"].items() if name.endswith(".onnx")
        )
        return sha256(repr((graphs, self.preprocessing)).encode())[:16]

    def device_folder(self, device: str) -> Path:
        return self.path / DEVICES / re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")

    def require(self, name: str) -> dict[str, Any]:
        """The manifest's entry for a file."""
        if name not in self.manifest["files"]:
            raise InputError(f"{self.path} has no {name}. Export it again without --target.")
        return self.manifest["files"][name]

    def check(self, name: str) -> Path:
        """One of the bundle's files, if it matches the manifest."""
        digest, path = self.require(name)["sha256"], self.path / name
        if not path.is_file() or file_sha256(path) != digest:
            raise InputError(f"{path} is missing or does not match its checksum. Copy or export the bundle again.")
        return path

    def read(self, name: str) -> bytes:
        return self.check(name).read_bytes()


def open_bundle(folder: PathLike) -> Bundle:
    path = Path(folder) / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. `edgesod export` makes one.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Copy or export the bundle again.") from error
    check_format(manifest, "bundle", FORMAT_VERSION, path)
    needed = {"model", "size", "options", "trained", "precision", "preprocessing", "verdict", "files"}
    if missing := needed - manifest.keys():
        raise InputError(f"{path} is damaged: it lacks {min(missing)!r}. Copy or export the bundle again.")
    return Bundle(path.parent, manifest)


def check_replaceable(folder: Path) -> None:
    """Refuse a destination where writing a bundle would remove anything but an earlier bundle."""
    if not folder.exists():
        parent = next(path for path in folder.absolute().parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Cannot create {folder}: {parent} is not a writable folder.")
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose another --out.")
    if folder.samefile("."):
        raise InputError("A bundle cannot replace the working directory. Choose another --out.")
    present = {path.name for path in folder.iterdir()} - {".DS_Store", "Thumbs.db"}
    if not present:
        return
    try:
        own = {MANIFEST, DEVICES, *open_bundle(folder).manifest["files"]}
    except InputError as error:
        raise InputError(f"{folder} is not a bundle, so export will not replace it. Choose another --out.") from error
    if foreign := sorted(present - own):
        raise InputError(f"{folder} also holds {foreign[0]}, which would be lost. Move it, or choose another --out.")


def _swap(new: Path, old: Path) -> None:
    """Exchange two folders: in one step where Linux and the file system can, else by two renames."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    at_cwd, exchange = -100, 2
    if renameat2 is None or renameat2(at_cwd, os.fsencode(new), at_cwd, os.fsencode(old), exchange):
        aside = old.rename(new.with_name("previous"))
        try:
            new.rename(old)
        except BaseException:
            aside.rename(old)
            raise


def write_bundle(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> Bundle:
    """Write a bundle beside `folder`, then move it into place whole."""
    check_replaceable(folder)
    listing = {name: {"bytes": len(content), "sha256": sha256(content)} for name, content in files.items()}
    final = folder.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", f".{final.name}.", final.parent))
    try:
        staged = scratch / "bundle"
        for name, content in files.items():
            write_whole(staged / name, content)
        write_json(staged / MANIFEST, {**format_header("bundle", FORMAT_VERSION), **manifest, "files": listing})
        if final.exists():
            _swap(staged, final)
        else:
            staged.rename(final)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return open_bundle(folder)
