"""The `policy` agent: attacks with a policy that `train` stored."""

from collections.abc import Generator
from typing import override

import numpy as np

from patch_env.agents.learning.algorithms import ALGORITHMS
from patch_env.agents.learning.grid_policies import GridNetworkPolicy
from patch_env.agents.learning.grid_sb3_policy import GridSB3Policy
from patch_env.agents.learning.metadata import GRID_ALGORITHM, PRIOR_ALGORITHM
from patch_env.agents.learning.policy_directory import PolicyDirectory
from patch_env.agents.learning.sb3_recipes import load_inference_model
from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.strategies.learned.learned import Learned
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.grid_history import GridHistory
from patch_env.errors import InputError, require_choice, require_count
from patch_env.identity.check import format_differences
from patch_env.inputs.files import Json, PathLike
from patch_env.seeding import seed_global_generators
from patch_env.spaces.grid import GridSpace
from patch_env.spaces.rescaling import can_rescale_actions

_SIZE_DEPENDENT_KEYS = ("sizes", "most_pixels")
"""The entries of a space's identity that change with the image size."""


class TrainedPolicy(Strategy):
    """Attacks with the policy in the directory `path`, without further learning.

    The constructor returns the subclass for that policy, because a prior or a grid policy can share
    a batch with other attacks, while an SB3 policy for attack episodes steps its own envs.

    Args:
        batch: the number of parallel episodes of an SB3 policy.
    """

    places_all_patches = True

    def __new__(cls, path: PathLike, batch: int = 1) -> TrainedPolicy:
        directory = PolicyDirectory.read(path)
        if directory.is_for_grid_task:
            return super().__new__(_StoredGridPolicy)
        return super().__new__(_StoredPrior if directory.is_prior else _StoredSB3Policy)

    def __init__(self, path: PathLike, batch: int = 1) -> None:
        self._directory = PolicyDirectory.read(path)
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE)
        algorithm = self._directory.metadata.recipe.algorithm
        if algorithm not in (PRIOR_ALGORITHM, GRID_ALGORITHM):
            require_choice(f"the algorithm of policy {path}", algorithm, ALGORITHMS)

    def __getnewargs__(self) -> tuple[PathLike]:
        """Let `copy` and `pickle` call `__new__`."""
        return (self._directory.path,)

    @override
    def get_attack_defaults(self) -> Json:
        return self._directory.get_attack_defaults()

    @override
    def provenance(self) -> Json:
        return self._directory.get_provenance()


class _StoredPrior(TrainedPolicy):
    has_single_queries = True

    @override
    def propose(self, search: Search) -> Proposals:
        return Learned(prior=self._directory.path).propose(search)


class _StoredGridPolicy(TrainedPolicy, GridStrategy):
    def __init__(self, path: PathLike, batch: int = 1) -> None:
        super().__init__(path, batch)
        is_network = self._directory.metadata.recipe.algorithm == GRID_ALGORITHM
        self._policy = (GridNetworkPolicy if is_network else GridSB3Policy)(self._directory)
        self.is_deterministic = self._policy.is_deterministic

    @override
    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        return self._policy.choose_cells(history, rng)

    @override
    def propose(self, search: Search) -> Proposals:
        if not isinstance(search.space, GridSpace):
            raise InputError(
                f"policy {self._directory.path} was trained on a table, so it needs preset Grid; "
                f"got {search.preset_name}"
            )
        return self._policy.propose(search)


class _StoredSB3Policy(TrainedPolicy):
    def _require_training_space(self, search: Search, envs: PatchVectorEnv) -> None:
        """Raise unless the space is that of training, or that of its preset at another size."""
        metadata = self._directory.metadata
        identity = envs.episodes.get_identity()
        # The identity has no patch area, so only the preset tells another area from another size.
        has_same_preset = search.preset_name == metadata.training.preset
        if has_same_preset and can_rescale_actions(metadata.space.get("sizes", ()), search.space):
            identity |= {key: metadata.space.get(key) for key in _SIZE_DEPENDENT_KEYS}
        if differences := format_differences(metadata.space, identity):
            training = metadata.training
            raise InputError(
                f"policy {self._directory.path} was trained for another space: {differences}. "
                f"It was trained with victim={training.victim}, preset={training.preset}, "
                f"pool_seed={training.pool_seed}"
            )

    @override
    def run(self, search: Search) -> None:
        """Sample episodes until the search ends. A truncated episode is followed by a new one."""
        recipe = self._directory.metadata.recipe
        env_count = min(self._batch_size, search.left)
        envs = search.envs(env_count, patches=search.most_patches, **recipe.form.to_keywords())
        self._require_training_space(search, envs)
        with seed_global_generators(search.rng):
            model = load_inference_model(self._directory, envs, search.rng)
            assert model.env is not None
            observations = model.env.reset()
            recurrent_state = None
            episode_starts = np.ones(env_count, bool)
            while not search.over and search.left >= env_count:
                actions, recurrent_state = model.predict(
                    observations,  # type: ignore[arg-type]
                    recurrent_state,
                    episode_starts,
                )
                observations, _, episode_starts, _ = model.env.step(actions)
