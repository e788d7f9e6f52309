"""Imagenette: ten of ImageNet's classes, for users who have no images of their own."""

from pathlib import Path

from platformdirs import user_cache_path

from patch_env.errors import DownloadError, require_choice
from patch_env.inputs.downloads import open_staging_directory

IMAGENETTE_PREFIX = "imagenette:"
_ARCHIVE_NAME = "imagenette2-320"


def fetch_imagenette_directory(name: str) -> Path:
    """Return the directory of "imagenette:train" or "imagenette:val", downloading it once."""
    require_choice("tasks", name, (f"{IMAGENETTE_PREFIX}train", f"{IMAGENETTE_PREFIX}val"))
    destination = user_cache_path("patchattack-gym", ensure_exists=True) / _ARCHIVE_NAME
    # torchvision takes any existing directory as complete, so extract elsewhere and then rename.
    with open_staging_directory(destination) as staging_directory:
        if not destination.is_dir():
            _download_archive(staging_directory)
            (staging_directory / _ARCHIVE_NAME).rename(destination)
    return destination / name.removeprefix(IMAGENETTE_PREFIX)


def _download_archive(staging_directory: Path) -> None:
    from torchvision.datasets import Imagenette  # Slow to import.

    try:
        Imagenette(staging_directory, size="320px", download=True)
    except (OSError, RuntimeError) as error:
        raise DownloadError(
            f"Imagenette could not be downloaded ({error}). Check the network, or unpack "
            f"{_ARCHIVE_NAME}.tgz in {staging_directory.parent}"
        ) from error
