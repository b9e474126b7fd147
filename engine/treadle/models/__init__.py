"""Model families. Each is one file that turns a config and its tensors into a Program."""

from collections.abc import Callable
from typing import Protocol

from treadle.backends.program import Program
from treadle.checkpoint import Checkpoint, Tensors
from treadle.errors import CheckpointError
from treadle.models.llama import Llama
from treadle.models.weights import Weights

__all__ = ["build_program", "check_supported"]


class Family(Protocol):
    """Made from a checkpoint's config alone, which it refuses if any setting cannot be honoured."""

    def program(self, weights: Weights) -> Program: ...


FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {"llama": Llama}


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuses what the config rules out, before any weights are downloaded."""
    _family(checkpoint)


def build_program(checkpoint: Checkpoint, tensors: Tensors) -> Program:
    weights = Weights(checkpoint.name, tensors)
    program = _family(checkpoint).program(weights)
    weights.refuse_unused()
    return program


def _family(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config["model_type"]
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name}: model_type {model_type!r} is not supported; supported: {', '.join(FAMILIES)}"
        )
    if quantisation := checkpoint.config.get("quantization_config"):
        method = (
            quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else quantisation
        )
        raise CheckpointError(
            f"{checkpoint.name} is quantised ({method}); only bf16, f16 and f32 checkpoints are supported"
        )
    return FAMILIES[model_type](checkpoint)
