"""Label files for a flat directory of images."""

import numpy as np
import pytest
import scipy.io

from patch_env import InputError
from patch_env.inputs.label_files import assign_labels
from patch_env.inputs.tasks import Task

TASKS = [Task(None, name=f"val_{number}.JPEG") for number in (1, 2)]


def read_labels(path, text):
    path.write_text(text)
    return [task.label for task in assign_labels(TASKS, path)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("val_2.JPEG 970\r\nval_1.JPEG 65\r\n", ["65", "970"]),
        ("ImageId,PredictionString\nval_1,n01 3 4 5 6\nval_2,n02 1 2 3 4", ["n01", "n02"]),
        ("n01\nn02\n\n", ["n01", "n02"]),
        ("width,label,image\n500,65,val_1\n375,3,val_2", ["65", "3"]),
        ("image label\nval_1 65\nval_2 3", ["65", "3"]),
        ("val_1.JPEG tiger shark\nval_2.JPEG tench, Tinca", ["tiger shark", "tench, Tinca"]),
        ("tiger shark\ntabby cat", ["tiger shark", "tabby cat"]),
        ('image;label\n"val\\val_1.JPEG";"65";\n"val\\val_2.JPEG";"970";', ["65", "970"]),
    ],
)
def test_labels_are_read(tmp_path, text, expected):
    assert read_labels(tmp_path / "labels.txt", text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val_1.JPEG 65", "no line for val_2.JPEG"),
        ("n01", "1 lines for 2 images"),
        ("val_1 65\nval_2 3\nval_1 66", "several labels for val_1.JPEG"),
        ("file,width,class\nval_1,500,65\nval_2,375,3", "an image's name and one label"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels.txt", text)


def test_the_development_kits_numbers_need_its_metadata(tmp_path):
    path = tmp_path / "validation_ground_truth.txt"
    with pytest.raises(InputError, match=r"meta\.mat"):
        read_labels(path, "2\n1\n")
    synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    scipy.io.savemat(tmp_path / "meta.mat", {"synsets": synsets})
    assert read_labels(path, "2\n1\n") == ["n01", "n02"]


def test_images_with_one_stem_keep_their_own_labels(tmp_path):
    tasks = [Task(None, name=name) for name in ("my cat.jpg", "my cat.png")]
    path = tmp_path / "labels.txt"
    path.write_text("my cat.png 2\nmy cat.jpg 1")
    assert [task.label for task in assign_labels(tasks, path)] == ["1", "2"]
    path.write_text("my cat 1")
    with pytest.raises(InputError, match="matches several images"):
        assign_labels(tasks, path)
