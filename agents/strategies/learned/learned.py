"""`learned`, the default texture strategy: Bayesian optimisation with a prior trained on attacks.

`prior` and `process` define the prior, `surrogate` conditions it on an attack's queries, `layouts`
generates candidates, and `phases` holds the acquisition functions that choose among them.
"""

from patch_env.agents.presets import Preset
from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategies.learned.loading import SHIPPED_PRIORS, open_prior
from patch_env.agents.strategies.learned.phases import (
    add_patches_until_success,
    maximize_margin,
    minimize_area,
)
from patch_env.agents.strategies.learned.surrogate import create_surrogate_model
from patch_env.agents.strategy import Strategy
from patch_env.errors import require_count
from patch_env.inputs.files import Json, PathLike
from patch_env.spaces.texture import TextureSpace

DEFAULT_EFFORT = {False: 24, True: 72}
"""By whether the attack is targeted."""

# The following are multiples of `effort`. A targeted attack usually needs several patches, and
# reducing their area takes fewer queries after a success than before it.
AREA_WEIGHT_BEFORE_SUCCESS = 1 / 3
AREA_WEIGHT_AFTER_SUCCESS = 4
MAX_STALLED_QUERIES = 0.5
MAX_STALLED_QUERIES_WITH_HIDDEN_MARGIN = 2.0


class Learned(Strategy):
    """Queries the layout that minimises weighted area plus the expected queries to success.

    Any query may change, add or remove any patch. The victim's scores increasingly outweigh the
    prior, and the area weight decays until a success. If the attack is targeted or has only
    labels, it then continues in order to reduce the area.

    Args:
        effort: the area weight, in queries per patch. A higher value gives a smaller area.
        prior: a directory from `train --algorithm learned`. By default a shipped prior.
    """

    spaces = (TextureSpace,)
    places_all_patches = True
    has_single_queries = True

    def __init__(self, effort: int | None = None, prior: PathLike | None = None) -> None:
        self._effort = None if effort is None else require_count("effort", effort)
        self._prior_name = None if prior is None else str(prior)
        self._prior_directory = open_prior(self._prior_name) if self._prior_name else None

    @classmethod
    def get_default_settings(cls, overrides: Json, preset: Preset) -> Json:
        return {"effort": DEFAULT_EFFORT[preset.targeted], "prior": SHIPPED_PRIORS[preset.targeted]}

    def provenance(self) -> Json:
        return self._prior_directory.get_provenance() if self._prior_directory else {}

    def propose(self, search: Search) -> Proposals:
        prior_name = self._prior_name or SHIPPED_PRIORS[search.targeted]
        model = yield from create_surrogate_model(search, prior_name)
        effort = self._effort or DEFAULT_EFFORT[search.targeted]
        # Top-5 feedback reveals an untargeted margin, but rarely includes the target class.
        if search.feedback == "label" or (search.feedback == "top5" and search.targeted):
            success = yield from add_patches_until_success(search, model)
            if success is not None:
                max_stalled_queries = MAX_STALLED_QUERIES_WITH_HIDDEN_MARGIN * effort
                yield from minimize_area(search, model, success, max_stalled_queries)
        elif search.targeted:
            success = yield from maximize_margin(search, model, AREA_WEIGHT_BEFORE_SUCCESS * effort)
            if success is not None:
                max_stalled_queries = MAX_STALLED_QUERIES * effort
                area_weight = AREA_WEIGHT_AFTER_SUCCESS * effort
                yield from minimize_area(search, model, success, max_stalled_queries, area_weight)
        else:
            yield from maximize_margin(search, model, effort)
