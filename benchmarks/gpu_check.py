"""`make gpu-check`: builds, tests, sanitizes and benchmarks on a GPU, with no network. See docs/gpu.md.

It uses the standard library alone, since nothing is installed yet when it starts.
"""

import argparse
import contextlib
import fcntl
import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORK, WHEELS = ROOT / "build" / "gpu-check", ROOT / ".wheels"
SITE = WORK / "site"
INSTALL = ["install", "--no-index", "--no-deps", "--target", str(SITE)]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

STAGES = ("build", "tests", "sanitize", "bench")
TOTAL_S = 470
# Too large to carry, or wanted only by the terminal.
NOT_CARRIED = {"torch", "numpy", "textual", "blessed", "typer", "rich"}
WHEEL_PYTHONS = {"3.12", f"{sys.version_info.major}.{sys.version_info.minor}"}
TESTED = {"tests": ["tests/cuda"], "families": ["tests/test_families.py", "-k", "cuda"]}
SANITIZED = {
    "memcheck": "match_the_reference_and_do_not or own_adapter or candidates or fast_prefill_is_close"
    " or own_codes or own_order or many_experts",
    "racecheck": "(match_the_reference_and_do_not and plain) or candidates or own_order or many_experts",
}
SANITIZER_REFUSALS = ("Device not supported", "not supported on this", "Unable to find injection")
LOG_TAIL_CHARACTERS = 3000


@contextlib.contextmanager
def holding(resource: str, *, alone: bool) -> Iterator[None]:
    """A timing has "gpu" alone, so it waits for loading, compiling and tests. Building has "build" alone."""
    with (WORK / f"{resource}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def await_build() -> None:
    with holding("build", alone=False):
        importlib.invalidate_caches()


def run(name: str, command: list[str], seconds: float, **variables: str) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output, which is also kept in a log."""
    log = WORK / f"{name}.log"
    with log.open("w") as file:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0
        )
        try:
            status = process.wait(max(seconds, 1))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return status, log.read_text(errors="replace")


def python() -> list[str]:
    """Sees the build in `SITE`, even where the checkout is installed as editable too."""
    return [sys.executable, *(["-S"] if os.environ.get("TREADLE_CHECK_WITHOUT_SITE") else [])]


class Check:
    def __init__(self, *, rehearsal: bool, seconds: float):
        self._rehearsal, self._started, self._seconds = rehearsal, time.monotonic(), seconds
        self._on_gpu = {} if rehearsal else {"TREADLE_TEST_GPU": "1"}

    def install_wheels(self) -> bool:
        shutil.rmtree(SITE, ignore_errors=True)
        missing = [name for name in _dependencies() if not _is_installed(name)]
        return not missing or self._report(
            f"wheels of {', '.join(missing)} from {WHEELS} (make gpu-wheels)",
            *run("wheels", [*PIP, *INSTALL, "--find-links", str(WHEELS), *missing], self._left()),
        )

    def build(self) -> bool:
        architecture = (
            "90a-real" if self._rehearsal else ";".join(f"{each}-real" for each in _architectures())
        )
        options = ["--no-build-isolation", f"--config-settings=build-dir={WORK / 'native'}", str(ROOT)]
        variables = {"TREADLE_CUDA": "ON", "CUDAARCHS": architecture, "CUDAFLAGS": "-lineinfo"}
        return self._report(
            "build", *run("build", [*PIP, *INSTALL, "--verbose", *options], self._left(), **variables)
        )

    def tests(self) -> bool:
        rehearsed = {"tests": ["tests/cuda", "-k", "follow_the_reference"]}
        return self._side_by_side(self._test, rehearsed if self._rehearsal else TESTED)

    def sanitize(self) -> bool:
        return self._side_by_side(self._sanitize, SANITIZED)

    def _side_by_side(self, part: Callable[..., bool], parts: Mapping[str, object]) -> bool:
        await_build()
        with holding("gpu", alone=False), ThreadPoolExecutor() as pool:
            return all(list(pool.map(part, parts, parts.values())))

    def _test(self, name: str, chosen: list[str]) -> bool:
        status, log = run(name, [*python(), *PYTEST, *chosen], self._left(0.4), **self._on_gpu)
        return self._report(name, status, log, log.strip().rpartition("\n")[2])

    def _sanitize(self, tool: str, chosen: str) -> bool:
        sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
        if not sanitizer or self._rehearsal:
            self._say(f"{tool}: NOT RUN, since there is no {'GPU' if sanitizer else 'compute-sanitizer'}")
            return True
        # PyTorch's own kernels are left out, and its allocator would hide the ends of tensors.
        command = [sanitizer, "--tool", tool, "--error-exitcode", "86", "--kernel-name", "kns=treadle"]
        command += ["--report-api-errors", "no", "--launch-timeout", "0"]
        command += [*python(), *PYTEST, "tests/cuda", "-k", chosen]
        status, log = run(tool, command, self._left(0.3), PYTORCH_NO_CUDA_MEMORY_CACHING="1", **self._on_gpu)
        if refusal := next((words for words in SANITIZER_REFUSALS if words in log), None):
            self._say(f"{tool}: NOT RUN, since compute-sanitizer says: {refusal}")
            return True
        return self._report(tool, status, log, log.strip().rpartition("\n")[2])

    def bench(self) -> bool:
        command = [*python(), "-m", "benchmarks.gpu_speed", str(self._left())]
        return subprocess.run([*command, *["--rehearse"] * self._rehearsal], cwd=ROOT).returncode == 0

    def _left(self, share_at_most: float = 1) -> float:
        return min(self._seconds - (time.monotonic() - self._started), share_at_most * self._seconds)

    def _say(self, line: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {line}", flush=True)

    def _report(self, name: str, status: int | None, log: str, summary: str = "") -> bool:
        verdict = "OUT OF TIME" if status is None else "FAILED" if status else "ok"
        self._say(
            f"{name}: {verdict}" + (f"  {summary}" if status == 0 else f"\n{log[-LOG_TAIL_CHARACTERS:]}")
        )
        return status == 0


def _dependencies() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [each for each in project["dependencies"] if _name(each) not in NOT_CARRIED]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _is_installed(requirement: str) -> bool:
    """In any version, since replacing one could break the other packages there."""
    return any(importlib.metadata.distributions(name=_name(requirement)))


def _architectures() -> list[str]:
    script = "import torch; print(*map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if not (found := re.findall(r"(\d+), (\d+)", printed.stdout)):
        sys.exit(
            f"{printed.stderr}{sys.executable} sees no GPU through PyTorch. To go without: ARGS=--rehearse"
        )
    return sorted({(major + minor).replace("90", "90a") for major, minor in found})


def _download_wheels() -> None:
    platforms = [f"--platform=manylinux_2_{minor}_{os.uname().machine}" for minor in range(17, 36)]
    for version in WHEEL_PYTHONS:
        options = ["--no-deps", "--only-binary=:all:", f"--python-version={version}", f"--dest={WHEELS}"]
        subprocess.run([*PIP, "download", "--quiet", *options, *platforms, *_dependencies()], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Builds, tests, sanitizes and benchmarks on a GPU.")
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="go as far as is possible with no GPU")
    parser.add_argument("--seconds", type=float, default=TOTAL_S, help="the time allowed in all")
    arguments = parser.parse_args()
    stages = arguments.stages or STAGES
    if stages == ["wheels"]:
        _download_wheels()
        return 0
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")

    WORK.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] += f":{Path(sys.executable).parent}"  # for CMake and Ninja
    check = Check(rehearsal=arguments.rehearse, seconds=arguments.seconds)
    builds = "build" in stages or not (SITE / "treadle").exists()
    if builds and not check.install_wheels():
        return 1
    os.environ |= {"PYTHONPATH": str(SITE), "HF_HUB_OFFLINE": "1", "TREADLE_CACHE": str(WORK / "cache")}
    if importlib.util.find_spec("treadle"):
        os.environ |= {
            "TREADLE_CHECK_WITHOUT_SITE": "1",
            "PYTHONPATH": os.pathsep.join([str(SITE), *sys.path]),
        }
    with ThreadPoolExecutor() as pool:
        with holding("build", alone=True):  # the peers start meanwhile
            others = [pool.submit(getattr(check, stage)) for stage in stages if stage != "build"]
            passed = [not builds or check.build()]
        passed += [stage.result() for stage in others]
    print(f"{'Passed' if all(passed) else 'FAILED'}. The logs are in {WORK}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
