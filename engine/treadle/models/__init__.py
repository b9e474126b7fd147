"""Model families. Each is one file that reads a config into a `Design`, or refuses it."""

from collections.abc import Callable

from treadle.backends.program import Program
from treadle.checkpoint import Checkpoint, Tensors
from treadle.errors import CheckpointError
from treadle.models.checks import check
from treadle.models.decoder import Decoder
from treadle.models.design import Design
from treadle.models.families import (
    baichuan,
    bloom,
    falcon,
    gemma,
    glm,
    gpt2,
    gpt_neox,
    gptj,
    granite,
    llama,
    mistral,
    mpt,
    opt,
    phi,
    qwen,
    stablelm,
    starcoder,
)
from treadle.models.weights import Weights

__all__ = ["build_program", "check_supported"]

FAMILIES: dict[str, Callable[[Checkpoint], Design]] = {
    "baichuan": baichuan.baichuan,
    "bloom": bloom.bloom,
    "falcon": falcon.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "glm": glm.glm,
    "glm4": glm.glm4,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": starcoder.starcoder,
    "gpt_neox": gpt_neox.gpt_neox,
    "gptj": gptj.gptj,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "mpt": mpt.mpt,
    "opt": opt.opt,
    "phi": phi.phi,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "stablelm": stablelm.stablelm,
    "starcoder2": starcoder.starcoder2,
}


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuses what the config rules out, before any weights are downloaded."""
    _design(checkpoint)


def build_program(checkpoint: Checkpoint, tensors: Tensors) -> Program:
    weights = Weights(checkpoint.name, tensors)
    program = Decoder(checkpoint, _design(checkpoint), weights).program()
    weights.refuse_unused()
    return program


def _design(checkpoint: Checkpoint) -> Design:
    model_type = checkpoint.config["model_type"]
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name}: model_type {model_type!r} is not supported; supported: {', '.join(FAMILIES)}"
        )
    design = FAMILIES[model_type](checkpoint)
    check(checkpoint, design)
    return design
