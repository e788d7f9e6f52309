"""Scoring on an accelerator: the same results as on the CPU, with few transfers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from device.fixtures import accelerator as accelerator
from tiny import RedRegionClassifier, create_dark_image
from torch.utils._python_dispatch import TorchDispatchMode

from patch_env import InputError, Victim, attack

ENVS = {
    "gray": ("MonochromePatch-v0", {"color": "gray"}),
    "rgb": ("MonochromePatch-v0", {"color": "rgb"}),
    "texture": ("TexturePatch-v0", {"patches": 2}),
    "pixel": ("PixelPatch-v0", {"patch_size": 2}),
}


class HostReadRecorder(TorchDispatchMode):
    """Records each operator that makes the host wait for values from the accelerator."""

    SYNCHRONISING_OPERATORS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        reads_device = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        writes_host = isinstance(output, torch.Tensor) and output.is_cpu
        synchronises = operator.overloadpacket.__name__ in self.SYNCHRONISING_OPERATORS
        if reads_device and (writes_host or synchronises):
            self.operators.append(operator)
        return output


@pytest.fixture(params=ENVS)
def make_envs(request):
    """A function from a victim to five reset envs, for each kind of patch."""
    env_id, arguments = ENVS[request.param]

    def make_envs(victim):
        envs = gym.make_vec(
            env_id, 5, victim=victim, image=create_dark_image(), step="all", **arguments
        )
        envs.action_space.seed(0)
        envs.reset(seed=0)
        return envs

    return make_envs


def test_a_step_reads_from_the_accelerator_once(accelerator, make_envs):
    envs = make_envs(Victim(RedRegionClassifier(50), output="logits", device=accelerator))
    with HostReadRecorder() as recorder:
        for _ in range(3):
            envs.step(envs.action_space.sample())
    assert len(recorder.operators) == 3


def test_the_accelerator_gives_the_cpus_rewards_and_images(accelerator, make_envs):
    cpu_envs = make_envs(Victim(RedRegionClassifier(), device="cpu"))
    device_envs = make_envs(Victim(RedRegionClassifier(), device=accelerator))
    for _ in range(5):
        actions = cpu_envs.action_space.sample()
        _, expected_rewards, *_ = cpu_envs.step(actions)
        _, rewards, *_ = device_envs.step(actions)
        assert rewards == pytest.approx(expected_rewards, abs=1e-4)
    assert np.array_equal(device_envs.oracle.best.image, cpu_envs.oracle.best.image)


@pytest.mark.parametrize(
    ("victim_arguments", "env_arguments"),
    [
        pytest.param({"backend": "incremental"}, {}, id="incremental"),
        pytest.param({"channel_order": "bgr", "mean": 0.1, "std": 0.5}, {}, id="preprocessing"),
        pytest.param({"batch_limit": 2}, {}, id="batch_limit"),
        pytest.param({}, {"feedback": "top5"}, id="top5"),
        pytest.param({}, {"feedback": "label"}, id="label"),
        pytest.param({}, {"defence": "lgs"}, id="lgs"),
        pytest.param(
            {},
            {"episode": "attack", "step": "patch", "observation": "image"},
            id="image observation",
        ),
    ],
)
def test_an_option_gives_the_cpus_steps(accelerator, victim_arguments, env_arguments):
    def run_steps(device):
        victim = Victim(RedRegionClassifier(), device=device, **victim_arguments)
        arguments = {"victim": victim, "image": create_dark_image(), "step": "all", **env_arguments}
        envs = gym.make_vec("TexturePatch-v0", 5, render_mode="rgb_array", **arguments)
        envs.action_space.seed(0)
        envs.reset(seed=0)
        for _ in range(3):
            observations, rewards, *_ = envs.step(envs.action_space.sample())
        return observations, rewards, envs.render()

    torch.testing.assert_close(run_steps(accelerator), run_steps("cpu"), atol=1e-3, rtol=1e-3)


def test_the_batch_shrinks_when_the_accelerator_runs_out_of_memory(accelerator):
    model = RedRegionClassifier(50).to(accelerator)

    def score_small_batch(images):
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return model(images)

    settings = {"preset": "MPA_RGB", "agent": "random", "budget": 40, "device": accelerator}
    expected = attack(create_dark_image(), model, **settings)
    assert attack(create_dark_image(), score_small_batch, **settings).patches == expected.patches


def test_an_absent_device_raises():
    with pytest.raises(InputError, match="'cuda:99' is not present"):
        Victim(RedRegionClassifier(), device="cuda:99")
