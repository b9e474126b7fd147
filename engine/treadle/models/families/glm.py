"""GLM-4 in transformers' layout. The releases from April 2025 on add a norm after each branch."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Count, Design, Epsilon, Names, read
from treadle.models.rope import rotation_of

GLM = Names(up=("mlp.gate_up_proj",))


class _Config(Config, kw_only=True):
    num_key_value_heads: Count | None = 2
    head_dim: Count = 128
    epsilon: Epsilon = field(name="rms_norm_eps", default=1.5625e-7)
    attention_bias: bool = True


def glm(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config)
    return Design(
        config=config,
        names=GLM,
        biases=("qkv",) if config.attention_bias else (),
        interleaved=True,
        rotation=rotation_of(checkpoint, config.head_width, share=0.5),
    )


def glm4(checkpoint: Checkpoint) -> Design:
    names = replace(GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    return replace(glm(checkpoint), names=names)
