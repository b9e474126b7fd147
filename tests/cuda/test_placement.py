"""Choosing the device, sizing the cache, and spreading a model over several GPUs."""

import subprocess
import sys

import numpy as np
import pytest

from treadle import Engine, OptionError, Request
from treadle.backends.loading import count_pages
from treadle.checkpoint import Checkpoint
from treadle.models import build_program
from treadle.options import Options

from .random_models import open_backend, random_tokens, span_of, write_model
from .test_kernels import random_adapter

RESERVED = 600_000_000
MEGABYTE = 10**6
LAYER_PAGE_BYTES = 64 * 64 * 2 * 2


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


def pages_for(*folders, **options):
    checkpoints = [Checkpoint.open(str(folder)) for folder in folders]
    models = [(build_program(each, each.tensors()), each.tensors()) for each in checkpoints]
    return count_pages(models, Options(step_tokens=256, **options))


def layers_on_each(backend):
    caches = zip(backend.pipeline.stages, backend.pipeline.caches, strict=True)
    return {stage.card.index: cache.shape[1] for stage, cache in caches}


@pytest.mark.parametrize("prefill", ["exact", pytest.param("fast", marks=pytest.mark.slow)])
def test_three_gpus_give_the_bits_of_one(deep_model, emulate, prefill):
    emulate(*[8 * 10**9] * 4)
    adapter, tokens, results = random_adapter(deep_model, 4, "_proj"), random_tokens(131), []
    for split, layers in (((0.012, 0, 0.017, 1), {0: 1, 2: 2, 3: 1}), (None, {1: 4})):
        backend = open_backend(deep_model, pages=300, gpu_split=split, prefill=prefill)
        assert layers_on_each(backend) == layers
        bound = backend.bind(adapter)
        backend.logits([span_of(tokens, 0, 130, outputs=0, adapter=bound)])
        for page in range(3):
            backend.copy_page(page, 10 + page)
        results.append(backend.logits([span_of(tokens, 130, first_page=10, adapter=bound)]))
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
def test_a_model_too_large_for_one_gpu_generates_on_two(deep_model, emulate):
    requests, results = [Request(token_ids=random_tokens(20), max_new_tokens=4, logprobs=True)], []
    for spare, count in ((1000, 1), (25, 2)):
        emulate(*[RESERVED + spare * MEGABYTE] * 2)
        with Engine(deep_model, cache_tokens=64 * 500, step_tokens=256) as engine:
            [result] = engine.generate(requests)
            assert len(engine._generator.backend.gpus()) == count
        results.append((result.token_ids, result.logprobs, result.new_tokens))
    assert results[0] == results[1] and result.new_tokens == 4


def test_the_cache_fills_the_emptiest_gpu_and_spreads_only_if_it_must(deep_model, small_model, emulate):
    emulate(RESERVED + 20 * MEGABYTE, RESERVED + 40 * MEGABYTE)
    alone = pages_for(deep_model, max_batch=20)
    assert alone == 20 * 16 + 16  # every job's whole context, and no more than is of use
    assert layers_on_each(open_backend(deep_model, pages=alone)) == {1: 4}

    spread = pages_for(deep_model, max_batch=1000)
    assert 40 * MEGABYTE < spread * 4 * LAYER_PAGE_BYTES < 60 * MEGABYTE
    assert layers_on_each(open_backend(deep_model, pages=spread)) == {1: 3, 0: 1}


def test_a_draft_model_finds_its_room_left(deep_model, small_model, emulate):
    emulate(RESERVED + 30 * MEGABYTE)
    pages = pages_for(deep_model, small_model)
    assert pages < pages_for(deep_model)
    backends = [open_backend(deep_model, pages=pages), open_backend(small_model, pages=pages, weights="q8")]
    assert 25 * MEGABYTE < backends[0].gpus()[0].used_bytes <= 30 * MEGABYTE


@pytest.mark.parametrize(
    ("spare", "options", "message"),
    [
        (1, {}, r"the weights \(0.00 GB\), a cache of 64 tokens .* do not fit in 0.00 GB on GPU 0"),
        (900, {"cache_tokens": 10**6}, r"1,000,000 tokens \(1.02 GB\).* in 0.90 GB on GPU 0.*--cache-tokens"),
        (900, {"gpu_split": (1, 1)}, "--gpu-split names 2 GPUs, but this computer has 1"),
        (900, {"gpu_split": (0,)}, "gives no memory"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_loaded(deep_model, emulate, spare, options, message):
    emulate(RESERVED + spare * MEGABYTE)
    progress = []
    with pytest.raises(OptionError, match=message):
        Engine(deep_model, on_loading=progress.append, **options)
    assert not any(each.done for each in progress)


def test_without_a_usable_gpu_cuda_is_refused_and_auto_takes_the_cpu(small_model, emulate, monkeypatch):
    def assert_unusable(reason):
        for options, flag in (({"device": "cuda"}, "--device cuda"), ({"prefill": "fast"}, "--prefill fast")):
            with pytest.raises(OptionError, match=f"{flag} needs a GPU, but {reason}"):
                Engine(small_model, **options)
        assert Engine(small_model).ready.engine.backend == "cpu"

    from treadle.backends.cuda import detection

    real_torch = detection._torch_obstacle
    emulate()
    assert_unusable("no NVIDIA GPU")
    emulate(8 * 10**9).architecture = 75
    assert_unusable("no GPU here runs the kernels")
    emulate(8 * 10**9)
    monkeypatch.setattr(detection, "_torch_obstacle", real_torch)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert_unusable("PyTorch .* cannot use the GPU")
    monkeypatch.setitem(sys.modules, "treadle._cuda", None)
    assert_unusable("Treadle was installed without its CUDA module")


def test_gpu_options_are_refused_on_the_cpu(small_model):
    with pytest.raises(OptionError, match="--gpu-split is for the native backend on a GPU"):
        Engine(small_model, device="cpu", gpu_split=(1,))


def test_an_older_gpu_runs_without_overlapping_kernels(small_model, emulate):
    emulate(8 * 10**9).architecture = 80
    assert np.isfinite(open_backend(small_model).logits([span_of([5, 6])])).all()


def test_auto_imports_no_torch_where_there_is_no_gpu(small_model):
    script = "import sys, treadle; treadle.Engine(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run(["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", script, small_model], check=True)
