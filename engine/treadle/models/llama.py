"""Llama 1 to 3, and the models that share their layout, such as SmolLM2 and TinyLlama."""

from typing import Annotated

from msgspec import Meta, Struct

from treadle.backends.program import (
    LOGITS,
    Attend,
    Attention,
    Embed,
    KeepOutputs,
    Linear,
    Op,
    Program,
    RmsNorm,
    RotateAndStore,
)
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Size
from treadle.checkpoint.files import checked
from treadle.errors import CheckpointError
from treadle.models.rope import rotary_frequencies
from treadle.models.weights import Projections, Weights

# Settings that would change the maths, and the values of each that this file implements.
FIXED_SETTINGS = {"hidden_act": ("silu", "swish"), "rope_interleaved": (False,), "is_causal": (True,)}


class _Config(Struct, kw_only=True):
    """The defaults are those of transformers, which may leave them out of the file."""

    vocab_size: Size
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: int = 0


class Llama:
    def __init__(self, checkpoint: Checkpoint):
        model = checkpoint.name
        config = self._config = checked(checkpoint.config, _Config, f"{model}: config.json")
        self._context_tokens = checkpoint.context_tokens
        for name, supported in FIXED_SETTINGS.items():
            if (value := checkpoint.config.get(name, supported[0])) not in supported:
                raise CheckpointError(f"{model}: {name} {value!r} is not supported")
        if 0 < config.sliding_window < checkpoint.context_tokens:
            raise CheckpointError(f"{model}: sliding_window {config.sliding_window} is not supported")
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads:
            raise CheckpointError(
                f"{model}: num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
            )
        head_width = config.head_dim or config.hidden_size // heads
        self._query_width, self._kv_width = heads * head_width, kv_heads * head_width
        self._attention = Attention(
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=kv_heads,
            head_width=head_width,
            frequencies=rotary_frequencies(checkpoint, head_width),
        )

    def program(self, weights: Weights) -> Program:
        config = self._config
        weights.ignore("rotary_emb.inv_freq")  # older checkpoints store what the config determines
        table, head = self._embedding_and_head(weights)
        ops: list[Op] = [Embed("residual", table)]
        for layer in range(config.num_hidden_layers):
            ops += self._layer(weights, layer)
        norm = self._norm(weights, "model.norm")
        ops.append(Linear(source="residual", target=LOGITS, weights=(head,), norm=norm))
        return Program(
            ops=tuple(ops),
            buffers={
                "residual": config.hidden_size,
                "qkv": self._query_width + 2 * self._kv_width,
                "attended": self._query_width,
                "expanded": config.intermediate_size,
                LOGITS: config.vocab_size,
            },
            attention=self._attention,
            context_tokens=self._context_tokens,
        )

    def _layer(self, weights: Weights, layer: int) -> list[Op]:
        config, prefix = self._config, f"model.layers.{layer}"
        hidden, inner = config.hidden_size, config.intermediate_size

        def attention(inputs: int, **outputs: int) -> Projections:
            return weights.take_projections(f"{prefix}.self_attn", inputs, outputs, config.attention_bias)

        def mlp(inputs: int, **outputs: int) -> Projections:
            return weights.take_projections(f"{prefix}.mlp", inputs, outputs, config.mlp_bias)

        qkv = attention(hidden, q_proj=self._query_width, k_proj=self._kv_width, v_proj=self._kv_width)
        out = attention(self._query_width, o_proj=hidden)
        gate_and_up = mlp(hidden, gate_proj=inner, up_proj=inner)
        down = mlp(inner, down_proj=hidden)
        attention_norm = self._norm(weights, f"{prefix}.input_layernorm")
        mlp_norm = self._norm(weights, f"{prefix}.post_attention_layernorm")
        # Once the last layer has attended, no row affects another.
        keep_outputs = (
            [KeepOutputs(("residual", "attended"))] if layer == config.num_hidden_layers - 1 else []
        )
        return [
            Linear(source="residual", target="qkv", norm=attention_norm, **qkv),
            RotateAndStore("qkv", layer),
            Attend("qkv", "attended", layer),
            *keep_outputs,
            Linear(source="attended", target="residual", accumulate=True, **out),
            Linear(source="residual", target="expanded", norm=mlp_norm, gated=True, **gate_and_up),
            Linear(source="expanded", target="residual", accumulate=True, **down),
        ]

    def _norm(self, weights: Weights, module: str) -> RmsNorm:
        return RmsNorm(weights.take(f"{module}.weight", self._config.hidden_size), self._config.rms_norm_eps)

    def _embedding_and_head(self, weights: Weights) -> tuple[str, str]:
        table, head = "model.embed_tokens.weight", "lm_head.weight"
        shape = self._config.vocab_size, self._config.hidden_size
        if self._config.tie_word_embeddings:
            return weights.take_tied(table, head, *shape)
        return weights.take(table, *shape), weights.take(head, *shape)
