"""Runs a Program on one or more GPUs. Only each row's best logits come back for the sampler."""

import weakref
from collections.abc import Callable
from time import monotonic

import torch

from treadle import _cpu
from treadle.backends import host
from treadle.backends.batch import Floats, Span
from treadle.backends.cuda.adapters import BoundAdapter
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.cuda.holdings import Holdings
from treadle.backends.cuda.matrices import Shape, stacks_of
from treadle.backends.cuda.pipeline import Pipeline
from treadle.backends.cuda.placement import place, step_rows
from treadle.backends.cuda.warm_up import compare_with_reference
from treadle.backends.program import Program
from treadle.backends.reference import saved
from treadle.backends.weight_cache import WeightCache
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.errors import OptionError
from treadle.events import Gpu, Loading, OnLoading
from treadle.options import Options

READING_INTERVAL_S = 0.5


def _give_back(attributes: dict[str, object]) -> None:
    """PyTorch would keep a closed engine's memory from other programs."""
    attributes.clear()
    torch.cuda.empty_cache()


class CudaBackend:
    name = "cuda"

    def __init__(
        self,
        program: Program,
        tensors: Tensors,
        options: Options,
        *,
        pages: int,
        threads: int,
        on_loading: OnLoading,
        warm_up: bool = True,
    ):
        weakref.finalize(self, _give_back, vars(self)).atexit = False
        self._program, self._tensors = program, tensors
        shapes, processor = (
            Shape.of_each(program, tensors, options.weights),
            _cpu.Processor(host.instruction_set(), threads),
        )
        rounded = {op for op, shape in shapes.items() if shape.bits < 16 and not shape.carried}
        balancing = Balancing(program, tensors, rounded)
        total = sum(shape.nbytes for shape in shapes.values())
        cache = WeightCache(tensors, options.weights, host.instruction_set(), total)
        placed = place(program, tensors, options, pages)
        self._parts = [
            (Holdings(card, tensors, shapes, processor, balancing, cache), ops) for card, ops in placed
        ]
        self.instruction_set = "+".join(dict.fromkeys(card.instruction_set for card, _ in placed))
        try:
            self._load_matrices(total, on_loading)
            if warm_up:
                compare_with_reference(
                    program, tensors, options, self._parts[0][0], self._parts[-1][0], threads=threads
                )
            self.pipeline = Pipeline(program, self._parts, options, pages=pages, rows=step_rows(options))
        except torch.OutOfMemoryError:
            raise OptionError(
                "the GPU's memory ran out while the model was loading; if another program is taking it, "
                "leave it room with --gpu-split or --cache-tokens"
            ) from None
        self._gpus: tuple[Gpu, ...] = ()
        self._read_at, self._busy = monotonic(), [0.0] * len(placed)

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        return _cpu.sample_candidates(*self.pipeline.run(spans), spans, self.pipeline.whole_rows)

    def logits(self, spans: list[Span]) -> Floats:
        tokens, _, _ = self.pipeline.run(spans)
        return self.pipeline.whole_rows(slice(len(tokens)))

    def copy_page(self, source: int, target: int) -> None:
        for cache in self.pipeline.caches:
            cache[target] = cache[source]

    def save_page(self, page: int) -> Callable[[], None]:
        return saved([cache[page] for cache in self.pipeline.caches])

    def bind(self, adapter: Adapter) -> BoundAdapter:
        bound = BoundAdapter(adapter, self._program, self._tensors, self._parts)
        self.pipeline.allow(bound.ops)
        return bound

    def gpus(self) -> tuple[Gpu, ...]:
        """The load is the share of the time since the last reading that this model's steps took."""
        elapsed = monotonic() - self._read_at
        if elapsed >= READING_INTERVAL_S or not self._gpus:
            gpus = []
            for index, stage in enumerate(self.pipeline.stages):
                (free, total), busy = stage.card.memory(), stage.runner.busy_seconds
                load = min(max(busy - self._busy[index], 0) / elapsed, 1)
                gpus.append(Gpu(stage.card.name, total - free, total, load))
                self._busy[index] = busy
            self._gpus, self._read_at = tuple(gpus), self._read_at + elapsed
        return self._gpus

    def _load_matrices(self, total: int, on_loading: OnLoading) -> None:
        done = 0
        for holdings, ops in self._parts:
            for op in self._program.ops[ops.start : ops.stop]:
                for stack in stacks_of(op):
                    done += holdings.matrices(stack).nbytes
                    on_loading(Loading("load", done, total))
