"""Each feature through each interface, on a small input and one ten times as large.

Run it as `PYTHONPATH=tests python -m benchmarks.interfaces [--prompts FILE]`.
"""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.controls import CONTROLS
from benchmarks.costs import on_a_terminal
from benchmarks.http_serving import CHAT, STREAMS, closed_loop, seconds_of_run, serving
from tiny_adapters import make_adapter
from treadle import Engine, Request
from treadle.options import DEFAULT_MODEL

SIZES, NEW_TOKENS, WEIGHTS = (4, 40), 32, "q8"
Jobs = list[dict[str, Any]]
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "DRY and penalties": CONTROLS["DRY"] | CONTROLS["penalties"],
    "top logprobs": CONTROLS["top logprobs"],
    "prompt logprobs": {"prompt_logprobs": True},
    "stops, bans and healing": CONTROLS["banned strings"] | {"stop": ["\n\n\n\n"], "token_healing": True},
    "JSON schema": CONTROLS["JSON schema"],
    "Lark grammar": CONTROLS["Lark grammar"],
    "LoRA": {"lora": None},
    "guidance": {"negative_prompt": "Say nothing.", "guidance_scale": 1.5},
    "4 samples": {"n": 4},
    "4 beams": {"num_beams": 4},
}


def in_python(jobs: Jobs, _: Path) -> float:
    gc.collect()  # or the last engine's tables for grammars would serve this one
    with Engine(DEFAULT_MODEL, weights=WEIGHTS) as engine:
        began = time.perf_counter()
        results = engine.generate([Request.from_fields(job) for job in jobs])
        assert not any(result.error for result in results), results[0].error
        return time.perf_counter() - began


def on_the_command_line(_: Jobs, file: Path) -> float:
    return seconds_of_run(["--weights", WEIGHTS], file)


def in_the_dashboard(_: Jobs, file: Path) -> float:
    report = file.with_name("report")
    files = [file, "-o", file.with_name("results"), "--overwrite", "--report", report]
    on_a_terminal([*files, "--weights", WEIGHTS], [b"finished"])
    return json.loads(report.read_text())["duration"]


def over_http(jobs: Jobs, _: Path) -> float:
    adapter = ["--adapter", f"{folder}={folder}"] if (folder := jobs[0].get("lora")) else []
    with serving(["--weights", WEIGHTS, *adapter]) as (port, _):
        return asyncio.run(closed_loop(port, jobs, STREAMS))


INTERFACES = {
    "Python": in_python,
    "Command line": on_the_command_line,
    "Dashboard": in_the_dashboard,
    "HTTP": over_http,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompts", type=Path, default=CHAT, help="JSONL with `messages` or a `prompt`")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    records = map(json.loads, options.prompts.read_text().splitlines())
    chats = [record.get("messages") or [{"role": "user", "content": record["prompt"]}] for record in records]
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prompts.jsonl")
        FEATURES["LoRA"]["lora"] = str(make_adapter(file.with_name("adapter"), DEFAULT_MODEL, r=16))

        def seconds(interface: str, feature: str, size: int) -> float:
            jobs = [{"messages": chat} | lengths | FEATURES[feature] for chat in chats[:size]]
            file.write_text("\n".join(map(json.dumps, jobs)))
            return INTERFACES[interface](jobs, file)

        plain = {size: min(seconds("Python", "plain", size) for _ in range(3)) for size in SIZES}
        print(", ".join(f"{size} plain jobs take {plain[size]:.2f} s in Python" for size in SIZES))
        print(f"\n| Feature | {' | '.join(INTERFACES)} |\n{'|---' * (1 + len(INTERFACES))}|")
        for feature in options.only:
            cells = (
                ", ".join(f"{seconds(interface, feature, size) / plain[size]:.2f}" for size in SIZES)
                for interface in INTERFACES
            )
            print(f"| {feature} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
