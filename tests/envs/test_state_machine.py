"""Any sequence of reset, step, commit and pin matches a reference model, in each interface."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from rollouts import make_env, make_vector_env, run_step
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import BudgetExhausted, SB3VecEnv

TASK_COUNT = 3
BUDGET = 5
SIGMA = 100
INDICES = st.integers(0, TASK_COUNT - 1)
COORDINATES = st.sampled_from([0, 8, 17, 30, 39, SIDE - 1])
ACTIONS = st.tuples(*[COORDINATES] * 4, st.sampled_from([0, 140, 255]), st.just(7), st.just(9))


class Outcome(NamedTuple):
    success: bool
    area: float
    reward: float


class ReferenceTask:
    """An unoptimised implementation of one task."""

    def __init__(self, index):
        self.image = create_dark_image(index)
        self.is_covered = np.zeros((SIDE, SIDE), bool)
        self.outcomes = []

    def paint(self, action):
        top, bottom = sorted(action[0:4:2])
        left, right = sorted(action[1:4:2])
        image = self.image.copy()
        is_covered = self.is_covered.copy()
        image[top : bottom + 1, left : right + 1] = action[4:]
        is_covered[top : bottom + 1, left : right + 1] = True
        return image, is_covered

    def query(self, action):
        image, is_covered = self.paint(action)
        logits = RedRegionClassifier()(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0].double()
        reward = (1 - logits.softmax(0)[0]).log().item() - is_covered.sum() / SIGMA**2
        self.outcomes.append(Outcome(logits.argmax().item() != 0, is_covered.mean(), reward))
        return self.outcomes[-1]


class SingleInterface:
    """`reset` returns the task indices, and `step` the outcomes and the next task indices."""

    def __init__(self, arguments):
        self.env = make_env(**arguments)
        self.commit = self.env.commit

    def reset(self, options):
        _, info = self.env.reset(options=options)
        return [info["index"]]

    def step(self, actions):
        step = run_step(self.env, actions[0])
        assert step.terminated
        return [(step.info["success"], step.info["area"], step.reward)], self.reset(None)


class VectorInterface:
    def __init__(self, arguments):
        self.env = make_vector_env(2, **arguments)
        self.commit = self.env.commit

    def reset(self, options):
        _, info = self.env.reset(options=options)
        return info["index"].tolist()

    def step(self, actions):
        _, rewards, _, _, info = self.env.step(np.array(actions))
        return zip(info["success"], info["area"], rewards, strict=True), info["index"].tolist()


class SB3Interface:
    def __init__(self, arguments):
        self.env = make_vector_env(2, **arguments)
        self.sb3_env = SB3VecEnv(self.env)

    def commit(self, action, index):
        self.sb3_env.env_method("commit", action, index)

    def reset(self, options):
        self.sb3_env.set_options(options)
        self.sb3_env.reset()
        return [info["index"] for info in self.sb3_env.reset_infos]

    def step(self, actions):
        _, rewards, _, infos = self.sb3_env.step(np.array(actions))
        outcomes = [
            (info["is_success"], info["area"], reward)
            for info, reward in zip(infos, rewards, strict=True)
        ]
        return outcomes, [info["index"] for info in self.sb3_env.reset_infos]


class OracleMachine(RuleBasedStateMachine):
    def __init__(self, interface_type):
        super().__init__()
        arguments = {"patches": 1, "color": "rgb", "sigma": SIGMA, "budget": BUDGET}
        arguments["tasks"] = [(create_dark_image(index), 0) for index in range(TASK_COUNT)]
        self.interface = interface_type(arguments)
        episodes = self.interface.env.episodes
        episodes.configure(np.arange(episodes.count), range(episodes.count), None)
        self.references = list(map(ReferenceTask, range(TASK_COUNT)))
        self.pinned_index = None
        self.task_indices = None

    def check_sampled_tasks(self, task_indices):
        """A sampled task has a query for each env on it, unless too few remain in total."""
        remaining = [BUDGET - len(reference.outcomes) for reference in self.references]
        if self.pinned_index is not None:
            assert set(task_indices) == {self.pinned_index}
        elif sum(remaining) >= len(task_indices):
            assert all(task_indices.count(index) <= remaining[index] for index in task_indices)
        self.task_indices = task_indices

    @rule()
    def reset(self):
        self.check_sampled_tasks(self.interface.reset(None))

    @rule(index=st.none() | INDICES)
    def pin(self, index):
        self.pinned_index = index
        self.check_sampled_tasks(self.interface.reset({"index": index}))

    @rule(action=ACTIONS, index=INDICES)
    def commit(self, action, index):
        self.interface.commit(action, index)
        reference = self.references[index]
        reference.image, reference.is_covered = reference.paint(action)

    @precondition(lambda self: self.task_indices)
    @rule(actions=st.lists(ACTIONS, min_size=2, max_size=2))
    def step(self, actions):
        actions = actions[: len(self.task_indices)]
        references = [self.references[index] for index in self.task_indices]
        if any(len(task.outcomes) + references.count(task) > BUDGET for task in references):
            with pytest.raises(BudgetExhausted):
                self.interface.step(actions)
            return
        outcomes, task_indices = self.interface.step(actions)
        for reference, action, outcome in zip(references, actions, outcomes, strict=True):
            assert np.allclose(outcome, reference.query(action), rtol=0, atol=1e-4)
        self.check_sampled_tasks(task_indices)

    @invariant()
    def check_ledgers(self):
        oracle = self.interface.env.oracle
        assert oracle.queries == sum(len(reference.outcomes) for reference in self.references)
        for index, reference in enumerate(self.references):
            ledger = oracle.ledger(index)
            outcomes = reference.outcomes
            successes = [outcome for outcome in outcomes if outcome.success]
            assert ledger.queries == len(outcomes)
            assert ledger.first_success == (outcomes.index(successes[0]) + 1 if successes else None)
            if successes:
                assert ledger.best.success
                assert ledger.best.area == min(outcome.area for outcome in successes)
            elif outcomes:
                expected = max(outcome.reward for outcome in outcomes)
                assert ledger.best.reward == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("interface_type", [SingleInterface, VectorInterface, SB3Interface])
def test_the_oracle_matches_a_reference_model(interface_type):
    seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)
    run_state_machine_as_test(lambda: OracleMachine(interface_type), settings=seeded)
