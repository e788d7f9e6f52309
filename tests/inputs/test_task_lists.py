"""Task lists from CSV files, class directories and datasets."""

import pytest
import torch
import torchvision
from PIL import Image

from patch_env import InputError
from patch_env.inputs.classes import get_imagenet_classes
from patch_env.inputs.tasks import read_tasks


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("image,label,target\nsub/é.png,281,lionfish\n", "utf-8"),
        ("image,label,target\r\nsub\\é.png,281.0,lionfish", "utf-8-sig"),
        (
            "sep=;\nMy tasks;;\n\n Image ; LABEL;Target;\n;;\nsub/é.png; 281,0 ;Lionfish;\n",
            "cp1252",
        ),
        ("target\timage\tlabel\r396\tsub/é.png\tn02123045\r", "utf-16"),
        ('"image","label","target",notes\n"sub/é.png","tabby, tabby cat",396,"a; b"\n', "utf-8"),
    ],
)
def test_task_list_is_read_as_spreadsheets_save_it(tmp_path, text, encoding):
    (tmp_path / "tasks.csv").write_bytes(text.encode(encoding))
    (task,) = read_tasks(tmp_path / "tasks.csv")
    assert task.image == tmp_path / "sub/é.png"
    assert get_imagenet_classes().get_index(task.label, "label") == 281
    assert get_imagenet_classes().get_index(task.target, "target") == 396


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1,2\n", "header row"),
        ("image,label\n", "no images"),
        ("image,class\na.png,1\n", "no label column"),
        ("image,label\na.png,tabby,cat\n", "expected image,label"),
    ],
)
def test_ambiguous_task_list_raises(tmp_path, text, message):
    (tmp_path / "tasks.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_tasks(tmp_path / "tasks.csv")


def test_imagenet_subset_keeps_imagenet_indices(tmp_path):
    for wnid in ("n01440764", "n02102040"):
        (tmp_path / wnid).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / wnid / "a.JPEG")
    dataset = torch.utils.data.Subset(torchvision.datasets.ImageFolder(tmp_path), [0, 1])
    (tmp_path / "n01440764/._a.JPEG").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("stray")
    for source in (tmp_path, dataset):
        labels = [
            get_imagenet_classes().get_index(task.label, "label") for task in read_tasks(source)
        ]
        assert labels == [0, 217]
