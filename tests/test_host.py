import os
import subprocess
import sys

import pytest

from treadle import Engine, OptionError, _cpu
from treadle.backends import host


def fake_root(root, listing, files):
    for name, text in {
        "proc/self/cgroup": listing,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("listing", "files", "threads"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, listing, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert host.usable_threads(fake_root(tmp_path, listing, files)) == threads


def test_memory_follows_the_container(tmp_path):
    assert (
        host.usable_memory(fake_root(tmp_path, "0::/a", {"a/memory.max": "5000", "memory.max": "max"}))
        == 5000
    )


def test_an_instruction_set_that_is_not_here_is_refused(monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", "mmx")
    with pytest.raises(OptionError, match="portable"):
        host.instruction_set()


def test_doctor_checks_every_instruction_set():
    done = subprocess.run(
        [sys.executable, "-m", "treadle_tui", "doctor"], capture_output=True, text=True, check=True
    )
    assert {line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ok")} == set(
        _cpu.instruction_sets()
    )


def test_the_default_cache_takes_what_the_weights_leave(tiny_model, monkeypatch):
    weights, page = 2 * 49152 * 64 * 2, 2 * 2 * 64 * (32 * 4 + 12)  # the embedding and the head, roughly
    monkeypatch.setattr(host, "usable_memory", lambda: weights + 2 * 10**6)
    assert 0.5e6 < Engine(tiny_model, device="cpu").ready.pages * page < 2e6
    with pytest.raises(OptionError, match=r"do not fit in .* --cache-tokens"):
        Engine(tiny_model, device="cpu", cache_tokens=4000)
    monkeypatch.setattr(host, "usable_memory", lambda: weights - 10**6)
    with pytest.raises(OptionError, match=r"do not fit in .* --weights"):
        Engine(tiny_model, device="cpu")
