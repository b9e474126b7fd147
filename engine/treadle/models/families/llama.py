"""Llama 1 to 3, and the models that share their layout, such as SmolLM2 and TinyLlama."""

from itertools import compress

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Size
from treadle.models.design import EVERY_LAYER, Config, Count, Design, read
from treadle.models.rope import rotation_of


class _Config(Config, kw_only=True):
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    attention_bias: bool = False
    mlp_bias: bool = False


def llama(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config)
    biased = (config.attention_bias, config.attention_bias, config.mlp_bias)
    return Design(
        config=config,
        biases=tuple(compress(EVERY_LAYER, biased)),
        rotation=rotation_of(checkpoint, config.head_width),
    )
