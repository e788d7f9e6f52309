"""Presets: the search spaces, under the paper's names."""

import importlib
import re
from functools import partial

import gymnasium
from gymnasium.envs.registration import load_env_creator

from patch_env.agents.settings import AttackSettings
from patch_env.config import Config
from patch_env.envs.arguments import Arguments, PlacementArguments
from patch_env.envs.grid import GridPresetArguments
from patch_env.envs.lavan import LaVANArguments
from patch_env.envs.monochrome import MonochromeArguments
from patch_env.envs.pixel import PixelArguments
from patch_env.envs.region import RegionArguments
from patch_env.envs.texture import TextureArguments
from patch_env.episodes.config import DEFAULT_MAX_QUERIES, MAX_PATCHES
from patch_env.errors import InputError, require_choice, require_count
from patch_env.inputs.files import Json, parse_settings

_TEXTURE_NAME = re.compile(r"TPA_N(\d+)_(\d+(?:\.\d+)?)%?", re.IGNORECASE)
_LAVAN_NAME = re.compile(r"LaVAN_(\d+(?:\.\d+)?)(%|px|)", re.IGNORECASE)
_PIXEL_NAME = re.compile(r"Pixel_(\d+)", re.IGNORECASE)

LAVAN_PAPER_SIDE = 48
"""`LaVAN_48` means pixels."""

MAX_UNITLESS_PERCENT = 4
"""In `LaVAN_<n>`, an integer up to this is a percentage: no LaVAN patch has so short a side."""

_SINGLE_STEP = {"step": "all"}
_ATTACK_ARGUMENTS = {*AttackSettings.model_fields, "image", "label", "target", "tasks"}


class Preset(Config):
    """An env, and the rules of the search-and-commit loop on it.

    Attributes:
        env: the env's arguments class.
        arguments: the values that the preset fixes for it.
        agent, budget: the defaults.
        agent_without_textures: the default agent if no dictionary matches the victim's classes.
        rounds: the maximum number of searches whose patches are committed to the image.
        shrinks: whether to continue after a success, in search of a smaller one.
        stall_queries: the attack setting of that name.
    """

    name: str
    env: type[Arguments]
    arguments: Json
    agent: str
    budget: int
    targeted: bool
    agent_without_textures: str | None = None
    rounds: int = 1
    shrinks: bool = False
    stall_queries: int | None = None

    def uses_space(self, *space_types: type) -> bool:
        """Whether the env's patch space is one of `space_types`."""
        return issubclass(self.env.space_type, space_types)


def _parse_lavan_size(name: str, number: float, unit: str) -> tuple[str, Json]:
    """Return the canonical name, and the env argument that sets the patch's area or side."""
    if unit == "px" or (not unit and number == LAVAN_PAPER_SIDE):
        side = require_count(f"the side of preset {name}", number)
        suffix = "" if side == LAVAN_PAPER_SIDE else "px"
        return f"LaVAN_{side}{suffix}", {"patch_size": side}
    if not unit and number.is_integer() and number > MAX_UNITLESS_PERCENT:
        raise InputError(
            f"preset {name} is ambiguous: pass LaVAN_{number:g}% for an area, "
            f"or LaVAN_{number:g}px for a side"
        )
    return f"LaVAN_{number:g}%", {"patch_area": number / 100}


def _find_registered_env(qualified_id: str) -> tuple[type[Arguments], Json] | None:
    """Return the arguments class and registered values of the placement env `[package:]id`."""
    package, _, env_id = qualified_id.rpartition(":")
    if package:
        try:
            importlib.import_module(package)
        except (ImportError, TypeError) as error:
            raise InputError(f"preset {qualified_id!r} cannot be imported: {error}") from error
    spec = gymnasium.registry.get(env_id)
    if spec is None or spec.entry_point is None:
        return None
    entry_point = spec.entry_point
    try:
        env_type = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except gymnasium.error.DependencyNotInstalled:
        return None
    arguments_type = getattr(env_type, "arguments_type", None)
    if isinstance(arguments_type, type) and issubclass(arguments_type, PlacementArguments):
        return arguments_type, dict(spec.kwargs)
    return None


def _parse_env_preset(text: str) -> tuple[type[Arguments], Json] | None:
    """Return the arguments class and values of `[package:]id[,argument=value...]`."""
    env_id, explicit_arguments = parse_settings(text)
    if (registered := _find_registered_env(env_id)) is None:
        return None
    arguments_type, registered_arguments = registered
    arguments = registered_arguments | explicit_arguments
    for name in arguments:
        # The run's records would otherwise describe another attack than the one that ran.
        if name in _ATTACK_ARGUMENTS:
            raise InputError(
                f"preset {env_id} sets {name}, which is a setting of the attack: "
                f"pass {name} on its own, or standard for a standard env"
            )
        require_choice(f"an argument of {env_id}", name, arguments_type.model_fields)
    return arguments_type, arguments


def find_preset(name: str | None, targeted: bool) -> Preset:
    """Return the preset called `name`, or the default one for the goal."""
    if name is None:
        name = "TPA_N10_4%" if targeted else "TPA_N8_2%"
    create_preset = partial(Preset, budget=50_000 if targeted else 10_000, targeted=targeted)
    if match := _TEXTURE_NAME.fullmatch(name):
        rounds = require_count("the patch count of preset", int(match[1]), MAX_PATCHES)
        percent = float(match[2])
        return create_preset(
            name=f"TPA_N{rounds}_{percent:g}%",
            env=TextureArguments,
            arguments={"patch_area": percent / 100, **_SINGLE_STEP},
            agent="learned",
            rounds=rounds,
        )
    if match := _PIXEL_NAME.fullmatch(name):
        side = int(match[1])
        return create_preset(
            name=f"Pixel_{side}",
            env=PixelArguments,
            arguments={"patch_size": side},
            agent="refine",
            agent_without_textures="patch_rs",
        )
    if match := _LAVAN_NAME.fullmatch(name):
        name, arguments = _parse_lavan_size(name, float(match[1]), match[2].lower())
        return create_preset(
            name=name, env=LaVANArguments, arguments=arguments, agent="lavan", budget=1000
        )

    create_monochrome = partial(
        create_preset, env=MonochromeArguments, agent="shrink", shrinks=True
    )
    fixed_presets = [
        create_monochrome(name="MPA_Gray", arguments={"color": "gray", **_SINGLE_STEP}),
        create_monochrome(name="MPA_RGB", arguments={"color": "rgb", **_SINGLE_STEP}),
        create_preset(
            name="AdvPatch",
            env=TextureArguments,
            arguments={"patch_area": 0.09, **_SINGLE_STEP},
            agent="random",
            budget=1,
        ),
        create_preset(
            name="Grid",
            env=GridPresetArguments,
            arguments=_SINGLE_STEP,
            agent="pretrained",
            budget=DEFAULT_MAX_QUERIES,
        ),
        create_preset(
            name="DevoPatch",
            env=RegionArguments,
            arguments=_SINGLE_STEP,
            agent="devopatch",
            budget=10_000,
            shrinks=True,
        ),
    ]
    for preset in fixed_presets:
        if name.casefold() == preset.name.casefold():
            return preset
    if parsed := _parse_env_preset(name):
        arguments_type, arguments = parsed
        return create_preset(
            name=name, env=arguments_type, arguments=arguments | _SINGLE_STEP, agent="random"
        )
    raise InputError(
        f"preset must be {', '.join(preset.name for preset in fixed_presets)}, the id of an env "
        "that places patches, Pixel_<side>, LaVAN_<area>%, LaVAN_<side>px, or "
        f"TPA_N<max patches>_<area>%, such as TPA_N4_4%; got {name!r}"
    )
