"""TorchRL's PPO on a tensor env, with the policy and its data on the victim's device.

It needs `pip install torchrl`.
"""

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss

from patch_env.envs.torchrl import TorchRLEnv

ENV_COUNT = 32
EPOCH_COUNT = 4


def create_networks(env):
    """Return a Gaussian policy over actions in [-1, 1], and its critic."""
    input_length = env.observation_spec["observation"].shape[-1]
    action_length = env.action_spec.shape[-1]
    network = nn.Sequential(
        MLP(input_length, 2 * action_length, num_cells=[32]), NormalParamExtractor()
    )
    policy = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(input_length, 1, num_cells=[32]), ["observation"])
    return policy.to(env.device), critic.to(env.device)


def main(update_count=30, **env_arguments):
    """Train on episodes of one patch and one query. Return each update's success rate."""
    torch.manual_seed(0)
    envs = gym.make_vec(
        "patch_env:TexturePatch-v0",
        ENV_COUNT,
        action="continuous",
        array_type="torch",
        **env_arguments,
    )
    env = TorchRLEnv(envs)
    policy, critic = create_networks(env)
    ppo = ClipPPOLoss(policy, critic, normalize_advantage=True, entropy_bonus=False)
    ppo.make_value_estimator(gamma=1.0)
    optimizer = torch.optim.Adam(ppo.parameters(), lr=0.01)

    success_rates = []
    for update in range(update_count):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            rollout = env.rollout(1, policy)
            ppo.value_estimator(rollout)
        for _ in range(EPOCH_COUNT):
            losses = ppo(rollout.flatten())
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            optimizer.step()
        success_rates.append(rollout["next", "info", "success"].float().mean().item())
        reward = rollout["next", "reward"].mean()
        print(f"update {update}: mean reward {reward:.2f}, success rate {success_rates[-1]:.0%}")
    return success_rates


if __name__ == "__main__":
    main(victim="resnet50", target="lionfish", patch_area=0.1)
