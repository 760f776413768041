"""kvstore installs outside the checkout, from a wheel built from the sdist and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = "distilbert/distilgpt2"


def run(*command, cwd):
    # ninja lives beside this interpreter.
    environment = {**os.environ, "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=cwd, env={**environment, "KVSTORE_CUDA": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def check_install(requirement, folder):
    """Install into a new environment that borrows this one's dependencies, but not its editable kvstore."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])", cwd=folder).strip())
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
        cwd=folder,
    )

    assert Path(run(python, "-c", "import kvstore; print(kvstore._C.__file__)", cwd=folder)).is_relative_to(packages)
    prompt = ["--prompt", "one two three one two three one two", "--max-new-tokens", "3"]
    assert "three" in run(folder / "env/bin/kvstore", "generate", "--model", MODEL, *prompt, cwd=folder)


@pytest.fixture
def clone(tmp_path):
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    run("git", "clone", ROOT, tmp_path / "clone", cwd=tmp_path)
    return tmp_path / "clone"


def test_a_wheel_built_from_the_sdist_generates(clone, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, clone, cwd=tmp_path)
    shutil.rmtree(clone)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "kvstore/py.typed" in names
    assert all(name.startswith("kvstore") for name in names)
    check_install(wheel, tmp_path)


def test_an_install_from_a_git_url_generates(clone, tmp_path):
    check_install(f"git+{clone.as_uri()}", tmp_path)
