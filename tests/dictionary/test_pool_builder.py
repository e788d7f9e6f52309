"""The scripts that build the default dictionary."""

import pytest
import torch
from device.fixtures import accelerator as accelerator
from dictionary_sources import ConstantBuilder, create_colour_classifier
from PIL import Image
from tiny import SIDE

from patch_env.dictionary.building import build_dictionary
from patch_env.dictionary.transfer import TransferSettings
from patch_env.spaces.dictionary import DirectoryDictionary
from patch_env.spaces.shipped import PackedDictionary
from scripts.build_default_dictionary import pack_dictionary
from scripts.pool import LabelledImages, PoolBuilder, SelectionRound

RED, GREEN, BLUE = range(3)
# On a red and a green image, the first is the best on average, and the second is nearly as good
# on both. The third is worse on average, but the best on the red image.
CLASS_COLOURS = [(0, 0, 200), (0, 0, 190), (0, 255, 0)]


def create_pool_builder(directory, device="cpu"):
    for class_index, colour in enumerate(CLASS_COLOURS):
        (directory / str(class_index)).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(directory / f"{class_index}/0.png")
    pixels = torch.zeros(2, 3, SIDE, SIDE, dtype=torch.uint8)
    pixels[0, RED] = 20
    pixels[1, GREEN] = 20
    images = LabelledImages(pixels, torch.tensor([RED, GREEN]))
    settings = TransferSettings(
        sources=[create_colour_classifier(device=device)], count=1, steps=20
    )
    return PoolBuilder(settings, DirectoryDictionary(directory), images)


@pytest.fixture
def builder(tmp_path):
    return create_pool_builder(tmp_path / "initial")


def test_selection_prefers_a_complementary_texture_to_a_similar_one(builder):
    assert builder.select_classes(2, [SelectionRound(12, 3)]) == [0, 2]


def test_a_round_drops_the_textures_with_the_lowest_mean_margin(builder):
    assert builder.select_classes(2, [SelectionRound(12, 2), SelectionRound(12, 2)]) == [0, 1]


def test_tuning_starts_from_the_initial_texture_and_raises_its_class(builder, tmp_path):
    (texture,) = build_dictionary(builder, [BLUE], tmp_path / "pool").load_textures(BLUE)
    _, green_level, blue_level = texture.float().mean((1, 2))
    assert 128 < green_level < 250
    assert blue_level > 10


def test_the_pool_builds_on_an_accelerator(accelerator, tmp_path):
    builder = create_pool_builder(tmp_path / "initial", accelerator)
    class_indices = builder.select_classes(1, [SelectionRound(2, 2)])
    assert builder.device == accelerator
    assert (
        build_dictionary(builder, class_indices, tmp_path / "pool").list_classes() == class_indices
    )


def test_the_packed_files_open_as_the_default_dictionary(builder, tmp_path):
    base = build_dictionary(ConstantBuilder(0.2), range(3), tmp_path / "base")
    rebuilder = ConstantBuilder(0.8)
    rebuilder.manifest = rebuilder.manifest.replace(settings={"steps": 9})
    rebuilt = build_dictionary(rebuilder, [1], tmp_path / "rebuilt")
    pool = build_dictionary(builder, [2], tmp_path / "pool")
    pack_dictionary(tmp_path / "packed", base, rebuilt, pool, [2])

    packed = PackedDictionary(tmp_path / "packed")
    assert packed.load_textures(0).unique().tolist() == [51]
    assert packed.load_textures(1).unique().tolist() == [204]
    texture_ids, _ = packed.draw_pool(0)
    tuned, mirrored = packed.select_textures(texture_ids)
    assert tuned.equal(pool.load_textures(2)[0])
    assert mirrored.equal(tuned.flip(2))
