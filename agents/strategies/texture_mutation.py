"""Random changes to the position, texture and crop of texture actions."""

from collections.abc import Iterable, Mapping
from enum import IntEnum

import numpy as np

from patch_env.spaces.texture import TextureSpace

FIELD_WIDTHS = (2, 1, 2)
"""The number of columns of an action's position, texture and crop."""


class Mutation(IntEnum):
    KEEP = 0
    SMALL_STEP = 1
    LARGE_STEP = 2
    RESAMPLE = 3


def sample_indices(
    probabilities: Iterable[float], shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draw what `rng.choice` does, whose argument checks take longer than the draws."""
    cumulative = np.fromiter(probabilities, float).cumsum()
    return (cumulative / cumulative[-1]).searchsorted(rng.random(shape), side="right")


def sample_mutations(
    probabilities: Mapping[Mutation, float], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return keys of `probabilities`, int [count, 5]. The columns of a field get one key."""
    indices = sample_indices(probabilities.values(), (count, len(FIELD_WIDTHS)), rng)
    return np.fromiter(probabilities, np.int64)[indices].repeat(FIELD_WIDTHS, axis=1)


def perturb_actions(
    actions: np.ndarray,
    mutations: np.ndarray,
    small_step_std: float,
    large_step_std: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Add Gaussian noise to `actions` [count, 5] where `mutations` is a small or large step.

    The standard deviations are in pixels. The result is rounded, but not clipped to the space.
    """
    std_by_mutation = np.zeros(len(Mutation))
    std_by_mutation[Mutation.SMALL_STEP] = small_step_std
    std_by_mutation[Mutation.LARGE_STEP] = large_step_std
    stds = std_by_mutation[mutations]
    stds[:, TextureSpace.fields.texture] = 0  # Texture indices are categorical.
    return np.rint(actions + stds * rng.standard_normal(stds.shape))
