"""Phi 1 to 2, and Phi-3, whose layout Phi-4 shares."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, read
from treadle.models.rope import rotation_of

PHI = Names(
    final_norm="final_layernorm", out="self_attn.dense", mlp_norm=None, up=("mlp.fc1",), down="mlp.fc2"
)


class _Phi(Config, kw_only=True):
    activation: str = field(name="hidden_act", default="gelu_new")
    epsilon: Epsilon = field(name="layer_norm_eps", default=1e-5)
    qk_layernorm: bool = False


class _Phi3(Config, kw_only=True):
    epsilon: Epsilon = field(name="rms_norm_eps", default=1e-5)


def phi(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Phi)
    head_norms = ("self_attn.q_layernorm", "self_attn.k_layernorm") if config.qk_layernorm else None
    return Design(
        config=config,
        names=replace(PHI, head_norms=head_norms),
        biases=(*EVERY_LAYER, "head"),
        layer_norm=True,
        parallel=True,
        rotation=rotation_of(checkpoint, config.head_width, share=0.5),
        gated=False,
    )


def phi3(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Phi3)
    return Design(
        config=config,
        names=Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
        rotation=rotation_of(checkpoint, config.head_width, share=1),
        windows=config.windows(),
    )
