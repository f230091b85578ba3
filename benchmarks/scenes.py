"""`edgesod predict` on large scenes and on a folder: time, memory, the share of inference, and what tiling finds.

    python benchmarks/scenes.py exports/pcfnet-edge-int8 --data EORSSD

The scenes are mosaics of test images. Their cells are not a whole number of tiles, so tile borders cross objects.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

import edgesod
from edgesod.data.datasets import Sample, open_dataset
from edgesod.data.images import Mask, Pixels
from edgesod.data.preprocess import resize
from edgesod.data.tiles import TILE, Tiling

CELL, REPEATS = 600, 4


def cells(samples: Sequence[Sample]) -> list[tuple[Pixels, Mask]]:
    pairs = [(rgb, mask) for rgb, mask in map(Sample.read, samples) if mask is not None]
    return [(resize(rgb, CELL, CELL), resize(mask.astype(np.float32), CELL, CELL) > 0.5) for rgb, mask in pairs]


def write_scene(path: Path, pictures: Sequence[Pixels], side: int) -> Path:
    """Three bands of 12 bits in 16, in compressed blocks."""
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    layout = {
        "tiled": True,
        "blockxsize": 240,
        "blockysize": 240,
        "compress": "zstd",
        "zstd_level": 1,
        "bigtiff": "yes",
    }
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint16", **place, **layout) as scene:
        for top in range(0, side, 2 * CELL):
            rows = [
                np.hstack([pictures[(y * 7 + x) % len(pictures)] for x in range(side // CELL + 1)])
                for y in (top // CELL, top // CELL + 1)
            ]
            strip = np.vstack(rows)[: side - top, :side] * np.uint16(16)
            scene.write(np.moveaxis(strip, 2, 0), window=Window(0, top, side, len(strip)))
    return path


def run(label: str, *arguments: object) -> None:
    """In a new process, forked from a small one so that its peak memory is its own."""
    command = [sys.executable, "-m", "edgesod", "predict", *map(str, arguments), "--json"]
    wrapper = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    began = time.perf_counter()
    *result, peak_kb = subprocess.check_output([sys.executable, "-c", wrapper, *command], text=True).splitlines()
    seconds, inference = time.perf_counter() - began, json.loads("".join(result))["inference_seconds"]
    click.echo(f"| {label} | {seconds:.1f} | {inference / seconds:.0%} | {int(peak_kb) / 1024:.0f} |")


def compare_modes(bundle: str, pairs: Sequence[tuple[Pixels, Mask]]) -> None:
    rgb, mask = (np.vstack([np.hstack(parts[row::8]) for row in range(8)]) for parts in zip(*pairs, strict=True))
    rgb, mask = rgb[: 9 * TILE, : 9 * TILE], mask[: 9 * TILE, : 9 * TILE]  # so that no overlap means none
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    small = (np.arange(count) > 0) & (areas >= 16) & (areas < 0.01 * CELL**2)
    click.echo(f"\n| {len(rgb)}² mosaic | Found, of {small.sum()} small objects | IoU | Seams |\n|---|--:|--:|--:|")
    for label, tiling in {"One pass": Tiling(0), "Tiles, no overlap": Tiling(overlap=0), "Tiles": Tiling()}.items():
        probability = edgesod.load(bundle).predict(rgb, tiling.tile, tiling.overlap)
        found = probability >= 0.5
        hits = np.bincount(labels[found].astype(int), minlength=count) >= areas / 2
        # How much more the map changes across a tile's border than one pixel beside it.
        edges = {start + shift - 1 for start in tiling.starts(len(rgb), TILE) for shift in (0, TILE)}
        borders = np.array([edge for edge in edges if 8 < (edge + 1) % CELL < CELL - 8 and edge + 2 < len(rgb)])
        steps = np.abs(np.diff(probability, axis=0)).mean(1) + np.abs(np.diff(probability, axis=1)).mean(0)
        seam = steps[borders].mean() / np.mean([steps[borders + shift] for shift in (-1, 1)])
        click.echo(
            f"| {label} | {hits[small].sum()} | {(found & mask).sum() / (found | mask).sum():.3f} | {seam:.2f} |"
        )


@click.command(help=__doc__)
@click.argument("bundle")
@click.option("--data", required=True)
@click.option("--side", "sides", multiple=True, default=(10_000, 20_000))
def main(bundle: str, data: str, sides: Sequence[int]) -> None:
    test = open_dataset(data).test
    pairs = cells(test[:: len(test) // 64][:64])
    click.echo("| Input | Seconds | Inference | Peak MB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "folder")).mkdir()
        for number, sample in enumerate(test * REPEATS):
            (folder / f"{number}{sample.image.suffix}").symlink_to(sample.image.resolve())
        run(f"A folder of {len(test) * REPEATS:,} images", bundle, folder, "--out", Path(scratch, "small"))
        for side in sides:
            scene = write_scene(Path(scratch, f"{side}.tif"), [rgb for rgb, _ in pairs], side)
            os.sync()
            run(f"{side:,}² GeoTIFF", bundle, scene, "--out", Path(scratch, "maps"))
        run(
            "The same, with all four results",
            bundle,
            scene,
            "--out",
            Path(scratch, "objects"),
            "--write",
            "map,mask,overlay,objects",
        )
    compare_modes(bundle, pairs)


if __name__ == "__main__":
    main()
