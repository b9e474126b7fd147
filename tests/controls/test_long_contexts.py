"""Truncation, endless generation and stretched RoPE."""

import pytest
from msgspec.structs import replace

import oracle
from stepping import run
from tiny_models import edit_json
from treadle import Engine, OptionError, Request, Sampling

GREEDY = Sampling(temperature=0)
IDS = list(range(1000, 1300))


@pytest.fixture(scope="module")
def short(tiny_model):
    return Engine(tiny_model, max_seq_len=100, threads=1)


def test_a_prompt_is_cut_only_when_asked(short):
    request = Request(token_ids=IDS, max_new_tokens=30, ignore_eos=True)
    changes = [{}, {"truncate_prompt_tokens": 20}, {"truncate_prompt_tokens": -1, "keep": 5}]
    refused, counted, fitted = run(short, [replace(request, **each) for each in changes])
    assert "300 tokens" in refused.error and counted.prompt_token_ids == IDS[-20:]
    assert (fitted.prompt_token_ids, fitted.new_tokens) == (IDS[:5] + IDS[-65:], 30)
    assert run(short, [Request.from_fields(fitted.request)])[0].token_ids == fitted.token_ids


def test_a_negative_prompt_is_cut_like_the_prompt(short):
    chat = [{"role": role, "content": "word " * 90} for role in ("user", "assistant", "user")]
    request = Request(messages=chat, negative_prompt="x", truncate_prompt_tokens=40, max_new_tokens=5)
    assert run(short, [request])[0].finish_reason == "length"


@pytest.mark.parametrize("fields", [{"negative_prompt": "word " * 900}, {"num_beams": 3}])
def test_as_many_as_fit_leaves_pages_for_every_sequence(tiny_model, fields):
    request = Request(prompt="word " * 900, raw=True, truncate_prompt_tokens=-1, max_new_tokens=9, **fields)
    with Engine(tiny_model, threads=1, cache_tokens=512) as engine:
        [result] = run(engine, [replace(request, min_new_tokens=9)])
    assert result.new_tokens == 9 and result.prompt_tokens > 200


def test_a_huge_prompt_keeps_its_bos_and_its_end(short):
    text = "".join(f"word {number} " for number in range(9000))
    [result] = run(short, [Request(prompt=text, raw=True, add_bos=True, truncate_prompt_tokens=-1)])
    assert result.prompt_token_ids == [1, *short.encode(text)[-49:]]


@pytest.mark.parametrize(
    "fields", [{}, {"keep": 70, "discard": 7}, {"context_window": 40, "discard": 1, "keep": 0}]
)
def test_endless_generation_is_what_recomputing_each_window_gives(short, eager_drafts, fields):
    request = Request(
        token_ids=IDS[:30], endless=True, max_new_tokens=200, ignore_eos=True, sampling=GREEDY, **fields
    )
    [result] = run(short, [request])
    window, keep, discard = (result.request[name] for name in ("context_window", "keep", "discard"))
    assert fields or (window, keep, discard) == (100, 1, 49)
    context = IDS[:30]
    for token in result.token_ids:
        assert token == short.logits(context)[-1].argmax()
        context.append(token)
        if len(context) == window:
            del context[keep : keep + discard]
    assert result.new_tokens == 200


@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ({"rope_scale": 2}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}),
        (
            {"rope_alpha": 3, "max_seq_len": 256},
            {"rope_type": "default", "rope_theta": 10000 * 3 ** (16 / 14)},
        ),
    ],
)
def test_stretched_rope_matches_transformers(model_copy, options, rope):
    edit_json(model_copy / "config.json", max_position_embeddings=128)
    engine = Engine(model_copy, **options)
    edit_json(model_copy / "config.json", max_position_embeddings=256, rope_parameters=rope)
    assert engine.ready.context_tokens == 256
    assert oracle.divergence(oracle.logits(model_copy, IDS[:256]), engine.logits(IDS[:256])).max() < 1e-4


def test_a_longer_context_needs_a_stretch(tiny_model):
    with pytest.raises(OptionError, match="rope_scale"):
        Engine(tiny_model, max_seq_len=4096)
