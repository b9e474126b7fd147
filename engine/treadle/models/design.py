"""What a family says about its model. The defaults are Llama's, and decoder.py turns it into a Program."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct, field

from treadle.backends.program import Activation, Rotation
from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Size
from treadle.checkpoint.files import checked
from treadle.errors import CheckpointError

Count = Annotated[int, Meta(ge=1, le=4096)]
# Both are well within float32.
Epsilon = Annotated[float, Meta(ge=0, le=1e15)]
Positive = Annotated[float, Meta(ge=1e-15, le=1e15)]
Window = Annotated[int, Meta(ge=0, lt=2**31)] | None
Biased = Literal["qkv", "out", "mlp", "head"]

EVERY_LAYER: tuple[Biased, ...] = ("qkv", "out", "mlp")
ACTIVATION_NAMES: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Settings that would change the maths of any family, with the one value that is implemented.
FIXED_SETTINGS = {
    "is_causal": True,
    "rope_interleaved": False,
    "add_cross_attention": False,
    "use_bidirectional_attention": False,
}


class Config(Struct, kw_only=True):
    """A family adds its own settings, with the names and defaults that transformers gives them."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    intermediate_size: Size | None = None  # four times the hidden size
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    activation: str = field(name="hidden_act", default="silu")
    epsilon: Epsilon = field(name="rms_norm_eps", default=1e-6)
    tie_word_embeddings: bool = False
    sliding_window: Window = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def inner_width(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    def windows(self, *, first: int = 0, full_every: int = 0) -> tuple[int, ...]:
        """Each layer's. The keywords give the pattern for a config that lists no `layer_types`."""
        sliding = [kind == "sliding_attention" for kind in self.layer_types or ()] or [
            layer >= first and not (full_every and (layer + 1) % full_every == 0)
            for layer in range(self.num_hidden_layers)
        ]
        return tuple((self.sliding_window or 0) * each for each in sliding)


class Names(Struct, frozen=True, kw_only=True):
    """Of modules, under a root or under a layer. Those that are None are no part of the model."""

    roots: tuple[str, ...] = ("model.", "")  # a checkpoint has one of these, and one of the heads
    heads: tuple[str, ...] = ("lm_head",)
    embedding: str = "embed_tokens"
    positions: str | None = None
    embedding_norm: str | None = None
    layers: str = "layers"
    final_norm: str | None = "norm"

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one for all
    head_norms: tuple[str, str] | None = None  # of queries and keys; {head} stands for a head's number
    out: str = "self_attn.o_proj"
    after_attention: str | None = None  # a norm of what is added to the residual
    mlp_norm: str | None = "post_attention_layernorm"  # None shares the attention's result
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, which holds any gate as its first half
    down: str = "mlp.down_proj"
    after_mlp: str | None = None


class ExpertNames(Struct, frozen=True, kw_only=True):
    module: str = "mlp"  # which holds the router and `experts`
    router: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


class Mixture(Struct, frozen=True, kw_only=True):
    names: tuple[ExpertNames, ...] = (ExpertNames(),)  # a checkpoint has one of these
    experts: int
    chosen: int
    width: int
    renormalises: bool = True
    dense_layers: frozenset[int] = frozenset()


class Design(Struct, frozen=True, kw_only=True):
    config: Config
    names: Names = Names()
    biases: tuple[Biased, ...] = ()
    ignored: str | None = None  # a pattern for tensors that text does not need

    # How tensors are stored.
    grouped_qkv: bool = False  # each KV head's queries, key and value are together
    transposed: bool = False  # a layer's weights are [inputs, outputs]
    interleaved: bool = False  # the elements that rotate together are neighbours

    layer_norm: bool = False
    norm_biases: bool = True  # for LayerNorm
    head_norm_biases: bool = True
    norm_shift: float = 0  # added to norms' weights
    norms_follow: bool = False  # the residual is normalised after each addition, not before each branch
    parallel: bool = False  # the MLP reads the layer's input, not the attention's result

    rotation: Rotation = Rotation()
    sliding_rotation: Rotation | None = None  # if layers with a window have their own
    windows: tuple[int, ...] = ()  # for each layer; 0 is none
    scales: tuple[float, ...] = ()  # for each layer, in place of head_width ** -0.5
    slopes: tuple[float, ...] = ()
    attention_cap: float | None = None
    clip_qkv: float | None = None

    gated: bool = True
    mixture: Mixture | None = None

    embedding_scale: float = 1
    embedding_width: int | None = None  # if `project_in` and `project_out` lead to and from the layers
    first_position: int = 0  # the row of the positions' table
    unit_head: bool = False  # each of the head's rows is scaled to length 1
    precise_head: bool = False  # it keeps 16 bits
    logit_scale: float = 1  # it goes into the final norm
    logit_cap: float | None = None


C = TypeVar("C", bound=Config)


def read(checkpoint: Checkpoint, kind: type[C], **fixed: object) -> C:
    """The keywords are further settings of which only one value is implemented."""
    require(checkpoint, checkpoint.config, **FIXED_SETTINGS | fixed)
    config = checked(checkpoint.config, kind, f"{checkpoint.name}: config.json")
    if not config.head_width:
        width, heads = config.hidden_size, config.num_attention_heads
        raise CheckpointError(f"{checkpoint.name}: hidden_size {width} is too small for {heads} heads")
    return config


def require(checkpoint: Checkpoint, settings: dict[str, object], **fixed: object) -> None:
    for name, supported in fixed.items():
        if (value := settings.get(name, supported)) != supported:
            raise CheckpointError(f"{checkpoint.name}: {name} {value!r} is not supported")


def alibi_slopes(heads: int, steepness: float = 8) -> tuple[float, ...]:
    """Heads beyond a power of two take the slopes that lie between the others'."""
    count = 1 << (heads - 1).bit_length()
    slopes = [2 ** (-steepness * (head + 1) / count) for head in range(count)]
    return tuple(slopes if count == heads else (slopes[1::2] + slopes[::2])[:heads])
