"""DevoPatch (Chen et al.): differential evolution of one rectangle, from labels alone.

An individual is a rectangle's corners, int [4]: (top, left, bottom, right). Its fitness is its
area as a fraction of the image, or infinity if it is not adversarial. Lower is better.
"""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategy import Strategy
from patch_env.errors import InputError
from patch_env.inputs.files import Json, PathLike
from patch_env.objective import Scores
from patch_env.spaces.region import RegionSpace

POPULATION_SIZE = 10

MAX_INITIAL_INSET = 0.35
"""An initial individual's edges are within this fraction of the image's size from its edges."""

MAX_INITIAL_ATTEMPTS = 11
"""After this many failed queries, an initial individual is set to the whole image."""


class DevoPatch(Strategy):
    """Minimises the area of an adversarial rectangle until the query budget is spent.

    Args:
        images: a directory of class directories, whose images fill the rectangle. An untargeted
            attack uses sample images by default.
    """

    spaces = (RegionSpace,)
    has_single_queries = True
    preset = "DevoPatch"

    def __init__(self, images: PathLike | None = None) -> None:
        if images is not None and not Path(str(images)).expanduser().is_dir():
            raise InputError(f"images must be a directory of class directories; got {images}")

    @classmethod
    def get_env_arguments(cls, settings: Json) -> Json:
        return {"images": str(settings["images"])} if "images" in settings else {}

    def propose(self, search: Search) -> Proposals:
        max_corners = search.sizes[:4] - 1
        whole_image = np.array([0, 0, *max_corners[2:]])
        # Use the first fill image that is adversarial by itself, or else the last one.
        for fill_index in range(search.sizes[RegionSpace.fields.image.start]):
            if (yield from _query_fitness(search, whole_image, fill_index)) < np.inf:
                break

        population = np.empty((POPULATION_SIZE, 4), np.int64)
        fitness = np.empty(POPULATION_SIZE)
        for index in range(POPULATION_SIZE):
            population[index], fitness[index] = yield from _sample_individual(
                search, whole_image, fill_index
            )

        while search.left > 0:
            best_index = fitness.argmin()
            first, second = search.rng.choice(
                np.delete(population, best_index, axis=0), 2, replace=False
            )
            noise = search.rng.integers(-1, 2, 4)
            child = (population[best_index] + first - second + noise).clip(0, max_corners)
            child_fitness = yield from _query_fitness(search, child, fill_index)
            worst_index = fitness.argmax()
            if child_fitness < fitness[worst_index]:
                population[worst_index] = child
                fitness[worst_index] = child_fitness


def _query_fitness(
    search: Search, corners: np.ndarray, fill_index: int
) -> Generator[np.ndarray, Scores, float]:
    """Spend one query on a rectangle and return its fitness; infinity if no query is left."""
    if search.left <= 0:
        return np.inf
    scores = yield np.append(corners, fill_index)[None]
    return scores.area[0] if scores.success[0] else np.inf


def _sample_individual(
    search: Search, whole_image: np.ndarray, fill_index: int
) -> Generator[np.ndarray, Scores, tuple[np.ndarray, float]]:
    """Query large random rectangles until one is adversarial. Return its corners and fitness."""
    max_inset = np.ceil(MAX_INITIAL_INSET * (whole_image[2:] + 1)).astype(int)
    for _ in range(MAX_INITIAL_ATTEMPTS):
        inset = search.rng.integers(np.tile(max_inset, 2))
        corners = whole_image + inset * [1, 1, -1, -1]
        fitness = yield from _query_fitness(search, corners, fill_index)
        if fitness < np.inf:
            return corners, fitness
    return whole_image, 1.0
