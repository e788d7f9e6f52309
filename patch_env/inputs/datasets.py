"""Reads the items of a torch dataset, or of any other sequence, as tasks."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from patch_env.errors import InputError
from patch_env.inputs.classes import ClassLike, DatasetLabel, unwrap_scalar
from patch_env.inputs.images import ImageLike

_IMAGE_KEYS = {"image", "images", "img", "pixel_values", "jpg", "jpeg", "png", "webp", "input", "x"}
_LABEL_KEYS = {"label", "labels", "cls", "class", "class_id", "fine_label", "category", "y"}

TaskFields = tuple[ImageLike, ClassLike | None, ClassLike | None]
"""An image, its label and its target."""


def read_item(dataset: object, index: int, item: Any) -> TaskFields:
    """Read `item`, which is `dataset[index]`: an image, (image, label[, target]), or a mapping."""
    if isinstance(item, Mapping):
        image, label, target = _read_row({str(key).casefold(): item[key] for key in item})
    else:
        fields = item if isinstance(item, tuple | list) else [item]
        padded_fields: list[Any] = [*fields, None, None]
        image, label, target = padded_fields[:3]
    names = _get_class_names(dataset, index)
    number = None if label is None else unwrap_scalar(label)
    if isinstance(number, int) and 0 <= number < len(names):
        label = DatasetLabel(number, names)
    return image, label, target


def _read_row(row: dict[str, Any]) -> TaskFields:
    image_keys = ["image"] if "image" in row else sorted(_IMAGE_KEYS & row.keys())
    label_keys = ["label"] if "label" in row else sorted(_LABEL_KEYS & row.keys())
    # Without a label key, any other key may hold the label. Many datasets call theirs "target".
    is_label_ambiguous = len(label_keys) > 1 or (not label_keys and len(row) > 1)
    if len(image_keys) != 1 or is_label_ambiguous:
        raise InputError(
            f"tasks has rows with the keys {', '.join(row)}. Call the image 'image', and its true "
            "class 'label', which may be None; 'target' is the class that an attack aims at"
        )
    label = row[label_keys[0]] if label_keys else None
    return row[image_keys[0]], label, row.get("target")


def _get_class_names(dataset: Any, index: int) -> tuple[str, ...]:
    """Return the names that the label of item `index` indexes, if the dataset numbers its own."""
    if isinstance(dataset, ConcatDataset):
        part_index = bisect_right(dataset.cumulative_sizes, index)
        part_start = [0, *dataset.cumulative_sizes][part_index]
        return _get_class_names(dataset.datasets[part_index], index - part_start)
    if hasattr(dataset, "dataset"):
        inner_index = dataset.indices[index] if isinstance(dataset, Subset) else index
        return _get_class_names(dataset.dataset, inner_index)
    if isinstance(getattr(dataset, "features", None), Mapping):
        return _get_hugging_face_names(dataset.features)
    if _has_custom_numbering(dataset):
        return ()
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", ())
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def _get_hugging_face_names(features: Mapping[str, object]) -> tuple[str, ...]:
    label_features = [feature for key, feature in features.items() if key.lower() in _LABEL_KEYS]
    names = getattr(features.get("label"), "names", None)
    if not names and label_features:
        names = getattr(label_features[0], "names", ())
    return tuple(names or ())


def _has_custom_numbering(dataset: object) -> bool:
    """Whether the user has changed the labels of a torchvision dataset."""
    if getattr(dataset, "target_transform", None):
        return True
    numbers = list(getattr(dataset, "class_to_idx", {}).values())
    is_consecutive = set(numbers) == set(range(len(set(numbers))))
    is_default_order = is_consecutive and numbers == sorted(numbers)
    return not is_default_order and not hasattr(dataset, "wnids")
