"""Building and resuming, whatever the builder, and the dictionary's format."""

import shlex

import gymnasium as gym
import pytest
import torch
from dictionary_sources import ConstantBuilder, create_colour_classifier
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError
from patch_env.cli import main
from patch_env.dictionary.advpatch import AdvPatchBuilder, AdvPatchSettings
from patch_env.dictionary.building import build_dictionary
from patch_env.dictionary.transfer import TransferBuilder, TransferSettings
from patch_env.spaces.dictionary import DirectoryDictionary
from patch_env.spaces.manifest import Manifest


def create_transfer_builder(source, **settings):
    return TransferBuilder(TransferSettings(sources=[source], count=1, steps=1, **settings))


def test_an_interrupted_build_resumes_and_repeats_no_texture(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        build_dictionary(ConstantBuilder(max_texture_count=4), [7, 3], tmp_path)
    with pytest.raises(InputError, match="unfinished: class 7 has 1 textures"):
        DirectoryDictionary(tmp_path).load_textures(7)
    builder = ConstantBuilder()
    assert build_dictionary(builder, [7, 3], tmp_path).load_textures(7).shape == (3, 3, 8, 8)
    assert builder.created_ids == [(7, 1), (7, 2)]


def test_resuming_with_other_settings_raises(tmp_path):
    source = create_colour_classifier()
    build_dictionary(create_transfer_builder(source), [0], tmp_path)
    with pytest.raises(InputError, match=r"stored settings\.seed=0, requested settings\.seed=1"):
        build_dictionary(create_transfer_builder(source, seed=1), [1], tmp_path)


def test_resuming_with_other_source_weights_raises(tmp_path):
    source = create_colour_classifier()
    build_dictionary(create_transfer_builder(source), [0], tmp_path)
    source.network.model[0].bias.data[0] = 2
    with pytest.raises(InputError, match="stored weights_sha256"):
        build_dictionary(create_transfer_builder(source), [1], tmp_path)


def test_resuming_with_other_source_code_raises(tmp_path):
    source = create_colour_classifier()
    build_dictionary(create_transfer_builder(source), [0], tmp_path)
    source.network.model[1] = torch.nn.Tanh()
    with pytest.raises(InputError, match="now gives other scores"):
        build_dictionary(create_transfer_builder(source), [1], tmp_path)


def test_other_images_raise_only_for_a_class_that_has_textures(tmp_path, task_list):
    settings = AdvPatchSettings(images=task_list, source=create_colour_classifier(), steps=1)
    build_dictionary(AdvPatchBuilder(settings), [0], tmp_path / "out")
    build_dictionary(AdvPatchBuilder(settings), [0], tmp_path / "out")
    Image.fromarray(create_dark_image(9)).save(task_list.with_name("0.png"))
    assert build_dictionary(AdvPatchBuilder(settings), [1], tmp_path / "out").list_classes() == [
        0,
        1,
    ]
    with pytest.raises(InputError, match="stored inputs_sha256"):
        build_dictionary(AdvPatchBuilder(settings), [0], tmp_path / "out")


def test_building_into_a_directory_of_other_images_raises(task_list):
    with pytest.raises(InputError, match="holds other images"):
        build_dictionary(ConstantBuilder(), [0], task_list.parent)


def test_a_nan_texture_is_never_written(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        build_dictionary(ConstantBuilder(torch.nan), [0], tmp_path)
    assert not DirectoryDictionary(tmp_path).list_classes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--count 0", "count must be greater than or equal to 1; got 0"),
        ("--seed -1", "seed must be greater than or equal to 0; got -1"),
        ("--area 0.1", "--area does not apply to --method transfer"),
        ("--method lavan", "--images is required for --method lavan"),
        ("--method paper --images x --source a b", "--source must be one model"),
        ("--method paper --images x --size 8", "size must be greater than or equal to 16; got 8"),
    ],
)
def test_an_invalid_option_is_named_before_any_model_loads(tmp_path, capsys, options, message):
    assert main(["dictionary", "build", f"--out={tmp_path}", *shlex.split(options)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("0/1.png", b"\x89PNG", r"1\.png cannot be read"),
        ("dictionary.json", b"{", "json is missing or damaged"),
        ("dictionary.json", b'{"format": 1}', "json is damaged: method is required"),
        ("dictionary.json", b'{"format": 9}', "has format 9"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file_name, content, message):
    build_dictionary(ConstantBuilder(), [0], tmp_path)
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        DirectoryDictionary(tmp_path).load_textures(0)


def test_a_texture_of_another_size_is_named(tmp_path):
    dictionary = build_dictionary(ConstantBuilder(), [0], tmp_path)
    Image.new("RGB", (9, 8)).save(tmp_path / "0/1.png")
    with pytest.raises(InputError, match=r"1\.png is 9 x 8"):
        dictionary.load_textures(0)


@pytest.mark.parametrize("field", [{"crop": 0.05}, {"crop": 2}, {"size": (8, 0)}, {"count": 0}])
def test_a_manifest_rejects_a_value_out_of_range(field):
    with pytest.raises(InputError, match=f"^{next(iter(field))}"):
        Manifest(**{"method": "paper", "count": 1, "size": (8, 8)} | field)


def test_a_directorys_pool_depends_on_pool_seed_and_not_on_seed(textures):
    def load_pool(**seeds):
        arguments = {
            "victim": RedRegionClassifier(),
            "image": create_dark_image(),
            "dictionary": textures,
        }
        env = gym.make("patch_env:TexturePatch-v0", **arguments, **seeds).unwrapped
        return env.episodes.space.get_textures(env.oracle.ledger().goal).tolist()

    default_pool = load_pool()
    assert load_pool(seed=5) == default_pool
    assert load_pool(pool_seed=0) == default_pool
    assert load_pool(pool_seed=5) != default_pool
