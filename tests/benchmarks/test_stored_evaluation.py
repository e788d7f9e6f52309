"""Evaluations of an earlier release: valid ones resume, and wrong ones are not reprinted."""

import json
import shutil
from pathlib import Path

import pytest
from command_inputs import read_all_records, read_csv_rows, run_command

from patch_env.benchmarks.runs.evaluation_directory import read_accuracy_table

TESTS_DIRECTORY = Path(__file__).parents[1]
EVALUATE = "evaluate --victim stored_victims:THREE"
EVALUATE_COMPLETE = f"{EVALUATE} --tasks tasks.csv --budget 20 --areas 2 8 --out complete"
EVALUATE_UNLABELLED = f"{EVALUATE} --tasks unlabelled.csv --budget 2 --areas 2 --feedback label"

UNDEFENDED_DIRECTORY = Path("complete/stored_victims_THREE-a4e3aa")
DEFENDED_DIRECTORY = Path("complete/patchcleanser_area_2_stored_victims_THRE-c2861d")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS_DIRECTORY / "stored/2/evaluation", tmp_path / "copy"))


def read_stage_files():
    return {path: path.read_bytes() for path in Path("complete").rglob("results.jsonl")}


def replace_text(path, old_text, new_text):
    text = path.read_text()
    assert old_text in text
    path.write_text(text.replace(old_text, new_text, 1))


def write_table_without_attack_versions():
    """Write `evaluation.json` as it was before rows recorded their attacks."""
    table = read_accuracy_table(Path("complete")).to_json_dict(exclude_unset=True)
    for row in table["rows"]:
        del row["success_counts"]["adaptive"]
    Path("complete/evaluation.json").write_text(json.dumps({"format": 1, **table}))


@pytest.mark.parametrize("has_json_table", [False, True])
def test_only_the_rows_that_are_evaluated_again_lose_their_outdated_flag(has_json_table):
    if has_json_table:
        write_table_without_attack_versions()
    stored_rows = read_accuracy_table(Path("complete")).rows
    stored_files = read_stage_files()
    assert [row.flags for row in stored_rows] == [["outdated_attacks"]] * 4

    assert run_command(f"{EVALUATE_COMPLETE} --budget 2") == 0
    rows = read_accuracy_table(Path("complete")).rows
    assert ["outdated_attacks" in row.flags for row in rows] == [False, False, True, True]
    assert rows[2:] == stored_rows[2:]
    assert stored_files.items() <= read_stage_files().items()
    # The stored failures of LaVAN at a fixed position do not stand in for the position search.
    assert len(read_all_records(UNDEFENDED_DIRECTORY / "2/lavan-v2")) == 3
    for row, stored_row in zip(rows, stored_rows, strict=True):
        assert row.robust_count <= stored_row.robust_count


def test_an_interrupted_evaluation_resumes_with_the_adaptive_attack():
    _, _, *stored_rows = read_accuracy_table(Path("complete")).rows
    Path("complete/robustness.csv").unlink()
    shutil.rmtree(DEFENDED_DIRECTORY / "8/replay-textures")
    stage = UNDEFENDED_DIRECTORY / "8/pixels"
    first_line, _ = (stage / "results.jsonl").read_text().splitlines(keepends=True)
    (stage / "results.jsonl").write_text(first_line)
    command = f"{EVALUATE_COMPLETE} --defence patchcleanser --budget 2"
    assert run_command(command) == 0
    rows = read_accuracy_table(Path("complete")).rows
    assert len(read_all_records(DEFENDED_DIRECTORY / "2/adaptive-v2")) == 3
    for row, stored_row in zip(rows, stored_rows, strict=True):
        assert row.robust_count <= stored_row.robust_count

    stage_files = read_stage_files()
    assert run_command(command) == 0
    assert read_accuracy_table(Path("complete")).rows == rows
    assert read_stage_files() == stage_files


def test_stored_successes_do_not_count_under_other_feedback(capsys):
    assert run_command(f"{EVALUATE_COMPLETE} --feedback label") == 2
    assert "stored feedback='scores', requested feedback='label'" in capsys.readouterr().err


def test_an_evaluation_reports_and_exports(capsys):
    assert run_command("report complete") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    expected_cells = ["patchcleanser", "2", "0.75", "0.75", "0", "outdated_attacks"]
    assert ["stored_victims:THREE", *expected_cells] in rows
    assert run_command("export complete --successes") == 0
    image_counts = [len(list(path.iterdir())) for path in sorted(Path("complete/export").iterdir())]
    assert image_counts == [0, 6, 0]


def test_labels_that_came_from_a_defence_are_not_reprinted(capsys):
    assert run_command("report unlabelled") == 0
    assert "No accuracy table" in capsys.readouterr().out
    assert run_command(f"{EVALUATE_UNLABELLED} --defence torch:ones_like --out unlabelled") == 2
    assert "images/4.png is stored with label=1" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="own predictions as labels"):
        assert run_command(f"{EVALUATE_UNLABELLED} --out unlabelled") == 0
    (row,) = read_csv_rows("unlabelled/robustness.csv")
    assert row["labels"] == "undefended model"


@pytest.mark.parametrize(
    ("path", "old_text", "new_text", "message"),
    [
        ("2/pixels/results.jsonl", '"area": 0.015625', '"area": 0.25', "by the first image"),
        ("2/pixels/results.jsonl", '"area": 0.015625', '"area": 0.001', "by the first image"),
        ("2/lavan/results.jsonl", '"failure"', '"already_wrong"', "random victim"),
        ("clean.json", '"3APEwSsQF7x4HJbAO1/EwQPZQ7t/ELrA"', "null", "random victim"),
    ],
    ids=["large patch", "small patch", "redrawn prediction", "random probe"],
)
def test_invalid_attacks_are_neither_resumed_nor_reported(
    path, old_text, new_text, message, capsys
):
    replace_text(UNDEFENDED_DIRECTORY / path, old_text, new_text)
    assert run_command(EVALUATE_COMPLETE) == 2
    assert message in capsys.readouterr().err
    assert message in read_accuracy_table(Path("complete")).discard_reason


def test_a_table_that_counted_duplicate_images_is_discarded():
    first, second, _ = read_all_records(UNDEFENDED_DIRECTORY / "2/textures")
    path = UNDEFENDED_DIRECTORY / "2/textures/results.jsonl"
    replace_text(path, second["image_sha256"], first["image_sha256"])
    assert "duplicate images" in read_accuracy_table(Path("complete")).discard_reason


def test_a_stored_certificate_of_a_users_victim_is_verified(capsys):
    replace_text(DEFENDED_DIRECTORY / "clean.json", json.dumps(False), json.dumps(True))
    assert "could certify" in read_accuracy_table(Path("complete")).discard_reason
    assert run_command(f"{EVALUATE_COMPLETE} --defence patchcleanser") == 2
    assert "certified=True" in capsys.readouterr().err


def test_the_evaluations_in_the_repository_keep_their_tables():
    paths = list(TESTS_DIRECTORY.parent.glob("benchmarks/records/*/robustness.csv"))
    assert paths
    for path in paths:
        assert len(read_accuracy_table(path.parent).rows) == len(read_csv_rows(path))
