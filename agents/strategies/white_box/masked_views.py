"""One patch as the classifier gets it under PatchCleanser's masks, and two ways to improve it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from patch_env.agents.search import Search
from patch_env.agents.strategies.lavan import MomentumRule
from patch_env.agents.strategies.white_box.positions import Position, create_patches
from patch_env.agents.white_box import WhiteBoxAccess
from patch_env.episodes.requests import Steps
from patch_env.objective import Goal, Responses
from patch_env.patches import Canvas, Patches

MUTATION_BATCH_SIZE = 8
"""The candidates of one step without a gradient, of which the first is the current patch."""

MAX_MUTATION_FRACTION = 0.4
"""The side of the largest square that a mutation recolours, as a fraction of the patch's side."""


class MaskedView(NamedTuple):
    """The image under one or two masks.

    Attributes:
        canvas: the clean image, with the masks painted in.
        is_visible: bool [side, side], the pixels of the patch that no mask hides.
        goal: what the classifier must predict for it.
    """

    canvas: Canvas
    is_visible: np.ndarray
    goal: Goal


class PatchOptimiser(ABC):
    """Improves `pixels` [3, side, side] in [0, 1] on one view at a time."""

    def __init__(
        self, search: Search, access: WhiteBoxAccess, position: Position, pixels: np.ndarray
    ) -> None:
        self._search = search
        self._access = access
        self._mask_color = access.victim.mean_color.cpu().numpy()[:, None, None] / 255
        self.position = position
        self.pixels = pixels

    def create_patch(self) -> Patches:
        return create_patches(self.position, self.pixels[None])

    def start_cycle(self, query_count: int) -> None:  # noqa: B027
        """Prepare for so many further queries."""

    @abstractmethod
    def run_step(self, view: MaskedView) -> Steps[tuple[np.ndarray, Responses]]:
        """Update `pixels`. Return the scored pixels [rows, 3, side, side] and their responses."""

    def _apply_masks(self, view: MaskedView, candidates: np.ndarray) -> np.ndarray:
        return np.where(view.is_visible, candidates, self._mask_color)


class GradientOptimiser(PatchOptimiser):
    """Takes LaVAN's momentum steps, with one velocity for all views."""

    def start_cycle(self, query_count: int) -> None:
        self._rule = MomentumRule.create_for_cycle(query_count)

    def run_step(self, view: MaskedView) -> Steps[tuple[np.ndarray, Responses]]:
        candidates = self.pixels[None]
        patch = create_patches(self.position, self._apply_masks(view, candidates))
        responses, gradient = yield from self._access.compute_gradient(
            view.canvas, patch, view.goal
        )
        update = self._rule.compute_update(self.pixels, gradient * view.is_visible)
        self.pixels = (self.pixels + update).clip(0, 1)
        return candidates, responses


class ScoreOptimiser(PatchOptimiser):
    """Recolours random squares, and keeps each one that raises the view's margin."""

    def run_step(self, view: MaskedView) -> Steps[tuple[np.ndarray, Responses]]:
        # The last query is left for the defence.
        row_count = min(MUTATION_BATCH_SIZE, max(1, self._search.left - 1))
        candidates = self.pixels[None].repeat(row_count, 0)
        for candidate in candidates[1:]:
            self._paint_random_square(candidate)
        patches = create_patches(self.position, self._apply_masks(view, candidates))
        responses = yield from self._access.compute_responses(view.canvas, patches, view.goal)
        margins = responses.margin
        # The best mutation comes last, so that it wins where squares overlap.
        for row in margins.argsort():
            if margins[row] > margins[0]:
                is_changed = candidates[row] != candidates[0]
                self.pixels = np.where(is_changed, candidates[row], self.pixels)
        return candidates, responses

    def _paint_random_square(self, pixels: np.ndarray) -> None:
        """Paint a square of `pixels`, in place, with a corner of the RGB cube."""
        rng = self._search.rng
        patch_side = pixels.shape[-1]
        side = rng.integers(1, max(1, int(MAX_MUTATION_FRACTION * patch_side)), endpoint=True)
        top, left = rng.integers(patch_side - side + 1, size=2)
        pixels[:, top : top + side, left : left + side] = rng.integers(2, size=(3, 1, 1))
