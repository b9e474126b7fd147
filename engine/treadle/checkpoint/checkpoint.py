"""A model's files, opened."""

import re
from pathlib import Path
from typing import Protocol, Self

from treadle.checkpoint.config import Config, contexts_of, eos_ids_of, sampling_of
from treadle.checkpoint.formats.folder import CONFIG, Folder
from treadle.checkpoint.store import Store, all_parts, fetch_parts, locate
from treadle.checkpoint.template import named_template
from treadle.checkpoint.tensors import Tensors
from treadle.checkpoint.tokenizer import VOCABULARY_FILES, Tokenizer
from treadle.errors import CheckpointError, OptionError
from treadle.events import OnLoading
from treadle.options import Options


class _Files(Protocol):
    config: Config
    config_path: Path
    generation: Config
    generation_path: Path
    tokenizer: Tokenizer

    def tensors(self) -> Tensors: ...


class Checkpoint:
    def __init__(self, name: str, store: Store, options: Options):
        template = options.chat_template and named_template(options.chat_template)
        files = self._files = _open_files(name, store)
        self.name = name
        self.config: Config = files.config
        self.rope_scale, self.rope_alpha = options.rope_scale, options.rope_alpha
        self.experts_per_token = options.experts_per_token
        usual, trained = contexts_of(self.config, f"{name}: RoPE in {CONFIG}")
        self.context_tokens = _context_tokens(usual, trained, options)
        self.long_rope = usual < trained and self.context_tokens > usual * options.rope_scale
        self.tokenizer = files.tokenizer
        # Either may be padded: the output layer with rows, or the tokenizer with tokens.
        self.real_tokens: int = min(self.tokenizer.size, self.config["vocab_size"])
        if template:
            self.tokenizer.use_template(template)
        self.sampling = sampling_of(files.generation, files.generation_path)
        eos_ids = [
            self.tokenizer.eos_id,
            self.tokenizer.turn_end_id() if template else None,
            *eos_ids_of(self.config, files.config_path),
            *eos_ids_of(files.generation, files.generation_path),
        ]
        self.eos_ids = frozenset(
            token for token in eos_ids if token is not None and 0 <= token < self.config["vocab_size"]
        )

    @classmethod
    def open(cls, model: str, on_loading: OnLoading | None = None, options: Options | None = None) -> Self:
        """Opens a folder, a GGUF file or a hub name. The weights are left for `tensors`."""
        return cls(model, locate(model, on_loading or (lambda _: None)), options or Options())

    def tensors(self) -> Tensors:
        """Downloads the weights if need be, reporting to the `on_loading` that `open` was given."""
        return self._files.tensors()


def _open_files(name: str, store: Store) -> _Files:
    # Repositories of GGUF files often have a config.json that names only the family.
    if (
        not store.gguf
        and store.first([CONFIG])
        and (store.first(list(VOCABULARY_FILES)) or not store.find(_is_gguf))
    ):
        return Folder(name, store)
    from treadle.checkpoint.formats.gguf import Gguf  # its package is slow to import

    return Gguf(fetch_parts(store, [_gguf_name(name, store)]))


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and "mmproj" not in name  # which is an image encoder


def _gguf_name(model: str, store: Store) -> str:
    wanted = store.gguf
    if wanted and wanted.lower().endswith(".gguf"):
        return wanted
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted or '')}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)

    found = {
        all_parts(name)[0]
        for name in store.find(lambda name: _is_gguf(name) and (not wanted or ending.search(name)))
    }
    if len(found) == 1:
        return found.pop()
    if not (choices := sorted(found or store.find(_is_gguf))):
        lacking = "no .gguf file" if wanted else f"neither {CONFIG} nor a .gguf file"
        raise CheckpointError(f"{model} has {lacking}")
    example = f"{model.removesuffix(f':{wanted}').rstrip('/')}/{choices[0]}"
    raise CheckpointError(f"name one of the GGUF files of {model}, as in {example}: {', '.join(choices)}")


def _context_tokens(usual: int, trained: int, options: Options) -> int:
    if (options.max_seq_len or 0) > trained and options.rope_scale == options.rope_alpha == 1:
        raise OptionError(
            f"`max_seq_len` ({options.max_seq_len}) is above the model's context of {trained} tokens, "
            "which needs `rope_scale` or `rope_alpha`"
        )
    return options.max_seq_len or int(usual * options.rope_scale)
