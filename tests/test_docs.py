"""The manual's code runs, on the real ResNet-50, and its commands and links are valid."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from rollouts import make_env, run_episode
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import InputError, attack
from patch_env.cli import create_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPE_PAGE = ROOT / "docs/architecture.md"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def install_recipe(tmp_path, monkeypatch):
    """Makes the recipe for a patch space importable as `my_patches`, after an optional edit."""

    def install(old_text="", new_text=""):
        source = find_code_blocks(RECIPE_PAGE, "python")[0]
        assert old_text in source
        (tmp_path / "my_patches.py").write_text(source.replace(old_text, new_text))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    del sys.modules["my_patches"]
    del gym.registry["CrossPatch-v0"]


def test_an_outside_module_adds_a_patch_space(install_recipe):
    install_recipe()
    env = make_env("my_patches:CrossPatch-v0", render_mode="rgb_array")
    step = run_episode(env, [env.action_space.nvec - 1])
    assert step.info["area"] == (env.render() == 255).all(2).mean() == 41 / SIDE**2
    preset = "my_patches:CrossPatch-v0,patch_size=5"
    assert (
        attack(create_dark_image(), RedRegionClassifier(), preset=preset, budget=3).area
        == 9 / SIDE**2
    )


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("width - side + 1", "width", "within the image"),
        (".repeat(2, axis=1).astype", ".astype", "one fill for each box"),
    ],
)
def test_a_mistake_in_a_patch_space_is_named(install_recipe, old_text, new_text, message):
    install_recipe(old_text, new_text)
    env = make_env("my_patches:CrossPatch-v0")
    with pytest.raises(InputError, match=message):
        run_episode(env, [env.action_space.nvec - 1])


@pytest.mark.download
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_code_blocks(page, "python") and page != RECIPE_PAGE],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in find_code_blocks(page, "python"):
        exec(block, {})
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("patchattack "):
            assert create_parser().parse_args(shlex.split(line, comments=True)[1:]).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_help_does_not_import_torch():
    code = "import sys, patch_env.cli as cli; cli.create_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
