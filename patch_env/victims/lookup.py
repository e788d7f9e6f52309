"""The `victim` and `defence` arguments, in any of their forms, as a `Victim`."""

from dataclasses import replace
from functools import lru_cache

import torch

from patch_env.defences.catalogue import DefenceLike, parse_defences
from patch_env.errors import InputError, import_named
from patch_env.inputs.files import Json, PathLike
from patch_env.torch_state import DeviceLike, choose_device, limit_threads_after_fork
from patch_env.victims.loading import is_model_file
from patch_env.victims.network import Function
from patch_env.victims.victim import Victim
from patch_env.victims.zoo import LOADERS_BY_PREFIX

VictimLike = PathLike | Function | Victim | Json
"""A name, a file, `module:name`, a module or callable, a `Victim`, or a dict of its arguments."""


def as_victim(
    victim: VictimLike,
    device: DeviceLike = None,
    defence: DefenceLike = None,
    arguments: Json | None = None,
) -> Victim:
    """Return `victim` behind `defence`. `arguments` are further keyword arguments of `Victim`.

    A named model without `arguments` is cached, so envs that name it use one copy.
    """
    limit_threads_after_fork()
    stack = parse_defences(defence)
    if stack.hardened_model and victim != "resnet50":
        raise InputError(
            f"defence {stack.hardened_model!r} is a model of its own, so it takes no victim"
        )
    loaded = _load_victim(stack.hardened_model or victim, device, arguments or {})
    filters = stack.filters
    if device is not None or loaded.classifier.requested_device is not None:
        filters = [replace(image_filter, device=loaded.device) for image_filter in filters]
    return loaded.add_defences(filters, stack.defence)


@lru_cache(2)
def load_named_victim(name: str, device: torch.device) -> Victim:
    """Return the cached victim. On the best device it is one for which none was requested."""
    return Victim(name, device=None if device == choose_device(None) else device)


def _load_victim(victim: VictimLike, device: DeviceLike, arguments: Json) -> Victim:
    if isinstance(victim, Victim):
        if device is not None and choose_device(device) != victim.device:
            raise InputError(f"device {device!r} differs from the Victim's own, {victim.device}")
        if arguments:
            raise InputError(f"{next(iter(arguments))} must be given to the Victim itself")
        return victim
    if isinstance(victim, str) and not is_model_file(victim):
        prefix, separator, _ = victim.partition(":")
        if separator and prefix not in LOADERS_BY_PREFIX:
            imported = import_named(victim, "victim")
            return _load_victim(imported, device, arguments).replace(base_name=victim)
        if not arguments:
            return load_named_victim(victim, choose_device(device))
    model_arguments: Json = victim if isinstance(victim, dict) else {"model": victim}
    all_arguments: Json = {"device": device, **model_arguments, **arguments}
    return Victim(**all_arguments)
