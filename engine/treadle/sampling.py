"""How the next token is chosen. docs/sampling.md has the definitions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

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


DEFAULT_SAMPLING = Sampling(
    temperature=0.8,
    top_k=50,
    top_p=0.8,
    min_p=0.0,
    top_a=0.0,
    tfs=1.0,
    typical_p=1.0,
    mirostat_tau=0.0,
    mirostat_eta=0.1,
    temperature_last=False,
    dynatemp_low=0.0,
    dynatemp_high=0.0,
    dynatemp_exponent=1.0,
    smoothing_factor=0.0,
    smoothing_curve=1.0,
    xtc_probability=0.0,
    xtc_threshold=0.1,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    repetition_range=0,
    repetition_decay=0,
    dry_multiplier=0.0,
    dry_base=1.75,
    dry_allowed_length=2,
    dry_range=0,
    dry_sequence_breakers=tuple('\n\t".,!?<>[](){}'),
    ban_eos=False,
)

# Top-k, top-p and min-p are not here: people set them for a whole run, and greedy decoding satisfies them.
_OF_A_DRAW = (
    "top_a",
    "tfs",
    "typical_p",
    "mirostat_tau",
    "temperature_last",
    "dynatemp_high",
    "smoothing_factor",
    "xtc_probability",
)


def check_sampling(
    given: Sampling, resolved: Sampling, vocabulary: int, defaults: Sampling = DEFAULT_SAMPLING
) -> None:
    """Raises `ValueError` for what a field's own range cannot catch.

    `resolved` is `given` over `defaults`. A value equal to its default always passes, so a result's request
    is accepted again.
    """
    for name in ("logit_bias", "banned_tokens", "allowed_tokens"):
        if (tokens := getattr(resolved, name)) and (highest := max(tokens)) >= vocabulary:
            raise ValueError(
                f"`{name}` has token id {highest}, which is out of range: the model has {vocabulary} tokens"
            )
    if (allowed := resolved.allowed_tokens) is not None:
        if not allowed:
            raise ValueError("`allowed_tokens` is empty, which leaves no token to choose")
        if set(resolved.banned_tokens or ()).issuperset(allowed):
            raise ValueError(
                "every one of `allowed_tokens` is in `banned_tokens`, which leaves none to choose"
            )
    if "" in (resolved.dry_sequence_breakers or ()):
        raise ValueError("one of `dry_sequence_breakers` is empty")
    for names, reason in _idle_controls(resolved):
        for name in names:
            if (value := getattr(given, name)) is None:
                continue
            if not _same(value, getattr(defaults, name)) and not _same(
                value, getattr(DEFAULT_SAMPLING, name)
            ):
                raise ValueError(f"`{name}` has no effect {reason}")


def _same(value: Any, default: Any) -> bool:
    if isinstance(value, Sequence) and isinstance(default, Sequence):
        return list(value) == list(default)
    return bool(value == default)


def _idle_controls(sampling: Sampling) -> Iterator[tuple[tuple[str, ...], str]]:
    """The fields that cannot change a token, given the others, and why."""
    if sampling.temperature == 0:
        yield _OF_A_DRAW, "at `temperature` 0, which is greedy"
    if not sampling.mirostat_tau:
        yield ("mirostat_eta",), "without `mirostat_tau`"
    if (sampling.dynatemp_high or 0) <= (sampling.dynatemp_low or 0):
        dynamic = "dynatemp_low", "dynatemp_high", "dynatemp_exponent"
        yield dynamic, "unless `dynatemp_high` is above `dynatemp_low`"
    elif sampling.temperature_last and sampling.temperature != 1:
        yield ("temperature",), "with `temperature_last`, where dynamic temperature replaces it"
    if not sampling.smoothing_factor:
        yield ("smoothing_curve",), "without `smoothing_factor`"
    if not sampling.xtc_probability:
        yield ("xtc_threshold",), "without `xtc_probability`"
    elif (sampling.xtc_threshold or 0) > 0.5:
        yield ("xtc_probability",), "with `xtc_threshold` above 0.5, which two tokens cannot both reach"
    if sampling.repetition_penalty == 1 and not sampling.frequency_penalty and not sampling.presence_penalty:
        penalties = "`repetition_penalty`, `frequency_penalty` or `presence_penalty`"
        yield ("repetition_range", "repetition_decay"), f"without {penalties}"
    if not sampling.repetition_range:
        yield ("repetition_decay",), "without `repetition_range`"
    if not sampling.dry_multiplier:
        dry = "dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"
        yield dry, "without `dry_multiplier`"
    elif 0 < (sampling.dry_range or 0) <= (sampling.dry_allowed_length or 0):
        yield ("dry_multiplier",), "unless `dry_range` is above `dry_allowed_length`"
