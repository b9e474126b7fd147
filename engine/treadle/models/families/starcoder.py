"""StarCoder, which is GPT-2 with one KV head, and StarCoder2."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, read
from treadle.models.families import gpt2
from treadle.models.rope import rotation_of


class _StarCoder(gpt2.Gpt2Config, kw_only=True):
    multi_query: bool = True


class _StarCoder2(Config, kw_only=True):
    activation: str = field(name="hidden_act", default="gelu_pytorch_tanh")
    epsilon: Epsilon = field(name="norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    use_bias: bool = True


def starcoder(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _StarCoder, scale_attn_by_inverse_layer_idx=False)
    config = replace(config, num_key_value_heads=1 if config.multi_query else None)
    return replace(gpt2.design_of(config), grouped_qkv=True)


def starcoder2(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _StarCoder2)
    return Design(
        config=config,
        names=Names(up=("mlp.c_fc",), down="mlp.c_proj"),
        biases=EVERY_LAYER if config.use_bias else (),
        layer_norm=True,
        rotation=rotation_of(checkpoint, config.head_width),
        windows=config.windows(),
        gated=False,
    )
