"""The wheel holds the whole package and no script, and needs only its base dependencies."""

import ast
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
# patch_env/ links to these top-level directories, which install inside it.
SUBPACKAGES = ("agents", "benchmarks", "dictionary")
UNSHIPPED_DIRECTORIES = {"__pycache__", "records"}
MODULES_THAT_NEED_AN_EXTRA = {
    "patch_env/benchmarks/runs/cluster.py": "cluster",
    "patch_env/envs/torchrl.py": "torchrl",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built offline by this environment's setuptools, in a copy of the project."""
    directory = tmp_path_factory.mktemp("project")
    for name in ("patch_env", *SUBPACKAGES, "scripts", "examples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    program = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    (wheel_path,) = directory.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as archive:
        yield archive


def list_package_files():
    """Return the path of each file in the source tree's patch_env/, as the wheel names it."""
    paths = set()
    for parent, directory_names, file_names in (ROOT / "patch_env").walk(follow_symlinks=True):
        directory_names[:] = set(directory_names) - UNSHIPPED_DIRECTORIES
        paths.update(parent / name for name in file_names if not name.startswith("."))
    return {path.relative_to(ROOT).as_posix() for path in paths}


def list_dependencies(distribution, extra=""):
    """Return the names of the distributions that installing `distribution[extra]` installs."""
    visited = set()
    pending = [(distribution, extra)]
    while pending:
        distribution, extra = pending.pop()
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            name = canonicalize_name(requirement.name)
            for required_extra in ("", *requirement.extras):
                if (name, required_extra) not in visited:
                    visited.add((name, required_extra))
                    installed = metadata.distributions(name=name)
                    pending += [(dependency, required_extra) for dependency in installed]
    return {name for name, _ in visited}


def list_imported_modules(source):
    """Return every module that `source` imports, at its top level or in a function."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return modules


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    paths = {path for path in wheel.namelist() if ".dist-info/" not in path}
    assert paths == list_package_files()


def test_every_import_is_provided_without_the_dev_extra(wheel):
    paths = set(wheel.namelist())
    (metadata_path,) = (path for path in paths if path.endswith(".dist-info/METADATA"))
    project = metadata.PathDistribution(zipfile.Path(wheel, metadata_path).parent)
    extras = ("", *MODULES_THAT_NEED_AN_EXTRA.values())
    dependencies = {extra: list_dependencies(project, extra) for extra in extras}
    providers = metadata.packages_distributions()

    def is_provided(module, extra):
        package, *_ = module.split(".")
        if package == "patch_env":
            stem = module.replace(".", "/")
            return not paths.isdisjoint({f"{stem}.py", f"{stem}/__init__.py"})
        names = map(canonicalize_name, providers.get(package, ()))
        return package in sys.stdlib_module_names or not dependencies[extra].isdisjoint(names)

    missing_imports = [
        (path, module)
        for path in sorted(paths)
        if path.endswith(".py")
        for module in list_imported_modules(wheel.read(path))
        if not is_provided(module, MODULES_THAT_NEED_AN_EXTRA.get(path, ""))
    ]
    assert missing_imports == []
