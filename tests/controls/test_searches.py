"""Beams, guidance, samples and logprobs against transformers."""

import pytest
import torch
from msgspec.structs import replace

import oracle
from stepping import drain, run
from tiny_models import edit_json, make_tiny_llama
from treadle import Engine, Request, Sampling
from treadle.events import Generated, Stepped

PROMPT = list(range(100, 230))
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """With few tokens, and five of them EOS, beams end at many lengths. Near ties abound, hence float32."""
    folder = make_tiny_llama(tmp_path_factory.mktemp("small"), vocab_size=256, dtype="float32")
    edit_json(folder / "generation_config.json", eos_token_id=[2, 40, 41, 42, 43])
    return Engine(folder, threads=1, backend="reference"), oracle.load(folder)


def generated(model, prompt, **settings):
    ids = torch.tensor([prompt])
    rows = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=2, **settings
    )
    ends = model.generation_config.eos_token_id
    answers = [[*row, 2] for row in rows[:, len(prompt) :].tolist()]
    return [row[: next(place for place, token in enumerate(row) if token in ends)] for row in answers]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"num_beams": 4, "length_penalty": 0.0},
        {"num_beams": 4, "length_penalty": 0.9, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 0.7, "min_new_tokens": 12, "repetition_penalty": 1.3},
    ],
)
def test_whole_sequence_beams_match_transformers(small, settings):
    engine, model = small
    prompts, fields = [PROMPT[start:] for start in range(0, 120, 15)], settings | {"max_new_tokens": 30}
    results = run(engine, [Request.from_fields(fields | {"token_ids": ids, "n": 2}) for ids in prompts])
    expected = [row for ids in prompts for row in generated(model, ids, num_return_sequences=2, **fields)]
    assert [result.token_ids for result in results] == expected
    assert "stop_token" in {result.finish_reason for result in results}


@pytest.mark.slow
def test_native_beams_and_guidance_match_transformers_on_a_real_model(smol):
    engine, model = Engine(smol), oracle.load(smol)
    model.generation_config.eos_token_id = [2]
    ids = engine.generate([Request(prompt="Why is the sky blue?", max_new_tokens=1)])[0].prompt_token_ids
    for fields in ({"num_beams": 4, "max_new_tokens": 30}, {"guidance_scale": 1.5, "max_new_tokens": 30}):
        [result] = engine.generate([Request(token_ids=ids, sampling=GREEDY, **fields)])
        assert [result.token_ids] == generated(model, ids, **fields)


def test_beams_share_the_prompts_pages(small):
    engine, _ = small
    engine.submit(Request(token_ids=PROMPT * 5, num_beams=8, max_new_tokens=20, ignore_eos=True))
    steps = [event for event in drain(engine) if isinstance(event, Stepped)]
    assert max(step.decode_rows for step in steps) == 8 and max(step.held_pages for step in steps) <= 10 + 8


def look_ahead(engine, prompt, beams, length, count):
    live = [(0.0, [])]
    for depth in range(1, count + 1):
        offers = []
        for score, tokens in live:
            best = torch.from_numpy(engine.logits(prompt + tokens)[-1]).log_softmax(0).topk(beams)
            offers += [(score + p, [*tokens, t]) for p, t in zip(*(x.tolist() for x in best), strict=True)]
        live = sorted(offers, reverse=True)[:beams]
        settled = max(depth - length + 1, 0)
        live = [beam for beam in live if beam[1][:settled] == live[0][1][:settled]]
    return live[0][1]


@pytest.mark.parametrize(("beams", "length"), [(2, 1), (3, 3), (4, 6)])
def test_look_ahead_beams_follow_their_definition_and_stream(small, beams, length):
    engine, _ = small
    request = Request(
        token_ids=PROMPT[:60],
        beams=beams,
        beam_length=length,
        max_new_tokens=16,
        ignore_eos=True,
        sampling=GREEDY,
    )
    [result] = run(engine, [request])
    assert result.token_ids == look_ahead(engine, PROMPT[:60], beams, length, 16)
    engine.submit(request)
    assert sum(bool(event.text) for event in drain(engine) if isinstance(event, Generated)) > 3


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"beams": 3, "sampling": GREEDY}])
def test_beams_obey_stops_bans_and_grammars(real, search):
    request = Request(prompt="one, two, three,", raw=True, max_new_tokens=12, **search)
    stopped, banned, bound = run(
        real,
        [
            replace(request, stop=["five", "six"]),
            replace(request, banned_strings=["four, f"]),
            replace(request, regex=r" [0-9], [0-9]"),
        ],
    )
    assert (stopped.text, stopped.finish_reason) == (" four, ", "stop_string")
    assert "four, f" not in banned.text and banned.new_tokens == 12
    assert (len(bound.text), bound.finish_reason) == (5, "grammar")


@pytest.mark.parametrize(("scale", "negative"), [(1.5, "0123"), (3.0, "9+9=" * 30), (0.5, None)])
def test_guidance_matches_transformers(small, scale, negative):
    engine, model = small
    request = Request(
        token_ids=PROMPT,
        guidance_scale=scale,
        negative_prompt=negative,
        max_new_tokens=20,
        min_new_tokens=20,
        sampling=GREEDY,
    )
    guided, plain = run(engine, [request, replace(request, guidance_scale=None, negative_prompt=None)])
    negative_ids = negative and torch.tensor([engine.encode(negative)])
    lengths = {"max_new_tokens": 20, "min_new_tokens": 20}
    assert [guided.token_ids] == generated(
        model, PROMPT, guidance_scale=scale, negative_prompt_ids=negative_ids, **lengths
    )
    assert guided.token_ids != plain.token_ids


def test_a_negative_prompt_is_wrapped_like_the_prompt(tiny):
    request = Request(prompt="Hi", system="Be brief.", max_new_tokens=10, sampling=GREEDY)
    plain, same, opposite = run(
        tiny,
        [
            request,
            replace(request, negative_prompt="Hi", guidance_scale=9),
            replace(request, prompt="No", negative_prompt="Hi", guidance_scale=0),
        ],
    )
    assert plain.token_ids == same.token_ids == opposite.token_ids


def test_samples_differ_share_the_prompt_and_replay_singly(tiny):
    tiny.clear_cache()
    results = tiny.generate([Request(id="a", token_ids=PROMPT, n=4, max_new_tokens=8)])
    assert [(result.id, result.occurrence, result.choice) for result in results] == [
        ("a", 0, i) for i in range(4)
    ]
    assert len({tuple(result.token_ids) for result in results}) == 4
    assert [result.cached_tokens for result in results] == [0, 129, 129, 129]
    [again] = tiny.generate([Request.from_fields(results[2].request)])
    assert again.token_ids == results[2].token_ids


@pytest.mark.parametrize("others", [{}, {"num_beams": 2}, {"guidance_scale": 2.0}])
def test_logprobs_of_the_prompt_and_of_the_likeliest_tokens(small, others):
    engine, model = small
    request = Request(token_ids=PROMPT * 3, max_new_tokens=4, ignore_eos=True, seed=1, **others)
    [plain] = run(engine, [request])
    [result] = run(engine, [replace(request, prompt_logprobs=True, top_logprobs=3)])
    ids = result.prompt_token_ids + result.token_ids
    truth = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
    assert result.token_ids == plain.token_ids and result.prompt_logprobs[0] is None
    assert result.prompt_logprobs[1:] == pytest.approx(truth[range(389), ids[1:390]].tolist(), abs=5e-3)
    best = truth[389:-1].topk(3)
    assert [[token for token, _ in top] for top in result.top_logprobs] == best.indices.tolist()
    assert [p for top in result.top_logprobs for _, p in top] == pytest.approx(
        best.values.flatten().tolist(), abs=5e-3
    )
