"""Finds images with equal pixels, without decoding most JPEG files beyond their first rows."""

import hashlib
import io
import os
import struct
from collections import Counter
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from patch_env.identity.hashes import hash_image
from patch_env.inputs.images import ImageLike, open_image

FINGERPRINT_ROW_COUNT = 8

DECODED_ROW_COUNT = 16
"""More than the fingerprint's: upsampling a JPEG's chroma reads the rows below."""

_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_FRAME_SIZE_OFFSET = 5

type Fingerprint = tuple[tuple[int, int], bytes]
"""An image's (width, height), and a hash of its first rows. Equal images have equal ones."""


def _compute_fingerprint(image: Image.Image, size: tuple[int, int]) -> Fingerprint:
    first_rows = image.crop((0, 0, image.width, FINGERPRINT_ROW_COUNT))
    return size, hashlib.sha256(first_rows.tobytes()).digest()


def _read_jpeg_fingerprint(content: bytearray) -> Fingerprint | None:
    """Shorten the frame that `content` declares, and decode that. None if it must be rotated."""
    offset = len(_START_OF_IMAGE)
    marker, segment_length = struct.unpack_from(">HH", content, offset)
    while marker not in _START_OF_FRAME_MARKERS:
        offset += 2 + segment_length
        marker, segment_length = struct.unpack_from(">HH", content, offset)
    height, width = struct.unpack_from(">HH", content, offset + _FRAME_SIZE_OFFSET)
    struct.pack_into(">H", content, offset + _FRAME_SIZE_OFFSET, min(height, DECODED_ROW_COUNT))
    with Image.open(io.BytesIO(content)) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return None
        return _compute_fingerprint(open_image(image), (width, height))


def _read_fingerprint(path: str) -> Fingerprint:
    """A truncated or unusual file is decoded whole, which raises `InputError` if it is invalid."""
    with suppress(OSError, SyntaxError, ValueError, struct.error):
        content = bytearray(Path(path).expanduser().read_bytes())
        is_whole_jpeg = content.startswith(_START_OF_IMAGE) and content.endswith(_END_OF_IMAGE)
        if is_whole_jpeg and (fingerprint := _read_jpeg_fingerprint(content)):
            return fingerprint
    image = open_image(path)
    return _compute_fingerprint(image, image.size)


def _hash_pixels(image: ImageLike) -> str:
    return hash_image(open_image(image))


def identify_images(images: Iterable[ImageLike]) -> list[Hashable]:
    """Return a value for each image. Two are equal if the pixels are, in any file format."""
    path_by_row: dict[int, str] = {}
    fingerprints: dict[int | str, Fingerprint] = {}  # A file by its path, others by their row.
    pixel_hashes: dict[int | str, str] = {}
    row_count = 0
    for row, image in enumerate(images):
        row_count += 1
        if isinstance(image, str | os.PathLike):
            path_by_row[row] = os.fspath(image)
        else:
            decoded = open_image(image)
            fingerprints[row] = _compute_fingerprint(decoded, decoded.size)
            pixel_hashes[row] = hash_image(decoded)
    paths = list(dict.fromkeys(path_by_row.values()))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        fingerprints.update(
            zip(paths, pool.map(_read_fingerprint, paths, buffersize=64), strict=True)
        )
        counts = Counter(fingerprints.values())
        paths = [path for path in paths if counts[fingerprints[path]] > 1]
        pixel_hashes.update(zip(paths, pool.map(_hash_pixels, paths, buffersize=64), strict=True))
    keys = (path_by_row.get(row, row) for row in range(row_count))
    return [(fingerprints[key], pixel_hashes.get(key)) for key in keys]
