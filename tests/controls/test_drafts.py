"""Drafts from finished answers and from a draft model."""

import pytest
from msgspec.structs import replace

from stepping import run
from tiny_families import make_family
from tiny_models import make_tiny_llama, write_sentencepiece_tokenizer
from treadle import CheckpointError, Engine, Request, Sampling
from treadle.decoding.drafting import costs, drafter

REQUESTS = [
    Request(
        token_ids=[*range(500, 650), number],
        max_new_tokens=70,
        seed=number,
        logprobs=True,
        sampling=Sampling(temperature=number % 2 * 0.3),
    )
    for number in range(4)
]


def outputs(results):
    return [(result.token_ids, result.logprobs, result.finish_reason) for result in results]


def test_a_row_is_worth_drafting_only_while_memory_bounds_the_step():
    cost = costs.StepCost(one_row_s=4e-3, arithmetic_row_s=3e-4)
    assert costs.Market(cost, decoding=1, rows=1, budget=99).price() < 0.05
    assert costs.Market(cost, decoding=40, rows=40, budget=99).price() > 1


@pytest.mark.parametrize(("family", "prices"), [("mistral", (0.05, 0.1)), ("mixtral", (0.15, 0.25))])
def test_a_mixtures_draft_row_pays_for_the_experts_that_it_brings(tmp_path, family, prices):
    measured = Engine(make_family(tmp_path, family))._generator.drafter._cost
    cost = replace(measured, one_row_s=22e-3, arithmetic_row_s=4e-3)
    assert prices[0] < costs.Market(cost, decoding=1, rows=1, budget=99).price() < prices[1]
    assert costs.Market(cost, decoding=40, rows=40, budget=99).price() > 1


def test_a_finished_answer_is_drafted_for_a_later_job(tiny, eager_drafts):
    request = replace(REQUESTS[0], sampling=Sampling(temperature=1))
    tiny.clear_cache()
    [first], [second] = run(tiny, [request]), run(tiny, [request])
    assert first.accepted_draft_tokens < 10 and second.accepted_draft_tokens > 55
    assert outputs([first]) == outputs([second])


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 320, "step_tokens": 24}])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_model, eager_drafts, monkeypatch, options):
    """In float32 it is, if its cache is sound on pages that were shared, copied and preempted."""
    monkeypatch.setattr(drafter, "BETTER_THAN_A_MODEL", 1)
    results = run(Engine(tiny_model, draft=tiny_model, backend="reference", threads=1, **options), REQUESTS)
    assert all(result.accepted_draft_tokens == result.draft_tokens > 40 for result in results)
    assert any(result.preemptions for result in results) == bool(options)


def test_a_stop_token_inside_a_models_draft_ends_the_job(tiny, tiny_model, eager_drafts):
    [whole] = run(tiny, REQUESTS[:1])
    requests = [replace(REQUESTS[0], stop=[token]) for token in whole.token_ids[:6]]
    engine = Engine(tiny_model, draft=tiny_model, max_batch=1)
    assert outputs(run(engine, requests)) == outputs(run(tiny, requests))


def test_a_poor_model_changes_nothing_and_its_drafts_shorten(tiny, tiny_model, tmp_path, eager_drafts):
    padded = make_tiny_llama(tmp_path, vocab_size=49152 + 128, hidden_size=32, max_position_embeddings=200)
    results = run(Engine(tiny_model, draft=str(padded)), REQUESTS)
    assert outputs(results) == outputs(run(tiny, REQUESTS))
    assert all(0 < result.draft_tokens < 5 * result.draft_steps for result in results)


def test_a_model_with_another_tokenizer_is_refused(tiny_model, model_copy):
    write_sentencepiece_tokenizer(model_copy)
    with pytest.raises(CheckpointError, match="another tokenizer"):
        Engine(tiny_model, draft=str(model_copy))
