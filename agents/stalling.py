"""The rule that ends an attack whose margin has stalled far from success."""

import math
from bisect import bisect_right

from patch_env.objective import Scores
from patch_env.oracle.oracle import Oracle

NEAR_FRACTION = 0.2
"""An attack is near success once at most this fraction of its first margin remains."""

GAIN_ALLOWANCE = 1.5
"""A later doubling of the queries is assumed to gain up to this multiple of the last one's gain."""


class StallDetector:
    """Observes the queries of task 0, and reduces the oracle's budget to them at a stall.

    A margin grows about linearly in the logarithm of the queries, so the gain of the last doubling
    is extrapolated to the end of the budget. The rule does not depend on the scale of the logits.

    Args:
        min_queries: no attack ends before it has spent so many.
    """

    def __init__(self, oracle: Oracle, min_queries: int) -> None:
        self._oracle = oracle
        self._min_queries = min_queries
        self._query_counts: list[int] = []
        self._best_margins: list[float] = []

    def __call__(self, scores: Scores) -> None:
        oracle = self._oracle
        margin = scores.margin.max().item()
        if not math.isfinite(margin):
            return
        self._query_counts.append(oracle.total_queries)
        self._best_margins.append(max([margin, *self._best_margins[-1:]]))
        # A random victim's margin is noise.
        if not oracle.confirms_successes and self._is_stalled():
            oracle.budget = oracle.total_queries

    def _is_stalled(self) -> bool:
        query_count = self._query_counts[-1]
        if query_count < self._min_queries or self._oracle.budget is None:
            return False
        margin = self._best_margins[-1]
        first_margin = self._best_margins[0]
        # Scores that have never improved may be rounded, and then hide the distance to success.
        if margin == first_margin or margin >= min(0, NEAR_FRACTION * first_margin):
            return False
        halfway_index = max(0, bisect_right(self._query_counts, query_count // 2) - 1)
        gain = margin - self._best_margins[halfway_index]
        doubling_count = math.log2(self._oracle.budget / query_count)
        return margin + GAIN_ALLOWANCE * gain * doubling_count < 0
