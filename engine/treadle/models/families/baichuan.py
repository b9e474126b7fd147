"""Baichuan 1 and 2. Their own code, not their config, says what differs, so they are told apart by size."""

from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Design, Names, alibi_slopes, read
from treadle.models.rope import rotation_of

LAYERS_WITH_ALIBI = 40  # 13B; 7B has RoPE
VOCABULARY_OF_THE_SECOND = 125696


def baichuan(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, Config)
    design = Design(
        config=config,
        names=Names(qkv=("self_attn.W_pack",)),
        unit_head=config.vocab_size == VOCABULARY_OF_THE_SECOND,
    )
    if config.num_hidden_layers == LAYERS_WITH_ALIBI:
        return replace(design, slopes=alibi_slopes(config.num_attention_heads))
    return replace(design, rotation=rotation_of(checkpoint, config.head_width))
