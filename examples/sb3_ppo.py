"""Stable-Baselines3's PPO on a vector env, which calls the victim once for each step."""

from contextlib import suppress

import gymnasium as gym
from stable_baselines3 import PPO

import patch_env

ENV_COUNT = 16


def main(budget=1000, logdir="runs/sb3_ppo", **env_arguments):
    envs = gym.make_vec("patch_env:TexturePatch-v0", ENV_COUNT, budget=budget, **env_arguments)
    model = PPO(
        "MlpPolicy",
        patch_env.SB3VecEnv(envs),
        # Episodes are one step long. By default PPO would collect 2,048 in each env per update.
        n_steps=1,
        batch_size=ENV_COUNT,
        n_epochs=2,
        learning_rate=0.003,
        gamma=1,
        tensorboard_log=logdir,
        device="cpu",  # The policy is small. The victim has its own device.
    )
    with suppress(patch_env.BudgetExhausted):
        model.learn(budget)
    best = envs.oracle.best
    print(f"best reward {best.reward:.2f} in {envs.oracle.queries} queries; action {best.action}")


if __name__ == "__main__":
    main(victim="resnet50", target="lionfish")
