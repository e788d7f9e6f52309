"""Seeded global random generators, for code that draws from them. The caller's are restored."""

import random
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class GeneratorStates:
    """The states of the global generators of Python, NumPy and torch."""

    python_state: tuple[Any, ...]
    numpy_state: dict[str, Any]
    torch_state: Tensor
    cuda_states: list[Tensor]

    @classmethod
    def capture(cls) -> Self:
        cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        numpy_state = np.random.get_state(legacy=False)
        return cls(random.getstate(), numpy_state, torch.get_rng_state(), cuda_states)

    def restore(self) -> None:
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)
        torch.set_rng_state(self.torch_state)
        torch.cuda.set_rng_state_all(self.cuda_states)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Install these states for the duration of a block."""
        caller_states = self.capture()
        try:
            self.restore()
            yield
        finally:
            caller_states.restore()


@contextmanager
def seed_global_generators(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators from `rng` for the duration of a block."""
    with GeneratorStates.capture().activate():
        numpy_seed = int(rng.integers(2**32))
        torch_seed = int(rng.integers(2**63))
        np.random.seed(numpy_seed)
        torch.default_generator.manual_seed(torch_seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(torch_seed)
        random.seed(torch_seed)
        yield


def isolate_global_generators[Item, Reply, Outcome](
    steps: Generator[Item, Reply, Outcome], rng: np.random.Generator
) -> Generator[Item, Reply, Outcome]:
    """Run `steps` with global generators of its own, seeded from `rng`.

    They are swapped in at each resume, so that interleaved code neither sees nor advances them.
    """
    with seed_global_generators(rng):
        states = GeneratorStates.capture()
    resume: Callable[[], Item] = steps.__next__
    with closing(steps):
        while True:
            with states.activate():
                try:
                    item = resume()
                except StopIteration as stop:
                    return stop.value
                states = GeneratorStates.capture()
            try:
                resume = partial(steps.send, (yield item))
            except Exception as error:
                resume = partial(steps.throw, error)
