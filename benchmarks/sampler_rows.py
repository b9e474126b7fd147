"""What each control costs the sampler, in microseconds a row on one thread, over a real model's logits."""

import json
import time
from array import array

import numpy as np
from msgspec.structs import replace

from benchmarks.workloads import PROMPTS
from treadle import Engine, Request, Sampling, _cpu
from treadle.backends.batch import Floats, Span, Steering
from treadle.checkpoint import Checkpoint
from treadle.decoding.samplers import Samplers
from treadle.options import DEFAULT_MODEL
from treadle.sampling import DEFAULT_SAMPLING

HISTORY_TOKENS = 3000
ROWS_AT_ONCE = 4  # few enough to stay in the cache, like rows that a step has just made
UNCUT = Sampling(temperature=1, top_k=0, top_p=1)
CONTROLS: list[dict[str, object]] = [
    {},
    {"temperature": 0},
    {"top_k": 1000},
    {"top_p": 0.95},
    {"min_p": 0.05},
    {"top_a": 0.2},
    {"tfs": 0.95},
    {"typical_p": 0.9},
    {"mirostat_tau": 5},
    {"dynatemp_low": 0.5, "dynatemp_high": 1.5},
    {"smoothing_factor": 0.3},
    {"xtc_probability": 0.5},
    {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    {"dry_multiplier": 0.8},
    {"allowed_tokens": range(0, 49152, 2)},
    {"top_logprobs": 20},
]


def real_rows() -> tuple[Floats, list[int]]:
    """The logits along eight uncut answers, and a long history."""
    engine = Engine(DEFAULT_MODEL)
    lines = [json.loads(line) for line in (PROMPTS / "chat.jsonl").open()]
    fields = {"max_new_tokens": 50, "ignore_eos": True}
    requests = [replace(Request.from_fields(line | fields), sampling=UNCUT) for line in lines[::10]]
    rows = [engine.logits(each.prompt_token_ids + each.token_ids)[-50:] for each in engine.generate(requests)]
    text = " ".join(line.get("prompt") or line["messages"][-1]["content"] for line in lines)
    return np.concatenate(rows), (engine.encode(text) * 2)[: HISTORY_TOKENS + len(rows) * 50]


def microseconds(logits: Floats, history: list[int], sampler: _cpu.Sampler, steered: bool) -> float:
    tokens, seconds = array("i", history), 0.0
    for first in range(0, len(logits), ROWS_AT_ONCE):
        stops = range(HISTORY_TOKENS + first, HISTORY_TOKENS + first + ROWS_AT_ONCE)
        spans = [
            Span(tokens[:stop], stop - 1, stop, (), array("i"), 1, sampler, Steering() if steered else None)
            for stop in stops
        ]
        rows = logits[first : first + ROWS_AT_ONCE].copy()
        start = time.perf_counter()
        _cpu.sample(rows, spans)
        seconds += time.perf_counter() - start
    return seconds / len(logits) * 1e6


def main(logits: Floats, history: list[int]) -> None:
    samplers = Samplers(Checkpoint.open(DEFAULT_MODEL))
    print("| Control | Over the defaults | With no other cut |\n|---|---|---|")
    for control in CONTROLS:
        costs = []
        for base in (DEFAULT_SAMPLING, replace(DEFAULT_SAMPLING, temperature=1, top_k=0, top_p=1)):
            fields = Request(seed=0, sampling=base).to_fields() | control
            request = Request.from_fields({k: list(v) if type(v) is range else v for k, v in fields.items()})
            sampler = samplers.make(request, prompt_tokens=0, stop_tokens=())
            steered = bool(request.top_logprobs or request.sampling.mirostat_tau)
            costs.append(min(microseconds(logits, history, sampler, steered) for _ in range(3)))
        label = ", ".join(f"{name} {value}" for name, value in control.items()) or "none"
        print(f"| {label} | {costs[0]:.0f} | {costs[1]:.0f} |")


if __name__ == "__main__":
    main(*real_rows())
