"""GPT-J."""

from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.errors import CheckpointError
from treadle.models.design import Count, Design, read
from treadle.models.families import gpt2
from treadle.models.rope import rotation_of

NAMES = replace(
    gpt2.NAMES,
    positions=None,
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    out="attn.out_proj",
    mlp_norm=None,
    up=("mlp.fc_in",),
    down="mlp.fc_out",
)


class _Config(gpt2.Gpt2Config, kw_only=True):
    tie_word_embeddings: bool = False
    rotary_dim: Count = 64


def gptj(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    if config.rotary_dim > config.head_width:
        raise CheckpointError(f"{checkpoint.name}: rotary_dim {config.rotary_dim} is wider than a head")
    return Design(
        config=config,
        names=NAMES,
        biases=("mlp", "head"),
        interleaved=True,
        layer_norm=True,
        parallel=True,
        rotation=rotation_of(checkpoint, config.rotary_dim),
        gated=False,
    )
