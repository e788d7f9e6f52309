"""`report` on runs with hand-written records."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from command_inputs import read_csv_rows
from PIL import Image
from run_directories import SETTINGS, create_record

from patch_env.benchmarks.report.comparison import compare_records
from patch_env.benchmarks.report.curves import compute_success_curves
from patch_env.benchmarks.report.statistics import compute_bootstrap_interval
from patch_env.benchmarks.report.tables import create_run_table
from patch_env.benchmarks.runs.directory import Run, find_runs
from patch_env.benchmarks.runs.records import Record
from patch_env.cli import main

RECORDS = [
    create_record("a", "success", 10, 0.04),
    create_record("b", "success", 40, 0.08),
    create_record("c", "failure", 100, 0.16),
    create_record("d", "already_wrong", 0),
    create_record("e", "error", None),
]


def write_run(directory, records=RECORDS, **settings):
    directory.mkdir(parents=True)
    (directory / "run.json").write_text(json.dumps(SETTINGS | {"format": 1} | settings))
    lines = [json.dumps(record) + "\n" for record in records]
    (directory / "results.jsonl").write_text("".join(lines))
    return directory


def run_report(directory, *options):
    """Return the rows of report.csv."""
    assert main(["report", str(directory), *options]) == 0
    return read_csv_rows(directory / "report/report.csv")


def select_columns(row, columns):
    return {column: row[column] for column in columns}


def test_a_row_has_both_denominators_and_the_papers_results(tmp_path):
    (row,) = run_report(write_run(tmp_path / "run"))
    expected = {
        "correct": "4",
        "correct success %": "50.0",
        "correct interval": "15 to 85",
        "correct queries": "50.0",
        "correct median": "40",
        "correct area %": "6.00",
        "all": "5",
        "all success %": "60.0",
        "all queries": "37.5",
        "errors": "1",
        "paper success %": "99.7",
        "paper queries": "1137",
    }
    assert select_columns(row, expected) == expected


def test_every_form_of_the_report_has_the_queries_per_success(tmp_path, capsys):
    (row,) = run_report(write_run(tmp_path / "run"))
    assert row["correct queries per success"] == "75.0"
    assert row["all queries per success"] == "50.0"
    # Of the 27 resamples of three images, one has only the first, and one only the failure.
    assert row["correct queries per success interval"] == "10.0 to inf"
    page = (tmp_path / "run/report/report.html").read_text()
    latex = (tmp_path / "run/report/report.tex").read_text()
    for text in (capsys.readouterr().out, page.partition("<details>")[0], latex):
        assert re.search(r"75\.0\D+10\.0 to inf", text)


def test_the_bootstrap_resamples_images_and_agrees_with_the_normal_interval():
    query_counts = np.random.default_rng(0).integers(1, 33, 400).tolist()
    records = [
        Record(**create_record(f"{index}", "success", count))
        for index, count in enumerate(query_counts)
    ]
    interval = compute_bootstrap_interval(records)
    radius = 1.96 * np.std(query_counts) / 20
    assert interval == pytest.approx(np.mean(query_counts) + np.array([-radius, radius]), abs=0.1)
    assert compute_bootstrap_interval(records[::-1] * 3) == pytest.approx(interval)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["failure", "failure"], ("inf", None)),
        (["success"], ("8.0", None)),
        (["success", "success"], ("8.0", "8.0 to 8.0")),
        (["error"], (None, None)),
    ],
)
def test_queries_per_success_of_a_degenerate_run(statuses, expected, tmp_path):
    records = [
        create_record(f"{index}", status, None if status == "error" else 8)
        for index, status in enumerate(statuses)
    ]
    (row,) = create_run_table(find_runs([write_run(tmp_path / "run", records)]))
    column = "correct queries per success"
    assert (row.get(column), row.get(f"{column} interval")) == expected


def test_pooled_targeted_runs_count_images_and_attacks_separately(tmp_path):
    records = [
        create_record("a", "success", 10, 0.1, target=5, clean_prediction=0),
        create_record("b", "failure", 100, 0.1, target=5, clean_prediction=3),
        create_record("c", "already_wrong", 0, target=5, clean_prediction=5),
        create_record("d", "already_wrong", 0, target=5, clean_prediction=3),
    ]
    for seed in (0, 1):
        write_run(tmp_path / f"{seed}", records, targeted=True, seed=seed)
    (row,) = run_report(tmp_path, "--pool")
    expected = {
        "seed": "0 1",
        "correct": "1",
        "correct attacks": "2",
        "all": "3",
        "all attacks": "6",
        "all success %": "66.7",
    }
    assert select_columns(row, expected) == expected


def test_duplicate_rows_and_renamed_copies_change_no_metric(tmp_path):
    records = [record | {"image_sha256": record["image"]} for record in RECORDS]
    copies = [records[0], records[0] | {"image": "copy of a"}, records[3] | {"image": "copy of d"}]
    write_run(tmp_path / "unique/run", records)
    write_run(tmp_path / "duplicated/run", records + copies)
    assert run_report(tmp_path / "duplicated") == run_report(tmp_path / "unique")


def test_an_image_with_several_targets_counts_once_in_the_clean_accuracy(tmp_path):
    records = [create_record("a", "success", 1, target=target) for target in (2, 3, 4)]
    records.append(create_record("b", "already_wrong", 0, target=2))
    (row,) = create_run_table([Run.read(write_run(tmp_path / "run", records, targeted=True), "")])
    assert row["clean %"] == "50.0"


def test_a_curve_gives_the_success_rate_within_each_cost(tmp_path):
    write_run(tmp_path / "a", RECORDS)
    write_run(tmp_path / "b", RECORDS[1:3])
    costs, percentages = compute_success_curves(find_runs([tmp_path]), "first_success", 100)
    assert costs.tolist() == [10, 10, 40, 100]
    assert percentages.tolist() == [[0, 25, 50, 50], [0, 0, 50, 50]]


def test_a_comparison_pairs_the_images_that_both_runs_attacked():
    weak_statuses = ["failure"] * 6 + ["success"] * 2
    weak = [Record(**create_record(f"{i}", status, 100)) for i, status in enumerate(weak_statuses)]
    strong = [Record(**create_record(f"{i}", "success", 25)) for i in range(9)]
    expected = {
        "tasks": "8",
        "only B solves": "6",
        "queries B/A": "0.25",
        "p (success)": f"{2 / 2**6:.2g}",
    }
    assert select_columns(compare_records(weak, strong), expected) == expected
    assert compare_records(weak, [Record(**record) for record in RECORDS]) is None


def test_pooled_seeds_are_one_pair_for_each_image(tmp_path, capsys):
    for seed in range(4):
        for agent, queries in (("reinforce", 100), ("guided", 100 if seed == 3 else 20)):
            records = [create_record(f"{index}", "success", queries) for index in range(5)]
            write_run(tmp_path / f"{agent}-{seed}", records, seed=seed, agent=agent)
    rows = run_report(tmp_path, "--pool")
    assert [row["correct"] for row in rows] == ["5", "5"]
    assert [row["correct interval"] for row in rows] == ["57 to 100"] * 2
    output_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["guided", "reinforce", "5", "0", "0", "1", "2.5", "2.5", "0.062"] in output_rows


def test_users_names_stay_text_and_their_files_run_no_code(tmp_path, capsys):
    markup = "=1+1 <script>x</script> $\\input{a}$ 5% & \x1b[2J"
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    image_paths = {"adversarial": "images/a.png", "clean": "../../private.png"}
    records = [create_record(markup, "success", 1, 0.1, **image_paths)]
    run_directory = write_run(tmp_path / "runs/[$x^$", records, agent=markup, victim="this:s")
    write_run(tmp_path / "runs/other")
    (run_directory / "images").mkdir()
    Image.new("RGB", (8, 8)).save(run_directory / "images/a.png")

    first_row, _ = run_report(tmp_path / "runs")
    assert first_row["agent"].startswith("'=1+1")
    page = (tmp_path / "runs/report/report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<img") == 2  # The curves, and the image inside the run's directory.
    latex = (tmp_path / "runs/report/report.tex").read_text()
    assert "\\input" not in latex
    assert r"5\% \&" in latex
    assert "\n [" not in latex
    assert "\x1b" not in capsys.readouterr().out
    assert "this" not in sys.modules


def test_a_directory_without_runs_is_rejected(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "no run" in capsys.readouterr().err


def test_a_damaged_record_is_reported_with_its_line(tmp_path, capsys):
    (write_run(tmp_path / "run") / "results.jsonl").write_text("{}\n")
    assert main(["report", str(tmp_path)]) == 2
    assert "damaged at line 1" in capsys.readouterr().err


def test_every_run_in_the_repository_has_a_table_row():
    runs = find_runs([Path(__file__).parents[2] / "benchmarks/records"])
    assert all(run.attacked_records for run in runs)
    assert all(row["correct success %"] for row in create_run_table(runs))


@pytest.mark.parametrize(
    ("preset", "agent", "method", "count", "side", "is_paper_attack"),
    [
        ("TPA_N4_4%", "reinforce", "transfer", 8, 48, False),
        ("TPA_N4_4%", "reinforce", "imported textures", 30, 224, True),
        ("TPA_N4_4%", "reinforce", "folder", 30, 224, True),
        ("AdvPatch", "random", "transfer", 8, 48, False),
        ("AdvPatch", "random", "advpatch", 1, 67, True),
    ],
)
def test_the_papers_results_appear_only_beside_its_own_attack(
    tmp_path, preset, agent, method, count, side, is_paper_attack
):
    dictionary = {"name": "mine", "method": method, "count": count, "size": [side, side]}
    write_run(tmp_path / "run", preset=preset, agent=agent, dictionary=dictionary)
    (row,) = create_run_table(find_runs([tmp_path]))
    assert ("paper queries" in row) == is_paper_attack
    assert ("not the paper's attack" in row.get("caution", "")) != is_paper_attack


def test_runs_without_a_common_directory_are_named_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    absolute_directory = write_run(tmp_path / "c/run")
    relative_directory = write_run(Path("d/run"))
    # Unresolved, these two paths have no root in common, like paths on two Windows drives.
    monkeypatch.setattr(Path, "resolve", lambda path: path)
    rows = create_run_table(find_runs([absolute_directory, relative_directory]))
    assert [row["folder"] for row in rows] == [absolute_directory.as_posix(), "d/run"]


def test_runs_are_labelled_by_the_settings_that_differ(tmp_path, capsys):
    write_run(tmp_path / "a1b2", RECORDS[:2])
    write_run(tmp_path / "c3d4", victim="lgs+resnet50", budget=50)
    rows = run_report(tmp_path)
    assert [row["run"] for row in rows] == ["resnet50, budget 100", "lgs+resnet50, budget 50"]
    assert [row["clean %"] for row in rows] == ["100.0", "75.0"]
    _, main_table, *_ = capsys.readouterr().out.split("\n\n")
    assert max(map(len, main_table.splitlines())) < 100
    assert (tmp_path / "report/curves.pdf").read_bytes().startswith(b"%PDF")
    assert "lgs+resnet50, budget 50" in (tmp_path / "report/curves.svg").read_text()
