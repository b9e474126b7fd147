"""Chooses and sizes the executor that the options ask for."""

import math
from collections.abc import Sequence

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Backend
from treadle.backends.cpu import CpuBackend, cache_shape
from treadle.backends.cuda import detection
from treadle.backends.program import Embed, Program
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Tensors
from treadle.errors import OptionError
from treadle.events import OnLoading
from treadle.options import Options

DEFAULT_TOKENS_PER_JOB = 1024
DEFAULT_SHARE_OF_MEMORY = 0.3
DEFAULT_SHARE_OF_WHAT_IS_LEFT = 0.75


def check_options(options: Options) -> None:
    if options.backend == "reference" and (options.weights, options.cache_format) != ("stored", "f16"):
        raise OptionError(
            "the reference backend computes in float32, so it takes no `weights` or `kv` format"
        )
    for flag in _gpu_flags(options):
        if options.device == "cpu" or options.backend == "reference":
            raise OptionError(f"{flag} is for the native backend on a GPU")
    uses_gpu(options)  # refuses before anything is downloaded


def uses_gpu(options: Options) -> bool:
    demands = ["--device cuda"] if options.device == "cuda" else _gpu_flags(options)
    if not demands:
        return options.device == "auto" and options.backend == "native" and not detection.obstacle()
    if obstacle := detection.obstacle():
        raise OptionError(f"{demands[0]} needs a GPU, but {obstacle}")
    return True


def count_pages(models: Sequence[tuple[Program, Tensors]], options: Options) -> int:
    """The first is the model itself. A draft model may follow, whose cache has the same page numbers.

    Refuses models that do not fit, before anything is loaded.
    """
    tokens = options.cache_tokens or models[0][0].context_tokens + options.max_batch * DEFAULT_TOKENS_PER_JOB
    pages = -(-tokens // PAGE_TOKENS)
    memory = host.usable_memory()
    if uses_gpu(options):
        from treadle.backends.cuda import card, placement  # torch takes seconds to import

        if options.backend == "native":
            return placement.count_pages(models, options, pages)
        memory = card.Card(0).room(math.inf)
    weights = sum(weight_bytes(*model, options) for model in models)
    page_bytes = sum(cache_shape(each.attention, options.cache_format).page_bytes for each, _ in models)
    if options.backend == "reference":
        page_bytes *= 2
    if options.cache_tokens is None:
        room = min(memory * DEFAULT_SHARE_OF_MEMORY, (memory - weights) * DEFAULT_SHARE_OF_WHAT_IS_LEFT)
        pages = max(1, min(pages, int(room) // page_bytes))
    host.require_memory(weights=weights, cache=pages * page_bytes, memory=memory)
    return pages


def load_backend(
    program: Program, tensors: Tensors, options: Options, *, pages: int, threads: int, on_loading: OnLoading
) -> Backend:
    if options.backend == "reference":
        from treadle.backends.reference import ReferenceBackend

        device = "cuda:0" if uses_gpu(options) else "cpu"
        return ReferenceBackend(
            program, tensors, pages=pages, threads=threads, on_loading=on_loading, device=device
        )
    if uses_gpu(options):
        from treadle.backends.cuda.backend import CudaBackend

        return CudaBackend(program, tensors, options, pages=pages, threads=threads, on_loading=on_loading)
    return CpuBackend(
        program,
        tensors,
        pages=pages,
        threads=threads,
        on_loading=on_loading,
        weights=options.weights,
        kv=options.cache_format,
        instruction_set=host.instruction_set(),
    )


def _gpu_flags(options: Options) -> list[str]:
    given = {"--prefill fast": options.prefill == "fast", "--gpu-split": bool(options.gpu_split)}
    return [flag for flag in given if given[flag]]


def weight_bytes(program: Program, tensors: Tensors, options: Options) -> int:
    if options.backend == "reference":
        return 4 * sum(map(math.prod, tensors.shapes.values()))
    packed = PackedWeights(program, tensors, options.weights)
    tables = (op.table for op in program.ops if isinstance(op, Embed) and op not in packed.tables)
    return packed.nbytes + sum(map(tensors.nbytes_when_read, tables))
