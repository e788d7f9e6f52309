"""Fills a dictionary's directory from any builder, and resumes an interrupted build."""

from collections.abc import Iterable
from itertools import batched
from pathlib import Path

from patch_env.dictionary.builder import Builder, TextureBatch
from patch_env.dictionary.provenance import record_class_inputs, record_manifest, record_sources
from patch_env.errors import InputError
from patch_env.inputs.files import PathLike
from patch_env.patches import to_bytes
from patch_env.progress import create_progress_bar
from patch_env.spaces.dictionary import DirectoryDictionary
from patch_env.torch_state import reset_torch_modes

_BAR_FORMAT = "{l_bar}{bar}| {n:.0f}/{total} textures [{elapsed}, about {remaining} to go]"


@reset_torch_modes()
def build_dictionary(
    builder: Builder, classes: Iterable[int], path: PathLike, progress: bool = True
) -> DirectoryDictionary:
    """Create the textures of `classes` that the dictionary at `path` lacks, and return it."""
    class_indices = sorted(set(classes))
    dictionary = _open_output(builder, class_indices, path)
    missing_ids = {index: dictionary.list_missing_textures(index) for index in class_indices}
    total = sum(map(len, missing_ids.values()))
    with create_progress_bar(
        shown=progress and total > 0, total=total, bar_format=_BAR_FORMAT
    ) as bar:

        def report_progress(texture_count: float) -> None:
            bar.update(min(texture_count, total - bar.n))  # Sums of fractions may overshoot.

        # Finished classes stay in their groups, so that a resumed build forms the same batches.
        for group in batched(class_indices, builder.classes_per_batch, strict=False):
            texture_ids = [texture_id for index in group for texture_id in missing_ids[index]]
            checkpoint_path = dictionary.path / f".unfinished-{group[0]}.safetensors"
            if texture_ids:
                batch = TextureBatch(texture_ids, report_progress, checkpoint_path)
                _write_textures(dictionary, builder, batch)
            checkpoint_path.unlink(missing_ok=True)
    return dictionary


def _open_output(builder: Builder, class_indices: list[int], path: PathLike) -> DirectoryDictionary:
    """Create the dictionary at `path`, or check that it was begun from the same inputs."""
    directory = Path(path).expanduser()
    record_manifest(directory, builder.manifest)
    record_sources(directory, builder.sources)
    for class_index in class_indices:
        if inputs_sha256 := builder.hash_class_inputs(class_index):
            record_class_inputs(directory / str(class_index), inputs_sha256)
    return DirectoryDictionary(path)


def _write_textures(dictionary: DirectoryDictionary, builder: Builder, batch: TextureBatch) -> None:
    for texture_id, texture in zip(batch.texture_ids, builder.create_textures(batch), strict=True):
        if not texture.isfinite().all():
            class_index, texture_index = texture_id
            raise InputError(
                f"texture {texture_index} of class {class_index} is NaN: check the source model"
            )
        dictionary.write_texture(texture_id, to_bytes(texture.detach()))
