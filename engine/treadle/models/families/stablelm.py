"""StableLM 3B and StableLM 2. The alpha models are GPT-NeoX."""

from msgspec import field

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Design, Epsilon, Names, read
from treadle.models.rope import rotation_of

HEAD_NORMS = "self_attn.q_layernorm.norms.{head}", "self_attn.k_layernorm.norms.{head}"


class _Config(Config, kw_only=True):
    epsilon: Epsilon = field(name="layer_norm_eps", default=1e-5)
    use_qkv_bias: bool = False
    qk_layernorm: bool = False
    use_parallel_residual: bool = False


def stablelm(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config)
    return Design(
        config=config,
        names=Names(
            head_norms=HEAD_NORMS if config.qk_layernorm else None,
            mlp_norm=None if config.use_parallel_residual else "post_attention_layernorm",
        ),
        biases=("qkv",) if config.use_qkv_bias else (),
        layer_norm=True,
        head_norm_biases=False,
        parallel=config.use_parallel_residual,
        rotation=rotation_of(checkpoint, config.head_width, share=0.25),
    )
