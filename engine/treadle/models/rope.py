"""Rotary frequencies, rounded to float32 wherever transformers rounds: far positions magnify a last bit."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.files import checked
from treadle.errors import CheckpointError

Positive = Annotated[float, Meta(gt=0)]
Frequencies = NDArray[np.floating]


class _Default(Struct, kw_only=True, forbid_unknown_fields=True):
    rope_theta: Positive = 10000.0
    original_max_position_embeddings: Positive

    def scale(self, frequencies: Frequencies) -> Frequencies:
        return frequencies


class _Linear(_Default, kw_only=True):
    factor: Positive

    def scale(self, frequencies: Frequencies) -> Frequencies:
        return frequencies / self.factor


class _Llama3(_Linear, kw_only=True):
    low_freq_factor: Positive
    high_freq_factor: Positive

    def scale(self, frequencies: Frequencies) -> Frequencies:
        """Keeps short waves, slows long ones by `factor`, and blends the two in between."""
        low, high, context = (
            self.low_freq_factor,
            self.high_freq_factor,
            self.original_max_position_embeddings,
        )
        # PyTorch divides a number by a tensor as a multiplication by its reciprocal.
        wavelengths = (1 / frequencies) * (2 * math.pi)
        turns = (1 / wavelengths) * context
        kept = (
            np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float32)
        )
        scaled: Frequencies = (1 - kept) * frequencies / self.factor + kept * frequencies
        return scaled


ROPE_TYPES: dict[str, type[_Default]] = {"default": _Default, "linear": _Linear, "llama3": _Llama3}


def rotary_frequencies(checkpoint: Checkpoint, head_width: int) -> tuple[float, ...]:
    settings = {"original_max_position_embeddings": checkpoint.config["max_position_embeddings"]}
    settings |= checkpoint.config["rope_parameters"]
    rope_type = str(settings.pop("rope_type"))
    if rope_type not in ROPE_TYPES:
        raise CheckpointError(
            f"{checkpoint.name}: rope_type {rope_type!r} is not supported; supported: {', '.join(ROPE_TYPES)}"
        )
    if (share := settings.pop("partial_rotary_factor", 1)) != 1:
        raise CheckpointError(f"{checkpoint.name}: partial_rotary_factor {share} is not supported")
    if head_width % 2:
        raise CheckpointError(f"{checkpoint.name}: head_dim {head_width} is odd, so it cannot be rotated")
    rope = checked(settings, ROPE_TYPES[rope_type], f"{checkpoint.name}: {rope_type} RoPE in config.json")

    exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
    theta = rope.rope_theta * checkpoint.rope_alpha ** (head_width / max(head_width - 2, 1))
    # Raised in float64 and then rounded, which gives the same bits on every processor.
    periods = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    return tuple((rope.scale(1 / periods) / checkpoint.rope_scale).tolist())
