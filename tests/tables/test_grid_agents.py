"""The agents of the grid task, and training them on a table."""

import numpy as np
import pytest
import torch
from margin_tables import create_margins, write_margins
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, Strategy, attack, train
from patch_env.agents.strategies.grid.fixed_order import compute_greedy_order
from patch_env.agents.strategies.grid.network import GridNetwork
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.table_episodes import resolve_table_agent, run_episodes
from patch_env.episodes.grid_history import GridHistory
from patch_env.tables.table import load_table


@pytest.fixture(scope="module")
def validation():
    return load_table("validation").select_tasks(np.arange(0, 180, 3))


def measure_regret(agent, table):
    margins = run_episodes(resolve_table_agent(agent), table, seed=0)
    return table.compute_regrets(np.arange(len(table)), margins).mean()


def test_adaptive_agents_beat_the_best_blind_order_which_beats_random(validation):
    blind_regret = measure_regret("fixed_order", validation)
    assert blind_regret < 0.8 * measure_regret("random", validation)
    assert measure_regret("gaussian_process", validation) < 0.85 * blind_regret
    assert measure_regret("pretrained", validation) < 0.85 * blind_regret


def test_the_greedy_order_covers_other_tasks_before_it_repeats_one():
    margins = np.zeros((3, 1000))
    margins[:2, 5] = 1
    margins[:2, 6] = 0.9
    margins[2, 7] = 1
    order = compute_greedy_order(margins)
    assert order[:2].tolist() == [5, 7]
    assert sorted(order) == list(range(1000))


def test_acting_step_by_step_takes_the_cells_that_training_ranks_first(validation):
    torch.manual_seed(0)
    network = GridNetwork()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    rows = np.arange(4)
    history = GridHistory(len(rows), 12)
    steps = network.choose_cells(history, None)
    for _ in range(12):
        cells = next(steps)
        history.record_queries(rows, cells, validation.margins[rows, cells])
    cells, margins = map(torch.from_numpy, history.get_queries())
    logits = network(cells[:, :-1], margins[:, :-1].float())
    assert torch.allclose(logits.gather(2, cells[..., None])[..., 0], logits.amax(2), atol=0.01)
    assert all(len(set(episode)) == 12 for episode in cells.tolist())


@pytest.mark.parametrize("agent", ["random", "reinforce", "cmaes", "hastings", "ppo,batch=8"])
def test_a_general_strategy_spends_exactly_one_seeded_episode(validation, agent):
    table = validation.select_tasks([0, 50])
    margins = run_episodes(resolve_table_agent(agent), table, seed=0)
    assert margins.shape == (2, 32)
    assert np.isin(margins[1], table.margins[1]).all()
    assert np.array_equal(margins, run_episodes(resolve_table_agent(agent), table, seed=0))
    assert not np.array_equal(margins, run_episodes(resolve_table_agent(agent), table, seed=1))


class ImageReader(Strategy):
    def ask(self):
        return self.search.image


class Committer(Strategy):
    def run(self, search):
        search.envs(1).commit([0, 0, 0])
        search.evaluate(search.random(1))


class OutOfRange(GridStrategy):
    def choose_cells(self, history, rng):
        yield np.full(len(history), -1)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (ImageReader, "no pixels"),
        (Committer, "exactly one patch"),
        (OutOfRange, "from 0 to 999"),
        ("guided", "does not suit Grid. These do: .*gaussian_process"),
    ],
)
def test_an_agent_that_needs_more_than_a_table_is_rejected(validation, agent, message):
    with pytest.raises(InputError, match=message):
        measure_regret(agent, validation)


@pytest.mark.parametrize("agent", ["fixed_order", "gaussian_process", "pretrained"])
def test_a_grid_agent_attacks_a_live_victim_for_its_whole_budget(agent):
    result = attack(create_dark_image(), RedRegionClassifier(50), agent=agent, budget=40)
    assert result.queries == 40
    assert result.area == 16 / 48**2


@pytest.fixture(scope="module")
def easy_table(tmp_path_factory):
    """Only texture 3 is any good."""
    margins = 0.1 * create_margins(10) - 5
    margins[..., 3] += 4
    return write_margins(tmp_path_factory.mktemp("table"), margins)


@pytest.mark.parametrize(
    ("algorithm", "queries"),
    [("grid_a2c,learning_rate=0.2", 3072), ("ppo,learning_rate=0.01", 3072)],
)
def test_a_policy_learns_on_a_table_and_runs_on_a_live_victim(
    easy_table, tmp_path, algorithm, queries
):
    evaluations = train(
        f"table:{easy_table}", tmp_path, queries, algorithm=algorithm, envs=8, eval_every=queries
    )
    assert [evaluation["queries"] for evaluation in evaluations] == [0, queries]
    agent = f"policy,path={tmp_path}"
    table = load_table(table=easy_table)
    assert measure_regret(agent, table) < 0.6 * measure_regret("random", table)
    arguments = (create_dark_image(), RedRegionClassifier(50))
    assert attack(*arguments, agent=agent, preset="Grid", budget=35).queries == 35
    with pytest.raises(InputError, match="needs preset Grid"):
        attack(*arguments, agent=agent, preset="MPA_RGB")


@pytest.mark.parametrize("algorithm", ["grid_a2c", "dqn", "sac", "recurrent_ppo", "maskable_ppo"])
def test_training_on_a_table_resumes(easy_table, tmp_path, algorithm):
    arguments = {"algorithm": algorithm, "envs": 1, "eval_every": 100}
    train(f"table:{easy_table}", tmp_path, 32, **arguments)
    evaluations = train(f"table:{easy_table}", tmp_path, 64, **arguments)
    assert [evaluation["queries"] for evaluation in evaluations] == [0, 32, 64]
    assert evaluations[-1]["tasks"] == 1
    assert 0 < evaluations[-1]["regret"] < 1
    with pytest.raises(InputError, match="table_sha256"):
        train("table:train", tmp_path, 96, **arguments)


@pytest.mark.parametrize(
    ("tasks", "arguments", "message"),
    [
        ("table:train", {"defence": "lgs"}, "defence does not apply"),
        ("table:train", {"algorithm": "learned"}, "no images"),
        ("table:train", {"algorithm": "grid_a2c,rate=1"}, "rate is not a known setting"),
        ("table:train", {"eval_tasks": "images"}, "eval_tasks must be table:"),
        ("table:validation", {"eval_tasks": "table:validation"}, "not held out"),
        ("images", {"algorithm": "grid_a2c"}, "needs a table"),
    ],
)
def test_a_setting_that_cannot_apply_is_named(tmp_path, tasks, arguments, message):
    with pytest.raises(InputError, match=message):
        train(tasks, tmp_path, **arguments)
