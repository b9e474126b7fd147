"""What the narrow formats cost, as mean KL from transformers in float32.

python -m benchmarks.divergences                        # each family, on random weights
python -m benchmarks.divergences MODEL [FILE.gguf ...]  # a trained model; a file is held to its own weights
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.accuracy import mean_kl, reference_logits
from benchmarks.families import PUBLISHED
from benchmarks.random_models import TOKENS, print_table, random_model
from benchmarks.workloads import load_workload, scored_text
from treadle import Engine, Request, Sampling

RANDOM_TOKENS, CHATS, ANSWER_TOKENS = 256, 4, 200
# Each replaces a published model's setting, if it has that one.
NARROW = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
NARROW |= {"intermediate_size": 2048, "ffn_dim": 3072, "num_hidden_layers": 2}
NARROW |= {"moe_intermediate_size": 256, "partial_rotary_factor": 0.5}
FORMATS: dict[str, dict[str, Any]] = {
    "Stored": {},
    "`q8` weights": {"weights": "q8", "kv": "f16"},
    "`q4` weights": {"weights": "q4", "kv": "f16"},
    "`q8` cache": {"kv": "q8"},
    "`q6` cache": {"kv": "q6"},
    "`q4` cache": {"kv": "q4"},
}
on_cpu = partial(Engine, device="cpu", cache_tokens=2048)


def families() -> Iterator[list[str]]:
    yield ["Model type", *FORMATS]
    ids = TOKENS[:RANDOM_TOKENS].tolist()
    for family, (_, settings) in PUBLISHED.items():
        with random_model(family, {key: NARROW.get(key, value) for key, value in settings.items()}) as folder:
            truth = reference_logits(folder, ids)
            results = (on_cpu(folder, **options).logits(ids) for options in FORMATS.values())
            yield [f"`{family}`", *(f"{mean_kl(truth, logits.tobytes()):.0e}" for logits in results)]


class HalfCache(DynamicCache):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *rest: Any, **named: Any) -> Any:
        return super().update(keys.half().float(), values.half().float(), *rest, **named)


def trained(model: str, *files: str) -> Iterator[list[str]]:
    tokenizer, greedy = AutoTokenizer.from_pretrained(model), Sampling(temperature=0)
    prompts = load_workload("chat", tokenizer).prompts[:CHATS]
    with on_cpu(model) as engine:
        ask = partial(Request, max_new_tokens=ANSWER_TOKENS, sampling=greedy)
        answers = engine.generate([ask(token_ids=ids) for ids in prompts])
    chats = [ids + answer.token_ids for ids, answer in zip(prompts, answers, strict=True)]

    def scored(logits: Callable[[list[int]], Any]) -> list[torch.Tensor]:
        texts = [scored_text(tokenizer)], chats
        return [torch.cat([torch.as_tensor(logits(ids)).float() for ids in text]) for text in texts]

    def by_treadle(name: str, **options: Any) -> list[torch.Tensor]:
        with on_cpu(name, **options) as engine:
            return scored(engine.logits)

    @torch.inference_mode()
    def by_transformers(dtype: torch.dtype, cache: type[DynamicCache] = DynamicCache) -> list[torch.Tensor]:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return scored(lambda ids: network(torch.tensor([ids]), past_key_values=cache()).logits[0])

    def cells(truth: list[torch.Tensor], found: list[torch.Tensor]) -> list[str]:
        return [f"{mean_kl(a, b.numpy().tobytes()):.2g}" for a, b in zip(truth, found, strict=True)]

    truth = by_transformers(torch.float32)
    yield ["", f"Prose, {len(truth[0]):,} tokens", f"{CHATS} chats, {len(truth[1]):,} tokens"]
    for weights in ("stored", "q8", "q4"):
        yield [f"`--weights {weights}`", *cells(truth, by_treadle(model, weights=weights))]
    yield ["transformers in bfloat16", *cells(truth, by_transformers(torch.bfloat16))]
    yield [
        "transformers in float32, with a float16 cache",
        *cells(truth, by_transformers(torch.float32, HalfCache)),
    ]
    for file in files:
        yield [file, *cells(by_treadle(file, backend="reference"), by_treadle(file))]


if __name__ == "__main__":
    print_table(trained(*sys.argv[1:]) if sys.argv[1:] else families())
