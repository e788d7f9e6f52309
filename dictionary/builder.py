"""The interface that every texture builder implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt
from torch import Tensor

from patch_env.config import Config
from patch_env.inputs.classes import Classes
from patch_env.spaces.dictionary import TextureId
from patch_env.spaces.manifest import Manifest
from patch_env.torch_state import DeviceLike
from patch_env.victims.victim import Victim

TextureCount = Annotated[int, Field(ge=1, le=256)]
"""The number of textures in each class."""


class BuilderSettings(Config):
    """The settings that all optimising builders have. Each field is a command-line option."""

    seed: NonNegativeInt = 0
    device: DeviceLike = None


@dataclass(frozen=True)
class TextureBatch:
    """Textures for a builder to create together.

    Attributes:
        report_progress: takes the work done since its last call, in units of one texture.
        checkpoint_path: where the builder may save unfinished work. The file is deleted once all
            of the batch's textures are written.
    """

    texture_ids: list[TextureId]
    report_progress: Callable[[float], object]
    checkpoint_path: Path


class Builder(ABC):
    """Creates the textures of a dictionary.

    Attributes:
        classes: what the dictionary's class indices refer to.
        sources: the surrogate models that determine the textures.
        classes_per_batch: the number of classes in one `TextureBatch`.
    """

    manifest: Manifest
    classes: Classes
    sources: Sequence[Victim] = ()
    classes_per_batch = 1

    @abstractmethod
    def create_textures(self, batch: TextureBatch) -> Iterator[Tensor]:
        """Yield each of the batch's textures once it is finished: [3, height, width] in [0, 1]."""

    def list_input_classes(self) -> list[int] | None:
        """Return the classes that the input files cover, or None if any class can be built."""
        return None

    def hash_class_inputs(self, class_index: int) -> str | None:
        """Return the hash of the input files that determine a class's textures, if any do."""
        return None
