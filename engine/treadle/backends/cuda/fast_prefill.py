"""A step with long chunks, whose arithmetic goes to cuBLAS and flash attention.

They choose their order of summation by the batch's shape, so a job no longer replays exactly.
"""

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from treadle.backends.batch import Span
from treadle.backends.cuda.stage import Attended, Product, Stage

# With fewer rows than this, launching op by op costs more than the libraries save.
LONG_ROWS = 128


def rows_of(span: Span) -> int:
    return span.stop - span.start + len(span.draft)


class _Chunk:
    """A long span: its place among the spans and the rows, and how many queries and keys it has."""

    def __init__(self, stage: Stage, index: int, span: Span, first_row: int):
        self.index = index
        self.rows = slice(first_row, first_row + rows_of(span))
        self.lengths = rows_of(span), span.start + rows_of(span)
        self.bounds = stage.card.upload(torch.tensor([[0, each] for each in self.lengths], dtype=torch.int32))


def run(stage: Stage, spans: list[Span], *, flash: bool) -> None:
    """Short spans keep to Treadle's own attention, and the kept rows to its products."""
    chunks, rows = [], 0
    for index, span in enumerate(spans):
        if flash and rows_of(span) >= LONG_ROWS:
            chunks.append(_Chunk(stage, index, span, rows))
        rows += rows_of(span)
    for index, launch in enumerate(stage.launches):
        if isinstance(launch, Product):
            _multiply(stage, index, launch, rows)
            continue
        stage.runner.launch(index)
        if isinstance(launch, Attended):
            for chunk in chunks:
                _attend(stage, index, launch, chunk)


def _multiply(stage: Stage, index: int, product: Product, rows: int) -> None:
    shape = stage.holdings.shapes[product.op]
    if shape.bits < 16:
        weights = stage.card.empty((shape.outputs, shape.inputs), torch.bfloat16)
        stage.runner.unpack(index, weights)
    else:
        weights = stage.holdings.matrices((product.op,))[0].view(torch.bfloat16)
    stage.runner.finish(index, functional.linear(product.operand[:rows], weights))


def _attend(stage: Stage, index: int, launch: Attended, chunk: _Chunk) -> None:
    queries, attention = stage.queries[chunk.rows], stage.attention
    shape = 2, chunk.lengths[1], attention.kv_heads, queries.shape[-1]
    keys, values = stage.card.empty(shape, torch.bfloat16)
    stage.runner.read_cache(index, chunk.index, keys, values)
    attended = _flash(queries, keys, values, chunk, launch.scale)[..., : attention.head_width]
    for target in (launch.output.values, launch.output.operand):
        if target is not None:
            heads = target[chunk.rows, : attention.heads * attention.head_width]
            heads.view(attended.shape).copy_(attended)


def _flash(queries: Tensor, keys: Tensor, values: Tensor, chunk: _Chunk, scale: float) -> Tensor:
    """All are [token, head, width]. The last query sees the last key."""
    if varlen := _flash_attn():
        result: Tensor = varlen(
            queries, keys, values, *chunk.bounds, *chunk.lengths, softmax_scale=scale, causal=True
        )
        return result
    queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    mask = causal_lower_right(*chunk.lengths)
    # Left to choose, PyTorch may take cuDNN, which builds a plan for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
    return attended[0].transpose(0, 1)


@cache
def _flash_attn() -> Any:
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, AttributeError):  # flash-attn-4 has the name, but not the function
        return None
