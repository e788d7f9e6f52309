"""Checkpoints as training scripts save them."""

import json
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from tiny import create_dark_image
from torch import nn

from patch_env import InputError, Victim
from patch_env.cli import main
from patch_env.victims.checkpoints import read_tensors

IMAGES = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
TRAINING_STATE = {"args": Namespace(data=Path("data"), lr=0.1), "metric": np.float64(0.7)}


def create_network(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, 4, 16), nn.BatchNorm2d(4), nn.Flatten()).eval()


def create_weights(prefix="", seed=1):
    return {prefix + key: value for key, value in create_network(seed).state_dict().items()}


@pytest.mark.parametrize(
    ("content", "key", "logged_key"),
    [
        ({"state_dict": create_weights(), **TRAINING_STATE}, None, None),
        ({"state_dict": create_weights("module."), "epoch": 3}, None, None),
        (create_weights("_orig_mod.module."), None, None),
        ({"weights": create_weights("model.backbone.")}, None, None),
        (
            {"state_dict_ema": create_weights(seed=2), "state_dict": create_weights()},
            None,
            "state_dict",
        ),
        (
            {"state_dict": create_weights("ema.module.", seed=2) | create_weights("net.")},
            None,
            "state_dict.net",
        ),
        (
            {"model": create_weights(seed=2), "model_ema": create_weights("module.")},
            "model_ema",
            None,
        ),
    ],
)
def test_wrapped_state_dict_is_loaded(content, key, logged_key, tmp_path, caplog):
    torch.save(content, tmp_path / "best.pt")
    victim = Victim(
        create_network(0), checkpoint=tmp_path / "best.pt", checkpoint_key=key, output="logits"
    )
    torch.testing.assert_close(victim.logits(IMAGES), create_network(1)(IMAGES))
    if logged_key:
        assert f"Taking '{logged_key}'" in caplog.text
    else:
        assert caplog.text == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"teacher": create_weights(), "student": create_weights(seed=2)},
            "'teacher' and 'student'.*checkpoint_key",
        ),
        (
            create_weights("net.") | {"normalise.mean": torch.ones(3)},
            r"Unexpected.*normalise\.mean",
        ),
        (
            {key: value for key, value in create_weights().items() if key != "1.bias"},
            r"does not fit.*1\.bias",
        ),
    ],
)
def test_ambiguous_or_mismatched_checkpoint_raises(content, message, tmp_path):
    torch.save(content, tmp_path / "best.pt")
    with pytest.raises(InputError, match=message):
        Victim(create_network(0), checkpoint=tmp_path / "best.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_code_is_not_run(tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save(Payload(), tmp_path / "best.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match="pickled code"):
        Victim(create_network(0), checkpoint=tmp_path / "best.pt")
    assert not (tmp_path / "marker").exists()


def test_legacy_file_is_read_completely_or_raises(tmp_path):
    path = tmp_path / "legacy.pth"
    base = torch.arange(24.0).view(4, 6)
    tensors = {"view": base.T[2:], "base": nn.Parameter(base), "empty": torch.zeros(0, 3)}
    tensors |= {"count": torch.tensor(7), "half": base.half(), "mask": base > 9}
    content = tensors | TRAINING_STATE | {"steps": Counter([3])}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    loaded = read_tensors(path, "checkpoint")
    torch.testing.assert_close({name: loaded[name] for name in tensors}, tensors, rtol=0, atol=0)

    file_bytes = path.read_bytes()
    for length in range(0, len(file_bytes), 7):
        path.write_bytes(file_bytes[:length])
        with pytest.raises(InputError, match="checkpoint"):
            read_tensors(path, "checkpoint")


@pytest.fixture
def fine_tuned_files(tmp_path, monkeypatch):
    """Writes best.pth and names.txt, of a model with 3 classes, to the working directory."""
    monkeypatch.chdir(tmp_path)
    model = timm.create_model("test_resnet", num_classes=3)
    torch.save({"state_dict": model.state_dict()}, "best.pth")
    Path("names.txt").write_text("cat\ndog\nbird\n")


def test_sweep_takes_a_checkpoint_and_replay_does_not_substitute_weights(fine_tuned_files):
    Path("sweep.toml").write_text(
        'victim = "timm:test_resnet"\ncheckpoint = "best.pth"\nclasses = "names.txt"\n'
        "size = [64, 48]\nmean = [0.5, 0.4, 0.3]\nbudget = 3\n"
    )
    Path("images").mkdir()
    Image.fromarray(create_dark_image()).save("images/a.png")
    assert main(["bench", "--tasks=images", "--sweep=sweep.toml", "--out=sweep"]) == 0
    (settings_path,) = Path("sweep").glob("*/run.json")
    settings = json.loads(settings_path.read_text())
    assert settings["framing"]["size"] == [64, 48]
    assert settings["victim_arguments"]["mean"] == [0.5, 0.4, 0.3]
    assert main(["replay", str(settings_path.parent), "--out=replay"]) == 2


def test_targeted_attack_on_own_classes_takes_a_class_map(fine_tuned_files, capsys):
    Path("map.csv").write_text("cat, tabby\ndog, beagle\nbird, goldfinch\n")
    command = ["attack", "--victim=timm:test_resnet", "--checkpoint=best.pth"]
    command += ["--classes=names.txt", "--targeted", "--budget=3", "--out=run"]
    assert main(command) == 2
    assert "class_map" in capsys.readouterr().err
    assert main([*command, "--class-map=map.csv"]) == 0
    record = json.loads(Path("run/results.jsonl").read_text())
    assert record["patches"][0]["texture_class"] == [281, 162, 11][record["target"]]
