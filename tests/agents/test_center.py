"""The blind baseline."""

import numpy as np
import pytest
import torch
from tiny import SIDE, create_dark_image

from patch_env import InputError, attack


@pytest.fixture
def collect_candidates(textures):
    def collect_candidates(agent, score_sign=1):
        """Return the images that a failing attack scores, [queries, 3, SIDE, SIDE]."""
        batches = []

        def classify(images):
            batches.append(images.clone())
            scores = score_sign * images.mean((1, 2, 3))
            return torch.stack([scores * 0 + 5, scores, scores - 9], 1)

        settings = {"preset": "TPA_N2_1%", "dictionary": textures, "budget": 150}
        attack(create_dark_image(), classify, agent=agent, **settings)
        return torch.cat(batches)[-151:-1]  # The last image is the final check.

    return collect_candidates


def test_its_candidates_do_not_depend_on_the_scores(collect_candidates):
    assert torch.equal(collect_candidates("center"), collect_candidates("center", score_sign=-1))


@pytest.mark.parametrize("spread", [0.1, 0.2])
def test_all_of_its_patches_lie_around_the_centre(spread, collect_candidates):
    is_patch = (collect_candidates(f"center,spread={spread},batch=64") > 0.05).any(1)
    assert is_patch.sum((1, 2)).median() == 2 * 4**2
    _, *coordinates = np.nonzero(is_patch.numpy())
    assert np.mean(coordinates, 1) == pytest.approx([(SIDE - 1) / 2] * 2, abs=1.5)
    assert np.std(coordinates) == pytest.approx(spread * (SIDE - 4), rel=0.12)


@pytest.mark.parametrize("spread", ["0", "wide", "NaN"])
def test_an_invalid_spread_is_named(spread):
    with pytest.raises(InputError, match="spread must be"):
        attack(agent=f"center,spread={spread}")
