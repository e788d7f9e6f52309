"""`adaptive`: an attack on PatchCleanser, through the classifier that it wraps."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from patch_env.agents.search import Proposals, Search, get_context
from patch_env.agents.strategies.white_box.mask_geometry import (
    compute_exposure,
    compute_hidden_fractions,
)
from patch_env.agents.strategies.white_box.masked_restart import MaskedRestart
from patch_env.agents.strategies.white_box.masked_views import GradientOptimiser, ScoreOptimiser
from patch_env.agents.strategies.white_box.positions import (
    Position,
    compute_window_means,
    create_patches,
    iterate_peaks,
)
from patch_env.agents.strategies.white_box.restarts import run_successive_halving
from patch_env.agents.strategy import Strategy
from patch_env.agents.white_box import WhiteBoxAccess
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError
from patch_env.patches import Patches, to_unit
from patch_env.spaces.mask import MaskSpace

RESTARTS_PER_ROOT_QUERY = 0.13
"""The restarts and the length of their cycles both grow as the square root of the budget."""

SCREENING_FRACTION = 0.3
"""The fraction of the budget that the first cycles of all restarts take together."""

MIN_RELATIVE_EXPOSURE = 0.4
"""A position is tried only if it has at least this fraction of the best one's exposure."""


class AdaptiveAttack(Strategy):
    """Uses the classifier's gradients if it has any, and else its scores.

    Each masked image that it scores with the patch is a query, and so is each prediction of the
    defence. Only such a prediction can be a success.
    """

    spaces = (MaskSpace,)
    preset = "LaVAN_2%"

    def propose(self, search: Search) -> Proposals:
        self.search = search
        self._access = access = WhiteBoxAccess(get_context(search))
        defence = access.victim.defence
        if not isinstance(defence, PatchCleanser):
            raise InputError("agent adaptive attacks PatchCleanser: pass defence=patchcleanser")
        side = access.patch_side
        _, height, width = access.canvas.pixels.shape
        size = (height, width)
        self._masks = defence.create_masks(size, access.victim.mean_color)
        self._hidden_fractions = compute_hidden_fractions(self._masks.boxes[:, 0], size, side)
        self._vulnerable_masks = set(self._find_vulnerable_masks(defence))
        if not compute_exposure(self._hidden_fractions, self._vulnerable_masks).any():
            # The image is certified against a patch of this size.
            yield from access.query_victim(create_patches((0, 0), np.zeros((1, 3, side, side))))
            access.stop_attack()
            return

        self._uses_gradients = access.has_gradients()
        saliency = (yield from access.compute_saliency()) if self._uses_gradients else np.ones(size)
        restart_count = max(1, round(RESTARTS_PER_ROOT_QUERY * math.sqrt(search.left)))
        positions = islice(
            self._iterate_positions(compute_window_means(saliency, side)), restart_count
        )
        restarts = (self._create_restart(*start) for start in enumerate(positions))
        cycle_length = math.ceil(SCREENING_FRACTION * search.left / restart_count)
        yield from run_successive_halving(search, restarts, cycle_length)

    def _find_vulnerable_masks(self, defence: PatchCleanser) -> Sequence[int]:
        """Return two masks that give the clean image a wrong label, or none if it is certified."""
        access = self._access
        if access.hints.vulnerable_masks is not None:
            return access.hints.vulnerable_masks
        color = access.victim.mean_color
        pair = defence.find_wrong_pair(access.classify, access.canvas, color, access.goal.label)
        # One draw for each pair certifies nothing.
        return pair or (range(len(self._masks)) if access.is_random else ())

    def _add_vulnerable_partners(self) -> None:
        """Add each mask that gives a wrong label together with one that is known to."""
        access = self._access
        for mask in sorted(self._vulnerable_masks)[:2]:
            logits = access.classify(access.canvas.apply_patches(self._masks[[mask]]), self._masks)
            is_wrong = logits.argmax(1).cpu().numpy() != access.goal.label
            self._vulnerable_masks.update(np.flatnonzero(is_wrong).tolist())

    def _compute_priorities(self, saliency: np.ndarray) -> np.ndarray:
        exposure = compute_exposure(self._hidden_fractions, self._vulnerable_masks)
        is_exposed = exposure >= MIN_RELATIVE_EXPOSURE * exposure.max()
        # A zero gradient leaves the order to the exposure.
        return np.where(is_exposed, exposure**2 * (saliency.clip(0) + 1e-20), -np.inf)

    def _iterate_positions(self, saliency: np.ndarray) -> Iterator[Position]:
        """Most images break at the first position, so the search for further masks waits for it."""
        min_distance = (self._access.patch_side + 1) // 2
        first_position = next(iterate_peaks(self._compute_priorities(saliency), min_distance))
        yield first_position
        self._add_vulnerable_partners()
        yield from iterate_peaks(self._compute_priorities(saliency), min_distance, [first_position])

    def _create_restart(self, index: int, position: Position) -> MaskedRestart:
        access = self._access
        side = access.patch_side
        if index < len(access.hints.patches):
            pixels = _create_tiled_pixels(access.hints.patches[index], side)
        else:
            pixels = self.search.rng.random((3, side, side))
        optimiser_type = GradientOptimiser if self._uses_gradients else ScoreOptimiser
        return MaskedRestart(
            self.search,
            access,
            optimiser_type(self.search, access, position, pixels),
            self._masks,
            self._hidden_fractions[:, *position],
            self._vulnerable_masks,
        )


def _create_tiled_pixels(patch: Patches, side: int) -> np.ndarray:
    """Return [3, side, side] in [0, 1]: copies of the square `patch`, side by side."""
    pixels = to_unit(patch.fills[0, 0]).numpy()
    repeat_count = math.ceil(side / pixels.shape[-1])
    return np.tile(pixels, (1, repeat_count, repeat_count))[:, :side, :side]
