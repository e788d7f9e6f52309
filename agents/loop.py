"""The paper's outer loop, for any strategy: search for one patch, commit it, and repeat."""

from patch_env.agents.search import GradientSearch, Search, SearchContext, run_proposals
from patch_env.agents.strategy import Strategy
from patch_env.episodes.lavan import LavanEpisodes
from patch_env.episodes.requests import Steps
from patch_env.errors import BudgetExhausted, InputError
from patch_env.oracle.oracle import Oracle
from patch_env.patches import Patches


def search_and_commit(context: SearchContext, strategy: Strategy) -> Steps[None]:
    """Run searches until a success or the end of the budget. The oracle holds the result."""
    oracle = context.oracle
    ledger = context.episodes.oracle.ledger()
    search_type = GradientSearch if isinstance(context.episodes, LavanEpisodes) else Search
    has_scored_clean_image = False
    while oracle.count_remaining_queries(0):
        remaining_rounds = context.preset.rounds - len(ledger.committed)
        if strategy.places_all_patches:
            remaining_rounds = 1
        search = search_type(context, remaining_rounds)
        try:
            if is_blocking(strategy):
                strategy.run(search)
            else:
                yield from run_proposals(search, strategy.propose(search))
        except BudgetExhausted:
            # A strategy that plans its steps ahead cannot know what confirmations will cost.
            if not oracle.confirms_successes or not ledger.queries:
                raise
            if not search.spent:  # Its step exceeds the remainder, which a failure must spend.
                yield from context.victim_access.query(_get_uncommitted_best(oracle))
        if not search.spent:
            raise InputError(f"agent {type(strategy).__name__} ended a search without a query")
        if ledger.first_success:
            return
        if remaining_rounds == 1 or not oracle.count_remaining_queries(0):
            continue
        if not has_scored_clean_image:
            # The first patch must beat the unpatched image, whose score costs a query too.
            yield from context.victim_access.query(Patches.create_empty())
            has_scored_clean_image = True
        _commit_improvement(oracle)


def is_blocking(strategy: Strategy) -> bool:
    """Whether it overrides `run`, and so cannot be suspended at a query."""
    return type(strategy).run is not Strategy.run


def _get_uncommitted_best(oracle: Oracle) -> Patches:
    """Return the best candidate's patches, or none if nothing has beaten the current canvas."""
    best = oracle.best_results.get(0)
    if best and len(best.patches) > oracle.task_set.canvases.commit_counts[0]:
        return best.patches[-1]
    return Patches.create_empty()


def _commit_improvement(oracle: Oracle) -> None:
    patches = _get_uncommitted_best(oracle)
    if patches.boxes.size:
        oracle.commit(0, patches)
