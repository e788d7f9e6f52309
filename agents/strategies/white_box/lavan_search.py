"""`lavan_search`: LaVAN with restarts, at the positions that the gradient and the hints suggest."""

import math
from itertools import cycle, islice

import numpy as np

from patch_env.agents.search import Proposals, Search, get_context
from patch_env.agents.strategies.lavan import MomentumRule
from patch_env.agents.strategies.white_box.positions import (
    Position,
    compute_window_means,
    create_patches,
    get_enclosing_square,
    iterate_peaks,
)
from patch_env.agents.strategies.white_box.restarts import Restart, run_successive_halving
from patch_env.agents.strategy import Strategy
from patch_env.agents.white_box import WhiteBoxAccess
from patch_env.errors import InputError
from patch_env.spaces.mask import MaskSpace

SCREENING_FRACTION = 0.25
"""The fraction of the budget that the first cycles of all restarts take together."""

RESTARTS_PER_ROOT_QUERY = 0.3
"""The restarts and the length of their cycles both grow as the square root of the budget."""


class _LavanRestart(Restart):
    def __init__(
        self, search: Search, access: WhiteBoxAccess, position: Position, pixels: np.ndarray
    ) -> None:
        self._search = search
        self._access = access
        self._position = position
        self._pixels = pixels

    def run_cycle(self, query_count: int) -> Proposals:
        access = self._access
        rule = MomentumRule.create_for_cycle(query_count)
        for _ in range(query_count):
            patch = create_patches(self._position, self._pixels[None])
            responses, gradient = yield from access.compute_gradient(
                access.canvas, patch, access.goal
            )
            access.record_queries(patch, responses)
            self.margin = max(self.margin, responses.margin.item())
            if self._search.over:
                return
            self._pixels = (self._pixels + rule.compute_update(self._pixels, gradient)).clip(0, 1)


class LavanSearch(Strategy):
    """Unlike `lavan`, it ends at its first success."""

    spaces = (MaskSpace,)
    preset = "LaVAN_2%"

    def propose(self, search: Search) -> Proposals:
        access = WhiteBoxAccess(get_context(search))
        side = access.patch_side
        if defence := access.victim.defence:
            raise InputError(
                f"{defence.name} returns only labels, so LaVAN has no gradient to follow. "
                "Pass agent=adaptive"
            )
        restart_count = max(1, round(RESTARTS_PER_ROOT_QUERY * math.sqrt(search.left)))
        starts = [
            get_enclosing_square(access.canvas.apply_patches(patch).pixels, side, patch)
            for patch in access.hints.patches[: (restart_count + 1) // 3]
        ]
        saliency = yield from access.compute_saliency()
        peaks = cycle(iterate_peaks(compute_window_means(saliency, side), side))
        for position in islice(peaks, restart_count - len(starts)):
            starts.append((position, search.rng.random((3, side, side))))
        restarts = [_LavanRestart(search, access, *start) for start in starts]
        cycle_length = math.ceil(SCREENING_FRACTION * search.left / restart_count)
        yield from run_successive_halving(search, restarts, cycle_length)
