"""Times Treadle and its peers in turn on the same token ids, and prints a Markdown table a workload."""

import argparse
import sys
from pathlib import Path

import msgspec
from transformers import AutoTokenizer

from benchmarks import accuracy, contenders, install, limits, table
from benchmarks.contenders import Contender
from benchmarks.launch import EngineError, launch, time_engine
from benchmarks.table import Row
from benchmarks.trial import Scoring, Timing, Workload
from benchmarks.workloads import SHAPES, load_workload, scored_text
from treadle.options import Options


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    add(
        "--weights",
        nargs="+",
        choices=contenders.BITS,
        default=list(contenders.BITS),
        help="Treadle's formats; peers run at the same or a higher precision",
    )
    add("--kv", choices=("f16", "q8", "q6", "q4"), help="Treadle's cache format, if not its default")
    add("--peers", nargs="*", choices=contenders.PEERS, default=list(contenders.PEERS), help="may be empty")
    add("--skip", nargs="+", default=[], metavar="FORMAT", help="peers' formats to leave out, such as int4")
    add("--prompts", type=Path, metavar="FILE", help="JSONL prompts to use instead of a workload's own")
    add("--repeats", type=int, default=1, help="rounds over all engines; the median is shown")
    add(
        "--llama-server", metavar="PATH", help="one more llama-server, with any flags: 'ik/llama-server -rtr'"
    )
    add("--no-kl", action="store_true", help="skip the comparison with float32")
    add("--json", type=Path, metavar="FILE", help="also write every measurement and setting here")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    return options


def lineup(options: argparse.Namespace, workload: Workload) -> list[Contender]:
    """Everything to run on one workload. Whatever is missing is installed on the way."""
    least_bits = min(contenders.BITS[weights] for weights in options.weights)
    entrants = list(contenders.treadle(options.model, workload, options.weights, options.kv))
    for peer in options.peers:
        entrants += contenders.PEERS[peer](options.model, workload, least_bits)
    if options.llama_server:
        entrants += contenders.other_llama_server(options.model, workload, least_bits, options.llama_server)
    return [entrant for entrant in entrants if entrant.weights not in options.skip]


def measure_kl(model: str, token_ids: list[int], entrants: list[Contender]) -> dict[bytes, float]:
    reference = accuracy.reference_logits(install.checkpoint_folder(model), token_ids)
    divergences = {}
    for key, entrant in {entrant.arithmetic: entrant for entrant in entrants if entrant.scored}.items():
        try:
            logits = launch(entrant.python, entrant.runner, Scoring(entrant.scored, token_ids))
        except EngineError as error:
            log(f"KL, {entrant.engine} {entrant.weights}: {error}")
        else:
            divergences[key] = accuracy.mean_kl(reference, logits)
            log(f"KL, {entrant.engine} {entrant.weights}: {divergences[key]:.2g}")
    return divergences


def measure_times(workload: Workload, entrants: list[Contender], repeats: int) -> list[Row]:
    rows = [
        Row(
            engine=entrant.engine,
            weights=entrant.weights,
            bits=entrant.bits,
            is_peer=entrant.runner != "treadle",
            settings=entrant.setup.settings,
        )
        for entrant in entrants
    ]
    # Whole rounds, so that a slow minute is spread over all engines.
    for _ in range(repeats):
        for entrant, row in zip(entrants, rows, strict=True):
            try:
                outcome = time_engine(entrant.python, entrant.runner, Timing(entrant.setup, workload))
            except EngineError as error:
                row.error = str(error)
                log(f"{workload.name}, {row.engine} {row.weights}: {error}")
            else:
                row.outcomes.append(outcome)
                log(f"{workload.name}, {row.engine} {row.weights}: {outcome.seconds:.2f} s")
    return rows


def log(message: str) -> None:
    print(message, file=sys.stderr)


def main() -> int:
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(install.checkpoint_folder(options.model))
    workloads = {name: load_workload(name, tokenizer, options.prompts) for name in options.workloads}
    lineups = {name: lineup(options, workload) for name, workload in workloads.items()}
    everyone = [entrant for entrants in lineups.values() for entrant in entrants]
    divergences = {} if options.no_kl else measure_kl(options.model, scored_text(tokenizer), everyone)
    hardware = limits.measure()

    results: dict[str, list[Row]] = {}
    print(f"## {options.model}, {install.cpu_count()} threads\n")
    for name, workload in workloads.items():
        results[name] = rows = measure_times(workload, lineups[name], options.repeats)
        for entrant, row in zip(lineups[name], rows, strict=True):
            row.kl = divergences.get(entrant.arithmetic)
            if not row.is_peer and not workload.natural:
                work = (workload.prompts, workload.new_tokens, workload.at_once)
                row.floor_seconds = limits.floor_seconds(
                    hardware, options.model, Options(weights=row.weights, kv=options.kv), *work
                )
        print(table.markdown(workload, rows), flush=True)
        if options.json:
            report = {"model": options.model, "limits": hardware, "workloads": results}
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    return int(any(row.error for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
