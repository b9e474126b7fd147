"""The Program in plain float32 PyTorch: what each op means, and the check on the native kernels."""

from collections.abc import Callable
from typing import assert_never, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from treadle import _cpu
from treadle.backends.batch import PAGE_TOKENS, Floats, Span
from treadle.backends.program import (
    LOGITS,
    Attend,
    Embed,
    KeepOutputs,
    Linear,
    Program,
    RotateAndStore,
)
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.events import Loading, OnLoading

Updates = dict[str, tuple[Tensor, Tensor]]


class _Rows:
    """Where one span's rows are in the batch and in the cache."""

    def __init__(self, span: Span, first_row: int):
        self.tokens = [*span.tokens[span.start : span.stop], *span.draft]
        self.updates = cast(Updates, span.adapter or {})
        self.in_batch = slice(first_row, first_row + len(self.tokens))
        self.outputs = range(self.in_batch.stop - span.outputs, self.in_batch.stop)
        history = torch.arange(span.start + len(self.tokens))
        self.positions = history[span.start :]
        # One slot for each position so far. No other slot is ever read.
        self.slots = torch.tensor(span.pages)[history // PAGE_TOKENS] * PAGE_TOKENS + history % PAGE_TOKENS
        self.visible = history <= self.positions[:, None]


class ReferenceBackend:
    name = "reference"
    instruction_set = "torch"

    def __init__(
        self,
        program: Program,
        tensors: Tensors,
        *,
        pages: int,
        threads: int,
        on_loading: OnLoading,
        device: str = "cpu",
    ):
        torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._ops = program.ops
        attention = self._attention = program.attention
        self._frequencies = torch.tensor(attention.frequencies, dtype=torch.float32, device=device)
        shape = pages * PAGE_TOKENS, attention.kv_heads, attention.head_width
        self._weights = _load(_tensor_names(program), tensors, on_loading, self._device)
        # Left unwritten, so that the system supplies memory only as pages come into use.
        self._keys = [torch.empty(shape, dtype=torch.float32, device=device) for _ in range(attention.layers)]
        self._values = [torch.empty_like(keys) for keys in self._keys]

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        return _cpu.sample(self.logits(spans), spans)

    def logits(self, spans: list[Span]) -> Floats:
        with self._device:
            return self._run(spans).contiguous().cpu().numpy()

    def _run(self, spans: list[Span]) -> Tensor:
        batch: list[_Rows] = []
        for span in spans:
            batch.append(_Rows(span, batch[-1].in_batch.stop if batch else 0))
        buffers: dict[str, Tensor] = {}
        for op in self._ops:
            match op:
                case Embed():
                    tokens = [token for rows in batch for token in rows.tokens]
                    buffers[op.target] = self._weights[op.table][torch.tensor(tokens)]
                case Linear():
                    result = self._linear(op, buffers[op.source], batch)
                    buffers[op.target] = buffers[op.target] + result if op.accumulate else result
                case RotateAndStore():
                    self._rotate_and_store(op.layer, buffers[op.source], batch)
                case Attend():
                    attended = [self._attend(op.layer, buffers[op.source], rows) for rows in batch]
                    buffers[op.target] = torch.cat(attended)
                case KeepOutputs():
                    kept = torch.tensor([row for rows in batch for row in rows.outputs], dtype=torch.int64)
                    buffers = {name: buffers[name][kept] for name in op.buffers}
                    first = 0
                    for rows in batch:
                        rows.in_batch = slice(first, first := first + len(rows.outputs))
                case _:
                    assert_never(op)
        return buffers[LOGITS]

    def copy_page(self, source: int, target: int) -> None:
        for cache in (*self._keys, *self._values):
            pages = cache.view(-1, PAGE_TOKENS, *cache.shape[1:])
            pages[target] = pages[source]

    def save_page(self, page: int) -> Callable[[], None]:
        slots = slice(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
        return saved([cache[slots] for cache in (*self._keys, *self._values)])

    def bind(self, adapter: Adapter) -> Updates:
        with self._device:
            return {
                name: (torch.tensor(each.down), torch.tensor(each.up))
                for name, each in adapter.updates.items()
            }

    def gpus(self) -> tuple[()]:
        return ()

    def _linear(self, op: Linear, source: Tensor, batch: list[_Rows]) -> Tensor:
        if op.norm:
            source = functional.rms_norm(
                source, source.shape[1:], self._weights[op.norm.weight], op.norm.epsilon
            )
        parts = [functional.linear(source, self._weights[name]) for name in op.weights]
        for rows in batch:
            for part, name in zip(parts, op.weights, strict=True):
                if name in rows.updates:
                    down, up = rows.updates[name]
                    part[rows.in_batch] += source[rows.in_batch] @ down.T @ up.T
        if op.biases:
            parts = [part + self._weights[name] for part, name in zip(parts, op.biases, strict=True)]
        return functional.silu(parts[0]) * parts[1] if op.gated else torch.cat(parts, dim=1)

    def _rotate_and_store(self, layer: int, source: Tensor, batch: list[_Rows]) -> None:
        queries, keys, values = self._heads(source)
        angles = torch.cat([rows.positions for rows in batch])[:, None, None] * self._frequencies
        slots = torch.cat([rows.slots[rows.positions] for rows in batch])
        queries.copy_(_rotated(queries, angles))
        self._keys[layer][slots] = _rotated(keys, angles)
        self._values[layer][slots] = values

    def _attend(self, layer: int, source: Tensor, rows: _Rows) -> Tensor:
        queries, _, _ = self._heads(source[rows.in_batch])
        keys, values = self._keys[layer][rows.slots], self._values[layer][rows.slots]
        queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, rows.visible, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _heads(self, source: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, keys and values, each [rows, heads, head_width]."""
        attention = self._attention
        heads = source.view(len(source), -1, attention.head_width)
        return heads.tensor_split([attention.heads, attention.heads + attention.kv_heads], dim=1)


def saved(views: list[Tensor]) -> Callable[[], None]:
    """Copies the views to the host, and returns the function that puts their content back."""
    copies = [view.to("cpu", copy=True) for view in views]

    def restore() -> None:
        for view, copy in zip(views, copies, strict=True):
            view.copy_(copy)

    return restore


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _tensor_names(program: Program) -> list[str]:
    names: list[str] = []
    for op in program.ops:
        if isinstance(op, Embed):
            names.append(op.table)
        elif isinstance(op, Linear):
            names += [*op.weights, *op.biases, *([op.norm.weight] if op.norm else [])]
    return list(dict.fromkeys(names))


def _load(
    names: list[str], tensors: Tensors, on_loading: OnLoading, device: torch.device
) -> dict[str, Tensor]:
    weights = {}
    done, total = 0, sum(map(tensors.nbytes, names))
    for name in names:
        weights[name] = torch.from_numpy(tensors.read(name).astype(np.float32, copy=False)).to(device)
        done += tensors.nbytes(name)
        on_loading(Loading("load", done, total))
    return weights
