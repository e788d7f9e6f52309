"""`patchattack attack` and `patchattack bench`: their outputs, options and errors."""

import inspect
import json

import numpy as np
import pytest
import torch
from bench_command import run_bench
from onnx import TensorProto, helper
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image

from patch_env import Victim
from patch_env.agents.settings import VICTIM_SETTINGS
from patch_env.benchmarks.runs.records import read_records
from patch_env.benchmarks.runs.run_settings import read_run_settings
from patch_env.cli import create_parser, main

VICTIM = Victim(RedRegionClassifier(), size=48)
VICTIM_OPTION = f"--victim={__name__}:VICTIM"
ATTACK_COMMAND = ["attack", "image.png", VICTIM_OPTION, "--preset=MPA_Gray", "--budget=5"]

# `model`, `device` and `precision` are settings of the attack. The others cannot change a result.
ARGUMENTS_WITHOUT_VICTIM_OPTION = {"model", "device", "precision", "name", "incremental", "backend"}

call_shapes = []


def classify_gray_arrays_after_one_failure(images):
    assert isinstance(images, np.ndarray)
    call_shapes.append(images.shape)
    if len(call_shapes) == 1:
        raise ConnectionError("the service is restarting")
    return RedRegionClassifier()(torch.from_numpy(images).expand(-1, 3, -1, -1)).numpy()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(create_dark_image()).save("image.png")


def test_bench_writes_a_record_and_a_png_for_each_task(task_list, textures, tmp_path, capsys):
    options = [VICTIM_OPTION, f"--dictionary={textures}", "--preset=TPA_N4_4", "--budget=400"]
    exit_code, records = run_bench(task_list, *options)
    assert exit_code == 0
    assert [record.status for record in records] == ["success"] * 3 + ["already_wrong"]
    assert [record.target for record in records] == [None] * 4
    assert records[3].queries == 0
    is_changed = (
        np.array(Image.open(tmp_path / "out" / records[0].adversarial)) != create_dark_image()
    )
    assert is_changed.any(2).mean() == pytest.approx(records[0].area, abs=0.002)
    assert "3 of 3 attacks succeeded" in capsys.readouterr().out


def test_run_json_lists_the_defences_apart_from_the_victim(tmp_path):
    assert main([*ATTACK_COMMAND, "--defence=patchcleanser+lgs", "--budget=1", "--out=out"]) == 0
    stored = json.loads((tmp_path / "out/run.json").read_text())
    assert stored["format"] == 3
    assert stored["victim"] == f"{__name__}:VICTIM"
    assert stored["defences"] == ["patchcleanser,area=2", "lgs"]


def test_bench_reports_labels_that_are_off_by_one(task_list, capsys):
    task_list.write_text("image,label\n0.png,1\n1.png,1\n2.png,1\n")
    run_bench(task_list, VICTIM_OPTION, "--preset=MPA_RGB")
    assert "3 of 3 labels are off by one (+1)" in capsys.readouterr().out


def test_bench_takes_a_standard(task_list, tmp_path):
    assert run_bench(task_list, "--standard=small", VICTIM_OPTION, "--limit=1").exit_code == 0
    stored = json.loads((tmp_path / "out/run.json").read_text())
    assert (stored["preset"], stored["budget"]) == ("TPA_N1_2%", 64)


def test_attack_never_reuses_another_images_result(tmp_path):
    for seed in (0, 1):
        Image.fromarray(create_dark_image(seed)).save("image.png")
        assert main([*ATTACK_COMMAND, "--out=out"]) == 0
    assert len(read_records(tmp_path / "out")) == 2
    assert len(list(tmp_path.glob("out/before-after*.png"))) == 2


def test_attacks_in_the_same_second_get_their_own_directories(tmp_path):
    for _ in range(3):
        assert main(ATTACK_COMMAND) == 0
    assert len(list(tmp_path.glob("runs/*"))) == 3


def test_an_error_is_one_line(capsys):
    assert main(["attack", "missing.jpg", VICTIM_OPTION, "--preset=MPA_RGB"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "missing.jpg cannot be read" in line


def test_every_argument_of_victim_is_a_setting():
    arguments = inspect.signature(Victim).parameters.keys() - ARGUMENTS_WITHOUT_VICTIM_OPTION
    assert arguments <= set(VICTIM_SETTINGS)


@pytest.mark.parametrize(
    "command",
    [
        "attack",
        "replay run --out o",
        *(f"{name} --tasks t --out o" for name in ("bench", "evaluate", "train")),
    ],
)
def test_every_command_has_every_victim_option(command):
    options = create_parser().parse_args(command.split())
    assert set(VICTIM_SETTINGS) <= vars(options).keys()


def test_channel_order_and_output_name_reach_an_onnx_victim(tmp_path):
    """The head "second" scores each class by one channel's mean, and "first" by its negative."""
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["second"], axes=[2, 3], keepdims=0),
        helper.make_node("Neg", ["second"], ["first"]),
    ]
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 48, 48])
    heads = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 3])
        for name in ("first", "second")
    ]
    graph = helper.make_graph(nodes, "heads", [images], heads)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    Image.new("RGB", (48, 48), (250, 100, 0)).save("image.png")
    options = ["--victim=model.onnx", "--mean=0", "--std=1", "--output=logits", "--out=out"]
    assert main([*ATTACK_COMMAND, *options, "--output-name=second", "--channel-order=bgr"]) == 0
    (record,) = read_records(tmp_path / "out")
    assert record.clean_prediction == 2
    assert read_run_settings(tmp_path / "out").victim_arguments["output_name"] == "second"


@pytest.mark.parametrize(("retries", "exit_code"), [(0, 2), (1, 0)])
def test_channels_numpy_and_retries_reach_the_victim(retries, exit_code):
    call_shapes.clear()
    victim_option = f"--victim={__name__}:classify_gray_arrays_after_one_failure"
    options = [victim_option, "--channels=1", "--numpy", f"--retries={retries}"]
    assert main([*ATTACK_COMMAND, *options]) == exit_code
    assert {shape[1] for shape in call_shapes} == {1}
