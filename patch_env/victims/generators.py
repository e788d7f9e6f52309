"""What a user's callable refers to: random number generators, functions and parameters."""

import hashlib
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FrameType, FunctionType, MethodType
from typing import cast

import numpy as np
import torch
from torch import nn

from patch_env.victims.modules import list_modules

MAX_REFERENCE_DEPTH = 4
"""How many attributes, closures and globals to follow from the callable."""

MAX_CONTAINER_ITEMS = 64
"""How many items of a dict, list or tuple to inspect."""

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GENERATOR_FACTORIES = frozenset(
    {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "secrets", "urandom"}
)


def _iter_function_references(function: FunctionType) -> Iterator[object]:
    """Yield its defaults, closure variables and globals, but no function of another file."""
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _iter_members(instance: object) -> Iterator[object]:
    """Yield the attributes of `instance`, and those of its class if it is callable."""
    if not type(instance).__module__.startswith("torch.nn"):
        yield from getattr(instance, "__dict__", {}).values()
        if callable(instance):
            yield from vars(type(instance)).values()


def _iter_references(value: object) -> Iterator[object]:
    if isinstance(value, FunctionType):
        yield from _iter_function_references(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, nn.Module):
        for module in list_modules(value):
            yield from _iter_members(module)
    elif type(value) in (dict, list, tuple):
        items = islice(
            value.values() if isinstance(value, dict) else cast(Sequence[object], value),
            MAX_CONTAINER_ITEMS,
        )
        yield from (item for item in items if callable(item) or isinstance(item, _GENERATOR_TYPES))
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from _iter_members(value)


def _list_reachable_objects(roots: Sequence[object]) -> list[object]:
    objects_by_id = {id(root): root for root in roots}
    frontier = list(roots)
    for _ in range(MAX_REFERENCE_DEPTH):
        references = {id(child): child for value in frontier for child in _iter_references(value)}
        frontier = [child for key, child in references.items() if key not in objects_by_id]
        objects_by_id |= references
    return list(objects_by_id.values())


def hash_reachable_code(callables: Sequence[object]) -> str:
    """Return a hash of the source of the functions that `callables` refer to, and of the floats.

    Floats are parameters such as a noise level. Integers are omitted, since many are counters.
    """
    parts = set()
    for value in _list_reachable_objects(callables):
        if isinstance(value, float):
            parts.add(float.hex(value))
        elif isinstance(value, FunctionType):
            with suppress(OSError):  # It was defined at a prompt.
                parts.add(inspect.getsource(value))
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()


def _is_hidden_generator(value: object) -> bool:
    if isinstance(value, FunctionType) and value.__name__ != "__init__":
        return not _GENERATOR_FACTORIES.isdisjoint(value.__code__.co_names)
    return isinstance(value, random.SystemRandom)


def _call_and_detect_python_draws[T](call: Callable[[], T]) -> tuple[T, bool]:
    """Return `call()`, and whether this thread advanced Python's global generator during it.

    Its state alone proves nothing: the threads of servers and of Dask draw from it all the time.
    A profile function sees only its own thread's calls.
    """
    global_generator = random.seed.__self__  # type: ignore[attr-defined]
    state = random.getstate()
    is_profiled = sys.getprofile() is not None  # A running profiler must not be replaced.
    has_called_generator = False

    def record_call(frame: FrameType, event: str, function: object) -> None:
        nonlocal has_called_generator
        if event == "c_call" and getattr(function, "__self__", None) is global_generator:
            has_called_generator = True

    if not is_profiled:
        sys.setprofile(record_call)
    try:
        output = call()
    finally:
        if not is_profiled:
            sys.setprofile(None)
    return output, (has_called_generator or is_profiled) and random.getstate() != state


class ReachableGenerators:
    """The global generators, and those that `callables` hold or refer to.

    Attributes:
        has_private_generator: whether they refer to a generator other than the global ones.
        has_hidden_generator: whether their code may create a generator, or use one that has no
            state. `call_and_detect_draws` cannot detect those draws.
    """

    def __init__(self, callables: Sequence[object], device: torch.device) -> None:
        objects = _list_reachable_objects(callables)
        self._device = device
        self._generators = [
            value
            for value in objects
            if isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
        ]
        self.has_private_generator = bool(self._generators)
        self.has_hidden_generator = any(map(_is_hidden_generator, objects))

    def call_and_detect_draws[T](self, call: Callable[[], T]) -> tuple[T, bool]:
        """Return `call()`, and whether one of the generators advanced during it."""
        states = self._serialize_states()
        output, has_python_draw = _call_and_detect_python_draws(call)
        return output, has_python_draw or self._serialize_states() != states

    def _serialize_states(self) -> bytes:
        """Return the state of every generator but Python's global one."""
        torch_states = [torch.get_rng_state()]
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None and accelerator.type == self._device.type:
            torch_states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        states: list[object] = [np.random.get_state()]
        for generator in self._generators:
            if isinstance(generator, torch.Generator):
                torch_states.append(generator.get_state())
            else:
                states.append(generator)
        return pickle.dumps([*states, *(state.numpy() for state in torch_states)])
