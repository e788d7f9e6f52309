"""The preprocessing and class names that exporters store in or beside an ONNX file."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from patch_env.errors import InputError
from patch_env.inputs.class_tables import parse_literal
from patch_env.inputs.files import read_text
from patch_env.inputs.images import to_size
from patch_env.victims.loaded_model import ChannelOrder

_CLASS_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")

# The (mean, std) that map pixels in [0, 1] to each `Image.NominalPixelRange`.
_PIXEL_RANGES = {
    "nominalrange_0_255": (0.0, 1 / 255),
    "nominalrange_16_235": (-16 / 219, 1 / 219),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (0.5, 0.5),
}
_OPENVINO_RESIZE_MODES = {
    "standard": "squash",
    "crop": "center",
    "fit_to_window_letterbox": "border",
}

# Other Hugging Face image processors have steps that their configuration does not describe.
_HUGGING_FACE_PROCESSORS = (
    *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "MobileNetV1", "MobileNetV2", "MobileViT"),
    *("Siglip", "ViT"),
)
# For these, an integer `size` is both sides. For the others it is the short side.
_SQUARE_SIZE_PROCESSORS = ("Beit", "DeiT", "Siglip", "ViT")
_CONVNEXT_MIN_UNCROPPED_SIDE = 384


@dataclass(frozen=True)
class Metadata:
    """What an exporter declares. The fields are arguments of `Victim`, and None if undeclared.

    Attributes:
        mean, std: for pixels in [0, 1].
        config_files: the files beside the model that were read.
    """

    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    size: tuple[int, int] | None = None
    crop: float | None = None
    resize: str | None = None
    interpolation: str | None = None
    channels: int | None = None
    channel_order: ChannelOrder = "rgb"
    class_names: list[str] | Mapping[Any, Any] | None = None
    config_files: tuple[Path, ...] = ()


def read_metadata(path: Path, properties: Mapping[str, str], input_name: str) -> Metadata:
    """Read the `metadata_props` of the model at `path`, and a Hugging Face export's JSON files."""
    properties = {key.casefold(): value for key, value in properties.items()}
    try:
        if properties.get("author") == "Ultralytics":
            metadata = _read_ultralytics(properties)
        elif "model_info model_type" in properties:
            metadata = _read_openvino(properties)
        elif input_name == "pixel_values":
            metadata = _read_hugging_face(path)
        else:
            metadata = Metadata()
        metadata = _add_image_properties(metadata, properties)
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"victim {path} has invalid metadata: {error!r}") from error
    return replace(metadata, class_names=metadata.class_names or _find_class_names(properties))


def _find_class_names(properties: Mapping[str, str]) -> list[str] | Mapping[Any, Any] | None:
    values = (parse_literal(properties[key]) for key in _CLASS_NAME_KEYS if key in properties)
    return next((value for value in values if isinstance(value, list | dict)), None)


def _add_image_properties(metadata: Metadata, properties: Mapping[str, str]) -> Metadata:
    """Add the `Image.*` properties of the ONNX standard, which Windows ML uses."""
    pixel_format = properties.get("image.bitmappixelformat", "").casefold()
    if pixel_format:
        metadata = replace(
            metadata,
            channels=1 if pixel_format.startswith("gray") else 3,
            channel_order="bgr" if pixel_format.startswith("bgr") else "rgb",
        )
    pixel_range = properties.get("image.nominalpixelrange", "").casefold()
    if pixel_range in _PIXEL_RANGES:
        mean, std = _PIXEL_RANGES[pixel_range]
        metadata = replace(metadata, mean=mean, std=std)
    return metadata


def _read_ultralytics(properties: Mapping[str, str]) -> Metadata:
    """Its classifiers take the whole short side, as RGB in [0, 1]."""
    size = to_size(parse_literal(properties["imgsz"])) if "imgsz" in properties else None
    channels = int(properties["channels"]) if "channels" in properties else None
    return Metadata(mean=0.0, std=1.0, size=size, crop=1.0, channels=channels)


def _read_openvino(properties: Mapping[str, str]) -> Metadata:
    """Read the `model_info` properties of OpenVINO Training Extensions and Geti."""

    def read_levels(key: str) -> list[float]:
        return [float(level) / 255 for level in properties.get(f"model_info {key}", "").split()]

    resize_type = properties.get("model_info resize_type")
    resize = _OPENVINO_RESIZE_MODES.get(resize_type or "")
    if resize_type and not resize:
        raise ValueError(f"resize_type {resize_type!r} is not one of {[*_OPENVINO_RESIZE_MODES]}")
    metadata = Metadata(
        crop=1.0 if resize else None,
        resize=resize,
        class_names=properties.get("model_info labels", "").split() or None,
    )
    std = read_levels("scale_values")
    # With an intensity mode, the levels are no longer for pixels in 0 to 255.
    if not std or "model_info intensity_mode" in properties:
        return metadata
    return replace(metadata, mean=read_levels("mean_values") or 0.0, std=std)


def _read_hugging_face(path: Path) -> Metadata:
    """Read the JSON files that Optimum writes beside a model, or above its `onnx` directory."""
    directory = path.absolute().parent
    if directory.name == "onnx" and not (directory / "config.json").is_file():
        directory = directory.parent
    config_files = [directory / "config.json", directory / "preprocessor_config.json"]
    model_config, processor_config = map(_read_optional_json, config_files)
    return replace(
        _read_image_processor(processor_config),
        channels=model_config.get("num_channels"),
        class_names=model_config.get("id2label"),
        config_files=tuple(filter(Path.is_file, config_files)),
    )


def _read_optional_json(path: Path) -> dict[str, Any]:
    return json.loads(read_text(path)) if path.is_file() else {}


def _read_image_processor(config: Mapping[str, Any]) -> Metadata:
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    processor = re.sub("(ImageProcessor|FeatureExtractor).*", "", class_name)
    if processor not in _HUGGING_FACE_PROCESSORS or "size" not in config:
        return Metadata()

    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    is_normalised = config.get("do_normalize", processor != "MobileViT")
    mean = config["image_mean"] if is_normalised else [0.0]
    std = config["image_std"] if is_normalised else [1.0]

    if isinstance(config["size"], int):
        resize = "squash" if processor in _SQUARE_SIZE_PROCESSORS else "center"
    else:
        resize = "center" if config["size"].get("shortest_edge") else "squash"
    resized_size = _read_size(config["size"])
    size = _read_size(config["crop_size"]) if config.get("do_center_crop") else resized_size
    crop = size[0] / resized_size[0]
    if processor == "ConvNext" and size[0] < _CONVNEXT_MIN_UNCROPPED_SIDE:
        crop = config.get("crop_pct") or 224 / 256
    elif processor == "ConvNext":
        resize = "squash"
    return Metadata(
        mean=[level / scale for level in mean],
        std=[level / scale for level in std],
        size=size,
        crop=crop,
        resize=resize,
        interpolation=Image.Resampling(config["resample"]).name.lower(),
        channel_order="bgr" if config.get("do_flip_channel_order") else "rgb",
    )


def _read_size(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return to_size(size)
    return to_size(size.get("shortest_edge") or (size["height"], size["width"]))
