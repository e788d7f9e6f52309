"""Loads an ONNX classifier from what the file declares and what the user passes."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from patch_env.errors import InputError
from patch_env.inputs.class_files import read_classes
from patch_env.inputs.classes import Classes
from patch_env.inputs.images import override_resize_config
from patch_env.victims.loaded_model import LoadedModel, LoadOptions
from patch_env.victims.onnx_graph import GraphSummary, summarise_graph
from patch_env.victims.onnx_metadata import Metadata, read_metadata
from patch_env.victims.onnx_model import OnnxModel
from patch_env.victims.onnx_session import SessionCache, onnxruntime

_FLOAT_DTYPES: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}
_INPUT_DTYPES = _FLOAT_DTYPES | {"tensor(uint8)": np.uint8}
_CHANNEL_AXIS_NAME = re.compile(r"(?i)c|.*chan.*")
_FEATURE_OUTPUT_NAME = re.compile(
    r"(?i)(\w+_)?(feature|embedding|embed|hidden_state|pooler_output)s?"
)
_DEFAULT_PROBE_SIZE = (224, 224)


def load_onnx_file(path: Path, options: LoadOptions) -> LoadedModel:
    sessions = SessionCache(str(path.absolute()))
    try:
        session = sessions.get_session()
    except Exception as error:  # The runtime's errors share no base class.
        reason = " ".join(str(error).split())
        raise InputError(f"victim {path} is not an ONNX model that runs: {reason}") from error
    graph = summarise_graph(path)
    image_input = _get_image_input(path, session)
    output_name = _select_output(path, session, graph, options.output_name)
    metadata = read_metadata(path, session.get_modelmeta().custom_metadata_map, image_input.name)
    dtype = _INPUT_DTYPES[image_input.type]
    metadata = _resolve_normalisation(path, dtype, metadata, options)

    shape = _get_fixed_shape(image_input)
    candidates = [
        OnnxModel(
            name=str(path),
            sessions=sessions,
            input_name=image_input.name,
            output_name=output_name,
            dtype=dtype,
            is_channels_last=axis == 3,
            channels=channels,
            fixed_batch_size=shape[0],
        )
        for axis in _list_channel_axes(image_input)
        for channels in _list_channel_counts(path, shape[axis], metadata, options)
    ]
    model = _select_layout(
        path, candidates, options.size or metadata.size or _DEFAULT_PROBE_SIZE, shape
    )
    size = _resolve_size(path, model, shape, options.size, metadata.size)
    mixes_images = graph.mixes_images or _detect_image_mixing(model, size or _DEFAULT_PROBE_SIZE)
    framing = size and override_resize_config(
        None, size, metadata.crop, metadata.resize, metadata.interpolation
    )
    return LoadedModel(
        replace(model, mixes_images=mixes_images),
        mean=metadata.mean,
        std=metadata.std,
        framing=framing,
        classes=_read_declared_classes(path, metadata, options),
        channels=model.channels,
        channel_order=metadata.channel_order,
        sha256=_hash_files([path, *graph.external_files, *metadata.config_files]),
    )


def _get_fixed_shape(argument: onnxruntime.NodeArg) -> list[int | None]:
    """Return the shape of an input or output, with None for each symbolic axis."""
    return [length if isinstance(length, int) and length > 0 else None for length in argument.shape]


def _get_image_input(path: Path, session: onnxruntime.InferenceSession) -> onnxruntime.NodeArg:
    inputs = session.get_inputs()
    if len(inputs) != 1:
        names = ", ".join(argument.name for argument in inputs)
        raise InputError(f"victim {path} must have one input; it has {len(inputs)}: {names}")
    (image_input,) = inputs
    if image_input.type not in _INPUT_DTYPES or not _list_channel_axes(image_input):
        raise InputError(
            f"victim {path} must take float or uint8 images with 1 or 3 channels, as NCHW or "
            f"NHWC; it takes {image_input.type} {image_input.shape}"
        )
    return image_input


def _list_channel_axes(image_input: onnxruntime.NodeArg) -> list[int]:
    """Return the axes that may hold the channels: 1 for NCHW, 3 for NHWC."""
    shape = _get_fixed_shape(image_input)
    if len(shape) != 4:
        return []
    if fixed_axes := [axis for axis in (1, 3) if shape[axis] in (1, 3)]:
        return fixed_axes[:1]
    symbolic_axes = [axis for axis in (1, 3) if shape[axis] is None]
    named_axes = [
        axis for axis in symbolic_axes if _CHANNEL_AXIS_NAME.fullmatch(str(image_input.shape[axis]))
    ]
    return named_axes or symbolic_axes


def _list_channel_counts(
    path: Path, fixed_count: int | None, metadata: Metadata, options: LoadOptions
) -> list[int]:
    if fixed_count and options.channels not in (None, fixed_count):
        raise InputError(
            f"channels must be {fixed_count}, which {path} has fixed; got {options.channels}"
        )
    count = fixed_count or options.channels or metadata.channels
    return [count] if count else [3, 1]


def _get_fixed_size(model: OnnxModel, shape: list[int | None]) -> list[int | None]:
    """Return the height and width in the input's `shape`."""
    return shape[1:3] if model.is_channels_last else shape[2:]


def _select_layout(
    path: Path, candidates: list[OnnxModel], size: tuple[int, int], shape: list[int | None]
) -> OnnxModel:
    """Return the only one of `candidates` that runs. They differ in layout and channel count."""
    if len(candidates) == 1:
        return candidates[0]
    runnable = []
    errors = []
    for model in candidates:
        height, width = _get_fixed_size(model, shape)
        try:
            model.run_batch(np.zeros((1, model.channels, height or size[0], width or size[1])))
            runnable.append(model)
        except InputError as error:
            errors.append(error)
    if not runnable:
        raise errors[0]
    if len({model.channels for model in runnable}) > 1:
        raise InputError(
            f"victim {path} does not declare its channel count: pass channels=3 or channels=1"
        )
    if len(runnable) > 1:
        raise InputError(
            f"victim {path} runs as both NCHW and NHWC: export it with a fixed channel axis"
        )
    return runnable[0]


def _resolve_size(
    path: Path,
    model: OnnxModel,
    shape: list[int | None],
    requested_size: tuple[int, int] | None,
    declared_size: tuple[int, int] | None,
) -> tuple[int, int] | None:
    """Return the (height, width) to resize images to, or None to pass them on as they are."""
    height, width = _get_fixed_size(model, shape)
    if requested_size is None:
        return (height, width) if height and width else declared_size
    expected_size = (height or requested_size[0], width or requested_size[1])
    if requested_size != expected_size:
        raise InputError(
            f"size must be {expected_size}, which {path} has fixed; got {requested_size}"
        )
    return requested_size


def _resolve_normalisation(
    path: Path, dtype: type[np.generic], metadata: Metadata, options: LoadOptions
) -> Metadata:
    """Return `metadata`, without its mean and std where they do not apply."""
    if dtype is np.uint8 and options.has_normalisation:
        raise InputError(f"victim {path} takes 8-bit pixels, so mean and std do not apply")
    if dtype is np.uint8 or options.has_normalisation:
        return replace(metadata, mean=None, std=None)
    if metadata.std is None:
        raise InputError(
            f"victim {path} takes floats and declares no normalisation: pass the mean and std that "
            "it was trained with (--mean 0 --std 1 for pixels in [0, 1])"
        )
    return metadata


def _read_declared_classes(path: Path, metadata: Metadata, options: LoadOptions) -> Classes | None:
    if not metadata.class_names:
        return None
    try:
        return read_classes(metadata.class_names)
    except InputError as error:
        if options.class_count:
            return None
        raise InputError(
            f"victim {path} has invalid class names, so pass classes: {error}"
        ) from error


def _can_hold_scores(output: onnxruntime.NodeArg) -> bool:
    """Whether it is floats [batch, classes], with any trailing axes of 1, or has no shape."""
    shape = _get_fixed_shape(output) or [None, None]
    is_flat = len(shape) >= 2 and shape[1] != 1 and set(shape[2:]) <= {1}
    return output.type in _FLOAT_DTYPES and is_flat


def _select_output(
    path: Path,
    session: onnxruntime.InferenceSession,
    graph: GraphSummary,
    requested_name: str | None,
) -> str:
    """Return the name of the output that holds the class scores."""
    outputs = session.get_outputs()
    description = "; ".join(f"{output.name} {output.shape}" for output in outputs)
    names = [output.name for output in outputs if _can_hold_scores(output)]
    if not names:
        raise InputError(
            f"victim {path} must output class scores, floats [batch, classes]; "
            f"its outputs are {description}"
        )
    if requested_name is not None:
        if requested_name not in names:
            raise InputError(
                f"output_name must be one of {', '.join(names)}; got {requested_name!r}"
            )
        return requested_name
    classifier_names = [name for name in names if not _FEATURE_OUTPUT_NAME.fullmatch(name)] or names
    # An output and its softmax are one head, and the logits are the more precise of the two.
    heads = [
        name for name in classifier_names if graph.softmax_inputs.get(name) not in classifier_names
    ]
    if len(heads) > 1:
        raise InputError(
            f"victim {path} has several outputs that may be class scores ({description}): "
            "select one with output_name or --output-name"
        )
    return heads[0]


def _detect_image_mixing(model: OnnxModel, size: tuple[int, int]) -> bool:
    """Whether replacing one image of a batch changes the scores of another."""
    if model.fixed_batch_size == 1:
        return False
    noise = np.random.default_rng(0).random((2, model.channels, *size))
    images = np.stack([0.4 + 0.1 * noise[0], noise[1].round()])  # Low and high contrast.
    try:
        mixed_scores = model.run_batch(images)
        separate_scores = [model.run_batch(images[[index, index]])[index] for index in (0, 1)]
    except InputError, IndexError:  # Scoring one image at a time is correct for any model.
        return True
    return not np.array_equal(mixed_scores, separate_scores, equal_nan=True)


def _hash_files(paths: list[Path]) -> str:
    """Return the SHA-256 of a single file, or of the SHA-256 digests of several."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
