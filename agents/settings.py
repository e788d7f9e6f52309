"""An attack's settings, declared once. Command-line options and sweep keys derive from them."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from patch_env.config import Config, Count, validate_count
from patch_env.errors import InputError, require_choice
from patch_env.standards import STANDARDS

if TYPE_CHECKING:
    from patch_env.agents.catalogue import AgentLike
    from patch_env.defences.catalogue import DefenceLike
    from patch_env.inputs.class_files import ClassesLike, ClassMapLike
    from patch_env.inputs.classes import ClassLike
    from patch_env.inputs.files import PathLike
    from patch_env.spaces.shipped import DictionaryLike
    from patch_env.torch_state import DeviceLike
    from patch_env.victims.lookup import VictimLike
else:
    # `patchattack --help` imports this module, and these types import torch. The code that loads
    # each of these values validates it.
    AgentLike = ClassesLike = ClassLike = ClassMapLike = DefenceLike = Any
    DeviceLike = DictionaryLike = PathLike = VictimLike = Any

DEFAULT_VICTIM = "resnet50"


def _parse_numbers(value: Any, info: ValidationInfo) -> list[float]:
    """Read a number, a sequence, an array, or text such as "0.5, 0.4" or "32x48"."""
    text = str(value.tolist() if hasattr(value, "tolist") else value)
    try:
        return [float(word) for word in re.findall(r"[^\s,x'()\[\]]+", text)]
    except ValueError:
        raise InputError(f"{info.field_name} must be numbers; got {text}") from None


NonNegativeInt = Annotated[int, validate_count(minimum=0)]
Numbers = Annotated[list[float], BeforeValidator(_parse_numbers)]


def _create_field(description: str, default: object = None) -> Any:
    return Field(default=default, description=description)


class VictimSettings(Config):
    """The settings that are passed on to `Victim`. None stands for its default."""

    checkpoint: PathLike | None = _create_field("a file of weights for the victim")
    checkpoint_key: str | None = _create_field("which state dict of the checkpoint to load")
    classes: ClassesLike | None = _create_field("a file of the victim's class names, or a count")
    size: Numbers | None = _create_field("the input's side, or its height and width")
    crop: float | None = _create_field("the fraction of the resized side to keep; default: 0.875")
    resize: str | None = _create_field("center (default), squash or border")
    interpolation: str | None = _create_field("bilinear (default), bicubic, nearest...")
    mean: Numbers | None = _create_field("to subtract: one number or three")
    std: Numbers | None = _create_field("to divide by: one number or three")
    channels: Count | None = _create_field("1 for a function that takes gray images")
    channel_order: str | None = _create_field("rgb or bgr; default: the model's metadata, or rgb")
    output: str | None = _create_field("logits, probabilities or sigmoid; default: detected")
    output_name: str | None = _create_field("which output of an ONNX file holds the scores")
    numpy: bool | None = _create_field("pass NumPy arrays to a function, not tensors")
    batch_limit: Count | None = _create_field("the maximum number of images in one call")
    retries: NonNegativeInt | None = _create_field("of a function's failed call; default: 6")
    calls_per_second: float | None = _create_field("the rate limit for a function")

    def get_victim_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `Victim`."""
        return {
            name: value for name, value in self if name in VICTIM_SETTINGS and value is not None
        }


def expand_standard(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the key "standard" with the settings that it names. Explicit values override them."""
    explicit = {name: value for name, value in values.items() if value is not None}
    if "standard" not in explicit:
        return explicit
    name = str(explicit.pop("standard")).lower()
    require_choice("standard", name, [standard_name.lower() for standard_name in STANDARDS])
    return STANDARDS[name.title()].to_attack_settings() | explicit


class AttackSettings(VictimSettings):
    """What a user asks of an attack. Passing None equals leaving a setting out.

    `create_experiment` resolves the defaults that depend on other settings.
    """

    standard: str | None = _create_field(
        f"{', '.join(STANDARDS).lower()}: sets the victim, the goal, the preset and the budget"
    )
    victim: VictimLike = _create_field(
        "resnet50 (default), timm:NAME, FILE.onnx, module:name...", DEFAULT_VICTIM
    )
    defence: DefenceLike = _create_field(
        "lgs, patchcleanser, shape, module:function...; as in lgs+shape"
    )
    feedback: str | None = _create_field("what a query reveals: scores (default), top5 or label")
    targeted: bool = _create_field("use each task's target, or draw one", False)
    preset: str | None = _create_field(
        "TPA_N<max patches>_<area>%, MPA_Gray, MPA_RGB, Pixel_<side>, LaVAN_<area>%, "
        "LaVAN_<side>px, AdvPatch, DevoPatch or [package:]ENV_ID[,argument=value]"
    )
    agent: AgentLike = _create_field("NAME[,setting=value] or module:Class; default: the preset's")
    budget: Count | None = _create_field("queries per task; default: 10000, targeted 50000")
    stall_queries: Count | None = _create_field(
        "after so many queries, end an attack whose margin has stalled far from success"
    )
    seed: NonNegativeInt = _create_field("default: 0", 0)
    dictionary: DictionaryLike = _create_field("a texture dictionary's directory, or default-1")
    texture_class: ClassLike | None = _create_field("the class whose textures to use")
    pool_seed: NonNegativeInt | None = _create_field(
        "seeds --dictionary's untargeted pool; default: 0"
    )
    class_map: ClassMapLike | None = _create_field("a file of lines: your class, an ImageNet class")
    attack_wrong: bool = _create_field("targeted: attack misclassified images too", False)
    precision: str | None = _create_field("float32 (default), or bfloat16 for a search on a GPU")
    device: DeviceLike = _create_field("default: the best available one, for a named model")

    @model_validator(mode="before")
    @classmethod
    def _expand_standard(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return expand_standard(values) | {"standard": values.get("standard")}


VICTIM_SETTINGS = tuple(VictimSettings.model_fields)

TEXTURE_SETTINGS = ("dictionary", "texture_class", "pool_seed", "class_map")
"""The settings that apply only to an attack that uses textures."""

FILE_SETTINGS = ("checkpoint", "classes", "class_map")
"""The settings that may name a file."""


def _list_member_types(annotation: object) -> list[object]:
    """Return `annotation` and every type nested in it."""
    nested = (_list_member_types(member) for member in get_args(annotation))
    return [annotation, *(member for members in nested for member in members)]


def get_value_type(name: str) -> type:
    """Return the type of setting `name` in an option or a sweep: list, bool, int, float or str."""
    member_types = _list_member_types(AttackSettings.model_fields[name].annotation)
    if list[float] in member_types:
        return list
    return next((scalar for scalar in (bool, int, float) if scalar in member_types), str)
