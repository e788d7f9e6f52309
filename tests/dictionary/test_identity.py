"""Stored policies and the shipped priors hold these checksums, so they must never change."""

from pathlib import Path

import gymnasium as gym
import pytest
from stored_victims import THOUSAND, THREE
from tiny import create_dark_image

STORED_DICTIONARY = Path(__file__).parents[1] / "stored/1/dictionary"


@pytest.mark.parametrize(
    ("victim", "arguments", "expected_checksum"),
    [
        pytest.param(THOUSAND, {}, 3501161526, id="untargeted"),
        pytest.param(THOUSAND, {"target": 5}, 3481941522, id="targeted"),
        pytest.param(THOUSAND, {"texture_class": 7}, 1833977837, id="texture_class"),
        pytest.param(THOUSAND, {"dictionary": "default-1"}, 1685088078, id="default-1"),
        pytest.param(
            THREE, {"dictionary": STORED_DICTIONARY, "pool_seed": 3}, 3802823085, id="directory"
        ),
    ],
)
def test_the_texture_checksum_is_that_of_the_first_release(victim, arguments, expected_checksum):
    env = gym.make(
        "patch_env:TexturePatch-v0", victim=victim, image=create_dark_image(), **arguments
    )
    assert env.unwrapped.episodes.space.get_identity()["textures"] == expected_checksum
