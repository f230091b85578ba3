"""The files that one image gives: its map, mask, overlay and objects."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from edgesod.data.images import Mask, Pixels, to_map
from edgesod.data.sources import Source
from edgesod.errors import InputError, require_known
from edgesod.field.stamps import Stamp
from edgesod.files import write_whole
from edgesod.runtime.tiling import Strip

#: Each kind's suffix for a picture, and for a scene.
SUFFIXES = {
    "map": (".png", ".tif"),
    "mask": (".mask.png", ".mask.tif"),
    "overlay": (".overlay.jpg", ".overlay.tif"),
    "objects": (".geojson", ".geojson"),
}
#: Magenta is rare on the ground.
TINT, TINT_SHARE = np.array([255, 0, 200]), 0.5
JPEG_QUALITY, JPEG_MAX_SIDE = 80, 65_500
_PNG_HEADER = 33


@dataclass(frozen=True)
class Products:
    kinds: tuple[str, ...] = ("map",)
    #: The probability from which a pixel is part of an object.
    threshold: float = 0.5

    def __post_init__(self) -> None:
        for kind in self.kinds or [""]:
            require_known("result", kind, SUFFIXES)
        if not 0 < self.threshold <= 1:
            raise InputError(f"--threshold must be above 0 and at most 1, not {self.threshold}.")

    def paths(self, folder: Path, stem: str, scene: bool) -> dict[str, Path]:
        return {kind: folder / f"{stem}{SUFFIXES[kind][scene]}" for kind in self.kinds}


def _overlay(rgb: Pixels, mask: Mask) -> Pixels:
    tinted = rgb.copy()
    tinted[mask] = np.rint(rgb[mask] * (1 - TINT_SHARE) + TINT * TINT_SHARE)
    return tinted


def _encode(kind: str, pixels: Pixels, stamp: bytes) -> bytes:
    """With the stamp as a JPEG comment behind the first segment, or as a PNG text chunk behind the header."""
    if kind == "overlay":
        if max(pixels.shape) > JPEG_MAX_SIDE:
            raise InputError(f"An overlay is a JPEG, which has at most {JPEG_MAX_SIDE} pixels a side.")
        bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        content = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
        at, insert = 4 + int.from_bytes(content[4:6], "big"), b"\xff\xfe" + (len(stamp) + 2).to_bytes(2, "big") + stamp
    else:
        content = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_BILEVEL, 1] * (kind == "mask"))[1].tobytes()
        text = b"tEXtSoftware\0" + stamp
        at, insert = _PNG_HEADER, (len(text) - 4).to_bytes(4, "big") + text + zlib.crc32(text).to_bytes(4, "big")
    return content[:at] + insert + content[at:]


@contextmanager
def _picture_file(path: Path, kind: str, stamp: str) -> Iterator[Callable[[Pixels, Mask | None], None]]:
    parts: list[Pixels] = []
    yield lambda rows, valid: parts.append(rows)
    write_whole(path, _encode(kind, np.concatenate(parts), stamp.encode()), durable=False)


def write_results(
    strips: Iterable[Strip],
    source: Source,
    paths: Mapping[str, Path],
    products: Products,
    stamp: Stamp,
    notes: Mapping[str, object],
) -> None:
    """Each file appears whole or not at all. `notes` go into the GeoJSON."""
    objects = None
    if "objects" in paths:
        from edgesod.field.objects import Objects, to_geojson

        objects = Objects()
    strips = chain([next(supply := iter(strips))], supply)  # an unreadable image fails before any file is begun
    with ExitStack() as files:
        writers = {}
        for kind in sorted(paths.keys() - {"objects"}):
            if source.place is None:
                writers[kind] = files.enter_context(_picture_file(paths[kind], kind, str(stamp)))
            else:
                from edgesod.field.scene_files import scene_file

                tags = {f"EDGESOD_{key.upper()}": ",".join(map(str, value)) for key, value in source.facts.items()}
                writers[kind] = files.enter_context(
                    scene_file(paths[kind], source, kind == "overlay", str(stamp), tags)
                )
        for strip in strips:
            saliency = to_map(strip.probability)
            if "map" in writers:
                writers["map"](saliency, strip.valid)
            if paths.keys() == {"map"}:
                continue
            mask = saliency >= int(np.ceil(255 * products.threshold))
            if "mask" in writers:
                writers["mask"](mask * np.uint8(255), strip.valid)
            if "overlay" in writers:
                writers["overlay"](_overlay(strip.rgb, mask), strip.valid)
            if objects:
                objects.add(strip.top, saliency, mask)
        if objects:
            write_whole(paths["objects"], to_geojson(objects, source.place, {"software": str(stamp), **notes}), False)
