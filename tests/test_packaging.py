"""Treadle as others install it, run outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("treadle-*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_bundled_prompts(source, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TREADLE_CUDA", "OFF")  # tests/cuda builds that module
    target = tmp_path / "installed"
    subprocess.run([*PIP, "install", "--no-deps", "--target", target, source(tmp_path)], check=True)
    # Without the site module the editable install is out of reach, while the dependencies are not.
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", target / "bin" / "treadle", "-m", tiny_model, "--max-new-tokens", "2"]
    subprocess.run(
        [*command, "-o", "out.jsonl"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=False
    )
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(results) == 48
    # The longest prompts exceed this model's context.
    assert all(result["new_tokens"] == 2 or result["error"].count("2048") for result in results)
    assert sum(result["new_tokens"] for result in results) > 72
