"""`treadle doctor`: what this computer offers, and whether the native kernels are right on it."""

import platform
from importlib.metadata import version
from pathlib import Path

from treadle import _cpu
from treadle.backends import host
from treadle.backends.cuda import detection
from treadle.backends.weight_cache import cache_folder
from treadle.selfcheck import check_kernels
from treadle_tui.text import visible

HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def run() -> int:
    for name, value in _facts().items():
        print(f"{name:18}{visible(value)}")
    print(f"\n{'kernels':10}{'weights':9}{'kv':5}{'KL from reference':19}replay", flush=True)
    passed = True
    for check in check_kernels():
        print(
            f"{check.instruction_set:10}{check.weights:9}{check.kv:5}{check.divergence:<19.1e}"
            f"{'exact' if check.replays else 'differs':9}{'ok' if check.passed else 'FAILED'}"
        )
        passed &= check.passed
    print("\nThe native kernels agree with the reference." if passed else "\nSome kernels are wrong here.")
    return 0 if passed else 1


def _facts() -> dict[str, str]:
    cached = sum(file.stat().st_size for file in cache_folder().glob("*"))
    has_huge_pages = HUGE_PAGE_SETTING.exists() and "[never]" not in HUGE_PAGE_SETTING.read_text()
    return {
        "treadle": f"{version('treadle')} on Python {platform.python_version()}, torch {version('torch')}",
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "instruction sets": f"{', '.join(_cpu.instruction_sets())} (using {host.instruction_set()})",
        "threads": str(host.usable_threads()),
        "memory": f"{host.usable_memory() / 1e9:.1f} GB",
        "huge pages": "available" if has_huge_pages else "not available",
        **_gpus(),
        "quantised weights": f"{cached / 1e6:,.0f} MB in {cache_folder()}",
    }


def _gpus() -> dict[str, str]:
    if obstacle := detection.obstacle():
        return {"GPU": f"none in use: {obstacle}"}
    from treadle.backends.cuda import card

    facts = {}
    for each in card.cards():
        state = "cannot run the kernels"
        if detection.runs_kernels(each.index):
            free, total = each.memory()
            state = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
        facts[f"GPU {each.index}"] = f"{each.name} ({each.instruction_set}), {state}"
    return facts
