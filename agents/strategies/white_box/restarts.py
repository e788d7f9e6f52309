"""Successive halving over the restarts of an attack."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from patch_env.agents.search import Proposals, Search


class Restart(ABC):
    """The optimisation of one patch at one position.

    Attributes:
        margin: how near it has come to success, which lies above 0.
    """

    margin = -float("inf")

    @abstractmethod
    def run_cycle(self, query_count: int) -> Proposals:
        """Continue for `query_count` queries, or until the search is over."""


def run_successive_halving(
    search: Search, restarts: Iterable[Restart], cycle_length: int
) -> Proposals:
    """Give each restart a cycle, then the better half a cycle of twice the length, and so on.

    `restarts` may be lazy: each is created only once those before it have failed.
    """
    while not search.over:
        ranking = []
        for restart in restarts:
            yield from restart.run_cycle(min(cycle_length, search.left))
            if search.over:
                return
            ranking.append(restart)
        ranking.sort(key=lambda restart: -restart.margin)
        restarts = ranking[: max(1, len(ranking) // 2)]
        cycle_length *= 2
