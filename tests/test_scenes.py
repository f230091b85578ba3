"""GeoTIFF in, GeoTIFF and GeoJSON out."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from helpers import cli, cli_json, contents, refusal, write_geotiff
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from shapely.geometry import shape

import edgesod
from edgesod.data.datasets import Sample, open_dataset
from edgesod.data.generated import Scene
from edgesod.field.objects import Objects

RGB = Scene(1).draw()[0][:300]


def predicted(bundle, scene, *options):
    """What predict says of the scene, and its map as a masked array."""
    result = cli_json("predict", bundle, scene, "--out", out := scene.parent / "out", *options)
    with rasterio.open(scene) as source, rasterio.open(out / f"{scene.stem}.tif") as written:
        assert (written.crs, written.transform, written.shape) == (source.crs, source.transform, source.shape)
        return result["scenes"][0], written.read(1, masked=True)


@pytest.mark.parametrize("tiling", [(), ("--tile", 64)])
def test_a_four_band_16_bit_scene_matches_its_8_bit_twin(red_bundle, tmp_path, tiling):
    deep = np.dstack([RGB[..., ::-1], RGB[..., :1]]) * np.uint16(22) + np.uint16(22)
    deep[:70], deep[:, -20:] = 0, 0
    scene = write_geotiff(tmp_path / "deep.TIF", deep, nodata=0)
    assert "--bands 3,2,1" in refusal("predict", red_bundle, scene, "--out", tmp_path / "out")
    facts, saliency = predicted(red_bundle, scene, "--bands", "3,2,1", *tiling)
    low, high = facts["range"]
    assert (low, facts["bands"]) == (0, [3, 2, 1])
    assert 4000 < high <= 5700
    assert np.array_equal(saliency.mask, deep[..., 0] == 0)
    assert not saliency.data[saliency.mask].any()
    twin = write_geotiff(
        tmp_path / "twin.tif", np.rint((deep[..., 2::-1] / high).clip(0, 1) * 255).astype("u1"), nodata=0
    )
    assert np.abs(predicted(red_bundle, twin, *tiling)[1].astype(int) - saliency).max() <= 1
    assert f"range 0,{high:g}" in cli("predict", red_bundle, scene, "--bands", "3,2,1", "--out", tmp_path / "b").stdout


@pytest.mark.parametrize(
    ("pixels", "profile", "options"),
    [
        (RGB, {"tiled": True, "compress": "lzw", "interleave": "band"}, ()),
        (RGB * np.uint16(257), {}, ()),
        (RGB.astype(np.int32), {}, ()),
        (RGB / np.float32(255), {}, ("--range", "0,1")),
        (RGB.astype(np.int16) - 100, {}, ("--range", "-100,155")),
        (np.dstack([RGB, np.full_like(RGB[..., 0], 255)]), {"alpha": "yes", "photometric": "rgb"}, ()),
    ],
)
def test_other_layouts_give_the_same_map(red_bundle, tmp_path, pixels, profile, options):
    scene = write_geotiff(tmp_path / "снимок #1?.tif", pixels, **profile)
    assert np.array_equal(predicted(red_bundle, scene, "--tile", 64, *options)[1], RGB[..., 0])


@pytest.mark.parametrize("tag", ["colorinterp", "descriptions"])
def test_band_order_comes_from_the_file(tmp_path, tag):
    with rasterio.open(scene := write_geotiff(tmp_path / "a.tif", RGB[..., ::-1]), "r+") as dataset:
        names = ("blue", "green", "red")
        setattr(dataset, tag, names if tag == "descriptions" else [ColorInterp[name] for name in names])
    assert np.array_equal(Sample(scene).read()[0], RGB)


def test_nan_is_nodata_and_a_few_bright_samples_do_not_darken_the_rest(red_bundle, tmp_path):
    pixels = RGB * np.float32(0.0013)
    pixels[:9], pixels[100, 100] = np.nan, 1e6
    facts, saliency = predicted(red_bundle, write_geotiff(tmp_path / "a.tif", pixels))
    assert 0.2 < facts["range"][1] < 0.35
    assert saliency.mask.sum() == 9 * RGB.shape[1]


@pytest.mark.parametrize(
    ("name", "bands", "empty"),
    [
        ("RGB.byte.tif", [1, 2, 3], (0.3, 0.35)),
        ("RGBA.uint16.tif", [3, 2, 1], (0.01, 0.9)),
        ("all-nodata.tif", [3, 2, 1], (1, 1)),
        ("cogeo.tif", [1, 2, 3], (0, 0)),
        ("float_nan.tif", [1], (0.1, 0.9)),
        ("mosaic_cog1.tif", [1, 2, 3], (0.1, 0.9)),
    ],
)
def test_real_scenes(red_bundle, public_data, tmp_path, name, bands, empty):
    (scene := tmp_path / name).symlink_to(public_data / "scenes" / name)
    facts, saliency = predicted(red_bundle, scene, "--tile", 64, "--write", "map,mask,overlay,objects")
    with rasterio.open(scene) as source:
        red, valid = source.read(bands[0]).astype(float), source.dataset_mask() > 0
    assert facts["bands"] == bands
    assert empty[0] <= 1 - valid.mean() <= empty[1]
    assert np.array_equal(~np.ma.getmaskarray(saliency), valid)
    assert np.abs(np.interp(red, facts["range"], [0, 255]) - saliency.data)[valid].max(initial=0) <= 0.51
    found = json.loads((tmp_path / "out" / f"{scene.stem}.geojson").read_text())["features"]
    assert sum(one["properties"]["area_pixels"] for one in found) == np.count_nonzero(saliency.data >= 128)


def test_a_real_drone_photo_is_tiled(red_bundle, public_data, tmp_path):
    result = cli_json("predict", red_bundle, public_data / "scenes/brighton_DJI_0018.JPG", "--out", tmp_path)
    assert (result["tiled"], result["tile"]) == (1, 512)
    assert cv2.imread(str(tmp_path / "brighton_DJI_0018.png"), cv2.IMREAD_UNCHANGED).shape == (2250, 4000)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(1, 9), st.floats(0.2, 0.8))
def test_objects_are_whole_across_strips(seed, rows, density):
    saliency = np.random.default_rng(seed).integers(256, size=(20, 15), dtype=np.uint8)
    mask, objects = saliency > 255 * (1 - density), Objects()
    for top in range(0, 20, rows):
        objects.add(top, saliency[top : top + rows], mask[top : top + rows])
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    found = objects.whole()
    assert len(found) == count - 1
    for one in found:
        inside = shapely.contains_xy(one.outline, *np.indices(mask.shape)[::-1] + 0.5)
        assert one.outline.is_valid
        assert np.array_equal(inside, labels == labels[inside][0])
        assert (one.pixels, one.mass) == (inside.sum(), pytest.approx(saliency[inside].sum() / 255))


CORNERS = [GroundControlPoint(y, x, 500_000 + x / 2, 5_000_000 - y / 2) for y in (0, 300) for x in (0, 200)]


@pytest.mark.parametrize("profile", [{}, {"transform": None, "gcps": CORNERS}])
def test_objects_are_in_wgs84_with_their_area(red_bundle, tmp_path, profile):
    pixels = np.zeros((300, 200, 3), np.uint8)
    pixels[20:280, :100], pixels[100:120, 20:40], pixels[5:9, 150:160] = 204, 0, 255
    scene = write_geotiff(tmp_path / "a.tif", pixels, **profile)
    cli_json("predict", red_bundle, scene, "--out", tmp_path / "out", "--tile", 64, "--write", "objects,mask")
    large, small = json.loads((tmp_path / "out/a.geojson").read_text())["features"]
    # On its central meridian, 15° east, UTM shrinks lengths by 0.9996.
    assert large["properties"] == {
        "score": 0.8,
        "area_pixels": 25_600,
        "area_m2": pytest.approx(6400 / 0.9996**2, 1e-4),
    }
    assert (small["properties"]["score"], small["properties"]["area_pixels"]) == (1, 40)
    outline = shape(large["geometry"])
    assert outline.bounds[::3] == pytest.approx((15, 45.153387), abs=2e-6)
    assert [ring.is_ccw for ring in (outline.exterior, *outline.interiors)] == [True, False]
    with rasterio.open(tmp_path / "out/a.mask.tif") as written:
        assert np.array_equal(written.read(1) == 255, pixels[..., 0] > 0)
        assert len(written.gcps[0]) == 4 * bool(profile)


def test_export_calibrates_on_the_tiles_of_one_16_bit_scene(tiny_weights, tmp_path):
    pixels = np.tile(cv2.resize(RGB, (512, 512))[..., ::-1] * np.uint16(20), (4, 4, 1))
    pixels[:512] = 0
    write_geotiff((data := tmp_path / "data") / "a.tif", pixels, nodata=0)
    assert len(open_dataset(data).tiled().train) == 12
    arguments = {"weights": tiny_weights, "data": data, "out": tmp_path / "out", "target": "cpu"}
    manifest = edgesod.export(**arguments, bands=[3, 2, 1], range=[0, 5100]).manifest
    measured = manifest["targets"]["cpu"]["measured"]
    assert (manifest["calibration"]["images"], measured["images"]) == (6, 6)
    assert measured["agreement"]["objects"] >= 6


def test_bad_scenes_are_named_and_leave_nothing(red_bundle, tmp_path):
    whole = write_geotiff(tmp_path / "short.tif", RGB).read_bytes()
    (tmp_path / "short.tif").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "virtual.tif").write_text('<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand/></VRTDataset>')
    rasterio.open(tmp_path / "wide.tif", "w", "GTiff", 200_001, 9, 1, dtype="uint8", sparse_ok=True).close()
    message = refusal("predict", red_bundle, tmp_path, "--out", tmp_path / "out", "--tile", 64)
    assert all(cause in message for cause in ("short.tif: it is damaged or cut", "not a TIFF", "at most 200000"))
    assert not contents(tmp_path / "out")


@pytest.mark.parametrize("limit", [100, 5000, 50_000])
@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_a_full_disk_leaves_no_file(red_bundle, tmp_path, limit, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(300, 200, 3), dtype=np.uint8)
    image = write_geotiff(tmp_path / f"a{suffix}", pixels)
    if suffix == ".png":
        cv2.imwrite(str(image), pixels)
    script = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({limit},) * 2); from edgesod.cli import main; main()"
    command = [
        sys.executable,
        "-B",
        "-c",
        script,
        "predict",
        red_bundle,
        image,
        "--out",
        tmp_path / "out",
        "--tile",
        "64",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f"Cannot write {tmp_path / 'out' / image.name}" in done.stderr) == (2, True), done.stderr
    assert not contents(tmp_path / "out")
