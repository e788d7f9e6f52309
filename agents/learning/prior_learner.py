"""Fits the `learned` agent's prior to the margins of short attacks on many images."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.learning.learner import LearnerState
from patch_env.agents.learning.metadata import (
    PRIOR_ALGORITHM,
    EpisodeArguments,
    Hyperparameters,
    Recipe,
)
from patch_env.agents.search import Log
from patch_env.agents.strategies.learned.encoding import EncodedLayouts, encode_layouts
from patch_env.agents.strategies.learned.layouts import mutate_layouts, pad_layouts
from patch_env.agents.strategies.learned.loading import get_texture_identity
from patch_env.agents.strategies.learned.prior import Prior, make_thumbnail
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.errors import InputError, require_count
from patch_env.spaces.texture import TextureSpace

GENERATION_COUNT = 3
GENERATION_SIZE = 8
QUERIES_PER_IMAGE = GENERATION_COUNT * GENERATION_SIZE
ELITE_COUNT = 4
"""Each generation of layouts mutates this many of the best so far."""

MAX_PATCHES = 4
MINIBATCH_SIZE = 16
ENCODER_WEIGHT_DECAY = 0.1
PEAK_LEARNING_RATES = (3e-3, 2e-2)
"""For the image encoder, and for the other parameters."""


def create_prior_recipe(overrides: Hyperparameters) -> Recipe:
    """Return the recipe. Its one setting, `updates`, is the gradient steps for each new image."""
    if unknown_names := sorted(overrides.keys() - {"updates"}):
        raise InputError(f"algorithm {PRIOR_ALGORITHM} has no setting {unknown_names[0]!r}")
    settings = {"updates": require_count("updates", overrides.get("updates", 1))}
    return Recipe(algorithm=PRIOR_ALGORITHM, form=EpisodeArguments(), settings=settings)


class _AttackData(NamedTuple):
    """One image's attack, or a stack of several. Checkpoints store the fields in this order.

    Attributes:
        margins: [QUERIES_PER_IMAGE], one for each layout.
        patches, visible_fractions, dimensions: the arguments of `EncodedLayouts.from_dense`.
    """

    thumbnail: Tensor
    margins: Tensor
    patches: Tensor
    visible_fractions: Tensor
    dimensions: Tensor


class PriorLearner:
    """A black-box learner: it reads only images and margins. It cycles through the victims."""

    def __init__(self, recipe: Recipe, episodes_by_victim: Sequence[PlacementEpisodes]) -> None:
        first_episodes = episodes_by_victim[0]
        if not isinstance(first_episodes.space, TextureSpace):
            raise InputError("algorithm learned needs a preset of textures, such as TPA_N4_2%")
        self.space_identity = get_texture_identity(first_episodes.space)
        self._restored_query_count = 0
        self._updates_per_image = recipe.settings["updates"]
        self._slot_count = min(MAX_PATCHES, first_episodes.config.patches)
        self._envs_by_victim = [
            PlacementVectorEnv.from_episodes(
                episodes.create_batch(GENERATION_SIZE, patches=self._slot_count)
            )
            for episodes in episodes_by_victim
        ]
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._prior = Prior(self.space_identity["count"])
        self._optimiser = _create_optimiser(self._prior)
        self._replay_buffer: list[_AttackData] = []

    @property
    def query_count(self) -> int:
        return self._restored_query_count + sum(
            envs.oracle.queries for envs in self._envs_by_victim
        )

    def _sample_task(self, envs: PlacementVectorEnv) -> int:
        """Let the first env draw an attackable task, and return its index."""
        is_first_env = np.arange(envs.num_envs) == 0
        seed = int(self._rng.integers(2**31))
        _, info = envs.reset(seed=seed, options={"index": None, "reset_mask": is_first_env})
        return int(info["index"][0])

    def _attack_new_image(self, envs: PlacementVectorEnv) -> _AttackData:
        """Run a small evolutionary search, so that the data includes good layouts."""
        space = envs.episodes.space
        assert isinstance(space, TextureSpace)
        component_count = len(space.sizes)
        task_index = self._sample_task(envs)
        envs.reset(options={"index": task_index})

        layouts = np.zeros((0, self._slot_count, component_count), np.int64)
        margins = np.zeros(0)
        generation = self._rng.integers(space.sizes, size=(GENERATION_SIZE, 1, component_count))
        for _ in range(GENERATION_COUNT):
            generation = pad_layouts(generation, self._slot_count)
            *_, info = envs.step(generation.reshape(GENERATION_SIZE, -1))
            layouts = np.concatenate([layouts, generation])
            margins = np.append(margins, info["margin"])
            elite = layouts[np.argsort(-margins)[:ELITE_COUNT]]
            parents = elite[self._rng.integers(len(elite), size=GENERATION_SIZE)]
            elite_patches = elite.reshape(-1, component_count)
            generation = mutate_layouts(parents, elite_patches, space, self._slot_count, self._rng)

        encoded = encode_layouts(layouts, space, QUERIES_PER_IMAGE)
        return _AttackData(
            make_thumbnail(envs.oracle.get_canvas(task_index).pixels),
            torch.from_numpy(margins).float(),
            encoded.patches[0],
            encoded.to_dense(encoded.visible_fractions)[0],
            encoded.dimensions[0],
        )

    def _compute_loss(self, attacks: Sequence[_AttackData]) -> Tensor:
        """Return the margins' mean negative log-likelihood, on augmented images."""
        batch = _AttackData(*map(torch.stack, zip(*attacks, strict=True)))
        # A position's effect is about the same in a mirrored or tinted image.
        is_mirrored = torch.rand(len(attacks), 1, 1, 1) < 0.5
        tinted = batch.thumbnail * (0.75 + 0.5 * torch.rand(len(attacks), 3, 1, 1))
        feature_maps = self._prior.encode_images(tinted.flip(3).where(is_mirrored, tinted))
        feature_maps = feature_maps.flip(3).where(is_mirrored, feature_maps)
        layouts = EncodedLayouts.from_dense(
            batch.patches, batch.visible_fractions, batch.dimensions
        )
        process = self._prior(feature_maps, layouts)
        return process.compute_negative_log_likelihood(batch.margins).mean()

    def _update_prior(self, progress_fraction: float) -> float:
        """Take one gradient step, with a cosine-annealed learning rate. Return the loss."""
        annealing_factor = 0.5 + 0.5 * math.cos(math.pi * progress_fraction)
        for group, peak_rate in zip(self._optimiser.param_groups, PEAK_LEARNING_RATES, strict=True):
            group["lr"] = peak_rate * annealing_factor
        indices = self._rng.integers(len(self._replay_buffer), size=MINIBATCH_SIZE)
        loss = self._compute_loss([self._replay_buffer[index] for index in indices])
        self._optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._prior.parameters(), 1)
        self._optimiser.step()
        return loss.item()

    def train(self, total_queries: int, on_progress: Callable[[], None], log: Log) -> None:
        require_count("queries", total_queries, minimum=QUERIES_PER_IMAGE)
        while self.query_count + QUERIES_PER_IMAGE <= total_queries:
            on_progress()
            victim_index = len(self._replay_buffer) % len(self._envs_by_victim)
            self._replay_buffer.append(self._attack_new_image(self._envs_by_victim[victim_index]))
            progress_fraction = self.query_count / (total_queries + QUERIES_PER_IMAGE)
            for _ in range(self._updates_per_image):
                log("train/negative_log_likelihood", self._update_prior(progress_fraction))

    def get_weights(self) -> Mapping[str, Tensor]:
        return self._prior.state_dict()

    def get_state(self) -> LearnerState:
        return {
            "weights": self.get_weights(),
            "optimiser": self._optimiser.state_dict(),
            "replay": [list(attack) for attack in self._replay_buffer],
        }

    def restore_state(self, state: LearnerState, query_count: int) -> None:
        self._prior.load_state_dict(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._replay_buffer = [_AttackData(*tensors) for tensors in state["replay"]]
        self._restored_query_count = query_count


def _create_optimiser(prior: Prior) -> torch.optim.AdamW:
    """Return an optimiser with the two parameter groups of `PEAK_LEARNING_RATES`."""
    encoder_parameters = [*prior.encoder.parameters(), *prior.encoder_head.parameters()]
    encoder_ids = set(map(id, encoder_parameters))
    other_parameters = [tensor for tensor in prior.parameters() if id(tensor) not in encoder_ids]
    return torch.optim.AdamW(
        [
            {"params": encoder_parameters, "weight_decay": ENCODER_WEIGHT_DECAY},
            {"params": other_parameters, "weight_decay": 0},
        ]
    )
