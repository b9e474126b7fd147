"""OpenVINO GenAI's continuous batching. It runs in the peers' environment.

Settings: `properties` of the CPU device, `scheduler` fields, and `lookup` fields of the generation
config, which turn prompt lookup on.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from benchmarks.runners import Loaded, serve
from benchmarks.trial import Setup, Workload

BLOCK_TOKENS = 32


def _properties(setup: Setup) -> dict[str, Any]:
    return {"INFERENCE_NUM_THREADS": setup.threads, **setup.settings["properties"]}


@contextmanager
def load(setup: Setup, workload: Workload) -> Iterator[Loaded]:
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = workload.cache_tokens(BLOCK_TOKENS) // BLOCK_TOKENS + 1
    for name, value in setup.settings["scheduler"].items():
        setattr(scheduler, name, value)
    lookup = setup.settings.get("lookup", {})
    properties = _properties(setup) | ({"prompt_lookup": True} if lookup else {})
    pipeline = genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", properties)

    def generate(work: Workload) -> list[int]:
        config = genai.GenerationConfig(max_new_tokens=work.new_tokens, ignore_eos=not work.natural, **lookup)
        waiting = deque(work.prompts)
        handles, running = [], []
        # Jobs are admitted here because chunked prefill does not keep to `max_num_seqs`.
        while waiting or running:
            while waiting and len(running) < work.at_once:
                prompt = ov.Tensor(np.array([waiting.popleft()], dtype=np.int64))
                handles.append(pipeline.add_request(len(handles), prompt, config))
                running.append(handles[-1])
            pipeline.step()
            running = [job for job in running if job.get_status() == genai.GenerationStatus.RUNNING]
        return [len(handle.read_all()[0].generated_ids) for handle in handles]

    yield Loaded(generate, os.getpid())


def score(setup: Setup, token_ids: list[int], output: Path) -> None:
    """The pipeline gives no logits, so this runs the exported model itself with the same properties."""
    model = ov.Core().compile_model(Path(setup.model) / "openvino_model.xml", "CPU", _properties(setup))
    tokens = np.array([token_ids], dtype=np.int64)
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(tokens.size)[None],
        "beam_idx": np.zeros(1, dtype=np.int32),
    }
    model(inputs)["logits"].astype(np.float32).tofile(output)


if __name__ == "__main__":
    serve(load, score)
