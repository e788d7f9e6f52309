"""Images, victims and output readers for the tests of `evaluate`, `replay` and `export`.

A test passes its victim as `--victim=user:model`, after `install_user_module(model=...)`.
"""

import csv
import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image

from patch_env.cli import main


def install_user_module(monkeypatch, **attributes):
    module = ModuleType("user")
    vars(module).update(attributes)
    monkeypatch.setitem(sys.modules, "user", module)


def run_command(command_line):
    return main(command_line.split())


def create_brightness_classifier(threshold):
    """Class 1 is an image whose mean is above `threshold` (0 to 255), and class 0 any other."""

    def classify_brightness(images):
        margin = 255 * images.mean((1, 2, 3)) - threshold
        return torch.stack([-margin, margin], 1) / 10

    return classify_brightness


def write_gray_image(path, level, side=32):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((side, side, 3), level, np.uint8)).save(path)


def write_gray_tasks(levels, labels, sides=None):
    """Write `tasks.csv`, and an image `<index>.png` for each of `levels`. A label may be ""."""
    lines = ["image,label"]
    for index, (level, label) in enumerate(zip(levels, labels, strict=True)):
        write_gray_image(f"{index}.png", level, sides[index] if sides else 32)
        lines.append(f"{index}.png,{label}")
    Path("tasks.csv").write_text("\n".join(lines))


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_all_records(directory):
    """Return the records of every run in and below `directory`, as dicts."""
    paths = sorted(Path(directory).rglob("results.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
