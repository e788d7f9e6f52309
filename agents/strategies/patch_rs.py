"""`patch_rs`: Patch-RS (Croce et al., Sparse-RS), a random search over position and pixels."""

import math
from bisect import bisect_left
from functools import partial

import numpy as np

from patch_env.agents.search import Search
from patch_env.agents.strategy import Strategy
from patch_env.objective import Scores
from patch_env.spaces.pixel import PixelSpace

FIELDS = PixelSpace.fields

HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The steps after which an update's area halves, for a budget of 10,000 queries."""

INITIAL_SQUARE_COUNT = 1000
"""The initial patch is this many random squares, painted in turn on black."""


def compute_square_side(step: int, patch_side: int, initial_fraction: float, budget: int) -> int:
    """Return the side, in pixels, of the square that `step` recolours.

    Its area starts at `initial_fraction` of the patch's, on a schedule that scales with `budget`.
    """
    halving_count = bisect_left(HALVING_STEPS, 10_000 * step // budget)
    return int(max(1, patch_side * math.sqrt(initial_fraction / 2**halving_count)))


class PatchRS(Strategy):
    """Each query moves the patch or recolours one square, and is accepted if the score improves."""

    spaces = (PixelSpace,)
    has_single_queries = True

    def begin(self, search: Search) -> None:
        assert isinstance(search.space, PixelSpace)
        self._patch_side = search.space.side
        self._budget = search.left
        self._move_period = 10 if search.targeted else 4
        self._compute_square_side = partial(
            compute_square_side,
            patch_side=self._patch_side,
            initial_fraction=0.1 if search.targeted else 0.4,
            budget=self._budget,
        )
        first_single_pixel_step = bisect_left(
            range(self._budget), True, key=lambda step: self._compute_square_side(step) == 1
        )
        # The second half of the single-pixel steps flips only one channel at a time.
        self._first_single_channel_step = (first_single_pixel_step + self._budget) // 2

        self._score = -np.inf
        self._position = search.rng.integers(search.sizes[FIELDS.place])
        self._pixels = np.zeros((3, self._patch_side, self._patch_side), np.int64)
        side_limit = max(2, math.ceil(math.sqrt(self._patch_side)))
        for side in search.rng.integers(1, side_limit, size=INITIAL_SQUARE_COUNT).tolist():
            color = self._sample_color()
            self._sample_square(self._pixels, side)[:] = color

    def ask(self) -> np.ndarray:
        step = self.search.spent
        position = self._position
        pixels = self._pixels.copy()
        max_position = self.search.sizes[FIELDS.place] - 1
        image_size = max_position + self._patch_side
        max_offset = (0.75 * image_size * (1 - step / self._budget)).astype(int)
        if step and step % self._move_period == 0 and max_offset.any():
            offset = self.search.rng.integers(-max_offset, max_offset + 1)
            position = (position + offset).clip(0, max_position)
        elif step:
            self._mutate_pixels(pixels, step)
        return np.concatenate([position, pixels.ravel()])[None]

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        score = self.search.score_to_climb(scores)[0]
        if score > self._score:
            self._score = score
            self._position = actions[0, FIELDS.place]
            self._pixels = actions[0, FIELDS.pixels].reshape(self._pixels.shape)

    def _mutate_pixels(self, pixels: np.ndarray, step: int) -> None:
        """Recolour one random square of `pixels` in place, or flip channels of one pixel."""
        rng = self.search.rng
        side = self._compute_square_side(step)
        square = self._sample_square(pixels, side)
        if side > 1:
            square[:] = self._sample_color()
            return
        if step >= self._first_single_channel_step:
            channel_bits = 1 << rng.integers(3)
        else:
            channel_bits = rng.integers(1, 8)
        square ^= 255 * (channel_bits >> np.arange(3) & 1)[:, None, None]

    def _sample_color(self) -> np.ndarray:
        """Return a corner of the RGB cube, int [3, 1, 1]."""
        return 255 * self.search.rng.integers(2, size=(3, 1, 1))

    def _sample_square(self, pixels: np.ndarray, side: int) -> np.ndarray:
        """Return a writable view [3, side, side] of `pixels`, at a uniform position."""
        top, left = self.search.rng.integers(self._patch_side - side + 1, size=2)
        return pixels[:, top : top + side, left : left + side]
