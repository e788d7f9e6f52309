"""The `advpatch` and `lavan` builders."""

import numpy as np
from dictionary_sources import create_colour_classifier, find_brightest_channels
from tiny import SIDE, create_dark_image

from patch_env import attack
from patch_env.dictionary.advpatch import (
    AdvPatchBuilder,
    AdvPatchSettings,
    LavanBuilder,
    LavanSettings,
)
from patch_env.dictionary.building import build_dictionary

BLUE = 2


def test_an_advpatch_is_one_patch_and_its_attack_one_query(tmp_path, task_list):
    source = create_colour_classifier()
    builder = AdvPatchBuilder(AdvPatchSettings(images=task_list, source=source, steps=40))
    dictionary = build_dictionary(builder, [BLUE], tmp_path / "patches")
    assert dictionary.load_textures(BLUE).shape == (1, 3, 14, 14)
    assert find_brightest_channels(dictionary, BLUE) == {BLUE}
    assert all(weight.grad is None for weight in source.network.parameters())
    result = attack(create_dark_image(), source, BLUE, preset="AdvPatch", dictionary=dictionary)
    assert result.success
    assert result.queries == 1
    assert result.area == 14**2 / SIDE**2


def test_a_lavan_patch_stops_early_and_transfers_to_other_images(tmp_path, task_list):
    source = create_colour_classifier()
    training_outputs = []

    def record_outputs(module, inputs, outputs):
        if inputs[0].requires_grad:
            training_outputs.extend(outputs)

    source.network.model.register_forward_hook(record_outputs)
    builder = LavanBuilder(LavanSettings(images=task_list, source=source, area=0.1))
    dictionary = build_dictionary(builder, [BLUE], tmp_path / "patches")
    assert 30 <= len(training_outputs) < 200
    settings = {"preset": "TPA_N1_10%", "agent": "random", "budget": 1, "dictionary": dictionary}
    for seed in (7, 8):
        red_image = create_dark_image(seed) * np.uint8([2, 1, 1])
        result = attack(red_image, source, BLUE, **settings)
        assert result.prediction == BLUE
        assert result.probability > 0.9
        assert result.white_box
