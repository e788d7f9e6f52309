"""Equal images are found in any format, though most JPEG files are not decoded whole."""

import numpy as np
import pytest
from PIL import Image

from patch_env import InputError
from patch_env.identity import duplicates
from patch_env.inputs.images import open_image


def create_pixels(seed=0, height=70):
    return np.random.default_rng(seed).integers(256, size=(height, 50, 3), dtype=np.uint8)


def create_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize("height", [5, 70])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"exif": create_rotation()}]
)
def test_a_jpeg_equals_its_pixels_in_other_formats(tmp_path, options, height):
    Image.fromarray(create_pixels(height=height)).save(tmp_path / "a.jpg", **options)
    decoded = open_image(tmp_path / "a.jpg")
    decoded.save(tmp_path / "a.png")
    edited = np.array(decoded)
    edited[-1, -1] ^= 1
    *equal, other = duplicates.identify_images(
        [tmp_path / "a.jpg", tmp_path / "a.png", decoded, edited]
    )
    assert len(set(equal)) == 1
    assert other not in equal


def test_distinct_jpeg_files_are_not_decoded_whole(tmp_path, monkeypatch):
    paths = [tmp_path / f"{seed}.jpg" for seed in range(3)]
    for seed, path in enumerate(paths):
        Image.fromarray(create_pixels(seed)).save(path)
    heights = []

    def open_and_measure(source):
        image = open_image(source)
        heights.append(image.height)
        return image

    monkeypatch.setattr(duplicates, "open_image", open_and_measure)
    assert len(set(duplicates.identify_images(paths))) == 3
    assert heights == [duplicates.DECODED_ROW_COUNT] * 3


def test_a_truncated_jpeg_is_reported(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(create_pixels()).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="cannot be read"):
        duplicates.identify_images([path])
