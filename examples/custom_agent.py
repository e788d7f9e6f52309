"""A custom agent: hill climbing, written as ask and tell.

The commands take it too: `patchattack attack --agent examples.custom_agent:HillClimb`.
"""

from typing import override

import numpy as np

import patch_env

BATCH_SIZE = 8
MUTATION_PROBABILITY = 0.3


class HillClimb(patch_env.Strategy):
    """Mutates the best action so far, and keeps a mutant that earns a higher reward."""

    @override
    def begin(self, search):
        self.best_action = None
        self.best_reward = -np.inf

    @override
    def ask(self):
        """Return integer actions [BATCH_SIZE, len(search.sizes)]. Each row costs one query."""
        random_actions = self.search.random(BATCH_SIZE)
        if self.best_action is None:
            return random_actions
        is_mutated = self.search.rng.random(random_actions.shape) < MUTATION_PROBABILITY
        return np.where(is_mutated, random_actions, self.best_action)

    @override
    def tell(self, actions, scores):
        best_index = scores.reward.argmax()
        if scores.reward[best_index] > self.best_reward:
            self.best_action = actions[best_index]
            self.best_reward = scores.reward[best_index]


def main(**attack_settings):
    result = patch_env.attack(agent=HillClimb(), **attack_settings)
    print(f"{result.status} in {result.queries} queries, over {result.area:.1%} of the image")


if __name__ == "__main__":
    main(victim="resnet50", target="lionfish")
