"""Loads a model, and any draft model, and puts together what runs them."""

from importlib.metadata import version

from msgspec import Struct
from msgspec.structs import replace

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS
from treadle.backends.loading import count_pages, load_backend, uses_gpu
from treadle.backends.program import Program
from treadle.checkpoint import Checkpoint, Tensors
from treadle.clock import Clock
from treadle.decoding.adapters import Adapters
from treadle.decoding.beams import LookAheadSearch, WholeSequenceSearch
from treadle.decoding.drafting.costs import StepCost
from treadle.decoding.drafting.drafter import Drafter
from treadle.decoding.drafting.model import DraftModel
from treadle.decoding.generator import Generator
from treadle.decoding.job import Job
from treadle.decoding.samplers import Samplers
from treadle.errors import CheckpointError, RequestError
from treadle.events import Loading, OnLoading, Provenance, Ready
from treadle.models import build_program, check_supported
from treadle.options import Options
from treadle.preparation import Preparer
from treadle.request import Request
from treadle.scheduling.pages import PagePool

# Enough rows for the arithmetic to run at full rate, and few enough that a long prompt freezes no other job.
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 2048


class Assembly(Struct, frozen=True):
    checkpoint: Checkpoint
    generator: Generator
    preparer: Preparer
    samplers: Samplers
    adapters: Adapters
    options: Options
    ready: Ready

    def make_job(self, number: int, request: Request, released: float, trace: int = 0) -> Job:
        prepared = self.preparer.prepare(request)
        request, step_tokens = prepared.request, self.options.step_tokens
        if request.width > step_tokens:
            raise RequestError(
                f"the job has {request.width} sequences, but `step_tokens` is only {step_tokens}"
            )
        kind = WholeSequenceSearch if request.num_beams > 1 else LookAheadSearch if request.beams > 1 else Job
        return kind(
            number,
            prepared,
            released=released,
            vocabulary=self.preparer.vocabulary,
            samplers=self.samplers,
            trace=trace,
            adapter=None if request.lora is None else self.adapters.load(request.lora, request.lora_scale),
        )


def resolved(options: Options) -> Options:
    default = GPU_STEP_TOKENS if uses_gpu(options) else CPU_STEP_TOKENS
    return replace(options, step_tokens=options.step_tokens or default)


def assemble(checkpoint: Checkpoint, options: Options, on_loading: OnLoading, clock: Clock) -> Assembly:
    check_supported(checkpoint)
    checkpoints = [checkpoint, *_draft_checkpoint(checkpoint, options, on_loading)]
    models = [_model(each) for each in checkpoints]
    program, tensors = models[0]
    on_loading(Loading("load", 0, sum(map(tensors.nbytes, tensors.shapes.keys() - tensors.views.keys()))))
    pages, threads = count_pages(models, options), options.threads or host.usable_threads()
    backend = load_backend(program, tensors, options, pages=pages, threads=threads, on_loading=on_loading)
    samplers, draft_model = Samplers(checkpoint), None
    cost = StepCost.warm_up(backend, program, samplers.vocabulary)
    for model in models[1:]:
        # Its guesses change no token, so it may as well be quick.
        quick = (
            replace(options, weights="q8", kv=options.cache_format)
            if options.backend == "native"
            else options
        )
        draft_model = DraftModel(
            load_backend(*model, quick, pages=pages, threads=threads, on_loading=on_loading),
            model[0],
            samplers,
            step_tokens=options.step_tokens,
        )
    template = checkpoint.tokenizer.template
    provenance = Provenance(
        model=checkpoint.name,
        checkpoint=tensors.content_hash,
        weights=options.weights,
        kv=options.cache_format,
        backend=backend.name,
        instruction_set=backend.instruction_set,
        version=version("treadle"),
        replayable=options.backend == "native" and options.prefill == "exact",
        rope_scale=options.rope_scale,
        rope_alpha=options.rope_alpha,
        chat_template=template.content_hash if template and options.chat_template else None,
        long_rope=checkpoint.long_rope,
        experts_per_token=options.experts_per_token,
    )
    drafter = Drafter(cost, draft_model)
    drafter.enabled = options.draft != "off"
    return Assembly(
        checkpoint,
        Generator(backend, drafter, provenance, PagePool(pages, PAGE_TOKENS), options, clock),
        Preparer(checkpoint, seed=options.seed, cache_tokens=options.cache_tokens or pages * PAGE_TOKENS),
        samplers,
        Adapters(backend, tensors),
        options,
        Ready(
            provenance,
            threads,
            program.context_tokens,
            PAGE_TOKENS,
            pages,
            options.max_batch,
            clock.now(),
            has_template=template is not None,
        ),
    )


def _model(checkpoint: Checkpoint) -> tuple[Program, Tensors]:
    tensors = checkpoint.tensors()
    return build_program(checkpoint, tensors), tensors


def _draft_checkpoint(checkpoint: Checkpoint, options: Options, on_loading: OnLoading) -> list[Checkpoint]:
    if options.draft_model is None:
        return []
    draft = Checkpoint.open(options.draft_model, on_loading)
    check_supported(draft)
    # Models of one family pad their vocabularies differently, so only real tokens are compared.
    if not draft.tokenizer.has_tokens_of(checkpoint.tokenizer) or draft.real_tokens < checkpoint.real_tokens:
        raise CheckpointError(f"{draft.name} cannot draft for {checkpoint.name}: it has another tokenizer")
    return [draft]
