import json
import time
from array import array

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from tiny_models import edit_json, write_sentencepiece_tokenizer
from treadle import Request, RequestError, Sampling
from treadle.checkpoint import Checkpoint
from treadle.preparation import Preparer
from treadle.sampling import DEFAULT_SAMPLING

USER = {"role": "user", "content": "Why is the sky blue?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def checkpoint(tiny_model):
    return Checkpoint.open(tiny_model)


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def prepare(checkpoint):
    return Preparer(checkpoint, seed=0).prepare


def prepare_for(folder):
    return Preparer(Checkpoint.open(str(folder)), seed=0).prepare


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("fields", "conversation"),
    [
        ({"prompt": USER["content"]}, [USER]),
        ({"prompt": USER["content"], "system": SYSTEM["content"]}, [SYSTEM, USER]),
        ({"messages": [USER], "system": SYSTEM["content"]}, [SYSTEM, USER]),
        ({"messages": [SYSTEM | {"role": "developer"}, USER]}, [SYSTEM, USER]),
        ({"messages": [SYSTEM, USER], "system": "Be long."}, [SYSTEM, USER]),
        ({"messages": [{"role": "user", "content": text_parts("Why is the", " sky blue?")}]}, [USER]),
    ],
)
def test_chats_are_rendered_as_transformers_renders_them(prepare, oracle, fields, conversation):
    prepared = prepare(Request(**fields))
    assert prepared.text == oracle.apply_chat_template(
        conversation, add_generation_prompt=True, tokenize=False
    )
    assert (
        prepared.token_ids == oracle.apply_chat_template(conversation, add_generation_prompt=True).input_ids
    )


def test_bos_is_added_once_at_most(model_copy):
    write_sentencepiece_tokenizer(model_copy)
    prepare, oracle = prepare_for(model_copy), AutoTokenizer.from_pretrained(model_copy)
    bos, *words = oracle.encode("the cat")
    assert prepare(Request(prompt="the cat", raw=True)).token_ids == [bos, *words]
    assert prepare(Request(prompt="the cat", raw=True, add_bos=True)).token_ids == [bos, *words]
    assert prepare(Request(prompt="the cat", raw=True, add_bos=False)).token_ids == words
    assert prepare(Request(prompt="<s>the cat", raw=True, add_bos=True)).token_ids.count(bos) == 1
    assert prepare(Request(prompt="the cat")).token_ids.count(bos) == 1


def test_bos_is_added_on_request_where_the_tokenizer_adds_none(prepare, oracle):
    assert prepare(Request(prompt="Once", raw=True)).token_ids == oracle.encode("Once")
    assert prepare(Request(prompt="Once", raw=True, add_bos=True)).token_ids == [1, *oracle.encode("Once")]


def test_a_model_with_no_template_completes_raw_text(model_copy, oracle):
    edit_json(model_copy / "tokenizer_config.json", chat_template=None)
    prepare = prepare_for(model_copy)
    prepared = prepare(Request(prompt="Once"))
    assert (prepared.text, prepared.token_ids, prepared.request.raw) == ("Once", oracle.encode("Once"), True)
    for request in (Request(messages=[USER]), Request(prompt="Once", system="Be brief.")):
        with pytest.raises(RequestError, match="no chat template"):
            prepare(request)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ 1 + messages }}", "chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{# nothing #}", "empty"),
    ],
)
def test_a_failing_template_fails_only_requests_that_need_it(model_copy, template, message):
    write_sentencepiece_tokenizer(model_copy, chat_template=template)
    prepare = prepare_for(model_copy)
    with pytest.raises(RequestError, match=message):
        prepare(Request(prompt="the"))
    assert prepare(Request(prompt="the", raw=True)).text == "the"


def test_a_template_that_writes_the_time_gives_a_recorded_request_the_same_prompt(model_copy):
    write_sentencepiece_tokenizer(model_copy, chat_template="{{ strftime_now('%Y-%m-%dT%X') }}")
    prepare = prepare_for(model_copy)
    today = prepare(Request(prompt="the", chat_template_kwargs={"other": 1}))
    assert today.request.chat_template_kwargs == {"other": 1, "strftime_now": today.text}
    recorded = today.request.to_fields() | {"chat_template_kwargs": {"strftime_now": "2001-02-03T04:05:06"}}
    assert prepare(Request.from_fields(recorded)).text == "2001-02-03T04:05:06"


@pytest.mark.parametrize(
    "ids", [(5, 6), range(5, 7), array("i", [5, 6]), np.array([5, 6]), [np.int32(5), np.int64(6)]]
)
def test_token_ids_of_any_sequence_type_become_plain_ints(prepare, ids):
    prepared = prepare(Request(token_ids=ids))
    assert (
        json.dumps([prepared.token_ids, prepared.request.token_ids, prepared.text])
        == "[[5, 6], [5, 6], null]"
    )


def test_sampling_comes_from_the_request_then_the_checkpoint_then_the_defaults(model_copy):
    edit_json(model_copy / "generation_config.json", temperature=0.6, top_k=20)
    resolved = prepare_for(model_copy)(Request(prompt="Hi", sampling=Sampling(temperature=0))).request
    assert resolved.sampling == replace(DEFAULT_SAMPLING, temperature=0, top_k=20)


def test_id_meta_and_origin_are_kept(prepare):
    meta = {"prompt": "a column", "anything": object()}
    resolved = prepare(Request(id="a", prompt="Hi", stop="end", meta=meta, origin="set.jsonl:3")).request
    assert (resolved.id, resolved.meta, resolved.origin, resolved.stop) == (
        "a",
        meta,
        "set.jsonl:3",
        ("end",),
    )


@pytest.mark.parametrize(
    ("cache_tokens", "capacity", "limit"),
    [(None, 2048, "context"), (4096, 2048, "context"), (128, 128, "cache")],
)
def test_the_output_is_cut_to_fit_and_the_prompt_never_is(checkpoint, cache_tokens, capacity, limit):
    prepare = Preparer(checkpoint, seed=0, cache_tokens=cache_tokens).prepare
    prepared = prepare(Request(token_ids=[5] * (capacity - 1), min_new_tokens=100))
    assert len(prepared.token_ids) == capacity - 1
    assert (prepared.request.max_new_tokens, prepared.request.min_new_tokens) == (1, 1)
    with pytest.raises(RequestError, match=f"has {capacity} tokens.*{limit} of {capacity} tokens"):
        prepare(Request(token_ids=[5] * capacity))


def test_a_huge_prompt_is_refused_before_it_is_tokenised(prepare):
    request = Request(prompt="word " * 20_000_000)
    start = time.process_time()
    with pytest.raises(RequestError, match=r"100,000,\d+ characters.*2048 tokens"):
        prepare(request)
    assert time.process_time() - start < 5  # tokenising it takes over a minute


def test_a_prompt_of_long_tokens_is_not_mistaken_for_a_huge_one(prepare, oracle):
    text = "-" * 30_000
    assert prepare(Request(prompt=text, raw=True)).token_ids == oracle.encode(text)


def test_a_derived_seed_depends_on_engine_seed_id_content_and_occurrence_only(checkpoint):
    def last(*requests, seed=0):
        prepare = Preparer(checkpoint, seed=seed).prepare
        prepared = [prepare(request) for request in requests][-1]
        return prepared.request.seed, prepared.occurrence

    plain, named, other = Request(prompt="hi"), Request(prompt="hi", id="a"), Request(prompt="Ho")
    assert last(plain) == (6989360828090732, 0)  # pinned, as a change would alter everyone's results
    assert last(named, other, plain) == last(plain)
    assert last(Request(prompt="hi", id="", logprobs=True, max_new_tokens=9, origin="a:1")) == last(plain)
    assert last(Request(messages=[dict(reversed(USER.items()))])) == last(Request(messages=[USER]))
    assert last(plain, other, plain)[1] == 1
    variants = [last(plain), last(plain, plain), last(named), last(other), last(plain, seed=-(2**70))]
    assert len({seed for seed, _ in variants}) == len(variants)
    assert all(0 <= seed < 2**53 for seed, _ in variants)


@pytest.mark.parametrize("seed", [0, -1, 2**80])
def test_a_given_seed_is_kept(prepare, seed):
    assert prepare(Request(prompt="Hi", seed=seed)).request.seed == seed


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Hi", "system": "Be brief.", "stop": ["end", 7], "max_new_tokens": 10**6},
        {"prompt": "Hi", "raw": True, "add_bos": True, "sampling": Sampling(top_k=0)},
        {"messages": [{"role": "user", "content": text_parts("a", "b"), "name": None}]},
        {"token_ids": np.arange(5)},
    ],
)
def test_a_recorded_request_prepares_to_the_same_job(checkpoint, prepare, fields):
    first = prepare(Request(**fields))
    record = json.loads(json.dumps(first.request.to_fields()))
    again = Preparer(checkpoint, seed=99).prepare(Request.from_fields(record))
    assert msgspec.json.encode(again) == msgspec.json.encode(first)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one of.*found none"),
        ({"prompt": "Hi", "token_ids": [5]}, "found `prompt` and `token_ids`"),
        ({"prompt": ""}, "`prompt` is empty"),
        ({"messages": []}, "`messages` is empty"),
        ({"token_ids": np.array([], dtype=int)}, "`token_ids` is empty"),
        ({"prompt": b"Hi"}, "prompt"),
        ({"prompt": object()}, "type object"),
        ({"messages": ["Hi"]}, r"messages\[0\]"),
        ({"messages": [USER, {"content": "Hi"}]}, r"messages\[1\]` needs a `role`"),
        ({"messages": [{"role": "user", "content": 5}]}, "needs a `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content part"),
        ({"messages": [{"role": "user", "content": ""}]}, "empty"),
        ({"token_ids": [5, 49152]}, "id 49152 is out of range.*49152 tokens"),
        ({"token_ids": [-1]}, r"token_ids\[0\]"),
        ({"token_ids": [1.5]}, r"token_ids\[0\]"),
        ({"prompt": "Hi", "stop": [50000]}, "`stop` token id 50000"),
        ({"prompt": "Hi", "stop": ""}, "`stop`: the string is empty"),
        ({"prompt": "Hi", "stop": ["end", ""]}, "`stop`: the string is empty"),
        ({"prompt": "Hi \ud800"}, r"surrogate U\+D800"),
        ({"prompt": "Hi", "stop": ["\udfff"]}, r"surrogate U\+DFFF"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"prompt": "Hi", "max_new_tokens": 0}, "max_new_tokens"),
        ({"prompt": "Hi", "min_new_tokens": 9, "max_new_tokens": 8}, r"\(9\) is above.*\(8\)"),
        ({"prompt": "Hi", "sampling": Sampling(temperature=float("nan"))}, "temperature"),
        ({"prompt": "Hi", "sampling": Sampling(top_p=0)}, "top_p"),
        ({"prompt": "Hi", "sampling": {"top_p": 1}}, "must be a Sampling"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(prepare, fields, message):
    with pytest.raises(RequestError, match=message):
        prepare(Request(**fields))
