"""Undoes what llama.cpp's converter does to a checkpoint's tensors."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from treadle.checkpoint.formats.experts import MOST_EXPERTS
from treadle.checkpoint.formats.gguf import blocks
from treadle.checkpoint.formats.gguf.file import Header
from treadle.checkpoint.formats.gguf.names import FALCON_WITH_TWO_NORMS, NAMES
from treadle.checkpoint.formats.gguf.settings import ROPE_TENSORS, Settings
from treadle.checkpoint.stored import Stored, fuse, selected, transposed
from treadle.errors import CheckpointError

# Experts were once stored apart, and `named_tensors` gives them all that way.
NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)(?:\.(\d{1,6}))?\.(weight|bias)")
QKV = ("attn_q", "attn_k", "attn_v")
INTERLEAVED = {"llama", "mistral", "mixtral", "granite", "granitemoe"}
BY_HEAD = {"gpt_neox", "bloom", "falcon"}  # transformers keeps each key and value beside its queries


def named_tensors(header: Header) -> Iterator[tuple[str, Stored]]:
    for name, place in header.places.items():
        if "_exps." in name and len(place.shape) == 3 and place.shape[0] <= MOST_EXPERTS:
            first = replace(place, shape=place.shape[1:])
            for expert in range(place.shape[0]):
                own = replace(first, start=first.start + expert * first.nbytes)
                yield name.replace("_exps.", f".{expert}."), blocks.stored(name, own)
        else:
            yield name, blocks.stored(name, place)


def as_in_transformers(
    path: Path, family: str, settings: Settings, given: dict[str, Stored]
) -> dict[str, Stored]:
    """A tensor that has no counterpart keeps its name, by which it is then refused."""
    names = FALCON_WITH_TWO_NORMS if "blk.0.attn_norm_2.weight" in given else NAMES[family]
    tensors = {name: tensor for name, tensor in given.items() if name not in ROPE_TENSORS}
    heights = [
        heads * settings.head_width for heads in (settings.attention__head_count, *[settings.kv_heads] * 2)
    ]
    expected = dict(zip(QKV, heights, strict=True)) | {"attn_qkv": sum(heights)}
    for name, tensor in tensors.items():
        if (parts := NAME.fullmatch(name)) and expected.get(parts[2], tensor.shape[0]) != tensor.shape[0]:
            raise CheckpointError(
                f"{path}: tensor {name} has {tensor.shape[0]} rows, "
                f"but its metadata implies {expected[parts[2]]}"
            )
    if "blk.{}.attn_qkv" in names:
        fuse(tensors, "attn_qkv", QKV)
    else:
        _split(tensors, heights)

    renamed = {}
    for name, tensor in tensors.items():
        if parts := NAME.fullmatch(name):
            layer, role, expert, suffix = parts.groups()
            key = ("blk.{}." if layer else "") + role + ("_exps" if expert else "")
            if key in names:
                name = f"{names[key].format(layer).format(expert)}.{suffix}"
                tensor = _restored(family, settings, role, tensor)
        renamed[name] = tensor
    return renamed


def _split(tensors: dict[str, Stored], heights: list[int]) -> None:
    for name in [name for name in tensors if NAME.fullmatch(name) and ".attn_qkv." in name]:
        fused = tensors.pop(name)
        for piece, rows in zip(QKV, np.split(np.arange(sum(heights)), np.cumsum(heights[:2])), strict=True):
            tensors[name.replace("attn_qkv", piece)] = selected(fused, rows)


def _restored(family: str, settings: Settings, role: str, tensor: Stored) -> Stored:
    width, kv_heads = settings.head_width, settings.kv_heads
    if family in INTERLEAVED and role in QKV[:2] and width % 2 == 0:
        # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
        return selected(tensor, np.arange(tensor.shape[0]).reshape(-1, width // 2, 2).swapaxes(1, 2).ravel())
    if family in BY_HEAD and role == "attn_qkv" and settings.attention__head_count % kv_heads == 0:
        parts = np.split(np.arange(tensor.shape[0]), [-2 * kv_heads * width, -kv_heads * width])
        return selected(tensor, np.hstack([part.reshape(kv_heads, -1) for part in parts]).ravel())
    if family.startswith("gemma") and role.endswith("norm"):
        return replace(tensor, read=lambda: tensor.read().astype(np.float32) - 1, coded=None)
    if family == "gpt2" and role.startswith(("attn", "ffn")) and len(tensor.shape) == 2:
        return transposed(tensor)
    return tensor
