"""The input and the result of every model loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from numpy.typing import ArrayLike
from pydantic import BeforeValidator, SkipValidation
from torch import nn

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import ResizeConfig, to_size

ChannelOrder = Literal["rgb", "bgr"]
OutputKind = Literal["logits", "probabilities", "sigmoid"]


class LoadOptions(Config):
    """The arguments of `Victim` that affect loading. None means "as the model declares"."""

    checkpoint: SkipValidation[PathLike | None] = None
    checkpoint_key: str | None = None
    class_count: int | None = None
    size: Annotated[tuple[int, int], BeforeValidator(to_size)] | None = None
    channels: Literal[1, 3] | None = None
    mean: SkipValidation[object] = None
    std: SkipValidation[object] = None
    channel_order: ChannelOrder | None = None
    output_name: str | None = None
    output: OutputKind | None = None

    @property
    def has_normalisation(self) -> bool:
        return self.mean is not None or self.std is not None


@dataclass(frozen=True)
class LoadedModel:
    """A module or another callable, with what is known about its input and output.

    Attributes:
        mean, std: the normalisation of pixels in [0, 1], in `channel_order`.
        output: what its scores are, if that is known without running it.
        training_only_prefixes: of weights that a checkpoint may hold and the module lacks.
        sha256: of the files that hold the whole model, if it was loaded from any.
        is_named: whether a library built it from a name.
    """

    function: Callable[..., object]
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    framing: ResizeConfig | None = None
    classes: Classes | None = None
    channels: int | None = None
    channel_order: ChannelOrder = "rgb"
    output: OutputKind | None = None
    training_only_prefixes: tuple[str, ...] = ()
    sha256: str | None = None
    is_named: bool = False

    @property
    def module(self) -> nn.Module:
        if not isinstance(self.function, nn.Module):
            raise InputError("checkpoint requires a torch module or a model's name")
        return self.function
