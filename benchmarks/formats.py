"""Each quantised format beside `--weights q4`: memory, error and speed.

Run it as `PYTHONPATH=tests python -m benchmarks.formats [MODEL] [FILE.gguf ...]`. The model is rounded into
each format by the tests' packers, once, and the results are kept.
"""

import math
import sys
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import oracle
from benchmarks.workloads import scored_text
from formats.ggufs import write_gguf
from formats.packers import awq, exl2, gptq, write_quantised
from treadle import Engine, Request
from treadle.backends.loading import weight_bytes
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.store import locate
from treadle.models import build_program
from treadle.options import DEFAULT_MODEL, Options

KEPT = Path(__file__).parent / ".peers" / "formats"
PACKERS = {
    "GPTQ, symmetric": gptq(group=128, symmetric=True),
    "GPTQ, act-order": gptq(group=128, act_order=True),
    "AWQ": awq(128),
    "EXL2, 5 and 4 bits": exl2([(5, 64), (4, 128)]),
}
ROUNDS = 5
SHAPES = {"1 job": (1, 8, 24), "16 jobs": (16, 4, 8), "prefill": (1, 256, 1)}  # jobs, tokens in and out


def checkpoints(model: str) -> dict[str, Path]:
    Checkpoint.open(model).tensors()
    source, kept = locate(model, lambda _: None).path, KEPT / Path(model).name
    paths = {name: kept / str(index) / "quantised" for index, name in enumerate(PACKERS)}
    for name, path in paths.items():
        if not path.exists():
            _, plain = write_quantised(source, path.parent, PACKERS[name])
            (plain / "model.safetensors").unlink()
    if not (gguf := kept / "Q4_0.gguf").exists():
        write_gguf(source, gguf, "Q4_0")
    return paths | {"GGUF Q4_0": gguf}


def bits_a_weight(model: str, weights: str) -> float:
    """Over the whole model, its embedding included."""
    checkpoint = Checkpoint.open(model)
    tensors = checkpoint.tensors()
    count = sum(map(math.prod, tensors.shapes.values()))
    return 8 * weight_bytes(build_program(checkpoint, tensors), tensors, Options(weights=weights)) / count


def divergence(model: str, ids: list[int]) -> float:
    """Of the kernels from the reference executor, which has the same weights in float32."""
    with (
        Engine(model, cache_tokens=2048) as ours,
        Engine(model, backend="reference", cache_tokens=2048) as truth,
    ):
        return oracle.divergence(truth.logits(ids), ours.logits(ids)).mean()


def seconds(engine: Engine, jobs: int, inputs: int, outputs: int, seed: int) -> float:
    prompts = np.random.default_rng([seed, jobs, inputs]).integers(100, 5000, (jobs, inputs)).tolist()
    started = time.process_time()
    engine.generate([Request(token_ids=ids, max_new_tokens=outputs, ignore_eos=True) for ids in prompts])
    return time.process_time() - started


def main(model: str = DEFAULT_MODEL, *files: str) -> None:
    others = checkpoints(model) | {Path(file).name: file for file in files}
    models = {"--weights q4": (model, "q4")} | {name: (str(path), "stored") for name, path in others.items()}
    engines = {
        name: Engine(path, weights=weights, kv="q8", draft="off", threads=1, cache_tokens=4096)
        for name, (path, weights) in models.items()
    }
    # They take turns, so that a busy moment harms all alike.
    times = [
        [[seconds(engine, *shape, seed) for shape in SHAPES.values()] for engine in engines.values()]
        for seed in range(ROUNDS)
    ]
    best, ids = np.min(times, axis=0), scored_text(AutoTokenizer.from_pretrained(model))
    print(f"| Format | Bits a weight | KL | {' | '.join(SHAPES)} |\n{'|---' * (3 + len(SHAPES))}|")
    for (name, (path, weights)), ratios in zip(models.items(), best / best[0], strict=True):
        error = f"{divergence(path, ids):.4f}" if name in others else ""
        cells = [name, f"{bits_a_weight(path, weights):.1f}", error, *(f"{ratio:.2f}" for ratio in ratios)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
