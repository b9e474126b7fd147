"""Which layers go on which GPU, and how large the cache can be. Nothing is loaded here."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from treadle import _cuda
from treadle.backends.batch import PAGE_TOKENS
from treadle.backends.cuda import card, detection
from treadle.backends.cuda.card import Card
from treadle.backends.cuda.dataflow import layer_ranges
from treadle.backends.cuda.experts import count_slots, slot_bytes
from treadle.backends.cuda.holdings import cache_shape, table_bytes
from treadle.backends.cuda.matrices import Shape
from treadle.backends.cuda.stage import RECORDS
from treadle.backends.packing import round_up
from treadle.backends.program import LOGITS, Embed, Program, linears_of
from treadle.checkpoint import Tensors
from treadle.errors import CheckpointError, OptionError
from treadle.options import Options, WeightFormat

LEAST_ROWS = 32  # warm-up takes more than the smallest `step_tokens`
# The cache is sized to a little less than the room, which may shrink before the model is placed.
SIZING_SHARE = 0.99


def step_rows(options: Options) -> int:
    return max(options.step_tokens, LEAST_ROWS)


class Sizes:
    """The bytes that a model takes."""

    def __init__(self, program: Program, tensors: Tensors, options: Options, weights: WeightFormat):
        attention, rows = program.attention, step_rows(options)
        if attention.head_width > _cuda.MAX_HEAD_WIDTH:
            raise CheckpointError(f"heads of width {attention.head_width} exceed {_cuda.MAX_HEAD_WIDTH}")
        shapes, cache = Shape.of_each(program, tensors, weights), cache_shape(attention, options.cache_format)
        by_op = [
            table_bytes(op.table, tensors)
            if isinstance(op, Embed)
            else sum(shapes[each].nbytes + len(shapes[each].order) for each in linears_of(op))
            for op in program.ops
        ]
        self.layers = layer_ranges(program)
        self.weights = [sum(by_op[index] for index in layer) for layer in self.layers]
        self.layer_page = cache.layer_bytes
        widths = {name: round_up(width, _cuda.CHUNK) for name, width in program.buffers.items()}
        self.logits = 4 * rows * widths.pop(LOGITS)
        # At most two copies of a buffer, each with four bytes of value, two of operand and some of squares.
        self.buffers = rows * (13 * sum(widths.values()) + 2 * attention.heads * cache.padded_width)
        self.buffers += 4 * RECORDS * attention.heads * (cache.record_floats + 1)
        slots = (count_slots(op, rows) * slot_bytes(op, shapes) for op in program.mixtures)
        self.buffers += max(slots, default=0)
        self.buffers += 2 * rows * sum({each.arranged_width for each in shapes.values() if each.order})
        if options.prefill == "fast":
            largest = max(
                (each for op, each in shapes.items() if op.target != LOGITS), key=lambda each: each.nbytes
            )
            self.buffers += 2 * largest.outputs * (largest.inputs + rows)
            self.buffers += 4 * program.context_tokens * attention.kv_heads * cache.padded_width

    def place(self, room: list[int], pages: int) -> list[range] | None:
        """Fills the GPUs in turn, takes from `room` what is used, and gives each one's layers."""
        needs = [weights + pages * self.layer_page for weights in self.weights]
        needs[-1] += self.logits
        placed, end = [], 0
        for index in range(len(room)):
            first, left = end, room[index] - self.buffers
            while end < len(needs) and needs[end] <= left:
                left, end = left - needs[end], end + 1
            placed.append(range(first, end))
            if end > first:
                room[index] = left
        return placed if end == len(needs) else None


def count_pages(models: Sequence[tuple[Program, Tensors]], options: Options, wanted: int) -> int:
    """As many as fit on the fewest GPUs that hold `wanted`, since a further GPU adds memory but no speed."""
    formats: list[WeightFormat] = [options.weights, "stored"]  # a draft model is no larger than that
    sizes = [Sizes(*model, options, weights) for model, weights in zip(models, formats, strict=False)]
    rooms = _rooms(options)
    room = [int(each * SIZING_SHARE) for each in rooms.values()]

    def fits(pages: int, cards: int = len(room)) -> bool:
        left = room[:cards]
        return all(model.place(left, pages) for model in sizes)

    least = wanted if options.cache_tokens else 1
    if not fits(least):
        raise _refusal(sizes, least, rooms)
    if options.cache_tokens:
        return wanted
    cards = next((count for count in range(1, len(room)) if fits(wanted, count)), len(room))
    useful = max(wanted, options.max_batch * -(-models[0][0].context_tokens // PAGE_TOKENS))
    return bisect_left(range(1, useful + 1), True, key=lambda pages: not fits(pages, cards))


def place(program: Program, tensors: Tensors, options: Options, pages: int) -> list[tuple[Card, range]]:
    """The GPUs to use, each with its ops."""
    sizes, rooms = Sizes(program, tensors, options, options.weights), _rooms(options)
    placed = sizes.place(list(rooms.values()), pages)
    if placed is None:
        raise _refusal([sizes], pages, rooms)
    return [
        (each, range(sizes.layers[layers[0]].start, sizes.layers[layers[-1]].stop))
        for each, layers in zip(rooms, placed, strict=True)
        if layers
    ]


def _rooms(options: Options) -> dict[Card, int]:
    """In the order of `gpu_split`, or else the emptiest first."""
    cards = card.cards()
    limits = options.gpu_split or [math.inf] * len(cards)
    if len(limits) > len(cards):
        raise OptionError(f"--gpu-split names {len(limits)} GPUs, but this computer has {len(cards)}")
    rooms = [
        (each, each.room(limit * 1e9))
        for each, limit in zip(cards, limits, strict=False)
        if limit and detection.runs_kernels(each.index)
    ]
    if not rooms:
        raise OptionError("--gpu-split gives no memory to a GPU that runs the kernels")
    return dict(rooms if options.gpu_split else sorted(rooms, key=lambda pair: -pair[1]))


def _refusal(sizes: list[Sizes], pages: int, rooms: dict[Card, int]) -> OptionError:
    weights = sum(sum(model.weights) for model in sizes)
    cache = sum(pages * model.layer_page * len(model.layers) for model in sizes)
    buffers = sum(model.buffers + model.logits for model in sizes)
    offered = " and ".join(f"{room / 1e9:.2f} GB on GPU {each.index}" for each, room in rooms.items())
    return OptionError(
        f"the weights ({weights / 1e9:.2f} GB), a cache of {pages * PAGE_TOKENS:,} tokens "
        f"({cache / 1e9:.2f} GB) and the step's buffers ({buffers / 1e9:.2f} GB a GPU) do not fit in "
        f"{offered}; try narrower --weights, fewer --cache-tokens or --step-tokens, a larger --gpu-split, "
        "or --device cpu"
    )
