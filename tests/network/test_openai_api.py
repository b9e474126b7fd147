"""The API as the `openai` package and load tools see it. The Python API gives the expected values."""

import json

import jsonschema
import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from network.serving import strict_json, wait_until
from treadle import Request, Sampling
from treadle.events import Finished

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package's word on /v1/completions

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
TEXT = "Once upon a time, 🦜 said"


def test_a_chat_gives_the_engines_answer_streamed_or_not(served, engine):
    (local,) = engine.generate([Request(messages=CHAT, seed=3, max_new_tokens=12)])
    call = {"model": "gpt-4o", "messages": CHAT, "seed": 3, "max_completion_tokens": 12}
    whole = served.client.chat.completions.create(**call)
    assert (whole.object, whole.model) == ("chat.completion", "tiny")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (local.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (local.prompt_tokens, 12)

    *chunks, last = served.client.chat.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == local.text
    assert all(chunk.choices[0].delta.content for chunk in chunks), "a load tool would time an empty chunk"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], local.prompt_tokens + 12)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_the_stream_is_framed_as_load_tools_split_it(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": TEXT, "max_tokens": 5, "stream": True, "stream_options": options, "ignore_eos": True}
    status, text = served.call("/v1/completions", body | {"stop": None, "logprobs": None, "unheard_of": 1})
    *events, done, nothing = text.split("\n\n")
    assert (status, done, nothing) == (200, "data: [DONE]", "") and "\r" not in text
    chunks = [strict_json(event.removeprefix("data: ")) for event in events]
    assert {chunk["object"] for chunk in chunks} == {"text_completion"}
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 5


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_samples_keep_their_order(served, engine, stream):
    prompts = [engine.encode(TEXT), engine.encode("Two")]
    local = engine.generate([Request(token_ids=each, n=3, seed=1, max_new_tokens=6) for each in prompts])
    reply = served.client.completions.create(
        model="", prompt=prompts, n=3, seed=1, max_tokens=6, stream=stream
    )
    texts = [""] * 6
    for part in reply if stream else [reply]:
        for choice in part.choices:
            texts[choice.index] += choice.text
    assert texts == [result.text for result in local]
    if not stream:
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 36)


def test_equal_calls_without_a_seed_differ(served):
    call = {"model": "", "prompt": [TEXT, TEXT], "max_tokens": 8, "extra_body": {"id": "same"}}
    texts = [choice.text for _ in range(2) for choice in served.client.completions.create(**call).choices]
    assert len(set(texts)) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_position_as_the_logits_do(served, engine, stream):
    reply = served.client.completions.create(
        model="", prompt=TEXT, echo=True, logprobs=2, max_tokens=1, temperature=0, stream=stream
    )
    (choice,) = (next(iter(reply)) if stream else reply).choices
    tokens, scores = engine.encode(TEXT), choice.logprobs
    logits = engine.logits(tokens).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    chosen = [*tokens[1:], expected[-1].argmax()]
    assert choice.text == TEXT + scores.tokens[-1]
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(tokens)), chosen], abs=1e-4)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.max(1), abs=1e-4)
    assert scores.text_offset[-1] == len(TEXT)


def test_a_prompt_can_be_scored_alone(served, engine):
    reply = served.client.completions.create(model="", prompt=TEXT, echo=True, logprobs=0, max_tokens=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (TEXT, 0)
    assert len(reply.choices[0].logprobs.tokens) == len(engine.encode(TEXT))


def test_streamed_logprobs_are_those_of_the_whole_reply(served, engine):
    extra = {"regex": "🦜鬱 and [a-z]{9}"}
    call = {
        "model": "",
        "messages": CHAT,
        "seed": 0,
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": extra,
    }
    (whole,) = served.client.chat.completions.create(**call).choices
    chunks = served.client.chat.completions.create(**call, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == whole.logprobs.content
    assert b"".join(bytes(each.bytes) for each in whole.logprobs.content).decode() == whole.message.content
    (local,) = engine.generate([Request(messages=CHAT, seed=0, logprobs=True, **extra)])
    assert [each.logprob for each in whole.logprobs.content] == local.logprobs
    assert {len(each.top_logprobs) for each in whole.logprobs.content} == {3}


@pytest.mark.parametrize(
    "controls", [{"regex": "[a-c]{5,20}"}, {"num_beams": 3}, {"beams": 2}, {"banned_strings": ["e", "an"]}]
)
def test_controls_with_samples_and_logprobs_stream_as_they_come_whole(served, controls):
    call = {"model": "tiny", "prompt": "One two", "n": 2, "logprobs": 2, "max_tokens": 12, "seed": 1}
    whole = served.client.completions.create(**call, extra_body=controls).choices
    chunks = list(served.client.completions.create(**call, extra_body=controls, stream=True))
    assert len(whole) == 2
    for choice in whole:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert ("".join(each.text for each in own), own[-1].finish_reason) == (
            choice.text,
            choice.finish_reason,
        )
        assert [top for each in own for top in each.logprobs.top_logprobs] == choice.logprobs.top_logprobs


def test_response_format_is_enforced(served):
    schema = {
        "type": "object",
        "properties": {"salty": {"type": "boolean"}, "sea": {"enum": ["Red", "Dead"]}},
        "required": ["salty", "sea"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "sea", "schema": schema}}
    create = served.client.chat.completions.create
    (choice,) = create(model="", messages=CHAT, response_format=response_format).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"
    reply = create(model="", messages=CHAT, response_format={"type": "json_object"}, max_tokens=3)
    assert reply.choices[0].message.content.startswith("{")


def test_treadles_fields_and_other_servers_names_reach_the_engine(served, engine):
    sampling = Sampling(top_k=0, min_p=0.2, repetition_penalty=1.3, logit_bias={500: 2.0})
    request = Request(
        prompt=TEXT, raw=True, seed=5, max_new_tokens=9, banned_strings=["e"], sampling=sampling
    )
    (local,) = engine.generate([request])
    extra = {"top_k": -1, "min_p": 0.2, "repeat_penalty": 1.3, "banned_strings": ["e"], "return_result": True}
    (choice,) = served.client.completions.create(
        model="", prompt=TEXT, seed=5, max_tokens=9, logit_bias={"500": 2}, extra_body=extra
    ).choices
    assert (choice.text, choice.result["token_ids"]) == (local.text, local.token_ids)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b"[" * 5000, "nested"),
        ({}, "`prompt` is missing"),
        ({"prompt": []}, "empty"),
        ({"prompt": 5}, "`prompt`"),
        ({"prompt": [10**6]}, "out of range"),
        ({"prompt": "a", "temperature": -1}, "`temperature`"),
        ({"prompt": "a", "stream": "yes"}, "`stream`"),
        ({"prompt": "a", "suffix": "b"}, "`suffix`"),
        ({"prompt": "a", "regex": "(", "stream": True}, "does not compile"),
        ({"prompt": "a b " * 3000}, "no room"),
        ({"prompt": "a", "n": 129}, "at most 128"),
        ({"prompt": "a", "logprobs": 21}, "at most 20"),
        ({"prompt": "a", "stop": list("ab" * 40)}, "at most 64"),
        ({"prompt": "a", "regex": "a" * 70_000}, "65,536 bytes"),
        ({"prompt": "a", "endless": True, "max_tokens": 10**6}, "at most 65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_gets_a_400_that_names_the_cause_and_a_row(served, body, words):
    status, reply = served.call("/v1/completions", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply["error"]["message"]
    assert words in wait_until(lambda: served.seen(Finished))[0].result.error


def test_other_errors_have_the_same_shape(served):
    with pytest.raises(openai.NotFoundError, match="no such model"):
        served.client.models.retrieve("other")
    for path, status in (("/v2/nothing", 404), ("/v1/completions", 405)):
        found, reply = served.call(path)
        assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})


def test_models_health_and_the_tokenizer(served, engine):
    (card,) = served.client.models.list()
    assert (card.id, card.root, card.max_model_len) == ("tiny", "tiny", 2048)
    assert served.call("/health")[0] == 200
    tokens = served.call("/tokenize", {"prompt": TEXT})[1]["tokens"]
    assert tokens == engine.encode(TEXT)
    assert served.call("/detokenize", {"tokens": tokens}) == (200, {"prompt": TEXT})
    assert served.call("/detokenize", {"tokens": [10**6]})[0] == 400
    (local,) = engine.generate([Request(messages=CHAT, max_new_tokens=1)])
    assert served.call("/tokenize", {"messages": CHAT})[1]["tokens"] == local.prompt_token_ids
    assert served.call("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"


def test_metrics_count_what_the_replies_say(served):
    def read():
        totals = {}
        for family in text_string_to_metric_families(served.call("/metrics")[1]):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    before = read()
    body = {"prompt": "Say it.", "choices": ["The quick brown fox jumps over the lazy dog, twice."]}
    _, reply = served.call("/v1/completions", body)
    after = read()
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    drafts = reply["metrics"]["speculative_decoding"]
    assert gained["generation_tokens_total"] == reply["usage"]["completion_tokens"]
    assert gained["prompt_tokens_total"] == reply["usage"]["prompt_tokens"]
    assert gained["request_success_total"] == gained["time_to_first_token_seconds_count"] == 1
    assert gained["spec_decode_num_drafts_total"] == drafts["num_spec_steps"]
    assert gained["spec_decode_num_draft_tokens_total"] == drafts["num_draft_tokens"]
    assert gained["spec_decode_num_accepted_tokens_per_pos_total"] == drafts["num_accepted_draft_tokens"]
    assert after["num_requests_running"] == after["num_requests_waiting"] == 0
