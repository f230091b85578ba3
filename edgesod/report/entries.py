"""The bundles of a report, each with its measurements from every copy and every device."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgesod.bundle import CURVES, DEVICES, Bundle, open_bundle
from edgesod.errors import InputError
from edgesod.evaluate.drift import Drift
from edgesod.files import PathLike, check_format


@dataclass(frozen=True)
class Measurement:
    target: str
    p50_ms: float
    p99_ms: float
    joules_per_image: float | None
    #: "bench", or "export" for the short timing that every export makes.
    source: str


@dataclass
class Entry:
    bundle: Bundle
    label: str = ""
    #: By the device's description.
    measurements: dict[str, Measurement] = field(default_factory=dict)
    #: By target: the drift to report, with its `origin` and any `curves`.
    drift: dict[str, Drift] = field(default_factory=dict)

    @property
    def sensitivity(self) -> dict[str, Any]:
        targets = self.bundle.manifest["targets"]
        return {target: result["sensitivity"] for target, result in targets.items() if result.get("sensitivity")}


def describe_machine(device: dict[str, Any], mode: str | None = None) -> str:
    """Everything that two timings must share to be compared."""
    parts = {
        "name": "{}",
        "chip": "chip {}",
        "gpu": "{}",
        "threads": "{} thread" + "s" * (device.get("threads") != 1),
        "backend": "{}",
    }
    words = [text.format(device[key]) for key, text in parts.items() if device.get(key)]
    return ", ".join(dict.fromkeys([*words, *([f"power mode {mode}"] if mode else [])]))


def _entry(bundle: Bundle) -> Entry:
    entry, manifest = Entry(bundle), bundle.manifest
    curves = json.loads(bundle.read(CURVES)) if CURVES in manifest["files"] else {}
    for target, result in manifest["targets"].items():
        if drift := result.get("recorded") or result.get("measured"):
            origin = "recorded" if result["recorded"] else "measured at export"
            entry.drift[target] = drift | {"origin": origin, "curves": curves.get(target)}
        if timed := result.get("latency", {}).get(manifest["precision"]):
            own = Measurement(target, timed["p50_ms"], timed["p99_ms"], None, "export")
            entry.measurements[describe_machine(manifest["device"])] = own
    return entry


def _read_bench(path: Path) -> tuple[str, str, Measurement]:
    """The identity of its bundle, its machine, and its figures."""
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored, "bench", 1, path)
        timed, power = stored["latency"]["network"], stored["power"] or {}
        p50, p99, joules = float(timed["p50_ms"]), float(timed["p99_ms"]), power.get("joules_per_image")
        if not 0 < p50 <= p99 < math.inf or stored["target"] not in ("cpu", "jetson"):
            raise ValueError("its figures are impossible")
        measurement = Measurement(stored["target"], p50, p99, joules and float(joules), "bench")
        return stored["bundle"], describe_machine(stored["device"], power.get("mode")), measurement
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a whole result of `edgesod bench` ({error}).") from error


def _label(entries: list[Entry]) -> None:
    """As short as tells them apart."""

    def short(manifest: dict[str, Any]) -> str:
        size, batch = manifest["size"], manifest["batch"]
        words = [manifest["model"], size * (size != "edge"), manifest["precision"].upper(), f"×{batch}" * (batch > 1)]
        return " ".join(filter(None, words))

    names = [short(entry.bundle.manifest) for entry in entries]
    folders = [entry.bundle.path.resolve().name for entry in entries]
    for entry, label, folder in zip(entries, names, folders, strict=True):
        place = folder if folders.count(folder) == 1 else entry.bundle.path
        entry.label = label if names.count(label) == 1 else f"{label} ({place})"


def gather(sources: Iterable[PathLike]) -> list[Entry]:
    """`sources` are bundles and bench.json files. Of two timings of one bundle on one machine, the later counts."""
    entries: dict[str, Entry] = {}
    benches: list[Path] = []
    for source in map(Path, sources):
        if source.is_file():
            benches.append(source)
            continue
        bundle = open_bundle(source)
        if bundle.identity not in entries:
            for name in bundle.manifest["files"]:
                bundle.check(name)  # a damaged bundle must not be the one to fly
            entries[bundle.identity] = _entry(bundle)
        benches += sorted((bundle.path / DEVICES).glob("*/bench.json"))
    for path in benches:
        identity, machine, measurement = _read_bench(path)
        if identity not in entries:
            raise InputError(f"{path} was measured on a bundle that is not among these. Add that bundle, or remove it.")
        entries[identity].measurements[machine] = measurement
    if not entries:
        raise InputError("Name at least one bundle.")
    _label(found := list(entries.values()))
    return found
