"""The defences by name, and the parser of the `defence` argument."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import NamedTuple

from torch import Tensor

from patch_env.defences import denoising, shape, smoothing
from patch_env.defences.defence import Defence
from patch_env.defences.filters import Filter
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError, import_named, require_choice
from patch_env.inputs.files import parse_settings

FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"lgs": smoothing.smooth_local_gradients}

WRAPPERS = {"patchcleanser": PatchCleanser}
"""Defences that wrap a scorer. Each is a dataclass, whose fields are its settings."""

HARDENED = {"denoise": denoising.WEIGHTS, **shape.WEIGHTS}
"""Models that replace the victim, and the URLs of their released weights."""

_DefenceSpec = str | Callable[[Tensor], object]
DefenceLike = _DefenceSpec | Sequence[_DefenceSpec] | None

# A comma that starts a setting, as in "patchcleanser,area=2", separates nothing.
_SEPARATOR = re.compile(r"\s*(?:\+|,(?!\s*\w+\s*=))\s*")


class DefenceStack(NamedTuple):
    """The parts of a `defence` argument, from the outside in."""

    defence: Defence | None
    filters: list[Filter]
    hardened_model: str | None


def _create_filter(spec: _DefenceSpec) -> Filter:
    if isinstance(spec, str) and ":" not in spec:
        require_choice("defence", spec, [*FILTERS, *HARDENED, *WRAPPERS, "module:function"])
        return Filter(spec, FILTERS[spec], is_user_defined=False)
    function = import_named(spec, "defence") if isinstance(spec, str) else spec
    if not callable(function):
        raise InputError(f"defence must be a name or a function of images; got {spec!r}")
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    return Filter(name, function, is_user_defined=True)


def _create_wrapper(spec: str) -> Defence:
    name, settings = parse_settings(spec)
    wrapper_type = WRAPPERS[name]
    setting_names = [field.name for field in fields(wrapper_type)]
    for setting_name in settings:
        require_choice(f"a setting of {name}", setting_name, setting_names)
    return wrapper_type(**settings)


def split_defences(defence: DefenceLike) -> Sequence[_DefenceSpec]:
    """Return each name or callable in `defence`, from the outside in."""
    if isinstance(defence, str):
        return _SEPARATOR.split(defence.strip())
    if isinstance(defence, Sequence):
        return defence
    return [] if defence is None else [defence]


def parse_defences(defence: DefenceLike) -> DefenceStack:
    """Parse a callable, a list, or names such as "patchcleanser,area=3+lgs+shape"."""
    wrapper = None
    hardened_model = None
    filters = []
    for index, spec in enumerate(split_defences(defence)):
        if isinstance(spec, str) and (name := spec.split(",")[0]) in WRAPPERS:
            if index > 0:
                raise InputError(
                    f"{name} must be the first defence, or its certificate would not hold"
                )
            wrapper = _create_wrapper(spec)
        elif isinstance(spec, str) and spec in HARDENED:
            if hardened_model:
                raise InputError(
                    f"defence {spec!r} is a model of its own, and so is {hardened_model!r}"
                )
            hardened_model = spec
        else:
            filters.append(_create_filter(spec))
    return DefenceStack(wrapper, filters, hardened_model)
