"""Run directories with synthetic records."""

import json

SETTINGS = {
    "format": 3,
    "victim": "resnet50",
    "targeted": False,
    "preset": "TPA_N4_4%",
    "agent": "reinforce",
    "budget": 100,
    "seed": 0,
}


def create_record(image, status, queries, area=0.0, **fields):
    """Return a record of an untargeted attack on class 0. `fields` override its values."""
    return {
        "image": image,
        "status": status,
        "label": 0,
        "target": None,
        "clean_prediction": int(status == "already_wrong"),
        "prediction": 1,
        "queries": queries,
        "first_success": queries if status == "success" else None,
        "area": area,
        "white_box": False,
    } | fields


def write_run(directory, records, **settings):
    directory.mkdir(parents=True)
    (directory / "run.json").write_text(json.dumps(SETTINGS | settings))
    (directory / "results.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in records))
    return directory
