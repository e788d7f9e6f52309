"""An attack's settings, standards and presets."""

import sys

import gymnasium
import numpy as np
import pytest
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, attack
from patch_env.agents.experiment import create_experiment
from patch_env.agents.presets import find_preset
from patch_env.agents.settings import AttackSettings

OUTSIDE_PACKAGE = """
import gymnasium
from patch_env.envs.monochrome import MonochromePatchEnv

class StripesEnv(MonochromePatchEnv):
    pass

gymnasium.register("Stripes-v0", entry_point=ENTRY_POINT, kwargs={"color": "gray", "patches": 4})
"""


def test_a_standard_fills_only_the_settings_that_were_left_out():
    settings = AttackSettings(standard="targeted", budget=5, victim=None)
    assert settings.victim == "resnet50"
    assert settings.targeted
    assert settings.preset == "TPA_N2_4%"
    assert settings.budget == 5
    assert not AttackSettings(standard="Targeted", targeted=False).targeted


def test_attack_takes_a_standard():
    result = attack(create_dark_image(), RedRegionClassifier(50), standard="fast", agent="random")
    assert result.queries == 32


@pytest.mark.parametrize("size", ["32x48", "32, 48", ["32", "48"], (32, 48), np.array([32, 48])])
def test_numbers_are_read_in_any_form(size):
    assert AttackSettings(size=size).get_victim_arguments() == {"size": [32, 48]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"budget": 0}, "budget must be"),
        ({"budget": True}, "budget must be"),
        ({"seed": -1}, "seed must be"),
        ({"mean": "half"}, "mean must be numbers"),
        ({"standard": "slow"}, "standard must be one of 'fast'"),
        ({"buget": 10}, "buget is not a known setting"),
    ],
)
def test_an_invalid_setting_is_named(values, message):
    with pytest.raises(InputError, match=message):
        AttackSettings(**values)


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ("LaVAN_2", "LaVAN_2%", {"patch_area": 0.02}),
        ("LaVAN_3", "LaVAN_3%", {"patch_area": 0.03}),
        ("lavan_7.5", "LaVAN_7.5%", {"patch_area": 0.075}),
        ("LaVAN_48%", "LaVAN_48%", {"patch_area": 0.48}),
        ("LaVAN_48", "LaVAN_48", {"patch_size": 48}),
        ("LaVAN_48px", "LaVAN_48", {"patch_size": 48}),
        ("LaVAN_3px", "LaVAN_3px", {"patch_size": 3}),
    ],
)
def test_lavan_presets_take_an_area_or_a_side(text, name, arguments):
    preset = find_preset(text, targeted=False)
    assert preset.name == name
    assert preset.arguments == arguments


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LaVAN_16", "pass LaVAN_16% for an area, or LaVAN_16px for a side"),
        ("CartPole-v1", "preset must be"),
        ("no_such_package:Cross-v0", "cannot be imported"),
        ("MonochromePatch-v0,colour=gray", "an argument of MonochromePatch-v0"),
        ("MonochromePatch-v0,victim=densenet121", "victim, which is a setting of the attack"),
        ("FastAttack-v0", "standard for a standard env"),
    ],
)
def test_an_invalid_preset_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        find_preset(text, targeted=False)


@pytest.mark.parametrize("entry_point", ["'stripes:StripesEnv'", "StripesEnv"])
def test_an_outside_packages_env_is_a_preset(entry_point, tmp_path, monkeypatch):
    (tmp_path / "stripes.py").write_text(OUTSIDE_PACKAGE.replace("ENTRY_POINT", entry_point))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        result = attack(
            create_dark_image(),
            RedRegionClassifier(),
            preset="stripes:Stripes-v0,patches=2",
            budget=4,
        )
    finally:
        sys.modules.pop("stripes", None)
        gymnasium.registry.pop("Stripes-v0", None)
    expected = attack(
        create_dark_image(),
        RedRegionClassifier(),
        preset="MonochromePatch-v0,color=gray,patches=2",
        budget=4,
    )
    assert result.patches == expected.patches


def test_advpatch_needs_its_own_dictionary():
    with pytest.raises(InputError, match="needs an AdvPatch dictionary"):
        create_experiment(AttackSettings(victim=RedRegionClassifier(), preset="AdvPatch"))
