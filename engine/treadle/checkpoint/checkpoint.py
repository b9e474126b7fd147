"""A model's files, opened."""

from typing import Self

from msgspec import Struct

from treadle.checkpoint.config import Config, contexts_of, eos_ids_of, read_config, sampling_of
from treadle.checkpoint.files import checked, read_json
from treadle.checkpoint.store import Store, locate
from treadle.checkpoint.tensors import Tensors
from treadle.checkpoint.tokenizer import Tokenizer
from treadle.checkpoint.tokenizer_config import TOKENIZER_CONFIG_FILES
from treadle.errors import CheckpointError, OptionError
from treadle.events import OnLoading
from treadle.options import Options

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SMALL_FILES = (
    CONFIG,
    "tokenizer.json",
    GENERATION_CONFIG,
    *TOKENIZER_CONFIG_FILES,
)  # the first two must exist
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class _Index(Struct):
    weight_map: dict[str, str]


class Checkpoint:
    def __init__(self, name: str, store: Store, options: Options):
        folder = store.fetch(SMALL_FILES[:2], SMALL_FILES[2:])
        self._store = store
        self.name = name
        self.config: Config = read_config(folder / CONFIG)
        self.rope_scale, self.rope_alpha = options.rope_scale, options.rope_alpha
        self.experts_per_token = options.experts_per_token
        usual, trained = contexts_of(self.config, f"{name}: RoPE in {CONFIG}")
        self.context_tokens = _context_tokens(usual, trained, options)
        self.long_rope = usual < trained and self.context_tokens > usual * options.rope_scale
        self.tokenizer = Tokenizer(folder)
        generation = read_json(folder / GENERATION_CONFIG, optional=True)
        self.sampling = sampling_of(generation, folder / GENERATION_CONFIG)
        eos_ids = [
            self.tokenizer.eos_id,
            *eos_ids_of(self.config, folder / CONFIG),
            *eos_ids_of(generation, folder / GENERATION_CONFIG),
        ]
        self.eos_ids = frozenset(
            token for token in eos_ids if token is not None and 0 <= token < self.config["vocab_size"]
        )

    @classmethod
    def open(cls, model: str, on_loading: OnLoading | None = None, options: Options | None = None) -> Self:
        """Opens a folder or a hub name. The weights are left for `tensors`."""
        return cls(model, locate(model, on_loading or (lambda _: None)), options or Options())

    def tensors(self) -> Tensors:
        """Downloads the weights if need be, reporting to the `on_loading` that `open` was given."""
        folder = self._store.fetch([])
        if not (folder / WEIGHTS_INDEX).exists():
            self._store.fetch([WEIGHTS])
        shards = [WEIGHTS] if (folder / WEIGHTS).exists() else self._fetch_shards()
        return Tensors([folder / name for name in SMALL_FILES], [folder / name for name in shards])

    def _fetch_shards(self) -> list[str]:
        index = self._store.fetch([WEIGHTS_INDEX]) / WEIGHTS_INDEX
        if not index.exists():
            raise CheckpointError(
                f"{self.name} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; only safetensors are supported"
            )
        shards = sorted(set(checked(read_json(index), _Index, index).weight_map.values()))
        self._store.fetch(shards)
        return shards


def _context_tokens(usual: int, trained: int, options: Options) -> int:
    if (options.max_seq_len or 0) > trained and options.rope_scale == options.rope_alpha == 1:
        raise OptionError(
            f"`max_seq_len` ({options.max_seq_len}) is above the model's context of {trained} tokens, "
            "which needs `rope_scale` or `rope_alpha`"
        )
    return options.max_seq_len or int(usual * options.rope_scale)
