"""Runs the native kernels and the reference executor on one small random model, and compares them."""

import json
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from msgspec import Struct
from numpy.typing import NDArray
from safetensors.numpy import save_file

from treadle import _cpu
from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Backend, Floats, Span
from treadle.backends.cpu import CpuBackend
from treadle.backends.cuda import detection
from treadle.backends.program import Program
from treadle.checkpoint import Checkpoint, Tensors
from treadle.models import build_program
from treadle.options import CacheFormat, Options, WeightFormat

# Each pair of formats, with the most KL that its rounding explains on this model.
FORMATS: dict[tuple[WeightFormat, CacheFormat], float] = {
    ("stored", "f16"): 1e-5,
    ("q8", "q8"): 3e-3,
    ("q8", "q6"): 4e-2,
    ("q4", "q4"): 2e-1,
}
# A GPU rounds what it multiplies to bfloat16.
BFLOAT16_KL = 3e-4
VOCABULARY, PAGES = 500, 3
TOKENS = PAGES * PAGE_TOKENS - 9
# A layer like Llama's, then one with experts. Both are chosen, so that rounding cannot tip a choice.
CONFIG: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "mlp_only_layers": [0],
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 320,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": PAGES * PAGE_TOKENS,
    "tie_word_embeddings": True,
}


class Check(Struct, frozen=True):
    instruction_set: str
    weights: WeightFormat
    kv: CacheFormat
    divergence: float  # mean KL from the reference executor
    limit: float
    replays: bool  # whether rows computed singly are bit-equal to rows computed together

    @property
    def passed(self) -> bool:
        return self.replays and self.divergence <= self.limit


def mean_divergence(truth: Floats, other: Floats) -> float:
    """The mean over rows of the KL divergence between two sets of logits."""

    def log_softmax(logits: Floats) -> NDArray[np.float64]:
        shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
        return shifted - float(np.log(np.exp(shifted).sum()))

    rows = zip(map(log_softmax, truth), map(log_softmax, other), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in rows]))


def check_kernels() -> Iterator[Check]:
    from treadle.backends.reference import ReferenceBackend  # torch takes seconds to import

    random = np.random.default_rng(0)
    tokens = array("i", random.integers(VOCABULARY, size=TOKENS).tolist())
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder), random)
        checkpoint = Checkpoint.open(folder)
        tensors = checkpoint.tensors()
        program = build_program(checkpoint, tensors)
        reference = ReferenceBackend(program, tensors, pages=PAGES, threads=1, on_loading=lambda _: None)
        truth = _logits(reference, tokens, TOKENS)
        for backend, weights, kv in _backends(program, tensors):
            together = _logits(backend, tokens, TOKENS)
            replays = np.array_equal(together, _logits(backend, tokens, 1))
            limit = FORMATS[weights, kv] + BFLOAT16_KL * (backend.name == "cuda")
            yield Check(
                backend.instruction_set, weights, kv, mean_divergence(truth, together), limit, replays
            )


def _backends(program: Program, tensors: Tensors) -> Iterator[tuple[Backend, WeightFormat, CacheFormat]]:
    threads = host.usable_threads()
    for instruction_set in _cpu.instruction_sets():
        for weights, kv in FORMATS:
            backend = CpuBackend(
                program,
                tensors,
                pages=PAGES,
                threads=threads,
                on_loading=lambda _: None,
                weights=weights,
                kv=kv,
                instruction_set=instruction_set,
            )
            yield backend, weights, kv
    if not detection.obstacle():
        from treadle.backends.cuda.backend import CudaBackend

        for weights, kv in FORMATS:
            options = Options(weights=weights, kv=kv)
            gpu = CudaBackend(
                program,
                tensors,
                options,
                pages=PAGES,
                threads=threads,
                on_loading=lambda _: None,
                warm_up=False,
            )
            yield gpu, weights, kv


def _logits(backend: Backend, tokens: "array[int]", rows: int) -> Floats:
    pages = array("i", reversed(range(PAGES)))
    spans = [Span(tokens, start, start + rows, (), pages, rows, None) for start in range(0, TOKENS, rows)]
    return np.concatenate([backend.logits([span]) for span in spans])


def llama_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors of a checkpoint with this config.json."""
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_width = config.get("head_dim", width // heads)
    queries, keys = heads * head_width, config["num_key_value_heads"] * head_width
    in_layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    table = config["vocab_size"], width
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer in range(config["num_hidden_layers"]):
        for name, shape in in_layer.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return shapes


def _shapes() -> dict[str, tuple[int, ...]]:
    shapes, mixture, experts = llama_shapes(CONFIG), "model.layers.1.mlp", CONFIG["num_experts"]
    for name in [name for name in shapes if name.startswith(mixture)]:
        own = (name.replace(mixture, f"{mixture}.experts.{expert}") for expert in range(experts))
        shapes |= dict.fromkeys(own, shapes.pop(name))
    norms = (f"model.layers.{layer}.self_attn.{part}_norm.weight" for layer in (0, 1) for part in "qk")
    return (
        shapes
        | dict.fromkeys(norms, (CONFIG["head_dim"],))
        | {f"{mixture}.gate.weight": (experts, CONFIG["hidden_size"])}
    )


def _write_model(folder: Path, random: np.random.Generator) -> None:
    weights = {
        name: random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
        for name, shape in _shapes().items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
