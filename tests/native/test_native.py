"""The kernels without Python: NEON under an emulator, and this processor's under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

# How far two instruction sets' logits may be apart, as a share of their size. Rounding decides it.
TOLERANCES = {
    "16/16/16": 1e-3,
    "12/16/16": 4e-3,
    "8/16/16": 0.03,
    "8/8/8": 0.03,
    "8/8/4": 0.04,
    "4/4/4": 0.08,
}


def build_and_run(folder, *settings, launcher=()):
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    subprocess.run([*launcher, folder / "mixed_samplers"], check=True)
    runs = {}
    for line in subprocess.check_output([*launcher, folder / "small_model"], text=True).splitlines():
        instruction_set, formats, replays, token, logprob, *logits = line.split()
        logits = runs[instruction_set, formats] = np.array(logits, float)
        assert replays == "1" and int(token) == logits.argmax()
        assert float(logprob) == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=1e-4)
    return runs


def assert_close(runs, truth):
    for (_, formats), logits in runs.items():
        expected = truth["portable", formats]
        assert np.linalg.norm(logits - expected) < TOLERANCES[formats.split(":")[0]] * np.linalg.norm(
            expected
        )


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    """The portable kernels on this processor are the truth: other tests hold them to transformers."""
    flags = "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    return build_and_run(tmp_path_factory.mktemp("native"), flags)


def test_this_processor_under_the_address_and_undefined_behaviour_sanitizers(here):
    assert_close(here, here)
    assert np.linalg.norm(here["portable", "8/8/8:64"] - here["portable", "16/16/16:64"]) < 0.5


def test_the_threads_under_the_thread_sanitizer(here, tmp_path):
    # The sanitizer cannot start where address randomisation is wide.
    launcher = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("this container does not let address randomisation be turned off")
    assert_close(build_and_run(tmp_path, "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=thread", launcher=launcher), here)


def test_tiles_as_wide_as_avx512s_in_portable_code(here, tmp_path):
    # With optimisation, such vectors take many minutes to compile for narrower registers.
    runs = build_and_run(tmp_path, "-DCMAKE_CXX_FLAGS=-O0 -Wno-psabi -DTREADLE_PORTABLE_LANES=16")
    assert_close(runs, here)


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")),
    reason="needs qemu-user and g++-aarch64-linux-gnu",
)
def test_neon_under_an_emulator(here, tmp_path):
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "EXE_LINKER_FLAGS": "-static",
        "BUILD_TYPE": "Release",
    }
    flags = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    runs = build_and_run(tmp_path, *flags, launcher=["qemu-aarch64", "-cpu", "max"])
    assert {instruction_set for instruction_set, _ in runs} == {"neon", "portable"}
    assert_close(runs, here)
