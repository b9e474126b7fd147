"""How an engine is set up."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

WeightFormat = Literal["stored", "q8", "q4"]
CacheFormat = Literal["f16", "q8", "q6", "q4"]
Device = Literal["auto", "cpu", "cuda"]
PrefillMode = Literal["exact", "fast"]
BackendName = Literal["native", "reference"]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keywords of `Engine`. None lets the engine choose from the model and the computer."""

    weights: WeightFormat = "stored"
    kv: CacheFormat | None = None
    device: Device = "auto"
    backend: BackendName = "native"
    prefill: PrefillMode = "exact"
    gpu_split: tuple[Annotated[float, Meta(ge=0)], ...] | None = None  # gigabytes for each GPU
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_batch: Annotated[int, Meta(ge=1)] = 64
    cache_tokens: Annotated[int, Meta(ge=1)] | None = None
    step_tokens: Annotated[int, Meta(ge=0, le=65536)] = 0  # 0 suits the device
    draft: Annotated[str, Meta(min_length=1)] = "auto"  # "off", or a draft model
    max_seq_len: Annotated[int, Meta(ge=2, lt=2**31)] | None = None
    rope_scale: Annotated[float, Meta(ge=1, le=1024)] = 1.0
    rope_alpha: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    experts_per_token: Annotated[int, Meta(ge=1)] | None = None
    chat_template: Annotated[str, Meta(min_length=1)] | None = None  # a file, or a common format's name
    seed: int = 0  # jobs with no seed of their own derive one from this

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in {"auto", "off"} else self.draft

    @property
    def cache_format(self) -> CacheFormat:
        """Beside quantised weights, an 8-bit cache adds little error and halves what attention reads."""
        return self.kv or ("f16" if self.weights == "stored" else "q8")
