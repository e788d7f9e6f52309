"""`robustness.html`, and the tables beside it."""

import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from command_inputs import read_csv_rows, run_command
from PIL import Image

from patch_env.benchmarks.report.accuracy_tables import create_accuracy_table, format_table_notes
from patch_env.benchmarks.report.robustness import write_accuracy_files
from patch_env.benchmarks.report.robustness_page import (
    FLAG_TEXTS,
    StoredEvaluation,
    find_weakest_classes,
    format_percent,
    render_robustness_page,
)
from patch_env.benchmarks.runs.accuracy import (
    ATTACK_VERSION,
    FLAG_DESCRIPTIONS,
    AccuracyRow,
    BrokenExample,
    ClassCounts,
    CurvePoint,
)

PNG_PREFIX = "data:image/png;base64,"


class Page(HTMLParser):
    """A page's tags, its images' sources, and its text with single spaces."""

    def __init__(self, content):
        super().__init__()
        self.tags = set()
        self.sources = []
        self._fragments = []
        self.feed(content.decode())
        self.text = " ".join("".join(self._fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self._fragments.append(data)

    def list_png_colors(self):
        contents = [
            base64.b64decode(source.removeprefix(PNG_PREFIX))
            for source in self.sources
            if source.startswith(PNG_PREFIX)
        ]
        return [Image.open(io.BytesIO(content)).getpixel((0, 0)) for content in contents]


def create_class_counts(label, correct_count, robust_count, name=None):
    return ClassCounts(
        label=label,
        name=name or f"class {label}",
        task_count=10,
        correct_count=correct_count,
        robust_count=robust_count,
    )


EXAMPLE = BrokenExample(
    image="cat.jpg",
    label_name="cat",
    prediction_name="toaster",
    attack="textures",
    area=2,
    clean="clean.png",
    adversarial="adversarial.png",
)
ROW = AccuracyRow(
    victim="resnet50",
    defence="none",
    area=2,
    task_count=20,
    image_count=20,
    correct_count=18,
    robust_count=7,
    certified_count=None,
    success_counts={"textures": 11},
    label_source="given",
    budget=100,
    feedback="scores",
    attack_version=ATTACK_VERSION,
    query_curve=(CurvePoint(queries=0, robust_count=18), CurvePoint(queries=50, robust_count=7)),
    query_count=900,
    class_counts=(create_class_counts(0, 10, 6), create_class_counts(1, 8, 1)),
    examples=(EXAMPLE,),
)


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "evaluation"
    directory.mkdir()
    Image.new("RGB", (8, 8), (0, 0, 255)).save(directory / "clean.png")
    Image.new("RGB", (8, 8), (255, 0, 0)).save(directory / "adversarial.png")
    return directory


def render(directory, *rows):
    return Page(render_robustness_page([StoredEvaluation(directory, rows)]))


def test_an_evaluations_files_hold_its_results(directory):
    defended_row = ROW.replace(defence="patchcleanser", certified_count=5, is_still_falling=True)
    write_accuracy_files([ROW, defended_row], directory)
    page = Page((directory / "robustness.html").read_bytes())
    assert "up to 2% of its area" in page.text
    assert "any wrong answer" in page.text
    assert "resnet50 is right on 90% of 20 images" in page.text
    assert "2% 35% (18 to 57%) 7 of 20 25% Still falling" in page.text
    assert FLAG_TEXTS["still_falling"].explanation in page.text
    assert FLAG_TEXTS["gradient_masking"].title not in page.text
    assert "2% patch: toaster" in page.text
    assert page.list_png_colors() == [(0, 0, 255), (255, 0, 0)] * 2
    assert len(page.sources) == 4 + 3  # With one area chart and two query charts.
    assert all(source.startswith("data:") for source in page.sources)

    table = read_csv_rows(directory / "robustness.csv")
    assert [(row["flags"], row["queries"]) for row in table] == [
        ("", "900"),
        ("still_falling", "900"),
    ]
    curve = read_csv_rows(directory / "robustness-queries.csv")[:2]
    assert [(row["queries"], row["attacked"]) for row in curve] == [("0", "0.9"), ("50", "0.35")]


def test_the_threat_model_follows_the_goal_and_the_feedback(directory):
    text = render(directory, ROW.replace(targeted=True, feedback="label", query_curve=())).text
    assert "a wrong answer that the attacker has chosen" in text
    assert "see only its answer" in text


def test_class_file_and_checkpoint_names_stay_text(directory):
    names = {
        key: f'"><script>{key}()</script><img src=//x> $\\frac$ {{{{ 1 }}}} &amp; 猫'
        for key in ("checkpoint", "defence", "weak", "file", "label", "prediction")
    }
    example = EXAMPLE.replace(
        image=names["file"] + "\udcff",  # A byte that is not UTF-8.
        label_name=names["label"],
        prediction_name=names["prediction"],
    )
    row = ROW.replace(
        victim=f"resnet50 ({names['checkpoint']})",
        defence=names["defence"],
        class_counts=(create_class_counts(0, 10, 0, names["weak"]),),
        examples=(example,),
    )
    page = render(directory, row)
    assert "script" not in page.tags
    assert all(source.startswith("data:") for source in page.sources)
    assert [key for key, name in names.items() if name not in page.text] == []


@pytest.mark.parametrize("path", ["../outside.png", "missing.png", "damaged.png"])
def test_an_example_without_its_own_image_is_left_out(directory, path):
    shutil.copy(directory / "clean.png", directory.parent / "outside.png")
    (directory / "damaged.png").write_text("not an image")
    row = ROW.replace(examples=(EXAMPLE.replace(adversarial=path),), query_curve=())
    page = render(directory, row)
    assert page.list_png_colors() == []
    assert "no longer in the evaluation's directory" in page.text


def test_classes_are_ranked_by_the_fraction_broken_over_all_areas():
    # By label: correct images, and those that are robust at each of two areas.
    counts = {0: (10, 10, 10), 1: (0, 0, 0), 2: (10, 9, 0), 3: (1, 0, 0), 4: (8, 0, 0)}
    rows = [
        ROW.replace(
            class_counts=[
                create_class_counts(label, correct_count, robust_counts[area_index])
                for label, (correct_count, *robust_counts) in counts.items()
            ]
        )
        for area_index in range(2)
    ]
    assert [weak.counts[0].label for weak in find_weakest_classes(rows)] == [4, 3, 2]


def test_only_none_and_all_read_as_0_and_100_percent():
    fractions = [0, 0.0001, 0.725, 0.9999, 1]
    assert list(map(format_percent, fractions)) == ["0%", "<0.1%", "72.5%", ">99.9%", "100%"]


def test_every_flag_is_explained():
    assert FLAG_TEXTS.keys() == FLAG_DESCRIPTIONS.keys()
    flagged_row = ROW.replace(has_gradient_masking=True)
    assert "flags" not in create_accuracy_table([ROW])[0]
    assert create_accuracy_table([flagged_row])[0]["flags"] == "gradient_masking"
    assert format_table_notes([ROW]) == ""
    assert FLAG_DESCRIPTIONS["gradient_masking"] in format_table_notes([flagged_row])


def test_report_writes_a_page_for_the_evaluations_of_an_earlier_release(tmp_path, monkeypatch):
    stored_directory = Path(__file__).parents[1] / "stored/2/evaluation"
    monkeypatch.chdir(shutil.copytree(stored_directory, tmp_path / "copy"))
    assert run_command("report complete unlabelled --out report") == 0
    text = Page(Path("report/robustness.html").read_bytes()).text
    assert "stored_victims:THREE behind patchcleanser is right on 75% of 4 images" in text
    assert FLAG_TEXTS["outdated_attacks"].explanation in text
    assert "Evaluation unlabelled No accuracy table" in text
