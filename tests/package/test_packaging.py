"""kvstore installs outside the checkout: from `make wheel` with no compiler, and isolated from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.package.test_setup import pretended_toolkit

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = "distilbert/distilgpt2"
RUNTIMES = """
import re, torch, kvstore
kvstore.flash_attn_func(*torch.randn(3, 1, 999, 4, 64))
print(kvstore._C.__file__, *set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read())))
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "KVSTORE_CUDA"} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


def check_install(requirement, folder, **variables):
    """Install into a new environment that borrows this one's dependencies, but not its editable kvstore."""
    venv.create(folder / "env", with_pip=True)
    python, bare = folder / "env/bin/python", {"PATH": str(folder / "env/bin")}
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=folder, **variables)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    library, runtime = run(python, "-c", RUNTIMES, cwd=folder, **bare).split()
    assert Path(library).is_relative_to(packages) and "torch" in Path(runtime).parts
    prompt = ["--prompt", "one two three one two three one two", "--max-new-tokens", "3"]
    assert "three" in run(folder / "env/bin/kvstore", "generate", "--model", MODEL, *prompt, cwd=folder, **bare)


@pytest.fixture
def clone(tmp_path):
    if sys.platform != "linux" or shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs Linux, git and a git checkout")
    run("git", "clone", ROOT, tmp_path / "clone", cwd=tmp_path)
    return tmp_path / "clone"


def test_the_wheel_is_manylinux_and_generates_without_a_compiler(clone, tmp_path):
    run("make", "wheel", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.extra-wheel", cwd=clone)
    (wheel,) = (Path(shutil.move(path, tmp_path)) for path in list(clone.glob("dist/*manylinux*.whl")))
    shutil.rmtree(clone)
    names = zipfile.ZipFile(wheel).namelist()
    assert "kvstore/py.typed" in names
    assert all(name.startswith(("kvstore/", "kvstore-")) for name in names), "it brings a library of its own"
    check_install(wheel, tmp_path, PATH=str(tmp_path / "env/bin"))


def test_an_isolated_build_from_a_git_url_survives_an_old_nvcc(clone, tmp_path):
    check_install(f"kvstore[hf] @ git+file://localhost{clone}", tmp_path, CUDA_HOME=pretended_toolkit(tmp_path, "11.8"))
    assert "is of CUDA 11.8" in run(tmp_path / "env/bin/kvstore", "info", cwd=tmp_path)
