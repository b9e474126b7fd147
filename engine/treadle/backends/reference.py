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
    ROUTES,
    Activation,
    Attend,
    Embed,
    Experts,
    KeepOutputs,
    Linear,
    Norm,
    Normalise,
    Program,
    RmsNorm,
    RotateAndStore,
    Rotation,
    bias_of,
)
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.events import Loading, OnLoading

Updates = dict[str, tuple[Tensor, Tensor]]

FUNCTIONS: dict[Activation, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: functional.relu(x),
    "soft_cap": lambda x, limit: limit * torch.tanh(x / limit),
    "clip": lambda x, limit: x.clamp(-limit, limit),
}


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
        self.distances = self.positions[:, None] - history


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

        def write(target: str, result: Tensor, accumulate: bool) -> None:
            buffers[target] = buffers[target] + result if accumulate else result

        for op in self._ops:
            match op:
                case Embed():
                    write(op.target, self._embed(op, batch), op.accumulate)
                case Linear():
                    write(op.target, self._linear(op, buffers[op.source], batch), op.accumulate)
                case Normalise():
                    write(op.target, self._normalised(buffers[op.source], op.norm), op.accumulate)
                case Experts():
                    write(op.target, self._experts(op, buffers[op.source], buffers[ROUTES]), True)
                case RotateAndStore():
                    self._rotate_and_store(op, buffers[op.source], batch)
                case Attend():
                    buffers[op.target] = torch.cat(
                        [self._attend(op, buffers[op.source], rows) for rows in batch]
                    )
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

    def _embed(self, op: Embed, batch: list[_Rows]) -> Tensor:
        table = self._weights[op.table]
        if op.by_position:  # no job passes the table's end, but a step that is only being timed may
            return table[torch.cat([rows.positions for rows in batch]).clamp(max=len(table) - 1)] * op.scale
        return table[torch.tensor([token for rows in batch for token in rows.tokens])] * op.scale

    def _normalised(self, source: Tensor, norm: Norm) -> Tensor:
        weight = self._weights[norm.weight]
        if isinstance(norm, RmsNorm):
            return functional.rms_norm(source, weight.shape, weight, norm.epsilon)
        bias = self._weights[norm.bias] if norm.bias else None
        return functional.layer_norm(source, weight.shape, weight, bias, norm.epsilon)

    def _linear(self, op: Linear, source: Tensor, batch: list[_Rows]) -> Tensor:
        if op.norm:
            source = self._normalised(source, op.norm)
        parts = [functional.linear(source, self._weights[name]) for name in op.weights]
        for rows in batch:
            for part, name in zip(parts, op.weights, strict=True):
                if name in rows.updates:
                    down, up = rows.updates[name]
                    part[rows.in_batch] += source[rows.in_batch] @ down.T @ up.T
        if op.biases:
            parts = [part + self._weights[name] for part, name in zip(parts, op.biases, strict=True)]
        if op.gated:
            return FUNCTIONS[op.activation or "silu"](parts[0], op.limit) * parts[1]
        joined = torch.cat(parts, dim=1)
        return FUNCTIONS[op.activation](joined, op.limit) if op.activation else joined

    def _experts(self, op: Experts, source: Tensor, routes: Tensor) -> Tensor:
        scores = routes[:, : len(op.experts)]
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : op.chosen]
        shares = scores.softmax(dim=1).gather(1, chosen)
        if op.renormalises:
            shares /= shares.sum(dim=1, keepdim=True)
        total = torch.zeros_like(source)
        for number, (up, down) in enumerate(op.experts):
            rows, places = torch.where(chosen == number)
            result = self._linear(down, self._linear(up, source[rows], []), [])
            total[rows] += shares[rows, places, None] * result
        return total

    def _rotate_and_store(self, op: RotateAndStore, source: Tensor, batch: list[_Rows]) -> None:
        queries, keys, values = self._heads(source)
        for head, norm in zip((*queries.unbind(1), *keys.unbind(1)), op.head_norms, strict=False):
            head.copy_(self._normalised(head, norm))
        positions = torch.cat([rows.positions for rows in batch])
        slots = torch.cat([rows.slots[rows.positions] for rows in batch])
        queries.copy_(_rotated(queries, positions, op.rotation))
        self._keys[op.layer][slots] = _rotated(keys, positions, op.rotation)
        self._values[op.layer][slots] = values

    def _attend(self, op: Attend, source: Tensor, rows: _Rows) -> Tensor:
        scoring, attention = op.scoring, self._attention
        queries, _, _ = self._heads(source[rows.in_batch])
        queries = queries.view(len(queries), attention.kv_heads, -1, attention.head_width)
        keys, values = self._keys[op.layer][rows.slots], self._values[op.layer][rows.slots]
        # g is the KV head, and h the query head among those that share it.
        scores = torch.einsum("qghw,kgw->ghqk", queries * scoring.scale, keys)
        if scoring.soft_cap:
            scores = FUNCTIONS["soft_cap"](scores, scoring.soft_cap)
        if scoring.slopes:
            scores -= torch.tensor(scoring.slopes).view(attention.kv_heads, -1, 1, 1) * rows.distances
        hidden = (rows.distances < 0) | (rows.distances >= (scoring.window or len(keys)))
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        return torch.einsum("ghqk,kgw->qghw", weights, values).flatten(1)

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


def _rotated(heads: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    pairs = len(rotation.frequencies)
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
    angles = positions[:, None, None] * torch.tensor(rotation.frequencies, dtype=torch.float32)
    cos, sin = angles.cos() * rotation.magnitude, angles.sin() * rotation.magnitude
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _tensor_names(program: Program) -> list[str]:
    names = [op.table for op in program.ops if isinstance(op, Embed)]
    names += [name for op in program.linears for name in (*op.weights, *op.biases)]
    norms = [op.norm for op in program.ops if isinstance(op, Linear | Normalise) and op.norm]
    norms += [norm for op in program.ops if isinstance(op, RotateAndStore) for norm in op.head_norms]
    names += [name for norm in norms for name in (norm.weight, bias_of(norm)) if name]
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
