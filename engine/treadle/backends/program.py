"""A model as data: a flat list of ops over named float32 buffers, one row a token.

Weights are named, not held, so that each executor reads them one at a time into its own layout.
"""

from msgspec import Struct


class Embed(Struct, frozen=True):
    target: str
    table: str  # [vocabulary, width]


class RmsNorm(Struct, frozen=True):
    weight: str
    epsilon: float


class Linear(Struct, frozen=True, kw_only=True):
    """target = norm(source) @ weights.T + biases, with the weights stacked along their outputs."""

    source: str
    target: str
    weights: tuple[str, ...]  # each [outputs, inputs]
    biases: tuple[str, ...] = ()  # none, or one for each weight
    norm: RmsNorm | None = None
    gated: bool = False  # there are two weights, and the result is silu(first) * second
    accumulate: bool = False  # add to the target


class RotateAndStore(Struct, frozen=True):
    """The source holds query, key and value heads in that order.

    Rotates queries (in place) and keys by their positions, and writes keys and values to the cache.
    """

    source: str
    layer: int


class Attend(Struct, frozen=True):
    """Causal attention of the source's queries over the cache, scaled by head_width ** -0.5."""

    source: str
    target: str
    layer: int


class KeepOutputs(Struct, frozen=True):
    """Drops the rows whose logits nobody asked for. Later ops may read only these buffers."""

    buffers: tuple[str, ...]


Op = Embed | Linear | RotateAndStore | Attend | KeepOutputs

LOGITS = "logits"  # the buffer that the last op writes


class Attention(Struct, frozen=True, kw_only=True):
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    # Element i pairs with element i + head_width / 2, at the float32 angle position * frequencies[i].
    frequencies: tuple[float, ...]


class Program(Struct, frozen=True, kw_only=True):
    ops: tuple[Op, ...]
    buffers: dict[str, int]  # widths
    attention: Attention
    context_tokens: int

    @property
    def linears(self) -> list[Linear]:
        """Every product, in the order of use."""
        return [op for op in self.ops if isinstance(op, Linear)]
