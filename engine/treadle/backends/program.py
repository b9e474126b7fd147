"""A model as data: a flat list of ops over named float32 buffers, one row a token.

Weights are named, not held, so that each executor reads them one at a time into its own layout.
"""

from typing import Literal, get_args

from msgspec import Struct

# `soft_cap` is limit * tanh(x / limit), and `clip` keeps x within the limit.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "soft_cap", "clip"]
ACTIVATIONS = (None, *get_args(Activation))  # as the kernels number them


class Embed(Struct, frozen=True):
    target: str
    table: str  # [vocabulary or positions, width]
    scale: float = 1
    by_position: bool = False
    accumulate: bool = False  # add to the target


class RmsNorm(Struct, frozen=True):
    weight: str
    epsilon: float


class LayerNorm(Struct, frozen=True):
    weight: str
    epsilon: float
    bias: str | None = None


Norm = RmsNorm | LayerNorm


class Normalise(Struct, frozen=True):
    """A norm that is no part of a product. The target may be the source."""

    source: str
    target: str
    norm: Norm
    accumulate: bool = False


class Linear(Struct, frozen=True, kw_only=True):
    """target = activation(norm(source) @ weights.T + biases), with the weights stacked along outputs."""

    source: str
    target: str
    weights: tuple[str, ...]  # each [outputs, inputs]
    biases: tuple[str, ...] = ()  # none, or one for each weight
    norm: RmsNorm | None = None
    gated: bool = False  # there are two weights, and the result is activation(first) * second
    activation: Activation | None = None  # None is silu for a gate, and otherwise nothing
    limit: float = 0
    accumulate: bool = False
    precise: bool = False  # float weights keep 16 bits, whatever the format of the others


class Rotation(Struct, frozen=True):
    """Element i of a head pairs with element i + len(frequencies), and those past the pairs stay as they are.

    The pair turns by the float32 angle position * frequencies[i], and grows by the magnitude.
    """

    frequencies: tuple[float, ...] = ()
    magnitude: float = 1


class RotateAndStore(Struct, frozen=True):
    """The source holds query, key and value heads in that order.

    Normalises and rotates queries (in place) and keys, and writes keys and values to the cache.
    """

    source: str
    layer: int
    rotation: Rotation
    head_norms: tuple[Norm, ...] = ()  # none, or one of the same kind for each query and key head


class Scoring(Struct, frozen=True, kw_only=True):
    """score = soft_cap(scale * query @ key) - slope * distance, for keys at a distance under the window."""

    scale: float
    window: int = 0  # this and the next are off at 0
    soft_cap: float = 0
    slopes: tuple[float, ...] = ()  # ALiBi's: none, or one for each query head

    @property
    def is_plain(self) -> bool:
        return not (self.window or self.soft_cap or self.slopes)


class Attend(Struct, frozen=True):
    """Causal attention of the source's queries over the cache."""

    source: str
    target: str
    layer: int
    scoring: Scoring


class Experts(Struct, frozen=True, kw_only=True):
    """Sends each row through the experts that score best, and adds their results to the target.

    An expert is a gated product and then a plain one, with no norm, bias or activation of their own. All
    have the same buffers. A result counts by its share of the softmax of ROUTES; ties go to the lower number.
    """

    experts: tuple[tuple[Linear, Linear], ...]
    chosen: int
    renormalises: bool  # the chosen shares are scaled to add up to 1

    @property
    def source(self) -> str:
        return self.experts[0][0].source

    @property
    def target(self) -> str:
        return self.experts[0][1].target

    @property
    def linears(self) -> list[Linear]:
        return [linear for expert in self.experts for linear in expert]


class KeepOutputs(Struct, frozen=True):
    """Drops the rows whose logits nobody asked for. Later ops may read only these buffers."""

    buffers: tuple[str, ...]


Op = Embed | Linear | RotateAndStore | Attend | KeepOutputs | Normalise | Experts

LOGITS = "logits"  # the buffer that the last op writes
ROUTES = "routes"  # a score for each expert


class Attention(Struct, frozen=True, kw_only=True):
    layers: int
    heads: int
    kv_heads: int
    head_width: int


class Program(Struct, frozen=True, kw_only=True):
    ops: tuple[Op, ...]
    buffers: dict[str, int]  # widths
    attention: Attention
    context_tokens: int
    layer_ends: tuple[int, ...]  # among the ops. What follows the last is the head.

    @property
    def linears(self) -> list[Linear]:
        """Every product, in the order of use."""
        return [linear for op in self.ops for linear in linears_of(op)]

    @property
    def mixtures(self) -> list[Experts]:
        return [op for op in self.ops if isinstance(op, Experts)]


def linears_of(op: Op) -> list[Linear]:
    return [op] if isinstance(op, Linear) else op.linears if isinstance(op, Experts) else []


def bias_of(norm: Norm) -> str | None:
    return norm.bias if isinstance(norm, LayerNorm) else None
