import shutil
from pathlib import Path

import pytest
import torch
from device.fixtures import accelerator as accelerator
from dictionary_sources import create_colour_classifier, find_brightest_channels
from tiny import RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import InputError, Victim, attack
from patch_env.cli import main
from patch_env.dictionary.building import build_dictionary
from patch_env.dictionary.optimiser import PatchOptimiser
from patch_env.dictionary.transfer import TransferBuilder, TransferSettings
from patch_env.inputs.images import get_sample_image_path
from patch_env.spaces.dictionary import DirectoryDictionary

COLOURS = create_colour_classifier()


def create_builder(*sources, **settings):
    return TransferBuilder(TransferSettings(sources=sources, **settings))


@pytest.fixture(scope="module")
def colour_dictionary(tmp_path_factory):
    path = tmp_path_factory.mktemp("colours")
    options = ["--source", f"{__name__}:COLOURS", "--count=2", "--steps=30", f"--out={path}"]
    assert main(["dictionary", "build", "--classes", "red", "2", *options]) == 0
    return DirectoryDictionary(path)


@pytest.fixture
def step_indices(monkeypatch):
    """The index of each optimiser step that is taken."""
    indices = []
    step = PatchOptimiser.step

    def record_step(optimiser, *arguments):
        indices.append(optimiser.step_count)
        step(optimiser, *arguments)

    monkeypatch.setattr(PatchOptimiser, "step", record_step)
    return indices


def test_each_texture_takes_its_classs_colour(colour_dictionary):
    assert find_brightest_channels(colour_dictionary, 0) == {0}
    assert find_brightest_channels(colour_dictionary, 2) == {2}


def test_the_manifest_records_the_method_and_settings(colour_dictionary):
    assert colour_dictionary.manifest.method == "transfer"
    assert colour_dictionary.manifest.settings["steps"] == 30


@pytest.mark.parametrize("preset", ["TPA_N3_2%", "TPA_N3_10%"])
def test_the_textures_attack_their_source_at_any_patch_size(colour_dictionary, preset):
    result = attack(
        create_dark_image(), COLOURS, "blue", preset=preset, dictionary=colour_dictionary.path
    )
    assert result.success
    assert result.white_box
    assert result.dictionary == str(colour_dictionary.path)


def test_an_attack_on_another_architecture_is_black_box(colour_dictionary):
    assert not attack(
        create_dark_image(), RedRegionClassifier(), dictionary=colour_dictionary, budget=5
    ).white_box


def test_a_victim_with_other_classes_raises(colour_dictionary):
    with pytest.raises(InputError, match="is for other classes"):
        attack(
            create_dark_image(),
            Victim(RedRegionClassifier(), classes=list("abc")),
            dictionary=colour_dictionary,
        )


def test_a_build_changes_neither_its_source_nor_the_global_generator(tmp_path):
    source = create_colour_classifier()
    rng_state = torch.get_rng_state()
    build_dictionary(create_builder(source, count=1, steps=2), [1], tmp_path)
    assert all(weight.grad is None for weight in source.network.parameters())
    assert type(source.network.model[1]) is nn.ReLU
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize(
    ("owner", "method_name", "call_count", "expected_step_count"),
    [
        pytest.param(PatchOptimiser, "step", 10, 30, id="before the first checkpoint"),
        pytest.param(PatchOptimiser, "step", 27, 5, id="after the first checkpoint"),
        pytest.param(DirectoryDictionary, "write_texture", 1, 0, id="between two textures"),
    ],
)
def test_a_resumed_build_equals_an_uninterrupted_one(
    tmp_path, colour_dictionary, step_indices, owner, method_name, call_count, expected_step_count
):
    builder = create_builder(COLOURS, count=2, steps=30)
    method = getattr(owner, method_name)
    calls = []

    def call_or_interrupt(*arguments):
        if len(calls) == call_count:
            raise KeyboardInterrupt
        calls.append(arguments)
        method(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(owner, method_name, call_or_interrupt)
        build_dictionary(builder, [0], tmp_path)
    step_indices.clear()
    resumed = build_dictionary(builder, [0], tmp_path)
    assert resumed.load_textures(0).equal(colour_dictionary.load_textures(0))
    assert len(step_indices) == expected_step_count
    assert not list(tmp_path.glob(".*"))


def test_a_released_versions_checkpoint_resumes(tmp_path, step_indices):
    path = shutil.copytree(Path(__file__).with_name("stored") / "unfinished", tmp_path / "copy")
    dictionary = build_dictionary(
        create_builder("stored_victims:THREE", count=1, steps=30), [2], path
    )
    assert step_indices == [25, 26, 27, 28, 29]
    assert dictionary.list_classes() == [2]


@pytest.mark.parametrize("first_on_accelerator", [False, True])
def test_sources_may_be_on_different_devices(accelerator, tmp_path, first_on_accelerator):
    devices = [accelerator, "cpu"] if first_on_accelerator else ["cpu", accelerator]
    sources = [create_colour_classifier(device=device) for device in devices]
    dictionary = build_dictionary(create_builder(*sources, count=1, steps=10), [2], tmp_path)
    assert find_brightest_channels(dictionary, 2) == {2}


@pytest.mark.download
def test_a_texture_from_a_pretrained_source_makes_its_class_the_prediction(tmp_path):
    name = "timm:test_resnet.r160_in1k"
    lionfish = 396
    dictionary = build_dictionary(create_builder(name, count=1, steps=60), [lionfish], tmp_path)
    victim = Victim(name)
    settings = {"preset": "TPA_N3_10%", "agent": "random", "budget": 30}
    assert victim.predict(victim.prepare(get_sample_image_path())).argmax() != lionfish
    assert attack(
        get_sample_image_path(), victim, lionfish, dictionary=dictionary, **settings
    ).success
