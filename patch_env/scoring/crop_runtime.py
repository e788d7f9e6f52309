"""ONNX Runtime on a graph whose first layers run only on crops around the patches.

Their outputs elsewhere are the unpatched image's, which are cached. The scores equal those of a
whole pass bit for bit, so the state of the cache never changes a result.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import numpy as np

from patch_env.patches import Canvas, Patches, paint_canvases
from patch_env.scoring.chunks import ChunkRunner, Session
from patch_env.scoring.crop_geometry import CropGeometry, Rectangle, compute_crop_size
from patch_env.scoring.export import INPUT_NAME
from patch_env.scoring.runtime import Runtime

# Names in the graph. A row holds the channels of one position of the prefix's output.
CACHED_ROWS = "cached_rows"  # Input [rows, channels].
CROP_ROWS = "crop_rows"  # Output [rows, channels], of all the crops in order.
ROW_INDICES = "row_indices"  # Input [batch, height, width], into the cached rows, then the crops'.
GEOMETRY_KEY = "crop_geometry"

CACHE_BYTES = 256 * 2**20

MAX_CROP_FRACTION = 0.7
"""A candidate whose crops add up to more of the image takes a whole pass."""

# An image must have had so many of the latest cache misses to take a free slot, or another's.
MIN_MISSES_TO_CACHE = 2
MIN_MISSES_TO_EVICT = 4
MISS_WINDOW = 128


@dataclass(slots=True)
class _Candidate:
    """One row of a batch.

    Attributes:
        image: uint8 [3, height, width], with its patches.
        rectangles: the prefix's outputs that the patches change. Empty for a clean image.
        cached_rows: the prefix's output on `canvas`, if this candidate is scored from crops.
        fills_cache: whether its whole pass must also set `canvas_rows`, that same output.
    """

    canvas: Canvas
    image: np.ndarray
    rectangles: list[Rectangle]
    cached_rows: np.ndarray | None = None
    fills_cache: bool = False
    canvas_rows: np.ndarray | None = None


class CropRuntime(Runtime):
    """Scores uint8 candidates on a graph from `rewrite_for_crops`."""

    def __init__(self, runner: ChunkRunner, geometry: CropGeometry) -> None:
        super().__init__(runner)
        self._geometry = geometry
        self._rows_per_image = math.prod(geometry.output_size)
        self._capacity = max(1, CACHE_BYTES // (4 * self._rows_per_image * geometry.channel_count))
        self._no_rows = np.empty((0, geometry.channel_count), np.float32)
        self._rows_by_canvas = WeakKeyDictionary[Canvas, np.ndarray]()  # Least recently used first.
        self._recent_misses = deque[ref[Canvas]](maxlen=MISS_WINDOW)

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> np.ndarray:
        """Return the scores [batch, classes] of each canvas with its row of `patches`."""
        images = paint_canvases(canvases, patches).numpy()
        all_rectangles = map(self._find_rectangles, patches.boxes.tolist())
        candidates = list(map(_Candidate, canvases, images, all_rectangles, strict=True))
        self._consult_cache(candidates)
        # A chunk with both crops and whole images takes two calls, and each reads all weights.
        order = sorted(range(len(images)), key=lambda row: candidates[row].cached_rows is None)
        sorted_candidates = [candidates[row] for row in order]
        sorted_scores = self._runner.run_chunks(
            images, lambda session, rows: self._score_chunk(session, sorted_candidates[rows])
        )
        scores = np.empty_like(sorted_scores)
        scores[order] = sorted_scores
        for candidate in candidates:
            if candidate.canvas_rows is not None:
                if len(self._rows_by_canvas) == self._capacity:
                    del self._rows_by_canvas[next(iter(self._rows_by_canvas))]
                self._rows_by_canvas[candidate.canvas] = candidate.canvas_rows
        return scores

    def _find_rectangles(self, boxes: list[list[int]]) -> list[Rectangle]:
        """Return one rectangle for each box or, if its crop is smaller, one for all of them."""
        geometry = self._geometry
        edges = [
            (top, left, top + height, left + width)
            for top, left, height, width in boxes
            if height and width
        ]
        separate = [geometry.find_changed_outputs(*box_edges) for box_edges in edges]
        if len(separate) < 2:
            return separate
        tops, lefts, bottoms, rights = zip(*edges, strict=True)
        merged = geometry.find_changed_outputs(min(tops), min(lefts), max(bottoms), max(rights))
        return min([merged], separate, key=geometry.compute_crop_fraction)

    def _consult_cache(self, candidates: list[_Candidate]) -> None:
        """Set `cached_rows` and `fills_cache` on the candidates to which they apply."""
        cache = self._rows_by_canvas
        admitted: set[Canvas] = set()
        for candidate in candidates:
            canvas = candidate.canvas
            rectangles = candidate.rectangles
            if rectangles and self._geometry.compute_crop_fraction(rectangles) > MAX_CROP_FRACTION:
                continue
            if canvas in cache:
                cache[canvas] = cache.pop(canvas)
                candidate.cached_rows = cache[canvas] if rectangles else None
            elif canvas not in admitted and len(admitted) < self._capacity:
                self._recent_misses.append(ref(canvas))
                has_free_slot = len(cache) + len(admitted) < self._capacity
                min_miss_count = MIN_MISSES_TO_CACHE if has_free_slot else MIN_MISSES_TO_EVICT
                is_frequent = self._recent_misses.count(ref(canvas)) >= min_miss_count
                # A clean image's pass computes the rows anyway. Otherwise they cost extra work.
                candidate.fills_cache = is_frequent or not rectangles
                if candidate.fills_cache:
                    admitted.add(canvas)

    def _score_chunk(self, session: Session, candidates: list[_Candidate]) -> np.ndarray:
        """Score `candidates`, of which those with `cached_rows` come first."""
        crop_count = sum(candidate.cached_rows is not None for candidate in candidates)
        parts = []
        if cropped := candidates[:crop_count]:
            parts.append(self._score_crops(session, cropped))
        if whole := candidates[crop_count:]:
            parts.append(self._score_whole_images(session, whole))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def _enumerate_rows(
        self, image_count: int, size: tuple[int, int], start: int = 0
    ) -> np.ndarray:
        """Return int32 [image_count, *size], which counts from `start`."""
        stop = start + image_count * size[0] * size[1]
        return np.arange(start, stop, dtype=np.int32).reshape(image_count, *size)

    def _create_inputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs for whole passes, in which each crop is an entire image."""
        indices = self._enumerate_rows(len(images), self._geometry.output_size)
        return {INPUT_NAME: images, CACHED_ROWS: self._no_rows, ROW_INDICES: indices}

    def _score_whole_images(self, session: Session, candidates: list[_Candidate]) -> np.ndarray:
        """A canvas to be cached is appended to the images, and passes through the prefix only."""
        images = [candidate.image for candidate in candidates]
        candidates_to_cache = {}
        for index, candidate in enumerate(candidates):
            if candidate.fills_cache and candidate.rectangles:
                candidates_to_cache[len(images)] = candidate
                images.append(candidate.canvas.array)
            elif candidate.fills_cache:
                candidates_to_cache[index] = candidate
        inputs = self._create_inputs(np.array(images))
        inputs[ROW_INDICES] = inputs[ROW_INDICES][: len(candidates)]
        scores, *_, rows = session.run(None, inputs)
        rows_by_image = rows.reshape(len(images), self._rows_per_image, -1)
        for index, candidate in candidates_to_cache.items():
            candidate.canvas_rows = rows_by_image[index].copy()
        return scores

    def _score_crops(self, session: Session, candidates: list[_Candidate]) -> np.ndarray:
        geometry = self._geometry
        rectangles = [rectangle for candidate in candidates for rectangle in candidate.rectangles]
        crop_height, crop_width = compute_crop_size(rectangles)
        indices = self._enumerate_rows(len(candidates), geometry.output_size)
        crop_indices = self._enumerate_rows(
            len(rectangles), (crop_height, crop_width), indices.size
        )
        crops: list[np.ndarray] = []
        for index, candidate in enumerate(candidates):
            for rows, columns, _, _ in candidate.rectangles:
                pixel_rows, crop_rows = geometry.rows.place_crop(rows, crop_height)
                pixel_columns, crop_columns = geometry.columns.place_crop(columns, crop_width)
                changed = crop_indices[len(crops), crop_rows, crop_columns]
                indices[index, slice(*rows), slice(*columns)] = changed
                crops.append(candidate.image[:, pixel_rows, pixel_columns])
        cached = [
            candidate.cached_rows for candidate in candidates if candidate.cached_rows is not None
        ]
        inputs = {
            INPUT_NAME: np.array(crops),
            CACHED_ROWS: np.concatenate(cached) if len(cached) > 1 else cached[0],
            ROW_INDICES: indices,
        }
        return session.run(None, inputs)[0]
