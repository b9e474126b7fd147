"""Chooses and sizes the executor that the options ask for."""

from collections.abc import Sequence

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Backend
from treadle.backends.cpu import CpuBackend, cache_shape
from treadle.backends.program import Program
from treadle.checkpoint import Tensors
from treadle.errors import OptionError
from treadle.events import OnLoading
from treadle.options import Options

DEFAULT_TOKENS_PER_JOB = 1024
DEFAULT_SHARE_OF_MEMORY = 0.3


def check_options(options: Options) -> None:
    if options.backend == "reference" and (options.weights, options.cache_format) != ("stored", "f16"):
        raise OptionError(
            "the reference backend computes in float32, so it takes no `weights` or `kv` format"
        )


def count_pages(models: Sequence[tuple[Program, Tensors]], options: Options) -> int:
    """The first is the model itself. A draft model may follow, whose cache has the same page numbers."""
    if options.cache_tokens is not None:
        return -(-options.cache_tokens // PAGE_TOKENS)
    page_bytes = sum(cache_shape(each.attention, options.cache_format).page_bytes for each, _ in models)
    if options.backend == "reference":
        page_bytes *= 2
    wanted = models[0][0].context_tokens + options.max_batch * DEFAULT_TOKENS_PER_JOB
    affordable = int(host.usable_memory() * DEFAULT_SHARE_OF_MEMORY) // page_bytes
    return max(1, min(-(-wanted // PAGE_TOKENS), affordable))


def load_backend(
    program: Program, tensors: Tensors, options: Options, *, pages: int, threads: int, on_loading: OnLoading
) -> Backend:
    if options.backend == "reference":
        from treadle.backends.reference import ReferenceBackend  # torch takes seconds to import

        return ReferenceBackend(program, tensors, pages=pages, threads=threads, on_loading=on_loading)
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
