"""A branch: the same request, with its answer's first tokens given."""

import pytest
from msgspec.structs import replace

from stepping import run
from treadle import Request

REQUEST = Request(token_ids=list(range(300, 360)), max_new_tokens=90, seed=3, logprobs=True, top_logprobs=2)


@pytest.mark.parametrize("others", [{}, {"prompt_logprobs": True}, {"guidance_scale": 2.0}])
def test_forcing_a_jobs_own_tokens_gives_the_same_result(tiny, others):
    request = replace(REQUEST, **others)
    [whole] = run(tiny, [request])
    for result in run(
        tiny, [replace(request, forced_tokens=whole.token_ids[:count]) for count in (1, 70, 90)]
    ):
        for name in ("token_ids", "text", "logprobs", "top_logprobs", "prompt_logprobs", "finish_reason"):
            assert getattr(result, name) == getattr(whole, name)


def test_a_branch_shares_the_pages_of_its_trunk(tiny):
    request = replace(REQUEST, logprobs=False, top_logprobs=0)
    [whole] = run(tiny, [request])
    trunk = tiny.submit(replace(request, forced_tokens=whole.token_ids[:80]))
    branch = tiny.submit(replace(request, forced_tokens=[*whole.token_ids[:79], 777]))
    tiny.step()
    pages = tiny.cache_map().pages
    assert pages[trunk][:2] == pages[branch][:2] and pages[trunk][2] != pages[branch][2]
    tiny.cancel(trunk)
    tiny.cancel(branch)
    tiny.step()


def test_forced_tokens_pass_through_every_rule(tiny):
    request = Request(prompt="Hi", forced_tokens=tiny.encode("yes sir"), max_new_tokens=9)
    changes = [
        {"stop": " sir"},
        {"regex": "yes sir[0-9]"},
        {"regex": "no"},
        {"banned_strings": "s s"},
        {"max_new_tokens": 1},
    ]
    stopped, bound, unbound, banned, long = run(tiny, [replace(request, **each) for each in changes])
    assert (stopped.text, stopped.finish_reason) == ("yes", "stop_string") and len(bound.text) == 8
    assert "constraint" in unbound.error and "banned" in banned.error and "`forced_tokens`" in long.error
