"""`dictionary.json`: how a texture dictionary was built."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, PositiveInt

from patch_env.config import Config
from patch_env.inputs.files import read_config, write_config

MANIFEST_FILE = "dictionary.json"
MANIFEST_FORMAT = 1


class Manifest(Config):
    """The content of `dictionary.json`.

    Attributes:
        method: the builder's name.
        count: the number of textures in each class.
        size: each texture's (height, width).
        crop: if set, textures are resized so that a patch shows this fraction of their side.
        classes: the `Classes.identity` that the class indices refer to, if known.
        sources: the architecture fingerprint of each surrogate model, by name.
        settings: the builder's hyperparameters, whose names depend on `method`.
    """

    method: str
    count: PositiveInt
    size: tuple[PositiveInt, PositiveInt]
    # An integer must stay one for `format_identity`.
    crop: Annotated[int | float, Field(ge=0.1, le=1)] | None = None
    classes: str | None = None
    sources: dict[str, str | None] = Field(default_factory=dict)
    settings: dict[str, JsonValue] = Field(default_factory=dict)

    def format_identity(self) -> str:
        """Return the text that `TextureSpace` checksums.

        Stored policies and the shipped priors hold that checksum, so this text must never change.
        """
        return (
            f"Manifest(method={self.method!r}, count={self.count!r}, size={self.size!r}, "
            f"crop={self.crop!r}, classes={self.classes!r}, sources={self.sources!r}, "
            f"settings={self.settings!r})"
        )


def read_manifest(directory: Path) -> Manifest:
    return read_config(directory / MANIFEST_FILE, Manifest, MANIFEST_FORMAT)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_config(directory / MANIFEST_FILE, MANIFEST_FORMAT, manifest)
