"""BLOOM, with ALiBi and a norm of its embeddings."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, alibi_slopes, read

NAMES = Names(
    roots=("transformer.", ""),
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    layers="h",
    final_norm="ln_f",
    qkv=("self_attention.query_key_value",),
    out="self_attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)


class _Config(Config, kw_only=True):
    epsilon: Epsilon = field(name="layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True


def bloom(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config, apply_residual_connection_post_layernorm=False, slow_but_exact=False)
    return Design(
        config=replace(config, activation="gelu_pytorch_tanh"),
        names=NAMES,
        biases=EVERY_LAYER,
        grouped_qkv=True,
        layer_norm=True,
        slopes=alibi_slopes(config.num_attention_heads),
        gated=False,
    )
