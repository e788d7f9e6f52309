"""`run_benchmark`, the Python form of `patchattack bench`."""

import inspect

import pytest
import torch
from bench_command import run_bench
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, run_benchmark
from patch_env.agents.settings import VICTIM_SETTINGS
from patch_env.cli import create_parser

SETTINGS = {"preset": "MPA_RGB", "agent": "random", "budget": 16}


class RecordingDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.read_indices = set()

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.read_indices.add(index)
        return torch.from_numpy(create_dark_image(index)).permute(2, 0, 1) / 255, 0


def test_the_signature_names_every_option_of_the_command():
    options = vars(create_parser().parse_args(["bench", "--tasks=a", "--out=b"]))
    expected_names = options.keys() - {"run", *VICTIM_SETTINGS}
    assert expected_names <= inspect.signature(run_benchmark).parameters.keys()


def test_results_equal_the_commands(task_list, tiny_by_name, capsys):
    command = run_bench(task_list, "--preset=MPA_RGB", "--agent=random", "--budget=16", "--seed=3")
    printed = capsys.readouterr().out
    (run,) = run_benchmark(task_list, task_list.parent / "python", seed=3, **SETTINGS)
    records = [record.replace(seconds=None, forward_passes=None) for record in run.records]
    assert records == command.records
    assert printed == f"{run.summary}\n"
    assert capsys.readouterr().out == ""
    assert run.settings.seed == 3
    assert run.metrics.attack_count == 3  # The fourth image is misclassified.
    assert run.metrics.success_count == sum(record.is_success for record in records)


def test_a_dataset_is_read_only_where_selected_and_resumes(tmp_path):
    dataset = RecordingDataset()
    model = CountingClassifier()
    arguments = {"victim": model, "size": SIDE, "skip": 5, "limit": 2, **SETTINGS}
    (run,) = run_benchmark(dataset, tmp_path, **arguments)
    assert dataset.read_indices == {5, 6}
    assert [record.image for record in run.records] == ["item 5", "item 6"]
    (resumed_run,) = run_benchmark(dataset, tmp_path, **arguments)
    assert resumed_run.records == run.records


def test_a_datasets_saved_sample_is_a_task_list(tmp_path):
    arguments = {"victim": RedRegionClassifier(), "size": SIDE, "targeted": True, **SETTINGS}
    (run,) = run_benchmark(RecordingDataset(), tmp_path / "first", sample=2, **arguments)
    (repeated_run,) = run_benchmark(tmp_path / "first/tasks.csv", tmp_path / "second", **arguments)
    expected_rewards = [record.reward for record in run.records]
    assert [record.reward for record in repeated_run.records] == expected_rewards


def test_a_sweep_returns_each_run_as_it_ends(task_list, tiny_by_name):
    sweep = task_list.with_name("sweep.toml")
    sweep.write_text("seed = [0, 1]\ntargeted = true")
    ended_runs = []
    runs = run_benchmark(
        task_list, task_list.parent, sweep=sweep, limit=1, on_run_end=ended_runs.append, **SETTINGS
    )
    assert ended_runs == runs
    assert [run.settings.seed for run in runs] == [0, 1]
    assert all(run.settings.targeted for run in runs)
    assert all(run.directory == task_list.parent / run.name for run in runs)


def test_an_unreadable_image_is_an_error_record(task_list):
    task_list.with_name("1.png").write_text("not an image")
    (run,) = run_benchmark(task_list, task_list.parent, victim=RedRegionClassifier(), **SETTINGS)
    assert [record.image for record in run.errors] == ["1.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budgt": 3}, "budgt is not a known setting"),
        ({"together": 2, "workers": 2}, "at most one of together"),
        ({"limit": 0}, "limit must be"),
        ({"sweep": "table1"}, "with a sweep, victim must be a name"),
    ],
)
def test_invalid_arguments_raise_before_anything_is_written(task_list, arguments, message):
    output_directory = task_list.parent / "out"
    with pytest.raises(InputError, match=message):
        run_benchmark(task_list, output_directory, victim=RedRegionClassifier(), **arguments)
    assert not output_directory.exists()
