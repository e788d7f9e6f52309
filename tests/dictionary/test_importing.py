import pytest
import torch
from PIL import Image

from patch_env.cli import main
from patch_env.spaces.dictionary import DirectoryDictionary


def import_dictionary(source, output_directory):
    """Run the command, and return its exit status."""
    return main(["dictionary", "import", str(source), f"--out={output_directory}"])


def test_imported_textures_equal_the_authors_images(shared, tmp_path):
    assert import_dictionary(shared / "paper-formats/TextureDict", tmp_path) == 0
    imported = DirectoryDictionary(tmp_path)
    reference = DirectoryDictionary(shared / "paper-textures")
    for class_index in imported.list_classes():
        textures = imported.load_textures(class_index)
        expected = reference.load_textures(class_index)[: len(textures)]
        assert (textures.int() - expected).abs().max() <= 1


def test_an_imported_advpatch_is_cropped_to_its_mask(shared, tmp_path):
    assert import_dictionary(shared / "paper-formats/AdvPatchDict", tmp_path) == 0
    assert DirectoryDictionary(tmp_path).manifest.size == (67, 67)


@pytest.fixture
def patch_path(tmp_path):
    """The path of class 3's file in an AdvPatchDict, `tmp_path / "released"`."""
    path = tmp_path / "released/t-label_3/a/b/c/patch_with_mask.pt"
    path.parent.mkdir(parents=True)
    return path


def test_show_draws_an_imported_dictionary_and_names_its_source(tmp_path, patch_path, capsys):
    torch.save(torch.zeros(3, 8, 8), patch_path)
    assert import_dictionary(tmp_path / "released", tmp_path / "out") == 0
    image_path = tmp_path / "grid.png"
    assert main(["dictionary", "show", str(tmp_path / "out"), f"--out={image_path}"]) == 0
    assert Image.open(image_path).width > 96
    assert "timm:vgg19" in capsys.readouterr().out


def test_importing_changed_files_into_the_same_directory_fails(tmp_path, patch_path, capsys):
    torch.save(torch.zeros(3, 8, 8), patch_path)
    assert import_dictionary(tmp_path / "released", tmp_path / "out") == 0
    torch.save(torch.ones(3, 8, 8), patch_path)
    assert import_dictionary(tmp_path / "released", tmp_path / "out") == 2
    assert "stored inputs_sha256" in capsys.readouterr().err


def test_import_runs_no_pickled_code(tmp_path, patch_path, capsys):
    marker_path = tmp_path / "executed"

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    torch.save(FileCreator(), patch_path)
    assert import_dictionary(tmp_path / "released", tmp_path / "out") == 2
    assert "pickled code" in capsys.readouterr().err
    assert not marker_path.exists()
