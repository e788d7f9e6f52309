from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import Victim
from patch_env.victims import lookup

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(params=["eager", "onnxruntime", "incremental"])
def backend(request):
    """Each value of `Victim(backend=...)` that selects one backend."""
    return request.param


@pytest.fixture(scope="session")
def textures(tmp_path_factory):
    """Three classes of four textures. Higher numbers are brighter, and so are their right sides."""
    directory = tmp_path_factory.mktemp("textures")
    rng = np.random.default_rng(0)
    for index in range(3):
        (directory / str(index)).mkdir()
        for number in range(4):
            ramp = np.linspace(0.3, 1, 24)[:, None] * (number + 1) * 60
            pixels = ramp + rng.integers(0, 15, (24, 24, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / str(index) / f"{number}.png")
    return directory


@pytest.fixture
def task_list(tmp_path):
    """A CSV file of four tasks for `RedRegionClassifier`. The last has a wrong label."""
    for number in range(4):
        Image.fromarray(create_dark_image(number)).save(tmp_path / f"{number}.png")
    path = tmp_path / "tasks.csv"
    path.write_text("image,label,target\n0.png,0,1\n1.png,0,1\n2.png,0,\n3.png,2,1\n")
    return path


@pytest.fixture(params=["gray", "rgb", "texture", "pixel"])
def kind(request, textures):
    """An env's id and arguments, for each patch space."""
    arguments = {"victim": RedRegionClassifier(), "image": create_dark_image()}
    if request.param == "texture":
        return "patch_env:TexturePatch-v0", arguments | {"dictionary": textures, "patches": 2}
    if request.param == "pixel":
        return "patch_env:PixelPatch-v0", arguments | {"patch_size": 2}
    return "patch_env:MonochromePatch-v0", arguments | {"color": request.param}


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared/data, which is not part of the project")
    return SHARED


@pytest.fixture
def tiny_by_name(monkeypatch):
    """Makes every model name load this `CountingClassifier` model."""
    model = CountingClassifier()
    monkeypatch.setattr(lookup, "load_named_victim", lambda name, device: Victim(model, name=name))
    return model
