"""How the next token is chosen."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Mass = Annotated[float, Meta(gt=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Shift = Annotated[float, Meta(ge=-1e6, le=1e6)]


class Sampling(Struct, frozen=True, kw_only=True):
    """None takes the checkpoint's value, or else Treadle's default."""

    temperature: Amount | None = None  # 0 is greedy
    top_k: Count | None = None  # 0 is off
    top_p: Mass | None = None
    min_p: Share | None = None
    top_a: Share | None = None
    tfs: Mass | None = None
    typical_p: Mass | None = None
    mirostat_tau: Annotated[float, Meta(ge=0, le=100)] | None = None  # 0 is off
    mirostat_eta: Mass | None = None
    temperature_last: bool | None = None
    dynatemp_low: Amount | None = None
    dynatemp_high: Amount | None = None  # on when above `dynatemp_low`
    dynatemp_exponent: Annotated[float, Meta(ge=0, le=100)] | None = None
    smoothing_factor: Amount | None = None
    smoothing_curve: Annotated[float, Meta(ge=1, le=3)] | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Mass | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: Shift | None = None
    presence_penalty: Shift | None = None
    repetition_range: Count | None = None  # 0 is everything
    repetition_decay: Count | None = None
    dry_multiplier: Amount | None = None
    dry_base: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    dry_allowed_length: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    dry_range: Count | None = None  # 0 is everything
    dry_sequence_breakers: Sequence[str] | None = None
    logit_bias: Mapping[Count, Shift] | None = None
    banned_tokens: Sequence[Count] | None = None
    allowed_tokens: Sequence[Count] | None = None
    ban_eos: bool | None = None
