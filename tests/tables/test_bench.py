"""`table bench` and its statistics."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from margin_tables import create_margins, write_margins

from patch_env import InputError, Strategy, run_table_benchmark
from patch_env.agents.table_episodes import resolve_table_agent, run_episodes
from patch_env.benchmarks.tables.statistics import Bootstrap, compute_win_rates
from patch_env.cli import main
from patch_env.tables.table import load_table


class FirstCell(Strategy):
    def ask(self):
        return np.zeros((5, 3), int)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_second_run_adds_its_agent_to_the_stored_comparison(tmp_path, capsys):
    margins = create_margins(6)
    write_margins(tmp_path / "tables/a", margins[:2], "=SUM(A1)")
    write_margins(tmp_path / "tables/b", margins[2:], "$x^$")
    out = tmp_path / "out"
    command = ["table", "bench", f"--table={tmp_path / 'tables'}", "--seeds=2", f"--out={out}"]
    assert main([*command, "--agent", "blind=random,batch=32"]) == 0
    assert "blind" in capsys.readouterr().out
    leaderboard = run_table_benchmark([FirstCell], out, table=tmp_path / "tables", seeds=2)

    rows = read_rows(out / "regret.csv")
    assert [row["victim"] for row in rows] == ["all"] * 2 + ["'=SUM(A1)"] * 2 + ["$x^$"] * 2
    assert rows[0]["agent"] == "blind"
    flat = margins.reshape(6, -1)
    expected = (flat.max(1) - flat[:, 0]) / np.ptp(flat, axis=1)
    regrets = [float(row["regret"]) for row in rows[1::2]]
    assert regrets == pytest.approx(
        [expected.mean(), expected[:2].mean(), expected[2:].mean()], abs=1e-4
    )
    for row in rows:
        assert float(row["regret_low"]) <= float(row["regret"]) <= float(row["regret_high"])
    assert leaderboard.win_probabilities["blind", rows[1]["agent"]].value > 0.8
    assert len(read_rows(out / "curves.csv")) == 32 * len(rows)
    assert len(read_rows(out / "improvement.csv")) == 2
    assert (out / "regret.png").exists()
    with pytest.raises(InputError, match="stored seeds=2, requested seeds=3"):
        run_table_benchmark(["random"], out, table=tmp_path / "tables", seeds=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agents": "random"}, "must be a list"),
        ({"agents": ["random", "random"]}, "distinct names"),
        ({"agents": ["random"], "seeds": 10**6}, "seeds must be an integer from 1 to 1,111"),
    ],
)
def test_an_invalid_argument_is_named_before_any_output(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        run_table_benchmark(out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_the_interval_has_the_width_of_the_tasks_variation_however_many_seeds_repeat_them():
    task_values = np.random.default_rng(0).normal(size=400)
    values = task_values[:, None].repeat(5, 1)
    _, low, high = Bootstrap(np.zeros(400, int), 5).estimate_mean(values)
    assert high - low == pytest.approx(2 * 1.96 * task_values.std() / 20, rel=0.1)


def test_the_interval_resamples_seeds_but_not_the_mix_of_victims():
    victim_indices = np.array([0, 0, 1])
    bootstrap = Bootstrap(victim_indices, 2)
    _, low, high = bootstrap.estimate_mean(victim_indices[:, None].repeat(2, 1))
    assert low == high
    _, low, high = bootstrap.estimate_mean(np.tile([0, 1], (3, 1)))
    assert low < 0.5 < high


def test_the_interquartile_mean_ignores_both_outer_quarters():
    values = np.array([[-50, 1], [3, 900]])
    assert Bootstrap(np.zeros(2, int), 2).estimate_interquartile_mean(values).value == 2


def test_a_win_rate_compares_within_a_task_and_counts_a_tie_as_half():
    regrets = np.array([[0.1, 0.3], [0.9, 0.9]])
    other_regrets = np.array([[0.2, 0.3], [1.0, 1.0]])
    assert compute_win_rates(regrets, other_regrets).tolist() == [[1, 0.25], [1, 1]]


def test_the_stored_leaderboard_is_that_of_the_shipped_tables_and_policy():
    directory = Path(__file__).parents[2] / "benchmarks/records/leaderboard"
    table = load_table("test")
    settings = json.loads((directory / "bench.json").read_text())
    assert settings["table_sha256"] == table.compute_sha256()
    margins = run_episodes(resolve_table_agent("pretrained"), table, seed=0)
    regret = table.compute_regrets(np.arange(len(table)), margins).mean()
    stored_row = read_rows(directory / "regret.csv")[0]
    assert stored_row["agent"] == "pretrained"
    assert float(stored_row["regret"]) == pytest.approx(regret, abs=0.005)
