"""The `bench` stage of `make gpu-check`: Treadle against its targets, and against transformers."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_check import LOG_TAIL_CHARACTERS, WORK, python, run

# Each is an engine and a model; see gpu_trials.py. Those of one wave load side by side, within 80 GB. A wave
# may take the given share of the time that is left.
WAVES = (
    (0.2, ["write:1.7B", "write:7B"]),
    (0.7, ["compiled:1.7B", "compiled:7B", "q4:7B"]),
    (0.8, ["batched:1.7B", "batched:7B", "stored:1.7B"]),
    (1.0, ["stored:7B", "fast:7B"]),
)
PEERS = ("batched", "compiled")


def measure(trial: str, seconds: float, flags: list[str]) -> dict[str, float] | None:
    name = trial.replace(":", "-")
    path = WORK / f"{name}.json"
    path.unlink(missing_ok=True)
    started = time.monotonic()
    status, log = run(name, [*python(), "-m", "benchmarks.gpu_trials", trial, str(path), *flags], seconds)
    if status != 0:
        reason = f"OUT OF TIME after {seconds:.0f} s" if status is None else "FAILED"
        print(f"{trial}: {reason}\n{log[-LOG_TAIL_CHARACTERS:]}", flush=True)
        return None
    figures = json.loads(path.read_text())
    listed = ", ".join(f"{key} {value:,.1f}" for key, value in figures.items())
    print(f"{trial}, in {time.monotonic() - started:.0f} s: {listed or 'ok'}", flush=True)
    return figures


def table(results: dict[str, dict[str, float] | None]) -> str:
    def figure(trial: str, key: str) -> float | None:
        return (results.get(trial) or {}).get(key)

    def lead(model: str) -> float | None:
        own, *peers = (figure(f"{engine}:{model}", "stress tokens/s") for engine in ("stored", *PEERS))
        return own / max(peers) if own and all(peers) else None

    rows = [
        ("one stream, 1.7B, bf16 (tokens/s)", figure("stored:1.7B", "single tokens/s"), 600),
        ("one stream, 7B, q4 (tokens/s)", figure("q4:7B", "single tokens/s"), 450),
        ("stress, 1.7B (times the faster peer)", lead("1.7B"), 2),
        ("stress, 7B (times the faster peer)", lead("7B"), 2),
        ("prefill, 7B, fast (% of the matmul rate)", figure("fast:7B", "prefill %"), 60),
        ("prefill, 7B, exact (% of the matmul rate)", figure("stored:7B", "prefill %"), 40),
    ]
    lines = [f"\n{'':44}{'measured':>10}{'H100 target':>13}"]
    for name, value, target in rows:
        verdict = "not measured" if value is None else "met" if value >= target else "missed"
        lines.append(f"{name:44}{'-' if value is None else f'{value:,.1f}':>10}{target:>13}  {verdict}")
    return "\n".join(lines)


def main() -> int:
    deadline, flags = time.monotonic() + float(sys.argv[1]), sys.argv[2:]
    results: dict[str, dict[str, float] | None] = {}
    with ThreadPoolExecutor() as pool:
        for share, trials in WAVES:
            seconds = share * (deadline - time.monotonic())
            futures = {trial: pool.submit(measure, trial, seconds, flags) for trial in trials}
            results |= {trial: future.result() for trial, future in futures.items()}
    if flags:
        print("\nThis is a rehearsal, on the CPU with tiny models, so the figures mean nothing.")
    print(table(results))
    return 1 if None in results.values() else 0


if __name__ == "__main__":
    sys.exit(main())
