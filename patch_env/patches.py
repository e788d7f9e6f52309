"""Patches as boxes and fills, and the images that they are painted on."""

import math
import weakref
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from patch_env.boxes import compute_spans
from patch_env.device_pool import gather_canvases
from patch_env.device_pool import to_device as to_device

CPU = torch.device("cpu")

LUMA = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in a gray level (ITU-R BT.601)."""

# On a CPU, one slice assignment for each box is faster than masks and index arrays, unless the
# images are so small and many that the Python loop dominates.
MAX_VECTORIZED_PIXELS = 32**2
MIN_VECTORIZED_BATCH = 64


@dataclass(frozen=True)
class Patches:
    """The patches of a batch of candidates. Later patches are painted over earlier ones.

    Attributes:
        boxes: int [batch, boxes, 4], as (top, left, height, width), within the image. An empty
            box paints nothing.
        fills: uint8 [batch, boxes, 3, height, width]: of the boxes' size; 1 x 1 for one colour;
            or of the image's size, to show the part that lies under the box.
        actions: int [batch, patches, numbers], the actions that they were decoded from, if any.
    """

    boxes: np.ndarray
    fills: Tensor
    actions: np.ndarray | None = None

    @staticmethod
    def create_empty() -> Patches:
        """Return one candidate with no patches, which scores the canvas unchanged."""
        return Patches(np.zeros((1, 0, 4), np.int64), torch.zeros(1, 0, 3, 1, 1, dtype=torch.uint8))

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: list[int] | np.ndarray | slice) -> Patches:
        """Return a view for a slice, and a copy for indices."""
        actions = None if self.actions is None else self.actions[rows]
        if isinstance(rows, slice):
            fills = self.fills[rows]
        elif self.fills.is_cpu and not self.fills.requires_grad:  # NumPy has far less overhead.
            fills = torch.from_numpy(self.fills.numpy()[rows])
        else:
            fills = self.fills[to_device(rows, self.fills.device)]
        return Patches(self.boxes[rows], fills, actions)

    def extract_candidate(self, row: int) -> Patches:
        """Return a copy of one row, without the empty patches that pad it."""
        candidate = self[[row]]
        if candidate.actions is None:
            return candidate
        patch_count = candidate.actions.shape[1]
        is_placed = candidate.boxes.reshape(patch_count, -1).any(1)
        box_indices = np.flatnonzero(is_placed.repeat(candidate.boxes.shape[1] // patch_count))
        return Patches(
            candidate.boxes[:, box_indices],
            candidate.fills[:, to_device(box_indices, self.fills.device)],
            candidate.actions[:, is_placed],
        )


@dataclass(frozen=True, eq=False)
class Canvas:
    """An image with its committed patches painted in. Scorers cache their work by its identity.

    Attributes:
        pixels: uint8 [3, height, width], on the CPU.
        boxes: int [boxes, 4], those of the committed patches.
    """

    pixels: Tensor
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.int64))

    @cached_property
    def array(self) -> np.ndarray:
        """`pixels` as a contiguous NumPy array."""
        return self.pixels.contiguous().numpy()

    def get_pixels_on(self, device: torch.device) -> Tensor:
        """Return the pixels on `device`. They are uploaded to each device once."""
        return self.pixels if device == CPU else gather_canvases([self], device)[0]

    def create_generator(self, *seeds: int) -> np.random.Generator:
        """Return a generator seeded by `seeds` and the pixels, so not by a task list's order."""
        return np.random.default_rng([*seeds, zlib.crc32(self.array.data)])

    def apply_patches(self, patches: Patches) -> Canvas:
        """Return a new canvas with the patches of one candidate painted in."""
        pixels = paint_canvases([self], patches)[0]
        return Canvas(pixels, np.concatenate([self.boxes, patches.boxes[0]]))


def to_unit(pixels: Tensor) -> Tensor:
    """Convert 8-bit pixels to float32 in [0, 1]. Floats are returned unchanged."""
    return pixels if pixels.is_floating_point() else pixels.to(torch.float32).div_(255)


def to_bytes(image: Tensor) -> Tensor:
    """Round floats in [0, 1] to 8-bit pixels."""
    return image.mul(255).round_().clamp_(0, 255).to(torch.uint8)


def paint(images: Tensor, patches: Patches) -> Tensor:
    """Eq. 2: return `images` [batch, 3, height, width], in the fills' dtype, with their patches.

    `images` may be overwritten.
    """
    batch_size, _, height, width = images.shape
    is_many_small = batch_size >= MIN_VECTORIZED_BATCH and height * width <= MAX_VECTORIZED_PIXELS
    if is_many_small or not images.is_cpu:
        return _paint_vectorized(images, patches.boxes, to_device(patches.fills, images.device))
    if patches.fills.requires_grad:
        _paint_slices(images, patches.boxes, patches.fills.cpu())
    else:  # A NumPy slice costs a tenth of a torch one.
        _paint_slices(images.numpy(), patches.boxes, patches.fills.cpu().numpy())
    return images


def _paint_slices[Array: (Tensor, np.ndarray)](
    images: Array, boxes: np.ndarray, fills: Array
) -> None:
    """Paint in place, with one slice assignment for each box."""
    is_image_sized = fills.shape[2:] == images.shape[1:]
    for row, row_boxes in enumerate(boxes.tolist()):
        for slot, (top, left, height, width) in enumerate(row_boxes):
            if height and width:
                rows = slice(top, top + height)
                columns = slice(left, left + width)
                fill = fills[row, slot, :, rows, columns] if is_image_sized else fills[row, slot]
                images[row, :, rows, columns] = fill


def _paint_vectorized(images: Tensor, boxes: np.ndarray, fills: Tensor) -> Tensor:
    """Paint with a number of torch calls that does not depend on the batch size."""
    is_box_sized = fills.shape[3:] not in ((1, 1), images.shape[2:])
    paint_slot = _scatter_fills if is_box_sized else _blend_fills
    for slot in range(boxes.shape[1]):
        images = paint_slot(images, boxes[:, slot], fills[:, slot])
    return images


def _scatter_fills(images: Tensor, boxes: np.ndarray, fills: Tensor) -> Tensor:
    """Copy each fill [3, height, width] into its box [4], through indices into the flat batch."""
    images = images.contiguous()
    image_stride, *strides = images.stride()
    rows = boxes[:, 2].nonzero()[0]
    if len(rows) < len(boxes):
        boxes = boxes[rows]
        fills = fills.index_select(0, to_device(rows, fills.device))
    starts = rows * image_stride + boxes[:, 0] * strides[1] + boxes[:, 1]
    offsets = np.dot(strides, np.indices(fills.shape[1:]).reshape(3, -1))
    indices = to_device(starts[:, None], images.device) + to_device(offsets, images.device)
    images.view(-1).scatter_(0, indices.view(-1), fills.reshape(-1))
    return images


def _blend_fills(images: Tensor, boxes: np.ndarray, fills: Tensor) -> Tensor:
    """Show each fill, which broadcasts to its image, within its box [4]."""
    height, width = images.shape[2:]
    in_rows = compute_spans(boxes, 0, np.arange(height))
    in_columns = compute_spans(boxes, 1, np.arange(width))
    if images.is_cpu:  # Broadcasting over short rows would defeat SIMD.
        mask = torch.from_numpy(in_rows.repeat(width, 1) & np.tile(in_columns, height))
    else:
        mask = to_device(in_rows[..., None], images.device)
        mask = mask & to_device(in_columns[:, None], images.device)
    mask = mask.view(-1, 1, height, width)
    if images.is_floating_point():
        return torch.where(mask, fills, images)
    # This is exact modulo 256, and several times faster than `where` on a CPU.
    return images.add_((fills - images).mul_(mask.view(torch.uint8)))


def paint_canvases(
    canvases: Sequence[Canvas], patches: Patches, device: torch.device = CPU
) -> Tensor:
    """Return each canvas with its row of `patches`: [batch, 3, height, width], the fills' dtype."""
    if device != CPU:
        images = gather_canvases(canvases, device)
    elif canvases.count(canvases[0]) == len(canvases):
        # NumPy copies here, since torch would wake its threads to compete with ONNX Runtime's.
        images = torch.from_numpy(canvases[0].array[None].repeat(len(canvases), 0))
    else:
        pixel_bytes = bytearray().join(map(attrgetter("array"), canvases))  # Faster than `stack`.
        images = torch.frombuffer(pixel_bytes, dtype=torch.uint8)
        images = images.view(-1, *canvases[0].array.shape)
    return paint(to_unit(images) if patches.fills.is_floating_point() else images, patches)


_WHITE = np.float32(255)
_MIN_POOLED_SIZE = 2**15
_free_buffers: deque[np.ndarray] = deque(maxlen=2)


def _allocate_floats(shape: tuple[int, ...]) -> np.ndarray:
    """Return uninitialised float32 memory. Large buffers are reused, as page faults are slow."""
    size = math.prod(shape)
    if size < _MIN_POOLED_SIZE:
        return np.empty(shape, np.float32)
    buffer = None
    with suppress(IndexError):
        buffer = _free_buffers.pop()
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.float32)
    view = buffer[:size].reshape(shape)
    weakref.finalize(view, _free_buffers.append, buffer)
    return view


def paint_canvases_as_floats(
    canvases: Sequence[Canvas], patches: Patches, device: torch.device
) -> Tensor:
    """Return the painted canvases as float32 in [0, 1], which is what a victim takes."""
    if device != CPU or patches.fills.is_floating_point():
        return to_unit(paint_canvases(canvases, patches, device))
    floats = _allocate_floats((len(canvases), *canvases[0].array.shape))
    images = torch.from_numpy(floats)
    if floats[0, 0].size <= MAX_VECTORIZED_PIXELS:
        np.divide(paint_canvases(canvases, patches).numpy(), _WHITE, out=floats)
        return images
    # Converting costs more than copying, so each run of one canvas is converted once.
    start = 0
    for canvas, run in groupby(canvases):
        stop = start + len(list(run))
        np.divide(canvas.array, _WHITE, out=floats[start])
        images[start + 1 : stop] = images[start]
        start = stop
    return paint(images, Patches(patches.boxes, to_unit(patches.fills)))
