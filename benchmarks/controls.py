"""What each decoding control costs at batch 20, and what a draft model gains on one stream."""

import argparse
from time import perf_counter
from typing import Any

from benchmarks.costs import Lines, in_step, prompt_set
from treadle import Engine
from treadle.events import Stepped
from treadle.options import DEFAULT_MODEL

JOBS, NEW_TOKENS = 20, 96
UNCUT = {"top_k": 0, "top_p": 1}  # so that a control has the whole vocabulary to work on
RECORD = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "year": {"type": "integer"}, "notes": {"type": "string"}},
    "required": ["title", "year", "notes"],
    "additionalProperties": False,
}
# No constraint here can end before the limit, so every job does the same work.
CONTROLS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature alone": UNCUT,
    "top-p": UNCUT | {"top_p": 0.9},
    "min-p": UNCUT | {"min_p": 0.05},
    "top-a": UNCUT | {"top_a": 0.2},
    "tail-free": UNCUT | {"tfs": 0.95},
    "typical": UNCUT | {"typical_p": 0.9},
    "Mirostat": UNCUT | {"mirostat_tau": 5},
    "temperature last": {"temperature_last": True},
    "dynamic temperature": UNCUT | {"dynatemp_low": 0.5, "dynatemp_high": 1.2},
    "smoothing": UNCUT | {"smoothing_factor": 0.3},
    "XTC": UNCUT | {"xtc_probability": 0.5},
    "DRY": {"dry_multiplier": 0.8},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2},
    "bias and banned tokens": {
        "logit_bias": dict.fromkeys(range(100, 200), 1),
        "banned_tokens": [*range(20, 99)],
    },
    "allowed tokens": {"allowed_tokens": [*range(3, 30_000)]},
    "top logprobs": {"logprobs": True, "top_logprobs": 5},
    "banned strings": {"banned_strings": ["as an AI", "in conclusion", "it is important", "delve"]},
    "JSON schema": {"json_schema": {"type": "array", "items": RECORD, "minItems": 50}},
    "regex": {"regex": r"([A-Z][a-z ,]+\. ){100,}"},
    "Lark grammar": {"grammar": 'start: item~100\nitem: "- " /[a-zA-Z ,]+/ "\\n"'},
}


def decoding_seconds(engines: list[Engine]) -> list[float]:
    """The engines take steps in turn, so a slow moment of the computer falls on all alike."""
    seconds = [0.0] * len(engines)
    for engine in engines:
        while any(type(event) is Stepped and event.prefill_rows for event in engine.step()):
            pass
    while all(engine.busy for engine in engines):
        for index, engine in enumerate(engines):
            start = perf_counter()
            for _ in range(4):
                engine.step()
            seconds[index] += perf_counter() - start
    for engine in engines:
        while engine.busy:
            engine.step()
    return seconds


def controls(model: str, weights: str, names: list[str]) -> Lines:
    engines = [Engine(model, weights=weights, max_batch=JOBS, draft="off") for _ in range(2)]
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    for name in names:
        totals = [0.0, 0.0]
        for order in (1, -1):  # each engine takes each side, since their memory is not equally fast
            for engine, fields in zip(engines[::order], ({}, CONTROLS[name]), strict=True):
                for request in prompt_set("chat", **lengths, **fields)[:JOBS]:
                    engine.submit(request)
            totals = [sum(pair) for pair in zip(totals, decoding_seconds(engines[::order]), strict=True)]
        yield f"{name}: {totals[1] / totals[0] - 1:+.1%} of a decoding step with default sampling"


def draft_model(model: str, draft: str, weights: str, prompts: int) -> Lines:
    requests = prompt_set("chat", temperature=0, max_new_tokens=128)[:: 80 // prompts]
    engines = [Engine(model, weights=weights, max_batch=1, draft=each) for each in ("off", draft)]
    (plain, _), (drafted, _) = in_step(engines, [requests, requests])
    yield f"{len(requests)} answers: {plain:.1f} s plain, {drafted:.1f} s drafted, {plain / drafted:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.controls", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="stored", choices=("stored", "q8", "q4"))
    parser.add_argument("--only", nargs="+", choices=CONTROLS, default=list(CONTROLS))
    parser.add_argument("--draft", metavar="MODEL", help="time this draft model instead")
    parser.add_argument("--prompts", type=int, default=8, help="for the draft model")
    options = parser.parse_args()
    if options.draft:
        lines = draft_model(options.model, options.draft, options.weights, options.prompts)
    else:
        lines = controls(options.model, options.weights, options.only)
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
