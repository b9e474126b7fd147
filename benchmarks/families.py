"""Layers shaped like a published model's of each family, against a Llama's that do the same arithmetic.

python -m benchmarks.families [MODEL_TYPE ...] [--weights q8]
"""

import argparse
from collections.abc import Iterator
from time import perf_counter
from typing import Any, get_args

from benchmarks.random_models import HISTORY, JOBS, decoding, open_model, print_table, random_model, span
from treadle.backends.batch import Backend, Span
from treadle.backends.program import Experts, Linear, Program
from treadle.options import WeightFormat

PROMPT, REPEATS = 256, 9
STEPS = {
    "One job": decoding(1),
    f"{JOBS} jobs": decoding(JOBS),
    f"{PROMPT} prompt tokens": [span(0, HISTORY - PROMPT, PROMPT)],
}
Settings = dict[str, Any]


def shaped(width: int, heads: int, layers: int = 2, **others: Any) -> Settings:
    return {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers} | others


def like_llama(width: int, inner: int, heads: int, kv_heads: int, **others: Any) -> Settings:
    return shaped(width, heads, intermediate_size=inner, num_key_value_heads=kv_heads, **others)


# As long as the history, so that a window saves no work.
WINDOW = {"sliding_window": HISTORY}
GRANITE = {"attention_multiplier": 1 / 64}
# Small models have more layers, so that their weights do not stay in the processor's cache. Baichuan is left
# out, since its Program is Llama's.
PUBLISHED: dict[str, tuple[str, Settings]] = {
    "llama": ("Llama 3 8B", like_llama(4096, 14336, 32, 8)),
    "mistral": ("Mistral 7B", like_llama(4096, 14336, 32, 8, **WINDOW)),
    "mixtral": ("Mixtral 8x7B", like_llama(4096, 14336, 32, 8, layers=1)),
    "qwen2": ("Qwen2.5 7B", like_llama(3584, 18944, 28, 4)),
    "qwen3": ("Qwen3 4B", like_llama(2560, 9728, 32, 8, head_dim=128)),
    "qwen3_moe": (
        "Qwen3 30B-A3B",
        like_llama(2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768, norm_topk_prob=True),
    ),
    "gemma": ("Gemma 2B", like_llama(2048, 16384, 8, 1, head_dim=256)),
    "gemma2": ("Gemma 2 2B", like_llama(2304, 9216, 8, 4, head_dim=256, **WINDOW)),
    "gemma3_text": ("Gemma 3 4B", like_llama(2560, 10240, 8, 4, head_dim=256, **WINDOW)),
    "phi": ("Phi-2", like_llama(2560, 10240, 32, 32, partial_rotary_factor=0.4)),
    "phi3": ("Phi-3 mini", like_llama(3072, 8192, 32, 32)),
    "stablelm": ("StableLM 3B", like_llama(2560, 6912, 32, 32)),
    "glm": ("GLM-4 9B", like_llama(4096, 13696, 32, 2)),
    "glm4": ("GLM-4 9B 0414", like_llama(4096, 13696, 32, 2)),
    "granite": ("Granite 3.1 2B", like_llama(2048, 8192, 32, 8, **GRANITE)),
    "granitemoe": (
        "Granite 3.1 1B-A400M",
        like_llama(1024, 512, 16, 8, layers=12, num_local_experts=32, num_experts_per_tok=8, **GRANITE),
    ),
    "gpt2": ("GPT-2 XL", shaped(1600, 25, layers=4)),
    "gptj": ("GPT-J 6B", shaped(4096, 16)),
    "gpt_neox": ("Pythia 2.8B", shaped(2560, 32, intermediate_size=10240)),
    "falcon": ("Falcon 7B", shaped(4544, 71)),
    "opt": ("OPT 2.7B", shaped(2560, 32, ffn_dim=10240)),
    "bloom": ("BLOOM 3B", shaped(2560, 32)),
    "mpt": ("MPT 7B", shaped(4096, 32)),
    "gpt_bigcode": ("StarCoderBase 1B", shaped(2048, 16, layers=4)),
    "starcoder2": ("StarCoder2 3B", like_llama(3072, 12288, 24, 2, **WINDOW)),
}


def llama_beside(program: Program) -> Settings:
    """The same attention, and an MLP with as many weights as a token meets."""
    buffers, heads = program.buffers, program.attention
    if mixture := mixture_of(program):
        inner = mixture.chosen * buffers[mixture.experts[0][0].target]
    else:
        up = next(op for op in program.ops if isinstance(op, Linear) and op.target == "expanded")
        inner = buffers[up.target] * (2 + up.gated) / 3
    # A width that the kernels like, so that Llama is at its best.
    inner = 256 * round(inner / 256)
    sizes = buffers["residual"], inner, heads.heads, heads.kv_heads
    return like_llama(*sizes, head_dim=heads.head_width, layers=heads.layers)


def mixture_of(program: Program) -> Experts | None:
    return next(iter(program.mixtures), None)


def ready(model_type: str, settings: Settings, **options: Any) -> tuple[Backend, Program]:
    with random_model(model_type, settings) as folder:
        return open_model(folder, **options)


def seconds(backend: Backend, spans: list[Span]) -> float:
    began = perf_counter()
    backend.logits(spans)
    return perf_counter() - began


def cells(family: str, weights: WeightFormat) -> Iterator[str]:
    backend, program = ready(family, PUBLISHED[family][1], weights=weights)
    llama, _ = ready("llama", llama_beside(program), weights=weights)
    for spans in STEPS.values():
        # They take turns, so that they meet the same disturbances.
        times = [(seconds(backend, spans), seconds(llama, spans)) for _ in range(REPEATS)]
        own, llamas = map(min, zip(*times, strict=True))
        yield f"{own * 1000:.1f} ms ({own / llamas:.2f})"


def speeds(families: list[str], weights: WeightFormat) -> Iterator[list[str]]:
    yield ["Model type", "Layers of", *STEPS]
    for family in families:
        yield [f"`{family}`", PUBLISHED[family][0], *cells(family, weights)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(PUBLISHED), metavar="MODEL_TYPE")
    parser.add_argument("--weights", choices=get_args(WeightFormat), default="stored")
    arguments = parser.parse_args()
    print_table(speeds(arguments.families, arguments.weights))


if __name__ == "__main__":
    main()
