"""One engine on one random model of a real shape, in a process of its own. It writes its figures as JSON.

Every engine first does each workload on other tokens, so that compiling and graph capture are left out while
the prefix cache stays cold. Decoding is greedy, with EOS ignored and drafts off.
"""

import json
import os
import re
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from benchmarks.gpu_check import ROOT, WORK, await_build, holding
from benchmarks.trial import Workload

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
# Vocabulary, width, inner width and layers, of SmolLM2-1.7B and of Llama-2-7B. Both have 32 heads.
SHAPES = {"1.7B": (49152, 2048, 8192, 24), "7B": (32000, 4096, 11008, 32)}
REHEARSAL_SHAPE = 32000, 64, 64, 1
STEP_TOKENS, PREFILL_TOKENS, MATMUL_SIDE = 2048, 2048, 256 if REHEARSAL else 8192
CACHE_TOKENS = 26624  # stress fits with nothing shared
LONG_PROMPT_TOKENS = 500

Generate = Callable[[Workload], list[int]]  # gives the number of tokens in each answer


def folder_of(model: str) -> Path:
    return WORK / "models" / (f"{model}-rehearsal" if REHEARSAL else model)


def write_model(model: str) -> None:
    import tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig

    done = folder_of(model) / "tokenizer.json"
    if done.exists():
        return
    vocabulary, width, inner, layers = REHEARSAL_SHAPE if REHEARSAL else SHAPES[model]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=2 if REHEARSAL else 32,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(done.parent)
    words = {f"w{token}": token for token in range(vocabulary)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(done))


def workloads() -> dict[str, Workload]:
    """The bundled prompts with a token for each word or mark, which keeps their lengths and prefixes."""

    def prompts(name: str) -> list[list[int]]:
        records = map(json.loads, (ROOT / "prompts" / f"{name}.jsonl").read_text().splitlines())
        chats = (
            record.get("messages") or [{"role": "user", "content": record["prompt"]}] for record in records
        )
        texts = ("".join(f"<{turn['role']}\n{turn['content']}>\n" for turn in chat) for chat in chats)
        return [
            [10 + zlib.crc32(word.encode()) % 30000 for word in re.findall(r"\w+|\S|\n", text)]
            for text in texts
        ]

    new_tokens = 4 if REHEARSAL else 256
    long_prompts = [list(range(first, first + PREFILL_TOKENS)) for first in range(10, 90, 10)]
    return {
        "stress": Workload("stress", prompts("stress")[: 6 if REHEARSAL else None], 20, new_tokens, False),
        "single": Workload("single", prompts("chat")[:3], 1, new_tokens, False),
        "prefill": Workload("prefill", long_prompts, 1, 1, False),
    }


def load_treadle(model: str, setting: str) -> Generate:
    from treadle import Engine, Request, Sampling

    engine = Engine(
        folder_of(model),
        device=DEVICE,
        weights="q4" if setting == "q4" else "stored",
        prefill="fast" if setting == "fast" and not REHEARSAL else "exact",
        max_batch=20,
        step_tokens=STEP_TOKENS,
        cache_tokens=CACHE_TOKENS if setting == "stored" else 2 * PREFILL_TOKENS,
        draft="off",
    )

    def generate(work: Workload) -> list[int]:
        greedy = Sampling(temperature=0)
        requests = [
            Request(token_ids=prompt, max_new_tokens=work.new_tokens, ignore_eos=True, sampling=greedy)
            for prompt in work.prompts
        ]
        batches = [[request] for request in requests] if work.at_once == 1 else [requests]
        return [result.new_tokens for batch in batches for result in engine.generate(batch)]

    return generate


def load_transformers(model: str, setting: str) -> Generate:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    loaded = AutoModelForCausalLM.from_pretrained(folder_of(model), dtype=torch.bfloat16, device_map=DEVICE)

    def batched(work: Workload) -> list[int]:
        results = loaded.generate_batch(
            work.prompts,
            GenerationConfig(max_new_tokens=work.new_tokens, do_sample=False, eos_token_id=-1),
            ContinuousBatchingConfig(
                num_blocks=CACHE_TOKENS // 256 * 3 // 2,
                max_batch_tokens=STEP_TOKENS,
                max_requests_per_batch=work.at_once,
                use_cuda_graph=not REHEARSAL,
            ),
            persistent_manager=True,
            progress_bar=False,
        )
        return [len(result.generated_tokens) for result in results.values()]

    def compiled(work: Workload) -> list[int]:
        """Short prompts and long ones are batched apart, for few shapes and little padding."""
        lengths = []
        for is_long in (False, True):
            group = [prompt for prompt in work.prompts if (len(prompt) > LONG_PROMPT_TOKENS) == is_long]
            width, batches = max(map(len, group)), -(-len(group) // work.at_once)
            ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in group], device=DEVICE)
            for batch in ids.chunk(batches):
                config = GenerationConfig(
                    max_new_tokens=work.new_tokens,
                    do_sample=False,
                    pad_token_id=0,
                    cache_implementation="static",
                )
                output = loaded.generate(batch, attention_mask=(batch != 0).long(), generation_config=config)
                lengths += [len(answer) for answer in output[:, width:].tolist()]
        return lengths

    return batched if setting == "batched" else compiled


def matmul_rate() -> float:
    """Operations a second in bfloat16, on random numbers."""
    a, b = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, dtype=torch.bfloat16, device=DEVICE)
    (a @ b).sum().item()
    started = time.perf_counter()
    for _ in range(50):
        product = a @ b
    product[0, 0].item()
    return 50 * 2 * MATMUL_SIDE**3 / (time.perf_counter() - started)


def prefill_operations(model: str) -> float:
    """For each token: the layers' products, and causal attention over half the prompt."""
    _, width, inner, layers = REHEARSAL_SHAPE if REHEARSAL else SHAPES[model]
    in_products = 4 * width * width + 3 * width * inner
    # In the last layer only the last row goes further than attention.
    return 2 * ((layers - 1) * in_products + 3 * width * width + layers * width * PREFILL_TOKENS)


def measure(setting: str, model: str) -> dict[str, float]:
    names = {"stored": ["single", "stress", "prefill"], "q4": ["single"], "fast": ["prefill"]}
    chosen = [workloads()[name] for name in names.get(setting, ["stress"])]
    with holding("gpu", alone=False):
        if setting in names:
            await_build()
        started = time.perf_counter()
        generate = (load_treadle if setting in names else load_transformers)(model, setting)
        figures = {"load s": time.perf_counter() - started}  # beside other work
        for work in chosen:
            generate(replace(work, prompts=[[token + 1 for token in prompt] for prompt in work.prompts]))
    with holding("gpu", alone=True):
        for work in chosen:
            started = time.perf_counter()
            lengths = generate(work)
            seconds = time.perf_counter() - started
            if lengths != [work.new_tokens] * len(work.prompts):
                raise RuntimeError(
                    f"every answer should have {work.new_tokens} tokens, but they have {lengths}"
                )
            tokens = sum(map(len, work.prompts)) if work.name == "prefill" else sum(lengths)
            figures[f"{work.name} tokens/s"] = tokens / seconds
        if rate := figures.get("prefill tokens/s"):
            figures["matmul TFLOP/s"] = (limit := matmul_rate()) / 1e12
            figures["prefill %"] = 100 * rate * prefill_operations(model) / limit
    return figures


def main() -> None:
    setting, model = sys.argv[1].split(":")
    if setting == "write":
        write_model(model)
    Path(sys.argv[2]).write_text(json.dumps({} if setting == "write" else measure(setting, model)))
    os._exit(0)  # transformers' batching thread would keep the process alive


if __name__ == "__main__":
    main()
