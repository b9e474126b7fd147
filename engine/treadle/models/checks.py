"""Refuses a design whose settings contradict one another, or the options."""

from msgspec.structs import fields

from treadle.checkpoint import Checkpoint
from treadle.errors import CheckpointError, OptionError
from treadle.models.design import ACTIVATION_NAMES, Design


def check(checkpoint: Checkpoint, design: Design) -> None:
    if problem := _config_problem(checkpoint, design):
        raise CheckpointError(f"{checkpoint.name}: {problem}")
    if not design.rotation.frequencies and not checkpoint.rope_scale == checkpoint.rope_alpha == 1:
        raise OptionError(f"{checkpoint.name} has no RoPE, so it takes no `rope_scale` or `rope_alpha`")
    if chosen := checkpoint.experts_per_token:
        if design.mixture is None:
            raise OptionError(f"{checkpoint.name} has no experts, so it takes no `experts_per_token`")
        if chosen > design.mixture.experts:
            raise OptionError(
                f"`experts_per_token` is {chosen}, but {checkpoint.name} has {design.mixture.experts} experts"
            )


def _config_problem(checkpoint: Checkpoint, design: Design) -> str | None:
    config, mixture = design.config, design.mixture
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    activation = ACTIVATION_NAMES.get(config.activation)
    if activation is None or (mixture and activation != "silu"):
        [key] = (each.encode_name for each in fields(config) if each.name == "activation")
        return f"{key} {config.activation!r} is not supported"
    if heads % config.kv_heads:
        return f"num_attention_heads {heads} is no multiple of num_key_value_heads {config.kv_heads}"
    if design.windows and len(design.windows) != layers:
        return f"layer_types has {len(design.windows)} entries for {layers} layers"
    if not design.windows and 0 < (config.sliding_window or 0) < checkpoint.context_tokens:
        return f"sliding_window {config.sliding_window} is not supported"
    if mixture and mixture.chosen > mixture.experts:
        return f"num_experts_per_tok {mixture.chosen} exceeds the {mixture.experts} experts"
    return None
