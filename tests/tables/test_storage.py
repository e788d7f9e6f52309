"""Building tables, reading them, and those that ship."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from margin_tables import create_margins, write_margins
from tiny import CountingClassifier, RedRegionClassifier

from patch_env import InputError, Victim
from patch_env.benchmarks.tables import building
from patch_env.cli import main
from patch_env.inputs.tasks import read_tasks
from patch_env.tables.table import SHIPPED_DIRECTORY, SPLITS, load_table
from scripts.build_tables import RECIPES


def test_the_command_stores_the_correct_images_in_order_and_then_does_nothing(
    task_list, tiny_by_name, capsys
):
    directory = task_list.parent / "table"
    command = ["table", "build", f"--tasks={task_list}", "--skip=1", f"--out={directory}"]
    assert main(command) == 0
    assert "2 of 3 images" in capsys.readouterr().out
    assert load_table(table=directory).images.tolist() == ["1.png", "2.png"]
    tiny_by_name.image_count = 0
    assert main(command) == 0
    assert tiny_by_name.image_count < 20
    assert main([*command, "--limit=1"]) == 2
    assert "tasks_sha256" in capsys.readouterr().err


def test_an_interrupted_build_resumes_with_its_own_victim_only(task_list, tmp_path, monkeypatch):
    tasks = read_tasks(task_list)[:2]
    directory = tmp_path / "table"
    compute_margins = building._compute_margins

    def interrupt_second_image(oracle, space, index):
        if index == 1:
            raise KeyboardInterrupt
        return compute_margins(oracle, space, index)

    model = CountingClassifier()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(building, "_compute_margins", interrupt_second_image)
        building.build_table(Victim(model), tasks, directory)
    with pytest.raises(InputError, match="unfinished"):
        load_table(table=directory)
    with pytest.raises(InputError, match="cannot resume"):
        building.build_table(Victim(CountingClassifier(4)), tasks, directory)
    model.image_count = 0
    table = building.build_table(Victim(model), tasks, directory)
    assert 1000 <= model.image_count < 1020
    assert len(table.margins) == 2
    assert not (directory / "partial").exists()


@pytest.mark.parametrize(
    ("model", "label", "message"),
    [
        (lambda images: torch.rand(len(images), 3) - 2, 0, "is random"),
        (lambda images: torch.zeros(len(images), dtype=torch.long), 0, "needs scores"),
        (RedRegionClassifier(), 2, "misclassifies all"),
    ],
)
def test_a_victim_that_no_table_can_describe_is_rejected(tmp_path, model, label, message):
    tasks = read_tasks([(np.zeros((48, 48, 3), np.uint8), label)])
    with pytest.raises(InputError, match=message):
        building.build_table(Victim(model, classes=3), tasks, tmp_path)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edit_metadata(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file_name", "damage", "message"),
    [
        ("margins.safetensors", flip_last_byte, "damaged"),
        ("margins.safetensors", lambda path: path.unlink(), "damaged"),
        ("table.json", lambda path: path.unlink(), "missing or damaged"),
        ("table.json", lambda path: path.write_text("{"), "missing or damaged"),
        ("table.json", lambda path: edit_metadata(path, lambda c: c["images"].pop()), "damaged"),
        (
            "table.json",
            lambda path: edit_metadata(path, lambda c: c["origin"].update(pool_sha256="0" * 64)),
            "another texture pool",
        ),
    ],
)
def test_a_damaged_table_gets_one_line(tmp_path, capsys, file_name, damage, message):
    write_margins(tmp_path / "tables/a", create_margins(2))
    damage(write_margins(tmp_path / "tables/b", create_margins(2)) / file_name)
    command = ["table", "bench", "--agent=random", f"--table={tmp_path / 'tables'}"]
    assert main([*command, f"--out={tmp_path / 'out'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_directory_of_tables_lists_each_victim_and_keeps_equal_names_apart(tmp_path):
    for directory, victim in (("a", "net"), ("b", "net"), ("c", "timm:other.tag")):
        write_margins(tmp_path / directory, create_margins(2, ord(directory)), victim)
    assert load_table(table=tmp_path).victims == ["net (a)", "net (b)", "timm:other.tag"]
    table = load_table(table=tmp_path, victim=["other", "net (a)"])
    assert table.victim_indices.tolist() == [0, 0, 1, 1]
    assert np.array_equal(table.margins[:2].ravel(), create_margins(2, ord("c")).ravel())


def test_the_shipped_splits_follow_their_recipes_and_hold_out_images_and_victims():
    tables = {split: load_table(split) for split in SPLITS}
    task_counts = {
        (split, victim): np.count_nonzero(table.victim_indices == index)
        for split, table in tables.items()
        for index, victim in enumerate(table.victims)
    }
    assert task_counts == {(recipe.split, recipe.victim): recipe.task_count for recipe in RECIPES}
    image_sets = [set(table.image_hashes) for table in tables.values()]
    assert len(set.union(*image_sets)) == sum(map(len, image_sets))
    assert not {*tables["test"].architectures.values()} & {*tables["train"].architectures.values()}
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.rglob("*")) < 5_000_000


@pytest.mark.download
def test_shipped_margins_are_the_live_victims(shared):
    victim = "timm:mobilenetv3_small_050.lamb_in1k"
    table = load_table("validation", victim=victim)
    env = gym.make(
        "patch_env:GridPatch-v0", victim=victim, image=shared / "photos" / table.images[0]
    )
    env.reset()
    for cell in range(0, 1000, 143):
        *_, info = env.step(np.unravel_index(cell, (10, 10, 10)))
        assert info["margin"] == pytest.approx(table.margins[0, cell], abs=0.01)
