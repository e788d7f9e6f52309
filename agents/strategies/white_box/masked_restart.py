"""The adaptive attack on PatchCleanser, at one position.

The defence returns the majority of the one-mask labels, unless the second round of a minority mask
is unanimous. So a patch must win that majority, and leave no mask unanimous for the true label.
"""

import math
from collections import deque
from collections.abc import Collection
from functools import reduce

import numpy as np
from scipy.special import log_expit

from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategies.white_box.masked_views import (
    MaskedView,
    PatchOptimiser,
)
from patch_env.agents.strategies.white_box.positions import (
    create_patches,
)
from patch_env.agents.strategies.white_box.restarts import Restart
from patch_env.agents.white_box import WhiteBoxAccess
from patch_env.boxes import compute_coverage
from patch_env.episodes.requests import Steps
from patch_env.objective import UNTARGETED, Responses
from patch_env.patches import Canvas, Patches

MIN_CRITICAL_FRACTION = 0.4
"""A mask that hides this much of the patch may stay unanimous, so it is attacked on its own."""

VOTE_WINDOW = 5
"""The majority counts as won if the median margin of this many random masks is positive."""

SATISFIED_WEIGHT = 0.2
"""How often a condition that holds is sampled, relative to one that does not."""

MIN_CHECK_INTERVAL = 12
"""Steps after a failed prediction of the defence, which costs as much as that many or more."""


class MaskedRestart(Restart):
    """Optimises one patch until every condition holds, and then asks the defence.

    One condition is the majority. Each other is a critical mask, which needs a wrong label under
    any one second mask, its partner. It starts as its own partner.
    """

    def __init__(
        self,
        search: Search,
        access: WhiteBoxAccess,
        optimiser: PatchOptimiser,
        masks: Patches,
        hidden_fractions: np.ndarray,
        vulnerable_masks: Collection[int],
    ) -> None:
        self._search = search
        self._access = access
        self._optimiser = optimiser
        self._masks = masks
        is_critical = hidden_fractions >= MIN_CRITICAL_FRACTION
        # The votes of critical masks are not needed, unless nothing else is left.
        self._voting_masks = np.flatnonzero(~is_critical | is_critical.all())
        is_critical[list(vulnerable_masks)] = False
        self._partners = {mask: mask for mask in np.flatnonzero(is_critical).tolist()}
        self._critical_margins = dict.fromkeys(self._partners, -math.inf)
        self._vote_margins = deque[float](maxlen=VOTE_WINDOW)
        self._steps_until_check = VOTE_WINDOW
        self._check_interval = MIN_CHECK_INTERVAL
        self._has_run = False

    def run_cycle(self, query_count: int) -> Proposals:
        search = self._search
        optimiser = self._optimiser
        if self._has_run:
            yield from self._choose_partners()
        self._has_run = True
        optimiser.start_cycle(query_count)
        end_count = search.spent + query_count
        while search.spent < end_count and not search.over:
            yield from self._run_step()
            self._steps_until_check -= 1
            is_due = self._steps_until_check <= 0 or search.spent >= end_count
            # The last query goes to the defence, so that a success is not left unverified.
            if not search.over and ((is_due and self.margin > 0) or search.left == 1):
                yield from self._query_defence()

    def _create_view(self, *mask_indices: int, needs_target: bool) -> MaskedView:
        access = self._access
        masks = [self._masks[[index]] for index in dict.fromkeys(mask_indices)]
        canvas = reduce(Canvas.apply_patches, masks, access.canvas)
        boxes = canvas.boxes - (*self._optimiser.position, 0, 0)
        (is_hidden,) = compute_coverage(boxes[None], *self._optimiser.pixels.shape[1:])
        goal = access.goal if needs_target else access.goal._replace(target=UNTARGETED)
        return MaskedView(canvas, ~is_hidden, goal)

    def _get_margins(self) -> np.ndarray:
        """Return the latest margin of each condition, the majority first; -inf if it has none."""
        vote_margin = np.median(self._vote_margins) if self._vote_margins else -math.inf
        return np.array([vote_margin, *self._critical_margins.values()])

    def _sample_critical_mask(self) -> int | None:
        """Return the condition for the next step: a critical mask, or None for the majority."""
        conditions = [None, *self._critical_margins]
        margins = self._get_margins()
        if np.isinf(margins).any():
            return conditions[margins.argmin()]
        weights = np.where(margins > 0, SATISFIED_WEIGHT, 1)
        weights[0] *= max(1, len(self._critical_margins) / 2)
        return conditions[self._search.rng.choice(len(weights), p=weights / weights.sum())]

    def _run_step(self) -> Steps[None]:
        mask = self._sample_critical_mask()
        if mask is None:
            voting_mask = int(self._search.rng.choice(self._voting_masks))
            view = self._create_view(voting_mask, needs_target=True)
        else:
            view = self._create_view(mask, self._partners[mask], needs_target=False)
        candidates, responses = yield from self._optimiser.run_step(view)
        if mask is None:
            self._vote_margins.append(responses.margin.max())
        else:
            self._critical_margins[mask] = responses.margin.max()
        margins = self._get_margins()
        self.margin = margins.min()
        # The oracle ranks candidates by the weakest known condition. Only the defence can succeed.
        log_score = log_expit(margins[np.isfinite(margins)].min())
        values = (np.full(len(candidates), value) for value in (log_score, self.margin, False))
        patches = create_patches(self._optimiser.position, candidates)
        self._access.record_queries(patches, Responses(*values))

    def _query_defence(self) -> Steps[None]:
        yield from self._access.query_victim(self._optimiser.create_patch())
        self._steps_until_check = self._check_interval
        self._check_interval *= 2

    def _choose_partners(self) -> Steps[None]:
        """Give each critical mask that still has the true label its most damaging second mask."""
        access = self._access
        patched_canvas = access.canvas.apply_patches(self._optimiser.create_patch())
        goal = access.goal._replace(target=UNTARGETED)
        for mask, margin in self._critical_margins.items():
            if margin <= 0 and self._partners[mask] == mask:
                canvas = patched_canvas.apply_patches(self._masks[[mask]])
                responses = yield from access.compute_responses(
                    canvas, self._masks[self._voting_masks], goal
                )
                self._partners[mask] = int(self._voting_masks[responses.margin.argmax()])
                self._critical_margins[mask] = responses.margin.max()
