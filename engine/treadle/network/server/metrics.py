"""`/metrics`, under the names that tools know from vLLM."""

from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from treadle.events import Event, Finished, Generated, Prefilled, Ready, Result, Stepped, Waiting
from treadle.network.server.replies import finish_reason
from treadle.runs.report import latencies

SECONDS = [scale * 10.0**power for power in range(-3, 4) for scale in (1, 2.5, 5)]
TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]

_GAUGES = {
    "num_requests_running": "Jobs in the batch",
    "num_requests_waiting": "Jobs that wait or are paused",
    "kv_cache_usage_perc": "The share of the cache that jobs hold, from 0 to 1",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the jobs that have started",
    "generation_tokens": "Tokens generated",
    "prefix_cache_queries": "Prompt tokens looked for in the cache",
    "prefix_cache_hits": "Prompt tokens found there",
    "num_preemptions": "Preemptions",
    "spec_decode_num_drafts": "Drafts verified",
    "spec_decode_num_draft_tokens": "Tokens drafted",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were kept",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "Arrival to the first token",
    "inter_token_latency_seconds": "Gaps between arrivals of tokens",
    "request_time_per_output_token_seconds": "Decode time over the tokens after the first",
    "e2e_request_latency_seconds": "Arrival to the last token",
    "request_queue_time_seconds": "Arrival to admission",
    "request_prefill_time_seconds": "Admission to the first token",
    "request_decode_time_seconds": "The first token to the last",
    "request_prompt_tokens": "Prompt tokens of a job",
    "request_generation_tokens": "Tokens that a job generated",
}
_LATENCIES = {
    "ttft": "time_to_first_token_seconds",
    "tpot": "request_time_per_output_token_seconds",
    "e2el": "e2e_request_latency_seconds",
    "queue": "request_queue_time_seconds",
    "prefill": "request_prefill_time_seconds",
    "decode": "request_decode_time_seconds",
}


class Metrics:
    def __init__(self, model: str):
        self._registry = CollectorRegistry()
        self._model = model
        self._pages = 1
        self._latest: dict[int, Generated | None] = {}  # of each unfinished job
        self._started: set[int] = set()
        self._running: set[int] = set()
        self._held_pages = 0
        self._gauges = {name: self._made(Gauge, name, text).labels(model) for name, text in _GAUGES.items()}
        self._counters = {
            name: self._made(Counter, name, text).labels(model) for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: self._made(
                Histogram, name, text, buckets=SECONDS if name.endswith("seconds") else TOKENS
            ).labels(model)
            for name, text in _HISTOGRAMS.items()
        }
        self._endings = self._made(Counter, "request_success", "Finished jobs", "finished_reason")
        self._by_position = self._made(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "Kept, by place in the draft", "position"
        )

    def page(self) -> bytes:
        running = len(self._running)
        self._gauges["num_requests_running"].set(running)
        self._gauges["num_requests_waiting"].set(len(self._latest) - running)
        self._gauges["kv_cache_usage_perc"].set(self._held_pages / self._pages if running else 0)
        return generate_latest(self._registry)

    def arrive(self, job: int) -> None:
        self._latest[job] = None

    def count(self, events: Iterable[Event]) -> None:
        counters, generated = self._counters, 0
        for event in events:
            match event:
                case Generated():
                    generated += self._generated(event)
                case Stepped():
                    self._held_pages = event.held_pages
                case Prefilled():
                    self._running.add(event.job)
                    if event.job not in self._started:
                        self._started.add(event.job)
                        counters["prompt_tokens"].inc(event.total)
                        counters["prefix_cache_queries"].inc(event.total)
                        counters["prefix_cache_hits"].inc(event.cached)
                case Waiting() if event.preempted or event.paused:
                    self._running.discard(event.job)
                    counters["num_preemptions"].inc(event.preempted)
                case Finished():
                    self._latest.pop(event.job, None)
                    self._started.discard(event.job)
                    self._running.discard(event.job)
                    self._finished(event.result)
                case Ready():
                    self._pages = event.pages
        counters["generation_tokens"].inc(generated)

    def _made(self, kind: Any, name: str, text: str, *labels: str, **settings: Any) -> Any:
        return kind(f"vllm:{name}", text, ["model_name", *labels], registry=self._registry, **settings)

    def _generated(self, event: Generated) -> int:
        """Returns how many tokens are new."""
        before = self._latest.get(event.job) or Generated(event.job, "", 0, 0, 0, 0.0)
        self._latest[event.job] = event
        self._running.add(event.job)
        if drafted := event.draft_tokens - before.draft_tokens:
            accepted = event.accepted_draft_tokens - before.accepted_draft_tokens
            self._counters["spec_decode_num_drafts"].inc()
            self._counters["spec_decode_num_draft_tokens"].inc(drafted)
            self._counters["spec_decode_num_accepted_tokens"].inc(accepted)
            for position in range(drafted):
                self._by_position.labels(self._model, position).inc(position < accepted)
        return max(0, event.new_tokens - before.new_tokens)

    def _finished(self, result: Result) -> None:
        self._endings.labels(self._model, finish_reason(result)).inc()
        if result.finish_reason in {"error", "cancelled"}:
            return
        for name, seconds in latencies(result).items():
            self._histograms[_LATENCIES[name]].observe(seconds)
        self._histograms["request_prompt_tokens"].observe(result.prompt_tokens)
        self._histograms["request_generation_tokens"].observe(result.new_tokens)
        for gap in filter(None, result.itl_ms):
            self._histograms["inter_token_latency_seconds"].observe(gap / 1000)
