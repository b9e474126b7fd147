"""A run's figures, from its results alone, with the keys and meanings of `vllm bench serve`."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from treadle.events import Provenance, Result

LATENCIES = ("ttft", "tpot", "itl", "e2el", "queue", "prefill", "decode")
STATISTICS = ("mean", "std", "median", "p90", "p95", "p99", "max")
_COUNTS = (
    "prompt_tokens",
    "cached_tokens",
    "new_tokens",
    "draft_tokens",
    "accepted_draft_tokens",
    "draft_steps",
    "preemptions",
)


def ratio(part: float, whole: float) -> float | None:
    """None where the ratio is undefined."""
    return part / whole if whole > 0 else None


class Tally:
    """Takes results one at a time, and keeps only the numbers that the report needs."""

    def __init__(self, results: Iterable[Result] = ()):
        self._finish_reasons: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._latencies_ms = {name: array("d") for name in LATENCIES}
        self._first_release = math.inf
        self._last_token = -math.inf
        self._engine: Provenance | None = None
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        self._finish_reasons[result.finish_reason] += 1
        self._engine = result.engine
        self._first_release = min(self._first_release, result.released_at)
        if result.finish_reason in {"error", "cancelled"}:
            return
        for name in _COUNTS:
            self._totals[name] += getattr(result, name)
        ttft_s = result.queue_s + result.prefill_s
        seconds = {
            "ttft": ttft_s,
            "e2el": ttft_s + result.decode_s,
            "queue": result.queue_s,
            "prefill": result.prefill_s,
            "decode": result.decode_s,
        }
        if result.new_tokens > 1:
            seconds["tpot"] = result.decode_s / (result.new_tokens - 1)
        for name, value in seconds.items():
            self._latencies_ms[name].append(1000 * value)
        # Tokens of one step arrive together, and ITL is the time between arrivals.
        self._latencies_ms["itl"].extend(filter(None, result.itl_ms))
        self._last_token = max(self._last_token, result.released_at + seconds["e2el"])

    def report(self) -> dict[str, Any]:
        """Figures that are undefined, such as a rate over no time, are None."""
        totals, reasons = self._totals, self._finish_reasons
        duration = max(0.0, self._last_token - self._first_release)
        completed = reasons.total() - reasons["error"] - reasons["cancelled"]
        accepted, draft_steps = totals["accepted_draft_tokens"], totals["draft_steps"]
        report = {
            "model_id": self._engine.model if self._engine else None,
            "engine": msgspec.to_builtins(self._engine),
            "duration": duration,
            "completed": completed,
            "failed": reasons["error"],
            "cancelled": reasons["cancelled"],
            "finish_reasons": dict(reasons),
            "total_input_tokens": totals["prompt_tokens"],
            "total_cached_tokens": totals["cached_tokens"],
            "total_output_tokens": totals["new_tokens"],
            "request_throughput": ratio(completed, duration),
            "output_throughput": ratio(totals["new_tokens"], duration),
            "total_token_throughput": ratio(totals["prompt_tokens"] + totals["new_tokens"], duration),
            "prefix_cache_hit_rate": ratio(100 * totals["cached_tokens"], totals["prompt_tokens"]),
            "preemptions": totals["preemptions"],
            "spec_decode_num_drafts": draft_steps,
            "spec_decode_draft_tokens": totals["draft_tokens"],
            "spec_decode_accepted_tokens": accepted,
            "spec_decode_acceptance_rate": ratio(100 * accepted, totals["draft_tokens"]),
            "spec_decode_acceptance_length": ratio(draft_steps + accepted, draft_steps),
        }
        for name, values in self._latencies_ms.items():
            for statistic, value in zip(STATISTICS, _statistics(values), strict=True):
                report[f"{statistic}_{name}_ms"] = value
        return report


def _statistics(values: "array[float]") -> list[float | None]:
    if not values:
        return [None] * len(STATISTICS)
    import numpy as np  # not at the top: a front end's first screen should not wait for it

    data = np.frombuffer(values)
    return [float(x) for x in (data.mean(), data.std(), *np.percentile(data, [50, 90, 95, 99, 100]))]
