"""Folders, resuming, videos and cameras."""

import json
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from helpers import cli, cli_json, contents, refusal, write_geotiff, write_scenes
from PIL import Image

import edgesod
from edgesod.runtime.predictor import Predictor


def write_video(path, frames=12, rate=50):
    """A white square that moves two pixels a frame."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), rate, (128, 64))
    for number in range(frames):
        writer.write(cv2.rectangle(np.zeros((64, 128, 3), np.uint8), (2 * number, 16, 16, 16), (255,) * 3, -1))
    writer.release()
    return path


def test_a_picture_gives_a_mask_an_overlay_and_objects_in_pixels(red_bundle, tmp_path):
    pixels = np.full((64, 64, 3), 60, np.uint8)
    pixels[8:24, 32:56], pixels[40:48, 8:16] = 240, 150
    Image.fromarray(pixels).save(tmp_path / "船 1.PNG")
    for stray in ("Thumbs.db", ".DS_Store", "._船 1.PNG"):
        (tmp_path / stray).write_bytes(b"\0\5")
    options, out = ("--write", "mask,overlay,objects", "--threshold", 0.75), tmp_path / "out"
    assert cli_json("predict", red_bundle, tmp_path, "--out", out, *options)["written"] == 1
    assert sorted(map(str, contents(out))) == ["船 1.geojson", "船 1.mask.png", "船 1.overlay.jpg"]
    assert np.array_equal(np.asarray(Image.open(out / "船 1.mask.png")), pixels[..., 0] == 240)
    overlay = np.asarray(Image.open(out / "船 1.overlay.jpg"), int)
    assert np.abs(overlay[[16, 44], [44, 12]] - [[248, 120, 220], [150] * 3]).max() < 12
    collection = json.loads((out / "船 1.geojson").read_text())
    (feature,) = collection["features"]
    assert collection["units"] == "pixels"
    assert {*map(tuple, feature["geometry"]["coordinates"][0])} == {(32, 8), (56, 8), (56, 24), (32, 24)}


def test_a_large_turned_photo_is_tiled_upright(red_bundle, tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(2300, 40, 3), dtype=np.uint8)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    edgesod.predict_files(red_bundle, tmp_path / "a.png", tmp_path / "out", tile=64)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "out/a.png")), upright[..., 0])


def test_a_killed_run_resumes_to_the_same_files(red_bundle, tmp_path):
    write_scenes(images := tmp_path / "images", None, range(6))
    write_geotiff(images / "scene.tif", np.full((40, 40, 3), 200, np.uint8))
    script = (
        "import os, pathlib; from edgesod.cli import main\n"
        "replace = pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.stem == '0003' else replace(a, b)\n"
        "main()"
    )
    arguments = ["predict", red_bundle, images, "--threads", "1", "--out"]
    assert subprocess.run([sys.executable, "-c", script, *arguments, tmp_path / "a"]).returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in contents(tmp_path / "a")) == [".partial", ".png", ".png", ".png"]
    resumed = cli_json(*arguments, tmp_path / "a")
    assert (resumed["up_to_date"], resumed["written"]) == (3, 4)
    cli_json(*arguments, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert cli_json(*arguments, tmp_path / "a")["up_to_date"] == 7


def test_another_image_or_bundle_is_not_taken_for_done(red_bundle, tiny_bundle, tmp_path):
    write_scenes(tmp_path, None, range(3))
    counts = [edgesod.predict_files(red_bundle, tmp_path, tmp_path)["written"] for _ in range(2)]
    shutil.copy(tmp_path / "0000.jpg", tmp_path / "0001.jpg")
    counts += [edgesod.predict_files(bundle, tmp_path, tmp_path)["written"] for bundle in (red_bundle, tiny_bundle)]
    assert counts == [3, 0, 1, 3]


def test_no_result_replaces_that_of_another_input(red_bundle, tmp_path):
    for number, card in enumerate("ab"):
        write_scenes(tmp_path / card, None, [number])
        (tmp_path / card / f"{number:04}.jpg").rename(tmp_path / card / "DJI.jpg")
    cli_json("predict", red_bundle, tmp_path / "a", "--out", out := tmp_path / "out")
    before = contents(out)
    assert "another input" in refusal("predict", red_bundle, tmp_path / "b", "--out", out)
    shutil.copy(tmp_path / "b/DJI.jpg", tmp_path / "b/DJI.mask.jpg")
    assert "both give" in refusal("predict", red_bundle, tmp_path / "b", "--out", tmp_path, "--write", "map,mask")
    assert contents(out) == before
    assert cli_json("predict", red_bundle, (tmp_path / "a").rename(tmp_path / "moved"), "--out", out)["up_to_date"] == 1
    scene = write_geotiff(tmp_path / "c/scene.tif", np.zeros((9, 9, 3), np.uint8))
    assert "would replace the input" in refusal("predict", red_bundle, scene.parent, "--out", scene.parent)


def test_a_video_gives_every_frame_and_resumes(red_bundle, tmp_path):
    arguments = "predict", red_bundle, write_video(tmp_path / "flight 1.AVI"), "--out", tmp_path, "--write", "objects"
    assert cli_json(*arguments, "--frames", 5)["written"] == 5
    result = cli_json(*arguments)
    assert (result["up_to_date"], result["videos"][0]["frames"], result["videos"][0]["dropped"]) == (5, 7, 0)
    for number, path in enumerate(sorted((tmp_path / "flight 1").iterdir())):
        found = json.loads(path.read_text())
        assert (path.name, found["frame"], found["seconds"]) == (f"{number:06}.geojson", number, number / 50)
        assert min(x for x, _ in found["features"][0]["geometry"]["coordinates"][0]) == pytest.approx(2 * number, abs=1)
    assert number == 11


def test_a_live_source_drops_frames_and_counts_them(red_bundle, tmp_path, monkeypatch):
    run = Predictor.one_pass
    monkeypatch.setattr(Predictor, "one_pass", lambda self, images: time.sleep(0.1) or run(self, images))
    result = edgesod.predict_files(red_bundle, write_video(tmp_path / "a.avi", 40, 100), tmp_path, 1, live=True)
    ((_, frames, dropped),) = (one.values() for one in result["videos"])
    assert frames + dropped == 40
    assert dropped > frames == len(contents(tmp_path / "a"))
    assert (tmp_path / "a/000039.png").exists()


def test_a_camera_runs_until_it_is_lost_and_a_streams_password_stays_out(red_bundle, tmp_path, monkeypatch):
    video, capture = write_video(tmp_path / "a.avi"), cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture(str(video)))
    for source, name in [("camera:0", "camera0"), ("rtsp://pilot:secret@drone.invalid/feed", "stream")]:
        result = cli("predict", red_bundle, source, "--out", tmp_path / name)
        assert (result.exit_code, f"Lost the {name} after 12 frames" in result.stderr) == (3, True)
        assert all(path.parts[0].startswith(f"{name}-") for path in contents(tmp_path / name))
        assert "secret" not in result.output
    assert "only input" in refusal("predict", red_bundle, "camera:0", video, "--out", tmp_path)


def test_damaged_videos_are_named(red_bundle, tmp_path):
    content = write_video(tmp_path / "short.avi", 40).read_bytes()
    (tmp_path / "short.avi").write_bytes(content[: len(content) // 2])
    (tmp_path / "text.mp4").write_text("not a video")
    result = cli("predict", red_bundle, tmp_path, "--out", tmp_path / "out")
    assert result.exit_code == 3
    assert all(cause in result.stderr for cause in ("short.avi is damaged or cut short", "text.mp4: it is damaged"))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (("--write", "maps"), "Known: map, mask"),
        (("--threshold", 0), "--threshold"),
        (("--bands", "0,1,2"), "counted from 1"),
        (("--bands", "1,2,5"), "no band 5"),
        (("--range", "9,1"), "--range"),
    ],
)
def test_mistaken_options_are_named(red_bundle, tmp_path, option, message):
    write_scenes(tmp_path, None, [0])
    assert message in refusal("predict", red_bundle, tmp_path, "--out", tmp_path / "out", *option)
