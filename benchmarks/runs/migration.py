"""Migrations of `run.json`, each from one format to the next."""

import re

from patch_env.inputs.classes import IMAGENET
from patch_env.inputs.files import Json, parse_settings
from patch_env.spaces.shipped import LEGACY_DICTIONARY_SHA256

# Defaults that format 1 did not store, and that have changed since.
_FORMAT_1_AGENT_DEFAULTS: dict[str, Json] = {
    "guided": {"effort": 144, "batch": 4, "ramp": False},
    "random": {"batch": 16},
    "policy": {"batch": 4},
}

_FORMAT_2_DEFENCE = re.compile(r"(lgs|patchcleanser,area=[^+]+|[\w.]+:[\w.]+)\+")
"""A defence at the start of a victim's name. A model file's name may contain "+" too."""


def _find_format_1_change(settings: Json, agent: str, agent_settings: Json) -> str | None:
    """Return why the remaining tasks would be attacked differently now, whatever the victim."""
    preset = str(settings.get("preset"))
    is_untargeted = not settings.get("targeted")
    if is_untargeted and agent == "lavan":
        return "its LaVAN episodes could end before a success, and now they continue"
    if agent == "guided" and not preset.startswith(("TPA_N1_", "AdvPatch")):
        if is_untargeted:
            return "its guided could mistake which patch had been committed, and now it does not"
        if agent_settings["effort"] < 96:
            return "at its effort guided could keep trying too small an addition, and now does not"
    if preset == "AdvPatch" and settings["dictionary"]["name"] == "default":
        return "it ran AdvPatch on the default textures, which are not AdvPatch's"
    return None


def migrate_format_1(settings: Json) -> Json:
    """Format 1 stores no agent defaults, calls `default-1` "default", and seeds pools by `seed`."""
    agent, explicit_settings = parse_settings(str(settings.get("agent")))
    implicit_settings = {
        name: value
        for name, value in _FORMAT_1_AGENT_DEFAULTS.get(agent, {}).items()
        if name not in explicit_settings
    }
    agent_settings = explicit_settings | implicit_settings
    defaults: Json = {"agent_settings": implicit_settings}
    if agent == "guided" or (agent == "patch_rs" and settings.get("classes") != IMAGENET):
        defaults["agent"] = agent
    dictionary = settings.get("dictionary")
    if (
        dictionary
        and dictionary["name"] == "default"
        and dictionary.get("sha256") == LEGACY_DICTIONARY_SHA256
    ):
        dictionary = dictionary | {"name": "default-1"}
        defaults["dictionary"] = "default-1"
    if dictionary and not settings.get("targeted") and settings.get("texture_class") is None:
        defaults["pool_seed"] = settings.get("seed")
    return settings | {
        "agent_settings": agent_settings,
        "pool_seed": defaults.get("pool_seed"),
        "dictionary": dictionary,
        "defaults": defaults,
        "outdated": _find_format_1_change(settings, agent, agent_settings),
        "precision": "float32",
        "feedback": "scores",
        "victim_arguments": {},
    }


def _split_victim_name(name: str) -> Json:
    defences = []
    while match := _FORMAT_2_DEFENCE.match(name):
        defences.append(match[1])
        name = name[match.end() :]
    return {"victim": name, "defences": defences}


def migrate_format_2(settings: Json) -> Json:
    """Format 2 joins the defences and the victim into one name, with "+"."""
    migrated = settings | _split_victim_name(settings["victim"])
    if origin := settings.get("origin"):
        migrated["origin"] = origin | _split_victim_name(origin["victim"])
    if (probe := settings.get("probe")) and probe["scores"] is None:
        migrated["outdated"] = "its victim is random, and a success now needs repeated draws"
    return migrated
