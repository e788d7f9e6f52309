"""PPO on attack episodes in one file, compared with `random` and `guided` on held-out images.

Run `python examples/ppo_attack.py [TRAINING_TASKS TEST_TASKS]`. By default it downloads Imagenette.
"""

import sys
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import patch_env
from patch_env.inputs.tasks import read_tasks

PATCH_COUNT = 2
MAX_QUERIES = 32
EPISODE_ARGUMENTS = {"episode": "attack", "patches": PATCH_COUNT, "max_queries": MAX_QUERIES}
TEST_TASK_COUNT = 200

ENV_COUNT = 64
ROLLOUT_STEPS = 16
ROLLOUT_SIZE = ENV_COUNT * ROLLOUT_STEPS
EPOCH_COUNT = 4
MINIBATCH_SIZE = 256
LEARNING_RATE = 3e-3
DISCOUNT = 0.8
GAE_LAMBDA = 0.5
CLIP_RANGE = 0.2
VALUE_LOSS_WEIGHT = 0.5
MAX_GRADIENT_NORM = 0.5


def create_mlp(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, output_size))


class ActorCritic(nn.Module):
    """A policy with one categorical distribution for each action component, and its critic."""

    def __init__(self, envs):
        super().__init__()
        self.action_sizes = envs.single_action_space.nvec.tolist()
        (observation_size,) = envs.single_observation_space.shape
        self.actor = create_mlp(observation_size, sum(self.action_sizes))
        self.critic = create_mlp(observation_size, 1)

    def _create_distributions(self, observations):
        component_logits = self.actor(observations).split(self.action_sizes, dim=1)
        return [Categorical(logits=logits) for logits in component_logits]

    def sample_actions(self, observations):
        """Return integer actions [batch, components]."""
        distributions = self._create_distributions(observations)
        return torch.stack([distribution.sample() for distribution in distributions], dim=1)

    def compute_log_probabilities(self, observations, actions):
        """Return the log-probability [batch] of each whole action."""
        pairs = zip(self._create_distributions(observations), actions.T, strict=True)
        return sum(distribution.log_prob(component) for distribution, component in pairs)

    def estimate_values(self, observations):
        return self.critic(observations).squeeze(1)


class Rollout(NamedTuple):
    """Transitions, along the first axis of each tensor."""

    observations: Tensor
    actions: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor


def compute_advantages(td_errors, dones):
    """Return generalised advantage estimates. All three tensors are [steps, envs]."""
    advantages = td_errors.clone()
    for step in reversed(range(len(td_errors) - 1)):
        advantages[step] += DISCOUNT * GAE_LAMBDA * ~dones[step] * advantages[step + 1]
    return advantages


@torch.no_grad()
def collect_rollout(policy, envs, observations):
    """Step the envs `ROLLOUT_STEPS` times. Return the rollout and the next observations."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        inputs = torch.from_numpy(observations)
        actions = policy.sample_actions(inputs)
        observations, rewards, terminated, truncated, info = envs.step(actions)

        # An env that ended has been reset already. A truncated attack could have continued, so
        # its final observation keeps its value; a success has none.
        next_inputs = torch.tensor(observations)
        for index in np.flatnonzero(truncated):
            next_inputs[index] = torch.from_numpy(info["final_obs"][index])
        next_values = policy.estimate_values(next_inputs) * torch.from_numpy(~terminated)
        td_targets = torch.from_numpy(rewards).float() + DISCOUNT * next_values
        steps.append((inputs, actions, td_targets, torch.from_numpy(terminated | truncated)))

    inputs, actions, td_targets, dones = map(torch.stack, zip(*steps, strict=True))
    inputs = inputs.flatten(0, 1)
    actions = actions.flatten(0, 1)
    values = policy.estimate_values(inputs)
    advantages = compute_advantages(td_targets - values.view_as(td_targets), dones).flatten()
    log_probabilities = policy.compute_log_probabilities(inputs, actions)
    rollout = Rollout(inputs, actions, log_probabilities, advantages, returns=values + advantages)
    return rollout, observations


def compute_loss(policy, minibatch):
    """Return PPO's clipped policy loss, plus the critic's squared error."""
    log_probabilities = policy.compute_log_probabilities(minibatch.observations, minibatch.actions)
    ratios = (log_probabilities - minibatch.log_probabilities).exp()
    clipped_ratios = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    advantages = minibatch.advantages - minibatch.advantages.mean()
    advantages = advantages / (advantages.std() + 1e-8)
    policy_loss = -torch.min(ratios * advantages, clipped_ratios * advantages).mean()
    values = policy.estimate_values(minibatch.observations)
    value_loss = (values - minibatch.returns).square().mean()
    return policy_loss + VALUE_LOSS_WEIGHT * value_loss


def train_actor_critic(queries, **env_arguments):
    """Return a policy that was trained on at most `queries` queries."""
    torch.manual_seed(0)
    envs = gym.make_vec(
        "patch_env:TexturePatch-v0", ENV_COUNT, **EPISODE_ARGUMENTS, **env_arguments
    )
    policy = ActorCritic(envs)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    observations, _ = envs.reset(seed=0)
    while envs.oracle.queries + ROLLOUT_SIZE <= queries:
        rollout, observations = collect_rollout(policy, envs, observations)
        for _ in range(EPOCH_COUNT):
            for indices in torch.randperm(ROLLOUT_SIZE).split(MINIBATCH_SIZE):
                minibatch = Rollout(*(tensor[indices] for tensor in rollout))
                optimiser.zero_grad()
                compute_loss(policy, minibatch).backward()
                nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRADIENT_NORM)
                optimiser.step()
    return policy


class PolicyStrategy(patch_env.Strategy):
    """The trained policy as an agent, so that its queries are counted like any other agent's.

    `attack` seeds torch for it, so the same `seed` gives the same samples.
    """

    places_all_patches = True

    def __init__(self, policy):
        self.policy = policy

    def run(self, search):
        envs = search.envs(1, step="patch", **EPISODE_ARGUMENTS)
        observations, _ = envs.reset()
        while not search.over:
            actions = self.policy.sample_actions(torch.from_numpy(observations))
            observations, *_ = envs.step(actions)


def print_query_cost(name, tasks, **attack_settings):
    """Attack the tasks, and print all queries, those of failures too, over the successes."""
    results = [patch_env.attack(task.image, label=task.label, **attack_settings) for task in tasks]
    query_count = sum(result.queries for result in results)
    success_count = sum(result.success for result in results)
    queries_per_success = query_count / success_count if success_count else float("inf")
    print(f"{name}: {success_count} successes, at {queries_per_success:.1f} queries each")


def main(
    training_tasks="imagenette:train",
    test_tasks="imagenette:val",
    queries=150_000,
    area_percent=1,
    **settings,
):
    policy = train_actor_critic(
        queries, tasks=training_tasks, patch_area=area_percent / 100, **settings
    )
    tasks = read_tasks(test_tasks)[:TEST_TASK_COUNT]
    preset = f"TPA_N{PATCH_COUNT}_{area_percent}%"
    agents = {"ppo": PolicyStrategy(policy), "random": "random", "guided": "guided"}
    for name, agent in agents.items():
        print_query_cost(name, tasks, agent=agent, preset=preset, budget=MAX_QUERIES, **settings)


if __name__ == "__main__":
    main(*sys.argv[1:], victim="timm:test_resnet.r160_in1k")
