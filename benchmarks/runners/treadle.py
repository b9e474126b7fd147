"""Treadle through its public API. The settings are `Engine`'s keyword arguments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.runners import Loaded, serve
from benchmarks.trial import Setup, Workload
from treadle import Engine, Request, Sampling


@contextmanager
def load(setup: Setup, workload: Workload) -> Iterator[Loaded]:
    with Engine(setup.model, threads=setup.threads, max_batch=workload.at_once, **setup.settings) as engine:

        def generate(work: Workload) -> list[int]:
            requests = [
                Request(
                    token_ids=prompt,
                    max_new_tokens=work.new_tokens,
                    ignore_eos=not work.natural,
                    sampling=Sampling(temperature=0, repetition_penalty=1),
                )
                for prompt in work.prompts
            ]
            results = engine.generate(requests)
            if errors := [result.error for result in results if result.error]:
                raise RuntimeError(errors[0])
            return [len(result.token_ids) + (result.finish_reason == "stop_token") for result in results]

        yield Loaded(generate, os.getpid())


def score(setup: Setup, token_ids: list[int], output: Path) -> None:
    with Engine(setup.model, threads=setup.threads, **setup.settings) as engine:
        engine.logits(token_ids).tofile(output)


if __name__ == "__main__":
    serve(load, score)
