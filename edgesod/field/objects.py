"""A map's objects as GeoJSON. They are traced strip by strip, and pieces that meet across a border are joined."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import features, transform, warp
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError, RasterioError
from shapely.geometry import mapping, shape

from edgesod.data.images import Mask, Pixels
from edgesod.errors import InputError

#: In pixels: just enough to turn a staircase into a line.
TOLERANCE = 0.75
WGS84, EQUAL_AREA = "EPSG:4326", "EPSG:6933"
#: Of a degree: about a millimetre.
DECIMALS = 8


class _Piece(NamedTuple):
    outline: shapely.Polygon
    pixels: int
    #: The sum of its probabilities.
    mass: float


class Objects:
    """Regions whose pixels share an edge. Memory grows with their outlines, not with the image."""

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []
        self._joined: dict[int, int] = {}
        self._last_row: NDArray[Any] | None = None

    def _root(self, piece: int) -> int:
        while (parent := self._joined.get(piece)) is not None:
            self._joined[piece] = piece = self._joined.get(parent, parent)
        return piece

    def add(self, top: int, saliency: Pixels, mask: Mask) -> None:
        if not mask.any():
            self._last_row = None
            return
        count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
        first_row, last_row = (np.where(row > 0, row + len(self._pieces) - 1, -1) for row in labels[[0, -1]])
        for label, (x, y, width, height, pixels) in enumerate(stats[1:count].tolist(), 1):
            box = np.s_[y : y + height, x : x + width]
            own = labels[box] == label
            ((outline, _),) = features.shapes(own.view(np.uint8), own, 4, transform.Affine.translation(x, top + y))
            self._pieces.append(_Piece(shape(outline), pixels, int(saliency[box][own].sum()) / 255))
        if self._last_row is not None:
            touching = np.stack([self._last_row, first_row], 1)
            for above, below in np.unique(touching[touching.min(1) >= 0], axis=0).tolist():
                if (above := self._root(above)) != (below := self._root(below)):
                    self._joined[max(above, below)] = min(above, below)
        self._last_row = last_row

    def whole(self) -> list[_Piece]:
        """The largest first."""
        groups = defaultdict(list)
        for index, piece in enumerate(self._pieces):
            groups[self._root(index)].append(piece)
        joined = [zip(*group, strict=True) for group in groups.values()]
        objects = [_Piece(shapely.union_all(outlines), sum(pixels), sum(mass)) for outlines, pixels, mass in joined]
        return sorted(objects, key=lambda one: -one.pixels)


def _on_earth(outlines: NDArray[Any], place: Mapping[str, Any]) -> tuple[list[Any], list[float]] | None:
    """Outlines in pixels as longitude and latitude, and their areas in m²; None if the scene does not tell."""
    locator, crs = place.get("transform") or place.get("gcps"), place.get("crs")
    if not locator and "rpcs" in place:
        locator, crs = place["rpcs"], WGS84
    if not locator or not crs:
        return None
    if not len(outlines):
        return [], []
    try:
        placed = shapely.transform(
            outlines, lambda xy: np.column_stack(transform.xy(locator, xy[:, 1], xy[:, 0], offset="ul"))
        )
        degrees = warp.transform_geom(crs, WGS84, list(map(mapping, placed)), precision=DECIMALS)
        flat = warp.transform_geom(WGS84, EQUAL_AREA, degrees)
    except (CPLE_BaseError, CRSError, RasterioError) as error:
        raise InputError(f"Its coordinates cannot be turned into WGS 84: {error}") from error
    return list(map(shape, degrees)), [shape(one).area for one in flat]


def to_geojson(objects: Objects, place: Mapping[str, Any] | None, header: Mapping[str, object]) -> bytes:
    """An RFC 7946 feature collection, whose first members are `header`."""
    found = objects.whole()
    in_pixels = shapely.simplify(np.array([one.outline for one in found], object), TOLERANCE)
    properties: list[dict[str, float]] = [
        {"score": round(one.mass / one.pixels, 3), "area_pixels": one.pixels} for one in found
    ]
    located = _on_earth(in_pixels, place or {})
    outlines, areas = located or (in_pixels, [])
    for own, outline, area in zip(properties, in_pixels, areas, strict=False):
        own["area_m2"] = round(area * own["area_pixels"] / outline.area, 4)
    collection = {
        "type": "FeatureCollection",
        **header,
        "units": "WGS 84" if located else "pixels",
        "features": [
            {"type": "Feature", "geometry": mapping(shapely.orient_polygons(outline)), "properties": own}
            for outline, own in zip(outlines, properties, strict=True)
        ],
    }
    return json.dumps(collection, separators=(",", ":"), allow_nan=False).encode() + b"\n"
