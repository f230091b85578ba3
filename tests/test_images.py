import cv2
import numpy as np
import pytest
from PIL import Image

from edgesod import InputError
from edgesod.data.datasets import Sample
from edgesod.data.generated import Scene
from edgesod.data.images import read_mask, read_rgb, to_map
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.evaluate.drift import measure_drift
from edgesod.runtime.predictor import Predictor
from edgesod.steps.precision import batches
from edgesod.training.pairs import Pairs
from edgesod.training.recipes import make_recipe, usual_values

RGB, MASK = Scene(1).draw()


class Recorder:
    """A backend that keeps its inputs, and finds whatever is red."""

    input_shape = (1, 3, 32, 32)

    def __init__(self):
        self.seen = []

    def __call__(self, batch):
        self.seen.append(batch.copy())
        return (batch[:, :1] - batch[:, 2:] > 2).astype(np.float32)


def test_every_path_gives_the_same_tensor_for_a_rotated_photo(tmp_path):
    upright = np.dstack([np.indices((192, 128)).sum(0) % 2 * np.uint8(255)] * 3).astype(np.uint8)
    upright[:48, :32] = (255, 0, 0)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    Image.fromarray(upright[..., 0] > upright[..., 1]).save(tmp_path / "a.png")
    sample, preprocessing = Sample(tmp_path / "a.jpg", tmp_path / "a.png"), Preprocessing(32, 32)
    predictor = Predictor(recorder := Recorder(), preprocessing)

    (calibrated,) = batches([sample], predictor, "")
    drift = measure_drift(predictor, {"same": predictor}, [sample])["same"]
    predictor.predict(read_rgb(sample.image))
    trained, soft = Pairs([sample], preprocessing, make_recipe(usual_values("gcrnet", "paper")))[0, 0, 0]

    assert len(recorder.seen) == 3
    assert all(np.array_equal(calibrated, seen) for seen in recorder.seen)
    assert np.array_equal(np.sort(trained.reshape(3, -1)), np.sort(calibrated.reshape(3, -1)))  # flipped at most
    assert np.array_equal(trained[0] - trained[2] > 2, soft[0] > 0.5)
    assert calibrated[0, :, 0, 0] == pytest.approx([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225], abs=0.05)
    assert np.ptp(calibrated[0, 0, 12:]) < 0.05  # the checkerboard is grey, not aliased
    assert drift["accuracy"]["float"]["max_f"] > 0.95


def test_shrinking_skips_no_pixel():
    for column in range(100, 116):
        line = np.zeros((8, 1000), np.uint8)
        line[:, column] = 255
        assert resize(line, 8, 100).max() > 0


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("alpha.png", np.dstack([RGB[..., ::-1], np.full(MASK.shape, 255, np.uint8)])),
        ("deep.png", RGB[..., ::-1] * np.uint16(257)),
        ("deep.TIF", RGB[..., ::-1] * np.uint16(257)),
        ("снимок 1.bmp", RGB[..., ::-1]),
    ],
)
def test_other_encodings_read_as_the_same_pixels(tmp_path, name, pixels):
    (path := tmp_path / name).write_bytes(cv2.imencode(path.suffix, pixels)[1])
    assert np.array_equal(read_rgb(path), RGB)


@pytest.mark.parametrize(
    "pixels",
    [MASK, MASK * np.uint8(1), MASK * np.uint16(65535), MASK * np.uint16(255), np.dstack([MASK * np.uint8(255)] * 3)],
)
def test_masks_read_alike_at_any_depth(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png"), MASK)


@pytest.mark.parametrize(
    ("read", "pixels", "message"),
    [
        (read_mask, np.dstack([0 * MASK, 0 * MASK, 128 * MASK]).astype(np.uint8), "darker than mid-grey"),
        (read_rgb, RGB * np.uint16(16), "white level is unknown"),
        (read_rgb, RGB.astype(np.float32), "float32"),
    ],
)
def test_ambiguous_pixels_are_refused(tmp_path, read, pixels, message):
    cv2.imwrite(str(tmp_path / "a.tif"), pixels)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.tif")


def test_a_faint_map_is_not_stretched():
    faint = np.linspace(0, 0.009, 100, dtype=np.float32).reshape(10, 10)
    assert to_map(faint).max() == 2
    assert to_map(np.array([[0, 0.5001, 1]], np.float32)).tolist() == [[0, 128, 255]]


@pytest.mark.parametrize(
    ("mode", "suffix", "slack"),
    [("L", "png", 0), ("LA", "png", 0), ("P", "png", 0), ("L", "tif", 0), ("P", "tif", 0), ("RGBA", "tif", 0),
     ("1", "tif", 0), ("CMYK", "tif", 1), ("CMYK", "JPG", 2), ("L", "jpeg", 1)],
)  # fmt: skip
def test_other_modes_read_as_pillow_shows_them(tmp_path, mode, suffix, slack):
    Image.fromarray(RGB).convert(mode).save(path := tmp_path / f"a.{suffix}")
    assert np.abs(Sample(path).read()[0] - np.asarray(Image.open(path).convert("RGB"), int)).max() <= slack


def test_a_turned_tiff_is_upright_and_a_stated_range_scales_a_picture(tmp_path):
    Image.fromarray(np.rot90(RGB[:100])).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    assert np.array_equal(Sample(tmp_path / "a.tif").read()[0], RGB[:100])
    cv2.imwrite(str(tmp_path / "b.png"), RGB[..., ::-1] * np.uint16(16))
    assert np.array_equal(read_rgb(tmp_path / "b.png", (0, 4080)), RGB)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    content = cv2.imencode(suffix, RGB)[1].tobytes()
    (path := tmp_path / f"a{suffix}").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(InputError, match="damaged"):
        Sample(path).read()


def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(InputError, match="too many pixels"):
        read_rgb(tmp_path / "huge.png")
