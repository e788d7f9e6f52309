"""ONNX victims: inputs, outputs, metadata, batches and hashes."""

import hashlib
import json
import time

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from PIL import Image
from tiny import RedRegionClassifier

from patch_env import InputError, Victim
from patch_env.cli import main
from patch_env.victims.loaded_model import LoadOptions
from patch_env.victims.loading import load_victim_model
from patch_env.victims.onnx_graph import summarise_graph

IMAGES = torch.randint(256, (5, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
CHANNEL_MEANS = IMAGES.mean((2, 3))
UNIT_RANGE = {"mean": 0, "std": 1}
MEAN = "y = ReduceMean<axes=[2, 3], keepdims=0>(x)"
TWO_HEADS = "logits_a = ReduceMean<axes=[2, 3], keepdims=0>(x) logits = Neg(logits_a)"


@pytest.fixture
def write_model(tmp_path):
    """Write a model from ONNX's text syntax. By default its scores are the channel means."""

    def write(body=MEAN, inputs="float[N,3,8,8] x", outputs="float[N,3] y", metadata=None):
        header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    return write


def compute_scores(path, images=IMAGES, **arguments):
    return Victim(path, output="logits", **arguments).logits(images)


@pytest.mark.parametrize("batch", [1, 2, "N"])
@pytest.mark.parametrize(("shape", "axes"), [("3,8,8", "2, 3"), ("8,8,3", "1, 2")])
@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_input_has_the_declared_layout_dtype_and_batch_size(write_model, batch, shape, axes, dtype):
    body = f"floats = Cast<to=1>(x) y = ReduceMean<axes=[{axes}], keepdims=0>(floats)"
    path = write_model(body, f"{dtype}[{batch},{shape}] x", f"float[{batch},3] y")
    arguments = UNIT_RANGE if dtype == "float" else {}
    expected = CHANNEL_MEANS if dtype == "float" else 255 * CHANNEL_MEANS
    assert Victim(path, **arguments).size == (8, 8)
    torch.testing.assert_close(compute_scores(path, **arguments), expected)


@pytest.mark.parametrize("shape", ["N,num_channels,height,width", "a,b,c0,d", "N,?,8,8"])
def test_symbolic_axes_are_resolved_by_running_the_model(write_model, shape):
    body = """
        weight = Constant<value=float[3,3,1,1] {1,0,0, 0,1,0, 0,0,1}>()
        maps = Conv(x, weight)
        y = ReduceMean<axes=[2, 3], keepdims=0>(maps)
    """
    path = write_model(body, f"float[{shape}] x")
    torch.testing.assert_close(compute_scores(path, size=8, **UNIT_RANGE), CHANNEL_MEANS)


def test_model_that_runs_with_any_channel_count_requires_channels(write_model):
    path = write_model(inputs="float[N,C,H,W] x", outputs="float[N,C] y")
    with pytest.raises(InputError, match="pass channels=3"):
        Victim(path, **UNIT_RANGE)
    torch.testing.assert_close(compute_scores(path, channels=3, **UNIT_RANGE), CHANNEL_MEANS)


@pytest.mark.parametrize(
    ("dtype", "arguments", "message"),
    [
        ("float", {}, "pass the mean and std"),
        ("uint8", UNIT_RANGE, "mean and std do not apply"),
        ("float", UNIT_RANGE | {"size": 16}, r"size must be \(8, 8\)"),
        ("float", UNIT_RANGE | {"channels": 1}, "channels must be 3"),
        ("float", UNIT_RANGE | {"output_name": "z"}, "output_name must be one of y"),
    ],
)
def test_missing_or_contradictory_argument_raises(write_model, dtype, arguments, message):
    body = "floats = Cast<to=1>(x) y = ReduceMean<axes=[2, 3], keepdims=0>(floats)"
    with pytest.raises(InputError, match=message):
        Victim(write_model(body, f"{dtype}[N,3,8,8] x"), **arguments)


def test_two_heads_require_output_name(write_model):
    path = write_model(TWO_HEADS, outputs="float[N,3] logits_a, float[N,3] logits")
    with pytest.raises(InputError, match=r"logits_a.*logits.*output_name"):
        Victim(path, **UNIT_RANGE)
    scores = compute_scores(path, output_name="logits", **UNIT_RANGE)
    torch.testing.assert_close(scores, -CHANNEL_MEANS)


def test_features_and_a_softmax_are_not_further_heads(write_model):
    body = f"{MEAN} probabilities = Softmax(y) features = Neg(y) label = ArgMax<axis=1>(y)"
    outputs = "float[N,3] features, float[N,3] probabilities, float[N,3] y, int64[N,1] label"
    scores = compute_scores(write_model(body, outputs=outputs), **UNIT_RANGE)
    torch.testing.assert_close(scores, CHANNEL_MEANS)


@pytest.mark.parametrize(
    ("metadata", "arguments", "expected"),
    [
        ({"Image.NominalPixelRange": "Normalized_0_1"}, {}, CHANNEL_MEANS),
        ({"image.nominalpixelrange": "NORMALIZED_1_1"}, {}, 2 * CHANNEL_MEANS - 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, {}, 219 * CHANNEL_MEANS + 16),
        (
            {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"},
            {},
            255 * CHANNEL_MEANS.flip(1),
        ),
        (
            {"Image.NominalPixelRange": "Normalized_1_1", "Image.BitmapPixelFormat": "Bgr8"},
            {"std": 0.5, "channel_order": "rgb"},
            2 * CHANNEL_MEANS,
        ),
        (
            {},
            {"mean": (0, 0, 1), "channel_order": "bgr"},
            CHANNEL_MEANS.flip(1) - torch.tensor([0, 0, 1]),
        ),
        (
            {
                "model_info model_type": "Classification",
                "model_info mean_values": "127.5 127.5 127.5",
                "model_info scale_values": "51.0 51.0 51.0",
            },
            {},
            5 * CHANNEL_MEANS - 2.5,
        ),
    ],
)
def test_pixel_range_and_channel_order_follow_arguments_then_metadata(
    write_model, metadata, arguments, expected
):
    scores = compute_scores(write_model(metadata=metadata), **arguments)
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-5)


def test_ultralytics_metadata_gives_size_crop_range_and_names(write_model):
    metadata = {"author": "Ultralytics", "imgsz": "[8, 8]", "names": "{1: 'g', 0: 'r', 2: 'b'}"}
    path = write_model(inputs="float[N,3,H,W] x", metadata=metadata)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype="uint8"))
    expected = image.resize((16, 8), Image.Resampling.BILINEAR).crop((4, 0, 12, 8))
    victim = Victim(path)
    assert np.array_equal(victim.prepare(image).permute(1, 2, 0), expected)
    assert victim.classes.get_index("g", "label") == 1
    torch.testing.assert_close(compute_scores(path), CHANNEL_MEANS)
    assert Victim(path, size=12, crop=0.5).framing.crop == 0.5


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 28}}),
        ("DeiT", {"size": {"height": 32, "width": 32}, "crop_size": {"height": 28, "width": 28}}),
        ("MobileViT", {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}),
    ],
)
def test_hugging_face_export_is_preprocessed_like_its_image_processor(
    write_model, tmp_path, processor_name, settings
):
    import transformers

    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    config = {"num_channels": 3, "id2label": {"0": "r", "1": "g", "2": "b"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    body = MEAN.replace("(x)", "(pixel_values)")
    victim = Victim(write_model(body, "float[N,C,H,W] pixel_values"), output="logits")
    image = Image.new("RGB", (96, 64), (250, 10, 90))
    image.paste((0, 200, 30), (24, 8, 72, 56))
    expected = processor(image, return_tensors="pt")["pixel_values"][0]
    pixels = victim.prepare(image)
    assert pixels.shape == expected.shape
    torch.testing.assert_close(victim.predict(pixels), expected.mean((1, 2)), atol=0.01, rtol=0)
    assert victim.classes.get_name(2) == "b"


@pytest.mark.parametrize(("name", "expected_mode"), [("ViT", "squash"), ("CLIP", "center")])
def test_feature_extractor_with_an_integer_size_is_read(write_model, tmp_path, name, expected_mode):
    config = {"feature_extractor_type": f"{name}FeatureExtractor", "size": 32, "resample": 2}
    config |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    body = MEAN.replace("(x)", "(pixel_values)")
    victim = Victim(write_model(body, "float[N,3,H,W] pixel_values"), output="logits")
    assert (victim.size, victim.framing.mode) == ((32, 32), expected_mode)
    torch.testing.assert_close(victim.logits(IMAGES), 2 * CHANNEL_MEANS - 1)


def test_openvino_resize_type_is_followed_or_rejected(write_model):
    def create_victim(resize_type):
        metadata = {
            "model_info model_type": "Classification",
            "model_info resize_type": resize_type,
        }
        return Victim(write_model(metadata=metadata), **UNIT_RANGE)

    assert create_victim("fit_to_window_letterbox").framing.mode == "border"
    with pytest.raises(InputError, match="resize_type 'fit_to_window'"):
        create_victim("fit_to_window")


QUANTISE = """
    levels, scale, zero = DynamicQuantizeLinear(x)
    rounded = DequantizeLinear(levels, scale, zero)
    {output} = ReduceMax<axes=[2, 3], keepdims=0>(rounded)
"""
BATCH_DEPENDENT_GRAPHS = {
    "DynamicQuantizeLinear": QUANTISE.format(output="y"),
    "DynamicQuantizeMatMul": """
        means = ReduceMean<axes=[2, 3], keepdims=0>(x)
        weight = Constant<value=uint8[3,3] {1,0,0, 0,1,0, 0,0,1}>()
        scale = Constant<value=float[1] {1}>()
        y = com.microsoft.DynamicQuantizeMatMul(means, weight, scale)
    """,
    "subgraph": f"""
        condition = Constant<value=bool {{1}}>()
        y = If(condition) <
            then_branch = a () => (float[B,3] p) {{ {QUANTISE.format(output="p")} }},
            else_branch = b () => (float[B,3] q) {{ q = ReduceMax<axes=[2, 3], keepdims=0>(x) }}
        >
    """,
    "batch maximum": """
        maximum = ReduceMax(x)
        scaled = Div(x, maximum)
        y = ReduceMean<axes=[2, 3], keepdims=0>(scaled)
    """,
}


@pytest.mark.parametrize("batch", ["N", 2])
@pytest.mark.parametrize("graph_name", BATCH_DEPENDENT_GRAPHS)
def test_scores_do_not_depend_on_the_rest_of_the_batch(write_model, graph_name, batch):
    body = BATCH_DEPENDENT_GRAPHS[graph_name]
    path = write_model(body, f"float[{batch},3,8,8] x", f"float[{batch},3] y")
    images = IMAGES * torch.linspace(0.1, 1, len(IMAGES)).view(-1, 1, 1, 1)
    victim = Victim(path, output="logits", **UNIT_RANGE)
    expected = torch.cat([victim.logits(image[None]) for image in images])
    assert torch.equal(victim.logits(images), expected)


def test_dynamic_quantisation_is_found_in_a_subgraph(write_model, tmp_path):
    write_model(BATCH_DEPENDENT_GRAPHS["subgraph"])
    assert summarise_graph(tmp_path / "model.onnx").mixes_images


def test_model_that_scores_images_independently_keeps_its_batches(write_model):
    assert not load_victim_model(write_model(), LoadOptions(**UNIT_RANGE)).function.mixes_images


def test_symbolic_batch_axis_with_a_fixed_reshape_is_scored(write_model):
    body = """
        shape = Constant<value=int64[2] {1, -1}>()
        means = GlobalAveragePool(x)
        y = Reshape(means, shape)
    """
    path = write_model(body, outputs="float[1,K] y")
    torch.testing.assert_close(compute_scores(path, **UNIT_RANGE), CHANNEL_MEANS)


def test_hash_of_a_self_contained_model_is_that_of_its_file(write_model, tmp_path):
    path = write_model()
    expected = hashlib.sha256((tmp_path / "model.onnx").read_bytes()).hexdigest()
    assert load_victim_model(path, LoadOptions(**UNIT_RANGE)).sha256 == expected


def test_hash_covers_external_weights(write_model, tmp_path):
    path = write_model(f"{MEAN.replace('y =', 'means =')} y = Add(means, bias)")
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, "float32"), "bias"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    first_hash = load_victim_model(path, LoadOptions(**UNIT_RANGE)).sha256
    (tmp_path / "weights").write_bytes(np.ones(3, "float32").tobytes())
    assert load_victim_model(path, LoadOptions(**UNIT_RANGE)).sha256 != first_hash


def test_load_error_ends_with_its_reason(write_model, tmp_path):
    model = onnx.load(write_model())
    model.ir_version = 999
    path = tmp_path / ("a" * 200) / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path)
    with pytest.raises(InputError, match="IR version: 999"):
        Victim(path, **UNIT_RANGE)


def test_run_error_is_not_retried(write_model, monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    body = "shape = Constant<value=int64[2] {1, 192}>() y = Reshape(x, shape)"
    victim = Victim(write_model(body, "float[N,3,H,W] x", "float[1,192] y"), mean=0.5, std=0.1)
    victim.predict(victim.prepare(IMAGES[0]))
    with pytest.raises(InputError, match=r"shape \[1, 3, 4, 8\]; check size"):
        victim.predict(victim.prepare(IMAGES[0, :, :4]))
    assert delays == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"inputs": "float[N,3,8,8] x, float[N] z"}, "must have one input; it has 2"),
        ({"body": "y = ArgMax<axis=1>(x)", "outputs": "int64[N,1,8,8] y"}, "output class scores"),
        ({"body": "y = Neg(x)", "outputs": "float[N,3,8,8] y"}, "output class scores"),
        ({"body": "y = Neg(x)", "inputs": "float[N,3] x"}, "must take float or uint8 images"),
        ({"metadata": {"author": "Ultralytics", "imgsz": "large"}}, "invalid metadata"),
    ],
)
def test_model_that_is_no_classifier_prints_one_line(write_model, tmp_path, capfd, model, message):
    assert main(["attack", f"--victim={write_model(**model)}", f"--out={tmp_path / 'run'}"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("text.onnx", "is not an ONNX model"),
        ("text.pt2", "running pickled code"),
        ("missing.onnx", "does not exist"),
    ],
)
def test_file_that_is_no_model_prints_one_line(tmp_path, capfd, name, message):
    if name.startswith("text"):
        (tmp_path / name).write_text("not a model")
    assert main(["attack", f"--victim={tmp_path / name}", f"--out={tmp_path / 'run'}"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


class TwoOutputModel(RedRegionClassifier):
    def forward(self, images):
        return images.mean((2, 3)), super().forward(images * 0.25 + 0.5).softmax(1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_successes_on_an_exported_model_hold_on_its_torch_model(tmp_path, task_list):
    path = tmp_path / "model.onnx"
    example = torch.zeros(1, 3, 48, 48)
    output_names = ["features", "probabilities"]
    torch.onnx.export(TwoOutputModel(), example, path, dynamo=False, output_names=output_names)
    run_directory = tmp_path / "run"
    command = ["bench", f"--tasks={task_list}", f"--victim={path}", f"--out={run_directory}"]
    command += ["--mean", "0.5,", "0.5,", "0.5", "--preset=MPA_RGB", "--budget=200"]
    assert main([*command, "--std=0.25"]) == 0

    records = map(json.loads, (run_directory / "results.jsonl").read_text().splitlines())
    paths = [record["adversarial"] for record in records if record["status"] == "success"]
    victim = Victim(RedRegionClassifier())
    logits = [victim.predict(victim.prepare(run_directory / path)) for path in paths]
    assert torch.stack(logits).argmax(1).tolist() == [1, 1, 1]
    assert main([*command, "--std=0.3"]) == 2
