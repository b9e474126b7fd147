"""The real module, as nvcc builds it. .ci/run makes sure that there is an nvcc."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .conftest import ON_GPU

ROOT = Path(__file__).parents[2]
ASK_FOR_A_GPU = """
import sys, _cuda, treadle
sys.modules["treadle._cuda"] = _cuda
assert treadle.Engine(sys.argv[1]).ready.engine.backend == "cpu" and "torch" not in sys.modules
treadle.Engine(sys.argv[1], device="cuda")
"""


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU or not shutil.which("nvcc"), reason="needs nvcc; gpu-check has its own build")
def test_every_kernel_compiles_and_the_module_loads_with_no_gpu(small_model, monkeypatch):
    subprocess.run(["make", "-C", ROOT, "--old-file=.venv/tools", "cuda"], check=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", ASK_FOR_A_GPU, small_model]
    done = subprocess.run(command, cwd=ROOT / "build/cuda/ext/cuda", capture_output=True, text=True)
    assert "OptionError: --device cuda needs a GPU, but no NVIDIA GPU" in done.stderr
