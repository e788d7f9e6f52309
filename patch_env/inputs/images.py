"""Reads any form of image as 8-bit RGB, and resizes and crops it for a victim."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from numbers import Real
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor

from patch_env.errors import InputError, require_choice, require_count
from patch_env.inputs.files import PathLike, open_atomic

ImageLike = PathLike | Image.Image | Tensor | ArrayLike

MAX_PIXEL_COUNT = 80_000_000
MAX_INPUT_SIDE = 4096

RANGE_TOLERANCE = 1e-3
"""Floats may exceed [0, 1] by this much, as they do after a rounding error."""

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jfif", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_CHANNEL_COUNTS = (1, 3, 4)
_INTERPOLATIONS = tuple(method.name.lower() for method in Image.Resampling)


def get_sample_image_path(name: str = "chelsea.png") -> Path:
    """Return the path of a freely licensed image that scikit-image ships. The default is a cat."""
    return Path(str(files("skimage") / "data" / name))


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files in and below `directory`, sorted, except hidden ones."""
    image_paths = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith((".", "__MACOSX"))
        ]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        image_paths += [path for path in paths if path.suffix.lower() in _SUFFIXES]
    return sorted(image_paths)


def to_pil(pixels: Tensor) -> Image.Image:
    """Convert uint8 [3, height, width] to an RGB image."""
    # Pillow interleaves the channels several times faster than NumPy.
    return Image.merge("RGB", [Image.fromarray(plane) for plane in pixels.cpu().numpy()])


def to_pixels(image: Image.Image) -> Tensor:
    """Convert an RGB image to uint8 [3, height, width]."""
    return torch.from_numpy(np.stack([np.asarray(plane) for plane in image.split()]))


def save_png(image: Image.Image, path: Path) -> None:
    with open_atomic(path) as file:
        image.save(file, "PNG")


def open_image(source: ImageLike) -> Image.Image:
    """Return a path, PIL image, array or tensor as an RGB image, rotated as its EXIF data says."""
    if isinstance(source, Image.Image):
        return _convert_pil_image(source)
    if isinstance(source, Tensor):
        tensor = source.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor  # NumPy lacks bfloat16.
        return _convert_array(tensor.numpy(), prefer_channels_first=True)
    if not isinstance(source, str | os.PathLike):
        return _convert_array(np.asarray(source))
    try:
        with Image.open(Path(source).expanduser()) as image:
            return _convert_pil_image(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"image {source} cannot be read: {reason}") from error


def _validate_pixel_count(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXEL_COUNT:
        raise InputError(f"image must have 1 to {MAX_PIXEL_COUNT:,} pixels; got {width} x {height}")


def _convert_pil_image(image: Image.Image) -> Image.Image:
    _validate_pixel_count(*image.size)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these at 255.
        return _convert_array(np.asarray(image).astype(np.uint16))
    if image.mode in ("I", "F"):
        return _convert_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _convert_array(array: np.ndarray, prefer_channels_first: bool = False) -> Image.Image:
    """`prefer_channels_first` decides the layout where both end axes may hold the channels."""
    description = f"{array.dtype} of shape {array.shape}"
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    may_be_channels_first = array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS
    if may_be_channels_first and (prefer_channels_first or array.shape[2] not in _CHANNEL_COUNTS):
        array = array.transpose(1, 2, 0)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.dtype.kind not in "uif":
        raise InputError(
            "image must be a path, a PIL image, or an array or tensor of shape "
            f"(height, width, 3) or (3, height, width); got {description}"
        )
    height, width, channel_count = array.shape
    _validate_pixel_count(width, height)
    array = _to_uint8(array)
    return _convert_pil_image(Image.fromarray(array[..., 0] if channel_count == 1 else array))


def _to_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return np.rint(array / 257).astype(np.uint8)
    minimum = array.min()
    maximum = array.max()
    if array.dtype.kind == "f" and minimum >= -RANGE_TOLERANCE and maximum <= 1 + RANGE_TOLERANCE:
        return np.rint(array.astype(np.float32) * 255).astype(np.uint8)
    if minimum >= 0 and maximum <= 255 and np.array_equal(array, np.rint(array)):
        return array.astype(np.uint8)
    if not np.isfinite(array).all():
        raise InputError("image holds NaN or infinite values; expected RGB in [0, 1]")
    raise InputError(
        "image must hold floats in [0, 1] or integers in 0..255; "
        f"got values from {minimum:.3g} to {maximum:.3g}{format_range_hint(maximum)}"
    )


def format_range_hint(maximum: float) -> str:
    """Return the likely cause of values outside [0, 1], to append to an error message, or ""."""
    return ". It looks already normalised: the victim does that itself" if maximum < 10 else ""


def to_size(size: int | Sequence[int]) -> tuple[int, int]:
    """Return the (height, width) that the argument `size` specifies."""
    if np.shape(size) not in ((), (1,), (2,)):
        raise InputError(f"size must be a side or (height, width); got {size!r}")
    sides = np.broadcast_to(size, 2).tolist()
    height, width = (require_count("size", side, MAX_INPUT_SIDE) for side in sides)
    return height, width


@dataclass(frozen=True)
class ResizeConfig:
    """A victim's resize and centre crop. The field names are keys in stored JSON.

    Attributes:
        size: the (height, width) of the victim's input.
        crop: the fraction of the resized image's side that the crop keeps.
        mode: timm's `crop_mode`. The resize fits the short side ("center"), both sides ("squash")
            or the long side ("border").
        border: the colour of the padding around an image that is smaller than `size`.
    """

    size: tuple[int, int]
    crop: float = 0.875
    interpolation: str = "bilinear"
    mode: str = "center"
    border: tuple[int, ...] = (0, 0, 0)

    def __call__(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        if image.size == (width, height):
            return image
        resized_size = self._compute_resized_size(image)
        _validate_pixel_count(*resized_size)
        resized = image.resize(resized_size, Image.Resampling[self.interpolation.upper()])
        left = _compute_crop_offset(resized.width - width)
        top = _compute_crop_offset(resized.height - height)
        cropped = Image.new("RGB", (width, height), self.border)
        cropped.paste(resized, (-left, -top))
        return cropped

    def _compute_resized_size(self, image: Image.Image) -> tuple[int, int]:
        """Return the (width, height) before the crop, rounded as torchvision's Resize rounds."""
        height, width = (int(side / self.crop + 1e-6) for side in self.size)
        if self.mode == "squash":
            return width, height
        if self.mode == "border":
            ratio = max(image.width / width, image.height / height)
            return max(1, round(image.width / ratio)), max(1, round(image.height / ratio))
        if image.width * height > image.height * width:
            return image.width * height // image.height, height
        return width, image.height * width // image.width


def _compute_crop_offset(excess: int) -> int:
    """Halve `excess` pixels as torchvision's CenterCrop does. A negative offset pads."""
    return round(excess / 2) if excess > 0 else -(-excess // 2)


def override_resize_config(
    framing: ResizeConfig | None,
    size: int | Sequence[int] | None,
    crop: float | None,
    resize: str | None,
    interpolation: str | None,
) -> ResizeConfig | None:
    """Return a model's own `framing`, overridden by each other argument that is not None."""
    require_choice("resize", resize, (None, "center", "squash", "border"))
    require_choice("interpolation", interpolation, (None, *_INTERPOLATIONS))
    if crop is not None and not (isinstance(crop, Real) and 0.1 <= crop <= 1):
        raise InputError(
            f"crop must be a fraction of the side from 0.1 to 1, as 224 / 256; got {crop!r}"
        )
    if size is not None:
        framing = replace(framing, size=to_size(size)) if framing else ResizeConfig(to_size(size))
    if framing is None:
        if crop or resize or interpolation:
            raise InputError("crop, resize and interpolation require the victim's size")
        return None
    # Squashing and padding are meant to keep the whole image, unless `crop` is passed.
    default_crop = 1 if resize in ("squash", "border") else framing.crop
    return replace(
        framing,
        crop=crop or default_crop,
        mode=resize or framing.mode,
        interpolation=interpolation or framing.interpolation,
    )
