"""Where to try a square patch, and its first pixels."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy.ndimage import uniform_filter

from patch_env.boxes import create_squares
from patch_env.patches import Patches, to_bytes, to_unit

type Position = tuple[int, int]
"""The (row, column) of a patch's top left pixel."""


def compute_window_means(values: np.ndarray, side: int) -> np.ndarray:
    """Return the mean of `values` [height, width] under the patch at each position."""
    height, width = values.shape
    means = uniform_filter(values, side, origin=-(side // 2))
    return means[: height - side + 1, : width - side + 1]


def iterate_peaks(
    priorities: np.ndarray, min_distance: int, excluded: Iterable[Position] = ()
) -> Iterator[Position]:
    """Yield positions from the highest finite priority down.

    They lie at least `min_distance` pixels from each other, and from those in `excluded`.
    """
    remaining = priorities.astype(float)

    def remove_neighbours(position: Position) -> None:
        spans = (
            slice(max(0, start - min_distance + 1), start + min_distance) for start in position
        )
        remaining[*spans] = -np.inf

    for position in excluded:
        remove_neighbours(position)
    while np.isfinite(remaining.max()):
        position = divmod(int(remaining.argmax()), remaining.shape[1])
        yield position
        remove_neighbours(position)


def create_patches(position: Position, pixels: np.ndarray) -> Patches:
    """Return a candidate at `position` for each row of `pixels` [rows, 3, side, side] in [0, 1]."""
    boxes = create_squares(np.tile(position, (len(pixels), 1, 1)), pixels.shape[-1])
    return Patches(boxes, to_bytes(torch.from_numpy(pixels))[:, None])


def get_enclosing_square(
    image: torch.Tensor, side: int, patch: Patches
) -> tuple[Position, np.ndarray]:
    """Return the square of `side` around `patch`, which is painted on `image` [3, h, w].

    A patch that was optimised at a smaller area thereby keeps its margin.
    """
    corner, sides = np.split(patch.boxes[0, 0], 2)
    max_corner = np.subtract(image.shape[1:], side)
    top, left = (corner - (side - sides) // 2).clip(0, max_corner).tolist()
    return (top, left), to_unit(image[:, top : top + side, left : left + side]).numpy()
