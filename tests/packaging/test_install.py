"""The packages as a user gets them: `pytest --slow tests/packaging`. pip needs its index for the dependencies."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import tico
from tests.docs.pages import blocks
from tests.support import ROOT

pytestmark = pytest.mark.slow
PACKAGES = ("tico", "cli/tico_cli", "schema/tico_schema")


def run(*command, status=0, **options):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    ended = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True, **options)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def test_the_wheel_has_every_file_and_no_other(built):
    with zipfile.ZipFile(built[0]) as wheel:
        names, about = set(wheel.namelist()), f"tt_export-{tico.__version__}.dist-info"
        metadata = wheel.read(f"{about}/METADATA").decode()
    assert {"tico/py.typed", "tico_schema/circle.fbs", "tico/standalone/script.py.txt"} <= names
    assert f"{about}/licenses/LICENSE" in names and "License-Expression: Apache-2.0" in metadata
    sources = {
        path.relative_to((ROOT / package).parent).as_posix()
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert {name for name in names if not name.startswith(about)} == sources | {"tico_schema/circle.fbs"}


def test_the_sdist_has_the_tests_and_the_manual_and_no_litter(built):
    with tarfile.open(built[1]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "README.md", "docs/cli.md", "scripts/test", "tests/stored/v1/state.circle"} <= names
    assert not [name for name in names - {".gitignore"} if re.search(r"(^|/)(\.|__pycache__)", name)]


def link_installed(name, site):
    """torch is gigabytes, so it and what it requires are borrowed from this environment."""
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:  # another platform's
        return
    tops = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    new = [top for top in tops if not (site / top).exists()]
    for top in new:
        (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, (distribution.requires or ()) if new else ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_installed(requirement.name, site)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Without pip, so that it holds only what the project asks for."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    link_installed("torch", next(folder.glob("lib/python*/site-packages")))
    yield folder
    shutil.rmtree(folder)


def readme_block(language, word):
    return next(block.code for block in blocks("README.md") if block.language == language and word in block.code)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs_outside_the_checkout(source, built, environment, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    python, command = environment / "bin/python", environment / "bin/tt-export"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "uninstall", "--yes", "tt-export", cwd=tmp_path)
    run(*pip, "install", "--no-compile", built[0] if source == "wheel" else f"git+{ROOT.as_uri()}", cwd=tmp_path)
    shutil.copytree(ROOT / "samples", tmp_path / "samples")

    assert run(command, "--version", cwd=tmp_path) == f"tt-export, version {tico.__version__}\n"
    lines = [shlex.split(line, comments=True) for line in readme_block("sh", "small_cnn").splitlines()]
    printed = ""
    for words in (line[1:] for line in lines if line[:1] == ["tt-export"]):
        if words[0] == "check":  # no extra is installed
            assert 'pip install ".[ttnn]"' in run(command, *words, status=2, cwd=tmp_path)
        else:
            printed += run(command, *words, cwd=tmp_path)
    assert "Matches PyTorch" in printed
    example = readme_block("python", "tico.convert") + "import tico; print(tico.__file__)"
    printed = run(python, "-c", example, cwd=tmp_path)
    assert "tensor(" in printed and str(environment) in printed
    run(command, "emit", "model.circle", "-o", "script", cwd=tmp_path)  # it needs the templates
    assert "import ttnn" in Path(tmp_path, "script/ttnn_model.py").read_text()
