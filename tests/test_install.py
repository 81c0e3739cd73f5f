"""Installs the project as a stranger would, into clean environments outside the checkout. It needs a package index."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.install


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("jaxmodels", "checkpoints"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def pip(tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    return lambda *arguments: call(tmp_path / "venv/bin/pip", *arguments, cwd=tmp_path)


def assert_the_bundled_model_works(folder, source):
    shutil.rmtree(source)
    flags = ("--ckpt", "gemma3n-nano", "--limit", 2, "--json")
    metrics = json.loads(call(folder / "venv/bin/jaxmodels", "eval", *flags, cwd=folder))["metrics"]
    assert (metrics["exact_match"]["value"], metrics["word_error_rate"]["value"]) == (1, 0)


def test_a_wheel_leaves_a_supported_jax_alone(pip, source, tmp_path):
    pip("install", "--no-compile", f"jax=={version('jax')}")
    pip("wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "LICENSE", "CREDITS.md"} <= names

    pip("install", "--no-compile", wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    installed = {each.name.lower(): each.version for each in distributions(path=[str(packages)])}
    assert installed["jax"] == installed["jaxlib"] == version("jax")
    assert not installed.keys() & {"tensorflow", "torch"}
    assert_the_bundled_model_works(tmp_path, source)


def test_a_git_url(pip, source, tmp_path):
    for command in (
        ("init",),
        ("add", "."),
        ("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"),
    ):
        call("git", *command, cwd=source)
    # The test above installs the dependencies, so here those of this environment do.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip("install", "--no-compile", "--no-deps", "--ignore-installed", f"git+{source.as_uri()}")
    where = call(tmp_path / "venv/bin/python", "-c", "import jaxmodels; print(jaxmodels.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    assert_the_bundled_model_works(tmp_path, source)
