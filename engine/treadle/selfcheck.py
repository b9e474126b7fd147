"""Runs the native kernels and the reference executor on one small random model, and compares them."""

import json
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers
from msgspec import Struct
from numpy.typing import NDArray
from safetensors.numpy import save_file

from treadle import _cpu
from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Backend, Floats, Span
from treadle.backends.cpu import CpuBackend
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import CacheFormat, WeightFormat

# Each pair of formats, with the most KL that its rounding explains on this model.
FORMATS: dict[tuple[WeightFormat, CacheFormat], float] = {
    ("stored", "f16"): 1e-5,
    ("q8", "q8"): 3e-3,
    ("q8", "q6"): 4e-2,
    ("q4", "q4"): 2e-1,
}
VOCABULARY, WIDTH, INNER, HEADS, KV_HEADS, LAYERS = 500, 192, 320, 3, 1, 2
PAGES = 3
TOKENS = PAGES * PAGE_TOKENS - 9


class Check(Struct, frozen=True):
    instruction_set: str
    weights: WeightFormat
    kv: CacheFormat
    divergence: float  # mean KL from the reference executor
    replays: bool  # whether rows computed singly are bit-equal to rows computed together

    @property
    def passed(self) -> bool:
        return self.replays and self.divergence <= FORMATS[self.weights, self.kv]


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
        for instruction_set in _cpu.instruction_sets():
            for weights, kv in FORMATS:
                backend = CpuBackend(
                    program,
                    tensors,
                    pages=PAGES,
                    threads=host.usable_threads(),
                    on_loading=lambda _: None,
                    weights=weights,
                    kv=kv,
                    instruction_set=instruction_set,
                )
                together = _logits(backend, tokens, TOKENS)
                replays = np.array_equal(together, _logits(backend, tokens, 1))
                yield Check(instruction_set, weights, kv, mean_divergence(truth, together), replays)


def _logits(backend: Backend, tokens: "array[int]", rows: int) -> Floats:
    pages = array("i", reversed(range(PAGES)))
    spans = [Span(tokens, start, start + rows, (), pages, rows, None) for start in range(0, TOKENS, rows)]
    return np.concatenate([backend.logits([span]) for span in spans])


def _write_model(folder: Path, random: np.random.Generator) -> None:
    kv_width = WIDTH // HEADS * KV_HEADS
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    for layer in range(LAYERS):
        in_layer = {
            "input_layernorm": (WIDTH,),
            "self_attn.q_proj": (WIDTH, WIDTH),
            "self_attn.k_proj": (kv_width, WIDTH),
            "self_attn.v_proj": (kv_width, WIDTH),
            "self_attn.o_proj": (WIDTH, WIDTH),
            "post_attention_layernorm": (WIDTH,),
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    weights = {
        f"model.{name}.weight": random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": PAGES * PAGE_TOKENS,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
