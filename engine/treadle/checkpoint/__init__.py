"""A model's files, read as config, tokenizer and tensors. Neither torch nor transformers is imported."""

from treadle.checkpoint.checkpoint import Checkpoint
from treadle.checkpoint.tensors import Tensors
from treadle.checkpoint.tokenizer import Tokenizer

__all__ = ["Checkpoint", "Tensors", "Tokenizer"]
