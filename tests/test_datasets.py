import shutil

import cv2
import numpy as np
import pytest
from helpers import write_scenes

from edgesod import InputError
from edgesod.data.datasets import open_dataset


def stems(samples):
    return [sample.image.stem for sample in samples]


@pytest.mark.parametrize(
    ("images", "masks", "splits"),
    [
        ("{}-images", "{}-labels", ("train", "test")),
        ("Image-{}", "GT-{}", ("train", "test")),
        ("{}set/images", "{}set/gt", ("train", "test")),
        ("{}/image", "{}/GT", ("train",)),
        ("images/{}", "MASKS/{}", ("train", "test")),
        ("images", "labels", ("train",)),
        ("images", "masks", ("train",)),
    ],
)
def test_layouts_are_recognised(tmp_path, images, masks, splits):
    for split, numbers in zip(splits, (range(10), range(10, 13)), strict=False):
        write_scenes(tmp_path / images.format(split), tmp_path / masks.format(split), numbers, side=32)
    write_scenes(tmp_path / "challenge/BSO/images", tmp_path / "challenge/BSO/gt", [50], side=32)
    (tmp_path / images.format("train") / "._0001.jpg").write_bytes(b"resource fork")
    (tmp_path / images.format("train") / "Thumbs.db").write_bytes(b"")
    found = open_dataset(tmp_path)
    assert (len(found.train), len(found.validation), len(found.test)) == (9, 1, 3 * (len(splits) - 1))
    assert all(sample.mask.stem == sample.image.stem for sample in found.train + found.test)


def test_a_plain_folder_has_no_masks(tmp_path):
    write_scenes(tmp_path, None, range(3), side=32)
    assert [sample.mask for sample in open_dataset(tmp_path).split()] == [None] * 3


def test_validation_is_fixed_by_name(dataset, tmp_path):
    moved = shutil.copytree(dataset, tmp_path / "moved")
    for path in (moved / "train-images").iterdir():
        path.rename(path.with_suffix(".JPG"))
    first, second = open_dataset(dataset), open_dataset(moved)
    assert stems(first.validation) == stems(second.validation)
    assert len(first.validation) == 4
    assert not set(stems(first.validation)) & set(stems(first.train))


def test_eorssd_loses_the_training_image_that_is_also_a_test_image(public_data):
    found = open_dataset(public_data / "EORSSD")
    assert (len(found.train), len(found.validation), len(found.test)) == (1259, 140, 600)
    assert "0003" not in stems(found.train + found.validation)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda image, mask: mask.unlink(), r"no mask for 0001\.jpg"),
        (
            lambda image, mask: cv2.imwrite(str(mask), np.zeros((5, 7), np.uint8)),
            r"0001\.jpg is 32x16.*0001\.png is 7x5",
        ),
        (lambda image, mask: image.write_bytes(b"not an image"), r"Cannot read .*0001\.jpg"),
        (lambda image, mask: image.write_bytes(image.read_bytes()[:-40]), r"Cannot read .*0001\.jpg"),
        (lambda image, mask: mask.write_bytes(b""), r"Cannot read .*0001\.png"),
        (lambda image, mask: shutil.copy(mask, image.with_suffix(".png")), "same stem"),
        (lambda image, mask: shutil.copytree(mask.parent, mask.parent.with_name("gt")), "Both"),
    ],
)
def test_a_bad_pair_is_named(tmp_path, spoil, message):
    write_scenes(tmp_path / "images", tmp_path / "masks", range(3), side=32)
    spoil(tmp_path / "images/0001.jpg", tmp_path / "masks/0001.png")
    with pytest.raises(InputError, match=message):
        [sample.read() for sample in open_dataset(tmp_path).split()]
