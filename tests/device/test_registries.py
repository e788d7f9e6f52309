"""Every registered env, agent, defence, builder and command runs once on the accelerator."""

import argparse
import shlex
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
import torch
from device import models
from device.fixtures import accelerator as accelerator
from PIL import Image
from rollouts import ENV_IDS
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from patch_env import InputError, Victim, attack
from patch_env.agents.catalogue import AGENTS, resolve_agent
from patch_env.agents.presets import find_preset
from patch_env.cli import create_parser, main
from patch_env.cli.dictionaries import BUILDERS
from patch_env.defences.catalogue import FILTERS, HARDENED
from patch_env.victims.zoo import load_model

IMAGE = np.random.default_rng(0).integers(0, 12, (models.IMAGE_SIDE,) * 2 + (3,), np.uint8)
MAX_STEPS_PER_QUERY = 100
PRESETS = ["TPA_N2_4%", "MPA_RGB", "Pixel_8", "DevoPatch", "LaVAN_4%"]

VICTIM = "--victim device.models:RED_DETECTOR --size 48 --device {device}"
BENCH = f"bench --tasks {{images}} --budget 8 {VICTIM}"
EVALUATE = f"evaluate --tasks {{images}} --limit 1 --areas 2 --budget 2 {VICTIM}"
TRAIN = f"train --tasks {{images}} --queries 64 --eval-every 64 --envs 2 --budget 4 {VICTIM}"
HARDEN = f"harden --tasks {{labelled}} --restrict-classes --epochs 1 --batch-size 9 --flip {VICTIM}"
BUILD = "dictionary build --classes 0 --steps 3 --device {device}"
BUILDER_OPTIONS = {
    "transfer": "--source device.models:RED_DETECTOR --count 1",
    "paper": "--source device.models:NARROW_VGG --images {images} --count 1 --size 16 --steps 5",
    "advpatch": "--source device.models:RED_DETECTOR --images {images}",
    "lavan": "--source device.models:RED_DETECTOR --images {images}",
}
COMMAND_LINES = {
    "attack": [f"attack {{images}}/0/0.png --budget 8 --grad-cam {VICTIM}"],
    "bench": [f"{BENCH} --together 2 --target 1"],
    "evaluate": [f"{EVALUATE} --defence none patchcleanser"],
    "harden": [HARDEN, f"{HARDEN} --recipe greedy"],
    "train": [TRAIN, f"{TRAIN} --algorithm learned"],
    "report": ["report {run}"],
    "replay": [f"replay {{run}} {VICTIM}"],
    "export": ["export {run}"],
    "dictionary build": [f"{BUILD} {BUILDER_OPTIONS['transfer']}"],
    "dictionary import": ["dictionary import {released}"],
    "table build": [f"table build --tasks {{images}} --limit 1 {VICTIM}"],
    "table bench": ["table bench --agent pretrained --victim resnet18 --seeds 1"],
    "dictionary show": ["dictionary show --classes 0"],
}
COMMANDS_WITHOUT_MODEL = {"report", "export", "table bench", "dictionary import", "dictionary show"}


def list_commands(parser, prefix=""):
    """Return each leaf command of `parser`, such as "dictionary build"."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return [
                command
                for name, subparser in action.choices.items()
                for command in list_commands(subparser, f"{prefix} {name}")
            ]
    return [prefix.strip()]


def find_suitable_preset(agent):
    for preset in (*PRESETS, "Grid"):
        with suppress(InputError):
            resolve_agent(agent, find_preset(preset, False))
            return preset
    pytest.fail(f"agent {agent} suits none of {PRESETS}")


@pytest.fixture
def input_devices():
    models.input_devices.clear()
    return models.input_devices


@pytest.fixture
def victim(accelerator):
    return Victim(models.RedDetector(), size=models.IMAGE_SIDE, device=accelerator)


@pytest.fixture(scope="module")
def run_command(accelerator, tmp_path_factory):
    """A function that runs a command line of the tables above, and returns its `--out` path."""
    directory = tmp_path_factory.mktemp("commands")
    paths = {"images": directory / "images", "released": directory / "released"}
    (paths["images"] / "0").mkdir(parents=True)
    for number in range(2):
        Image.fromarray(IMAGE + number).save(paths["images"] / f"0/{number}.png")
    paths["labelled"] = directory / "labelled"
    for number in range(10):
        path = paths["labelled"] / f"{number % 2}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGE + number).save(path)
    patch_path = paths["released"] / "t-label_0/a/b/c/patch_with_mask.pt"
    patch_path.parent.mkdir(parents=True)
    torch.save([torch.ones(3, 8, 8, device=accelerator)] * 2, patch_path)

    def run_command(line):
        output_path = tmp_path_factory.mktemp("output") / "out.png"
        arguments = [word.format(device=accelerator, **paths) for word in shlex.split(line)]
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("PATCHATTACK_TRACEBACK", "1")
            assert main([*arguments, f"--out={output_path}"]) == 0
        return output_path

    paths["run"] = run_command(BENCH)
    return run_command


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env(accelerator, victim, input_devices, env_id):
    single_env = gym.make(env_id, victim=victim, image=IMAGE)
    vector_env = gym.make_vec(env_id, 2, victim=victim, image=IMAGE)
    for env in (single_env, vector_env):
        env.action_space.seed(0)
        env.reset(seed=0)
        input_devices.clear()
        for _ in range(MAX_STEPS_PER_QUERY):
            env.step(env.action_space.sample())
            if input_devices:
                break
        assert set(input_devices) == {accelerator}


@pytest.mark.parametrize("agent", AGENTS)
def test_agent(accelerator, run_command, input_devices, agent):
    if agent == "policy":
        settings = {"agent": f"policy,path={run_command(TRAIN)}"}
    else:
        settings = {"agent": agent, "preset": find_suitable_preset(agent)}
    if agent == "surrogate_gradient":
        settings["agent"] += ",surrogates=device.models:NARROW_VGG"
    if agent == "adaptive":  # The patch exceeds the certified area.
        settings["defence"] = "patchcleanser,area=0.1"
        settings["preset"] = "LaVAN_12px"
    input_devices.clear()
    # No patch reaches this threshold, so the agent uses its whole budget.
    result = attack(IMAGE, models.RedDetector(1.0), budget=40, device=accelerator, **settings)
    assert result.queries == 40
    assert set(input_devices) == {accelerator}


@pytest.mark.parametrize("preset", PRESETS)
def test_successful_attack(accelerator, victim, input_devices, preset):
    assert attack(IMAGE, victim, preset=preset, budget=60).success
    assert set(input_devices) == {accelerator}


@pytest.mark.parametrize("defence", [*FILTERS, "patchcleanser"])
def test_input_defence(accelerator, victim, input_devices, defence):
    result = attack(IMAGE, victim, defence=defence, preset="MPA_RGB", agent="random", budget=2)
    assert result.queries > 0
    assert set(input_devices) == {accelerator}


@pytest.mark.parametrize("defence", HARDENED)
def test_hardened_model_takes_the_accelerator_by_default(
    accelerator, tmp_path, monkeypatch, defence
):
    # Initialising 60 million weights takes seconds, and the checkpoint overwrites them.
    for initialiser in ("kaiming_uniform_", "kaiming_normal_"):
        monkeypatch.setattr(nn.init, initialiser, lambda *args, **kwargs: None)
    with torch.device("meta"):
        weights = load_model(defence, pretrained=False).module.state_dict()
    # Expanded scalars keep the checkpoint small.
    zeros = {
        name: torch.zeros((), dtype=weight.dtype).expand(weight.shape)
        for name, weight in weights.items()
    }
    torch.save(zeros, tmp_path / "zeros.pt")
    victim = Victim(defence, checkpoint=tmp_path / "zeros.pt", size=32)
    devices = set()

    def record_device(module, inputs):
        if isinstance(module, nn.Conv2d):
            devices.add(inputs[0].device)

    with register_module_forward_pre_hook(record_device):
        gym.make("MonochromePatch-v0", victim=victim, image=IMAGE).reset(seed=0)
    assert devices == {accelerator}


@pytest.mark.parametrize("method", BUILDERS)
def test_builder(accelerator, run_command, input_devices, method):
    dictionary_path = run_command(f"{BUILD} --method {method} {BUILDER_OPTIONS[method]}")
    assert (dictionary_path / "0/0.png").exists()
    assert set(input_devices) == {accelerator}


@pytest.mark.parametrize("command", list_commands(create_parser()))
def test_command(accelerator, run_command, input_devices, command):
    for line in COMMAND_LINES[command]:
        input_devices.clear()
        assert run_command(line).exists()
        assert set(input_devices) == (set() if command in COMMANDS_WITHOUT_MODEL else {accelerator})
