import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from stored_victims import THOUSAND, THREE
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, attack
from patch_env.spaces import shipped
from patch_env.spaces.shipped import SHIPPED_DIRECTORY, PackedDictionary, open_dictionary
from patch_env.victims.network import hash_architecture
from patch_env.victims.zoo import PAPER_VICTIMS, load_model

DEFAULT_DIRECTORY = SHIPPED_DIRECTORY / "default"


def load_pool(victim, **arguments):
    """Return the textures that an untargeted env offers: uint8 [count, 3, height, width]."""
    env = gym.make(
        "patch_env:TexturePatch-v0", victim=victim, image=create_dark_image(), **arguments
    )
    env.reset(seed=arguments.get("seed"))
    return env.unwrapped.episodes.space.get_textures(env.unwrapped.oracle.ledger().goal)


def list_pool_classes():
    """Return the class of each texture in the default pool."""
    texture_ids, _ = open_dictionary(None).draw_pool(0)
    return [class_index for class_index, _ in texture_ids]


def compute_fingerprint(model_name):
    with torch.device("meta"):
        return hash_architecture(load_model(model_name, pretrained=False).module)


def test_every_class_has_eight_distinct_textures():
    dictionary = open_dictionary(None)
    hashes = set()
    for class_index in range(1000):
        textures = dictionary.load_textures(class_index).numpy()
        assert textures.shape == (8, 3, 48, 48)
        hashes.update(hash(texture.tobytes()) for texture in textures)
    assert len(hashes) == 8000


def test_the_default_dictionary_fits_in_16_megabytes():
    assert sum(path.stat().st_size for path in DEFAULT_DIRECTORY.iterdir()) <= 16e6


@pytest.mark.parametrize("seeds", [{"seed": 1}, {"seed": 2, "pool_seed": 5}])
def test_the_pool_is_the_same_for_every_seed_and_any_classes(seeds):
    pool = load_pool(THREE)
    assert len(pool.unique(dim=0)) == 30
    label = min(set(range(1000)) - set(list_pool_classes()))
    assert load_pool(THOUSAND, label=label, **seeds).equal(pool)


def test_a_label_in_the_pool_replaces_only_its_own_textures():
    pool = load_pool(THOUSAND, label=list_pool_classes()[4])
    is_replaced = (pool != load_pool(THREE)).flatten(1).any(1)
    assert is_replaced.nonzero().flatten().tolist() == [4, 5]
    assert len(pool.unique(dim=0)) == 30


def test_a_target_among_other_classes_raises_and_names_the_build_command():
    with pytest.raises(InputError, match="patchattack dictionary build --source YOUR_MODEL"):
        gym.make(
            "patch_env:TexturePatch-v0",
            victim=RedRegionClassifier(),
            image=create_dark_image(),
            target=1,
        )


@pytest.mark.parametrize("file_name", ["dictionary.json", "classes-750-999.zip", "pool.zip"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "overwritten"])
def test_a_damaged_file_raises_one_line_that_says_to_reinstall(tmp_path, file_name, damage):
    directory = shutil.copytree(DEFAULT_DIRECTORY, tmp_path / "copy")
    path = directory / file_name
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    elif damage == "truncated":
        path.write_bytes(content[:500])
    else:
        path.write_bytes(content[:99] + bytes(9) + content[108:])
    with pytest.raises(InputError, match=r"^[^\n]*: reinstall patchattack-gym$"):
        dictionary = PackedDictionary(directory)
        dictionary.load_textures(750)
        texture_ids, _ = dictionary.draw_pool(0)
        dictionary.select_textures(texture_ids)


def test_no_source_has_the_architecture_of_a_benchmark_victim():
    source_fingerprints = set(open_dictionary(None).manifest.sources.values())
    assert compute_fingerprint("timm:resnet18") in source_fingerprints
    for name in (*PAPER_VICTIMS, "timm:vit_small_patch16_224"):
        assert compute_fingerprint(name) not in source_fingerprints


def test_the_last_class_is_attacked_with_its_own_textures():
    result = attack(create_dark_image(), THOUSAND, 999, budget=4)
    assert {patch["texture_class"] for patch in result.patches} == {999}


def test_the_legacy_dictionary_reads_classes_from_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "user_cache_path", lambda name: tmp_path)
    class_directory = tmp_path / "dictionary-187267c522c2/999"
    class_directory.mkdir(parents=True)
    for number in range(8):
        Image.fromarray(create_dark_image(number)).save(class_directory / f"{number}.png")
    textures = open_dictionary("default-1").load_textures(999)
    assert np.array_equal(textures[3].permute(1, 2, 0), create_dark_image(3))
