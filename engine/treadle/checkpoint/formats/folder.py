"""A checkpoint as transformers saves it: a config, a tokenizer and weights, each in files of its own."""

import re
from pathlib import Path

from msgspec import Struct

from treadle.checkpoint.config import read_config
from treadle.checkpoint.files import checked, read_json
from treadle.checkpoint.formats.experts import unstack_experts
from treadle.checkpoint.formats.quantisation import QUANTISATION_FILES, Quantisation
from treadle.checkpoint.formats.shards import open_shards
from treadle.checkpoint.store import Store, fetch_parts
from treadle.checkpoint.tensors import Tensors
from treadle.checkpoint.tokenizer import VOCABULARY_FILES, Tokenizer
from treadle.checkpoint.tokenizer_config import TOKENIZER_CONFIG_FILES
from treadle.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
OPTIONAL_FILES = (GENERATION_CONFIG, *TOKENIZER_CONFIG_FILES, *QUANTISATION_FILES)
# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ANY_SAFETENSORS = re.compile(r"[^/]+\.safetensors")
EXL2_FILES = re.compile(r"output[-\w]*\.safetensors")


class _Index(Struct):
    weight_map: dict[str, str]


class Folder:
    def __init__(self, name: str, store: Store):
        self._name, self._store = name, store
        self._path = store.fetch([CONFIG], OPTIONAL_FILES)
        self.config_path, self.generation_path = self._path / CONFIG, self._path / GENERATION_CONFIG
        self.config = read_config(self.config_path)
        self.generation = read_json(self.generation_path, optional=True)
        self._quantisation = Quantisation(name, self.config, self._path)
        vocabulary = store.first(list(VOCABULARY_FILES))
        if vocabulary is None:
            raise CheckpointError(f"{name} has no tokenizer: none of {', '.join(VOCABULARY_FILES)} is there")
        store.fetch(VOCABULARY_FILES[vocabulary])
        self._small_files = (CONFIG, *VOCABULARY_FILES[vocabulary], *OPTIONAL_FILES)
        self.tokenizer = Tokenizer.read(self._path / vocabulary, self.config["model_type"])

    def tensors(self) -> Tensors:
        shards = self._fetch_weights()
        stored = self._quantisation.weights(unstack_experts(self._name, open_shards(shards)))
        return Tensors([*(self._path / name for name in self._small_files), *shards], stored)

    def _fetch_weights(self) -> list[Path]:
        found = self._store.first(WEIGHT_FILES)
        if found is None:  # quantisers name their files freely
            if not (names := self._store.find(ANY_SAFETENSORS.fullmatch)):
                raise CheckpointError(
                    f"{self._name} has no weights: none of {', '.join(WEIGHT_FILES)} is there, "
                    "nor any other .safetensors file"
                )
            return fetch_parts(self._store, names)
        names = self._listed(self._path / found) if found.endswith(".json") else [found]
        self._store.fetch(names)
        # EXL2's converter copies the index of the model that it started from.
        if not (self._path / names[0]).exists() and (outputs := self._store.find(EXL2_FILES.fullmatch)):
            return fetch_parts(self._store, outputs)
        return [self._path / name for name in names]

    def _listed(self, index: Path) -> list[str]:
        names = sorted(set(checked(read_json(index), _Index, index).weight_map.values()))
        if not names:
            raise CheckpointError(f"{index} lists no shards")
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(f"{index} names a shard outside its folder: {name}")
        return names
