import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from PIL import Image
from torchvision.datasets import Imagenette

from patch_env import DownloadError, InputError
from patch_env.inputs.tasks import read_tasks

CLASSES = ("n01440764", "n02102040")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The path of a small archive that a local server offers in place of Imagenette."""
    for split, count in (("train", 10), ("val", 2)):
        for name in CLASSES:
            directory = tmp_path / "imagenette2-320" / split / name
            directory.mkdir(parents=True)
            for index in range(count):
                Image.new("RGB", (8, 8)).save(directory / f"{name}_{index}.JPEG")
    path = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "imagenette2-320")
    path = Path(path).rename(tmp_path / "imagenette2-320.tgz")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        checksum = hashlib.md5(path.read_bytes()).hexdigest()
        monkeypatch.setitem(Imagenette._ARCHIVES, "320px", (url, checksum))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_archive_is_downloaded_once_and_tasks_are_shuffled_in_a_fixed_order(archive):
    train = read_tasks("imagenette:train")
    archive.unlink()
    assert len(train) == 20
    assert len(read_tasks("imagenette:val")) == 4
    assert {task.label for task in train[:6]} == set(CLASSES)
    assert all(task.path.is_file() for task in train)
    assert train == read_tasks("imagenette:train")


def test_truncated_download_is_not_cached(archive):
    content = archive.read_bytes()
    archive.write_bytes(content[:100])
    with pytest.raises(DownloadError, match="Imagenette could not be downloaded"):
        read_tasks("imagenette:val")
    archive.write_bytes(content)
    assert len(read_tasks("imagenette:val")) == 4


def test_files_of_a_killed_download_are_deleted(archive, tmp_path):
    cache = tmp_path / "cache/patchattack-gym"
    stale_file = cache / ".imagenette2-320.staging/imagenette2-320.tgz"
    stale_file.parent.mkdir(parents=True)
    stale_file.write_bytes(archive.read_bytes()[:100])
    assert len(read_tasks("imagenette:val")) == 4
    assert list(cache.rglob("*.tgz")) == []


def test_unknown_split_raises(archive):
    with pytest.raises(InputError, match="'imagenette:train', 'imagenette:val'"):
        read_tasks("imagenette:test")
