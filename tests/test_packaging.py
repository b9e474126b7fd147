"""Treadle as others install it, run outside the checkout."""

import json
import os
import subprocess
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest
from scikit_build_core.build import build_sdist

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
INSTALL = [sys.executable, "-m", "pip", "--quiet", "install", "--no-compile", "--target"]


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    """Those that a user gets today. The tests' own are more, and transformers holds some of them back."""
    folder = tmp_path_factory.mktemp("dependencies")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # It takes gigabytes, and a run on the CPU does not import it.
    subprocess.run(
        [*INSTALL, folder, *(each for each in declared if not each.startswith("torch"))], check=True
    )
    return folder


def sdist(folder):
    """pip makes a wheel of it, and installs that."""
    with chdir(ROOT):
        return folder / build_sdist(str(folder))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [sdist, git_url])
def test_an_installed_copy_runs_the_bundled_prompts(source, dependencies, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TREADLE_CUDA", "OFF")  # tests/cuda builds that module
    target = tmp_path / "installed"
    subprocess.run([*INSTALL, target, "--no-deps", source(tmp_path)], check=True)
    # Without the site module the editable install and the tests' packages are out of reach.
    path = os.pathsep.join([str(target), str(dependencies)])
    command = [sys.executable, "-S", target / "bin" / "treadle", "-m", tiny_model, "--max-new-tokens", "2"]
    subprocess.run(
        [*command, "-o", "out.jsonl"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=False
    )
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(results) == 48
    # The longest prompts exceed this model's context.
    assert all(result["new_tokens"] == 2 or result["error"].count("2048") for result in results)
    assert sum(result["new_tokens"] for result in results) > 72
