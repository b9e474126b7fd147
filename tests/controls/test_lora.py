"""Adapters as jobs use them. tests/test_adapters.py holds their arithmetic to peft."""

import pytest
from msgspec.structs import replace

from stepping import run
from tiny_adapters import make_adapter
from treadle import Engine, Request, Sampling

REQUEST = Request(
    token_ids=list(range(300, 500)), max_new_tokens=8, logprobs=True, sampling=Sampling(temperature=0)
)


@pytest.mark.parametrize("weights", ["stored", "q4"])
def test_pages_are_shared_only_under_one_adapter_and_scale(tiny_model, tmp_path, weights):
    first, second = (str(make_adapter(tmp_path / str(seed), tiny_model, seed=seed)) for seed in (0, 1))
    changes = [{"lora": first}, {"lora": second}, {"lora": first, "lora_scale": 0.5}, {}]
    requests = [replace(REQUEST, **each) for each in changes]
    engine = Engine(tiny_model, weights=weights, threads=1)
    cold, warm = run(engine, requests), run(engine, requests)
    assert [result.cached_tokens for result in cold + warm] == [0] * 4 + [199] * 4
    assert [result.logprobs for result in cold] == [result.logprobs for result in warm]
    assert len({result.logprobs[0] for result in cold}) == len({result.adapter for result in cold}) == 4


def test_an_adapter_that_is_overwritten_is_read_again(tiny, tiny_model, tmp_path):
    results = []
    for seed in (0, 1):
        results += run(tiny, [replace(REQUEST, lora=str(make_adapter(tmp_path, tiny_model, seed=seed)))])
    assert results[0].logprobs != results[1].logprobs and results[1].cached_tokens == 0
