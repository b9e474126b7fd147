"""Rotary frequencies, rounded to float32 wherever transformers rounds: far positions magnify a last bit."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from treadle.backends.program import Rotation
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Config
from treadle.checkpoint.files import checked
from treadle.errors import CheckpointError
from treadle.models.design import Positive

Frequencies = NDArray[np.floating]


class _Default(Struct, kw_only=True, forbid_unknown_fields=True):
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)]
    max_position_embeddings: Positive
    original_max_position_embeddings: Annotated[float, Meta(gt=1, lt=2**31)]
    long: bool  # the context is past the original one

    def scale(self, frequencies: Frequencies) -> Frequencies:
        return frequencies

    def magnitude(self) -> float:
        return 1


class _Dynamic(_Default, kw_only=True):
    """It changes nothing until a sequence passes `max_position_embeddings`, which none may."""

    factor: Positive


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


class _Stretched(_Default, kw_only=True):
    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class _Yarn(_Stretched, kw_only=True):
    rope_theta: Annotated[float, Meta(gt=1, le=1e15)]
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: Annotated[float, Meta(ge=0, le=100)] = 0
    mscale_all_dim: Annotated[float, Meta(ge=0, le=100)] = 0
    truncate: bool = True
    finetuned: bool = False  # only a label

    def scale(self, frequencies: Frequencies) -> Frequencies:
        """Keeps the waves that turn often within the original context, and slows those that do not."""
        pairs, context = len(frequencies), self.original_max_position_embeddings
        low, high = (
            pairs * math.log(context / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        scaled: Frequencies = frequencies / self.stretch * slowed + frequencies * (1 - slowed)
        return scaled

    def magnitude(self) -> float:
        def growth(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.stretch, 1))

        if self.attention_factor:
            return self.attention_factor
        return (
            growth(self.mscale) / growth(self.mscale_all_dim)
            if self.mscale and self.mscale_all_dim
            else growth(1)
        )


class _LongRope(_Stretched, kw_only=True):
    """One set of factors serves the whole context, so that no cached key depends on a sequence's length."""

    short_factor: list[Positive]
    long_factor: list[Positive]

    def scale(self, frequencies: Frequencies) -> Frequencies:
        if not len(self.short_factor) == len(self.long_factor) == len(frequencies):
            raise ValueError(f"short_factor and long_factor must have {len(frequencies)} entries")
        factors = self.long_factor if self.long else self.short_factor
        scaled: Frequencies = np.divide(frequencies, factors, dtype=np.float32)
        return scaled

    def magnitude(self) -> float:
        return self.attention_factor or math.sqrt(
            1 + math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        )


ROPE_TYPES: dict[str, type[_Default]] = {
    "default": _Default,
    "linear": _Linear,
    "dynamic": _Dynamic,
    "llama3": _Llama3,
    "yarn": _Yarn,
    "longrope": _LongRope,
}


def rotation_of(
    checkpoint: Checkpoint,
    head_width: int,
    *,
    theta: float = 1e4,
    share: float | None = None,
    settings: Config | None = None,
) -> Rotation:
    """`theta` and `share` are the family's defaults. With no share, it always rotates a whole head."""
    model, trained = checkpoint.name, checkpoint.config["max_position_embeddings"]
    defaults = {
        "rope_theta": theta,
        "partial_rotary_factor": share or 1,
        "original_max_position_embeddings": trained,
    }
    given = checkpoint.config["rope_parameters"] if settings is None else settings
    given = defaults | checked(given, Config, f"{model}: RoPE in config.json")
    given |= {"max_position_embeddings": trained, "long": checkpoint.long_rope}
    rope_type = str(given.pop("rope_type", "default"))
    if rope_type not in ROPE_TYPES:
        raise CheckpointError(
            f"{model}: rope_type {rope_type!r} is not supported; supported: {', '.join(ROPE_TYPES)}"
        )
    if rope_type == "dynamic" and checkpoint.context_tokens > trained:
        raise CheckpointError(f"{model}: rope_type 'dynamic' is not supported past {trained} tokens")
    source = f"{model}: {rope_type} RoPE in config.json"
    rope = checked(given, ROPE_TYPES[rope_type], source)
    if share is None and rope.partial_rotary_factor != 1:
        raise CheckpointError(f"{model}: partial_rotary_factor {rope.partial_rotary_factor} is not supported")
    width = int(head_width * rope.partial_rotary_factor)
    if width % 2:
        raise CheckpointError(f"{model}: head_dim {head_width} leaves an odd {width} elements to rotate")

    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    theta = rope.rope_theta * checkpoint.rope_alpha ** (width / max(width - 2, 1))
    # Raised in float64 and then rounded, which gives the same bits on every processor.
    periods = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    try:
        frequencies = rope.scale(1 / periods) / checkpoint.rope_scale
    except ValueError as error:
        raise CheckpointError(f"{source}: {error}") from None
    return Rotation(tuple(frequencies.tolist()), rope.magnitude())
