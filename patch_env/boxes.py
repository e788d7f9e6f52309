"""The geometry of boxes: int arrays whose last axis is (top, left, height, width)."""

import numpy as np


def create_squares(corners: np.ndarray, side: int) -> np.ndarray:
    """Return the square boxes [..., 4] with the top-left `corners` [..., 2]."""
    boxes = np.empty((*corners.shape[:-1], 4), corners.dtype)
    boxes[..., :2] = corners
    boxes[..., 2:] = side
    return boxes


def create_rectangles(corners: np.ndarray, opposite_corners: np.ndarray) -> np.ndarray:
    """Return the boxes [..., 4] that span two opposite corners [..., 2], both included."""
    corners = corners.copy()  # Operations on contiguous arrays are several times faster.
    opposite_corners = opposite_corners.copy()
    top_left = np.minimum(corners, opposite_corners)
    return np.concatenate([top_left, np.abs(corners - opposite_corners) + 1], axis=-1)


def compute_bounding_box(boxes: np.ndarray) -> list[int]:
    """Return the smallest box that contains the non-empty `boxes` [count, 4]."""
    corners, sizes = np.split(boxes[boxes[:, 2:].all(1)], 2, axis=1)
    top_left = corners.min(0)
    return [*top_left.tolist(), *((corners + sizes).max(0) - top_left).tolist()]


def compute_spans(boxes: np.ndarray, axis: int, coordinates: np.ndarray) -> np.ndarray:
    """Return bool [..., coordinates]: whether each box spans each coordinate along `axis`."""
    start = boxes[..., axis, None]
    return (start <= coordinates) & (coordinates < start + boxes[..., axis + 2, None])


def compute_coverage(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return bool [batch, height, width]: the pixels that `boxes` [batch, boxes, 4] cover."""
    in_rows = compute_spans(boxes, 0, np.arange(height))
    in_columns = compute_spans(boxes, 1, np.arange(width))
    return np.logical_or.reduce(in_rows[..., None] & in_columns[..., None, :], axis=1)


def compute_union_area(boxes: np.ndarray) -> np.ndarray:
    """Return int [batch]: the pixels that `boxes` [batch, boxes, 4] cover, overlaps once."""
    box_count = boxes.shape[1]
    if box_count == 1:
        return boxes[:, 0, 2] * boxes[:, 0, 3]
    if box_count == 2:
        columns = boxes.T.copy()  # [4, boxes, batch], so that each operation is contiguous.
        starts = columns[:2]
        ends = starts + columns[2:]
        overlap = np.minimum(ends[:, 0], ends[:, 1]) - np.maximum(starts[:, 0], starts[:, 1])
        overlap = np.maximum(overlap, 0)
        areas = columns[2] * columns[3]
        return areas[0] + areas[1] - overlap[0] * overlap[1]

    # The boxes' edges divide the image into cells, each either fully covered or uncovered.
    spans = []
    cell_lengths = []
    for axis in (0, 1):
        start = boxes[..., axis]
        edges = np.sort(np.concatenate([start, start + boxes[..., axis + 2]], axis=1))
        if edges.shape[1] > edges.max(initial=0):  # There are fewer pixels than edges.
            edges = np.tile(np.arange(edges.max() + 1), (len(boxes), 1))
        spans.append(compute_spans(boxes, axis, edges[:, None, :-1]))
        cell_lengths.append(np.diff(edges))
    is_covered = spans[0].transpose(0, 2, 1) @ spans[1]
    return np.einsum("brc,br,bc->b", is_covered, *cell_lengths)
