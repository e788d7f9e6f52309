"""Images in every form, and a victim's resize and crop."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from tiny import RedRegionClassifier

from patch_env import Victim
from patch_env.inputs.images import open_image

PIXELS = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(2, 0, 1)
GRAY = PIXELS[..., 0]


@pytest.mark.parametrize(
    "image",
    [
        PIXELS / 255,
        PIXELS.astype(float),
        PIXELS.tolist(),
        torch.from_numpy(PIXELS),
        CHANNELS_FIRST,
        CHANNELS_FIRST.numpy(),
        CHANNELS_FIRST[None] / 255,
        (CHANNELS_FIRST / 255).half(),
    ],
)
def test_array_or_tensor_in_any_layout_and_scale_gives_the_same_pixels(image):
    assert np.array_equal(open_image(image), PIXELS)


def test_file_in_any_mode_gives_the_same_pixels(tmp_path):
    image = Image.fromarray(PIXELS)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    image.save(tmp_path / "é.JPEG", "PNG")
    image.save(tmp_path / "a.webp", lossless=True)
    indexed = Image.fromarray(np.arange(GRAY.size, dtype=np.uint8).reshape(GRAY.shape))
    indexed.putpalette(PIXELS.tobytes())
    indexed.save(tmp_path / "palette.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "exif.png", exif=exif)
    for path in tmp_path.iterdir():
        assert np.array_equal(open_image(path), PIXELS), path


@pytest.mark.parametrize("levels", [GRAY, GRAY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grayscale_file_gives_three_equal_channels(tmp_path, levels):
    Image.fromarray(levels).save(tmp_path / "gray.png")
    assert np.array_equal(open_image(tmp_path / "gray.png"), np.dstack([GRAY] * 3))


def test_resize_and_crop_follow_the_arguments():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype="uint8"))

    def prepare(**arguments):
        return Victim(RedRegionClassifier(), size=30, **arguments).prepare(image).permute(1, 2, 0)

    squashed = image.resize((30, 30), Image.Resampling.BICUBIC)
    assert np.array_equal(prepare(resize="squash", interpolation="bicubic"), squashed)
    assert np.array_equal(prepare(crop=0.5), image.crop((30, 15, 60, 45)))
    short_side = image.resize((45, 30), Image.Resampling.NEAREST).crop((8, 0, 38, 30))
    assert np.array_equal(prepare(crop=1, interpolation="nearest"), short_side)
