"""GGUF: one file, or numbered parts of one, with a model's config, tokenizer, template and weights."""

from collections.abc import Sequence
from pathlib import Path

from treadle.checkpoint.config import Config, normalised
from treadle.checkpoint.formats.gguf.file import Header
from treadle.checkpoint.formats.gguf.settings import ROPE_TENSORS, config_of, read_settings
from treadle.checkpoint.formats.gguf.vocabulary import read_tokenizer
from treadle.checkpoint.formats.gguf.weights import as_in_transformers, named_tensors
from treadle.checkpoint.formats.shards import open_shards
from treadle.checkpoint.tensors import Tensors
from treadle.errors import CheckpointError

MOST_ROPE_BYTES = 1 << 14
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class Gguf:
    def __init__(self, paths: Sequence[Path]):
        headers = {path: Header(path) for path in paths}
        self.config_path = self.generation_path = path = paths[0]
        metadata = headers[path].metadata
        family, settings = read_settings(path, metadata)
        stored = open_shards(paths, lambda part: named_tensors(headers[part]))
        if "token_embd.weight" not in stored:
            raise CheckpointError(f"{path}: tensor token_embd.weight is missing")
        for name in filter(stored.__contains__, ROPE_TENSORS):
            if stored[name].dtype != "F32" or stored[name].nbytes > MOST_ROPE_BYTES:
                raise CheckpointError(f"{path}: tensor {name} is no short list of F32")
        self.config: Config = normalised(config_of(family, settings, stored), path)
        self.tokenizer, ends = read_tokenizer(path, metadata)
        self.generation: Config = {"eos_token_id": ends} | {
            ours: round(value, 6) if isinstance(value, float) else value  # they were stored as float32
            for theirs, ours in SAMPLING.items()
            if (value := metadata.get(f"general.sampling.{theirs}")) is not None
        }
        self._paths, self._stored = paths, as_in_transformers(path, family, settings, stored)

    def tensors(self) -> Tensors:
        return Tensors(self._paths, self._stored)
