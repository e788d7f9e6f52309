"""The labels of datasets, and which tasks a reset samples."""

import numpy as np
import pytest
from PIL import Image
from rollouts import LAVAN, TEXTURE, make_env, make_vector_env, run_random_step, run_step
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from patch_env import BudgetExhausted, InputError, Victim


def resolve_labels(tasks, class_count=1000, classes=None):
    victim = Victim(lambda images: images.flatten(1)[:, :class_count] - 1, classes=classes)
    oracle = make_env(victim=victim, tasks=tasks).oracle
    return [oracle.ledger(index).label for index in range(len(tasks))]


def create_dataset(directory, *class_names):
    for name in class_names:
        (directory / name).mkdir(parents=True)
        Image.fromarray(create_dark_image()).save(directory / name / "a.png")
    return ImageFolder(directory)


@pytest.mark.parametrize(
    ("class_names", "victim_arguments", "expected"),
    [
        (["559"], {}, [559]),
        (["10", "2"], {}, [10, 2]),
        (["goldfish", "tench"], {}, [1, 0]),
        (["cat", "dog"], {"class_count": 2, "classes": ["dog", "cat"]}, [1, 0]),
        (["cat", "dog"], {"class_count": 2}, [0, 1]),
        (["1", "2"], {"class_count": 2}, [0, 1]),
        (["0", "10", "2"], {"class_count": 3, "classes": ["0", "10", "2"]}, [0, 1, 2]),
    ],
)
def test_a_datasets_classes_map_to_the_victims(tmp_path, class_names, victim_arguments, expected):
    assert resolve_labels(create_dataset(tmp_path, *class_names), **victim_arguments) == expected


def test_each_part_of_a_concatenated_dataset_has_its_own_classes(tmp_path):
    parts = [create_dataset(tmp_path / "a", "559"), create_dataset(tmp_path / "b", "7", "8")]
    assert resolve_labels(Subset(ConcatDataset(parts), [2, 0])) == [8, 559]


@pytest.mark.parametrize(
    ("class_names", "class_count"),
    [
        (["mine", "yours"], 1000),
        (list(map(str, range(11))), 11),
        (list(map(str, range(1, 11))), 10),
    ],
)
def test_ambiguous_class_directories_are_rejected(tmp_path, class_names, class_count):
    with pytest.raises(InputError, match=r"classes=\["):
        resolve_labels(create_dataset(tmp_path, *class_names), class_count)


@pytest.mark.parametrize("keys", [("img", "label"), ("image", "labels"), ("jpg", "cls")])
def test_rows_may_use_other_common_keys(keys):
    assert resolve_labels([dict(zip(keys, (create_dark_image(), 7), strict=True)) | {"id": 3}]) == [
        7
    ]


@pytest.mark.parametrize("keys", [("image", "target"), ("image", "species"), ("scan", "label")])
def test_rows_with_an_ambiguous_image_or_label_are_rejected(keys):
    with pytest.raises(InputError, match="has rows with the keys"):
        resolve_labels([dict(zip(keys, (create_dark_image(), 7), strict=True))])


def make_labelled_envs(labels, **arguments):
    tasks = [(create_dark_image(seed), label) for seed, label in enumerate(labels)]
    return make_vector_env(4, victim=RedRegionClassifier(50), tasks=tasks, **arguments)


def test_resets_skip_tasks_that_leave_nothing_to_attack():
    envs = make_labelled_envs([1, 0, 2, 0], target=1, patches=1)
    envs.reset(seed=0)
    sampled = np.unique([run_random_step(envs).info["index"] for _ in range(20)])
    assert sampled.tolist() == [1, 3]
    assert envs.oracle.skipped == {0: "label_is_target", 2: "already_wrong"}
    _, info = envs.reset(options={"index": 2})
    assert info["index"].tolist() == [2] * 4


def test_each_row_samples_from_the_generator_of_its_own_seed():
    envs = make_labelled_envs([0] * 7, patches=1)
    _, info = envs.reset(seed=3)
    sampled = [info["index"], *(run_random_step(envs).info["index"] for _ in range(99))]
    for row, indices in enumerate(np.transpose(sampled)):
        rng = np.random.default_rng(3 + row)
        assert indices.tolist() == [rng.integers(7) for _ in range(100)]


def test_tasks_are_classified_only_when_they_are_sampled():
    model = CountingClassifier()
    envs = make_vector_env(2, victim=model, tasks=[(create_dark_image(), 0)] * 200)
    envs.reset(seed=0)
    assert model.image_count <= 5


def test_a_reset_raises_if_every_task_is_skipped(textures):
    with pytest.raises(InputError, match="none left to attack: 3 already_wrong"):
        make_labelled_envs([2, 2, 2]).reset()
    with pytest.raises(InputError, match="2 label_is_texture_class"):
        make_labelled_envs([0, 0], env_id=TEXTURE, dictionary=textures, texture_class=0).reset()


@pytest.mark.parametrize(
    "arguments",
    [
        {"patches": 1},
        {"patches": 2, "step": "coordinate", "stop_at_success": True},
        {"episode": "attack"},
        {"env_id": LAVAN},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_vector_env_runs_until_all_budgets_are_spent(arguments, seed):
    envs = make_labelled_envs([0] * 5, budget=7, **arguments)
    envs.reset(seed=seed)
    with pytest.raises(BudgetExhausted):
        while True:
            envs.step(np.zeros(envs.action_space.shape, envs.action_space.dtype))
    query_counts = [envs.oracle.ledger(index).queries for index in range(5)]
    assert max(query_counts) == 7
    assert sum(query_counts) > 35 - envs.num_envs


def test_a_pinned_task_survives_autoresets_and_budgets_are_per_task(task_list):
    envs = make_vector_env(2, tasks=task_list, step="all", budget=4)
    for index in (2, 1):
        envs.reset(options={"index": index})
        for _ in range(2):
            assert run_step(envs, np.zeros((2, 12), int)).info["index"].tolist() == [index] * 2
    assert [envs.oracle.ledger(index).queries for index in range(3)] == [0, 4, 4]


def test_targets_come_from_the_task_or_the_seed(task_list):
    def sample_targets(index):
        targets = []
        for seed in range(8):
            env = make_env(tasks=task_list, targeted=True, observation="dict")
            observation, _ = env.reset(seed=seed, options={"index": index})
            targets.append(observation["target"])
        return targets

    assert set(sample_targets(0)) == {1}
    assert set(sample_targets(2)) == {1, 2}
    assert sample_targets(2) == sample_targets(2)


def test_labels_that_are_numbered_from_one_get_a_warning(recwarn):
    make_labelled_envs([1, 0, 1, 1])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"3 of 4 labels are off by one \(\+1\)"):
        make_labelled_envs([2, 1, 1, 1])
