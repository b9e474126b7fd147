"""A constrained job ends as what it was asked for, as `length`, or as a named error."""

import json
import re

import jsonschema
import pytest

from stepping import run
from tiny_models import edit_json, write_sentencepiece_tokenizer
from treadle import Engine, Request
from treadle.checkpoint import Checkpoint
from treadle.decoding.grammar import Compiler, Grammar
from treadle.decoding.vocabulary import Vocabulary, allows

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "pilot", None]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{1,4}$"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
TREE = {
    "$defs": {"node": {"anyOf": [{"type": "boolean"}, {"type": "array", "items": {"$ref": "#/$defs/node"}}]}},
    "$ref": "#/$defs/node",
}
SCHEMAS = [
    PERSON,
    TREE,
    {},
    {"type": "number", "exclusiveMinimum": -2.5, "maximum": 7},
    {"const": "naïve 🦜"},
]


def ask(**fields):
    return Request.from_fields({"prompt": "Describe a person.", "max_new_tokens": 80} | fields)


def test_every_schema_bound_job_is_valid_or_too_long(tiny, eager_drafts):
    requests = [ask(json_schema=schema, n=8, temperature=1.5, top_k=0, top_p=1) for schema in SCHEMAS]
    results = run(tiny, requests)
    complete = [result for result in results if result.finish_reason != "length"]
    assert len(complete) > 25 and {result.finish_reason for result in complete} <= {"grammar", "stop_token"}
    for result in complete:
        jsonschema.validate(json.loads(result.text), result.request["json_schema"])


def test_forced_tokens_are_drafted_and_change_nothing(real, smol):
    request = ask(json_schema=PERSON, temperature=0, logprobs=True)
    [drafted], [plain] = run(real, [request]), run(Engine(smol, weights="q8", draft="off"), [request])
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert drafted.finish_reason == "grammar" and drafted.text.startswith('{"name": "')
    assert drafted.accepted_draft_tokens >= 6 and plain.draft_tokens == 0


def test_fixed_text_may_spell_a_special_token(real):
    [chosen, begun] = run(real, [ask(choices=["<|im_start|>x"]), ask(forced_prefix="<|im_end|>\nOkay")])
    assert chosen.text == "<|im_start|>x" and begun.text.startswith("<|im_end|>\nOkay")


def test_regex_choices_lark_and_prefix(tiny):
    sums = 'start: NUMBER ("+" NUMBER)~2 "="\nNUMBER: /[1-9][0-9]?/'
    options = ["yes", "no", 'a "quoted"\\ \n🦜']
    assert [result.text for result in run(tiny, [ask(choices=[each]) for each in options])] == options
    fields = [
        {"regex": r"\d{3}-[a-f]{2}"},
        {"choices": options},
        {"grammar": sums},
        {"forced_prefix": ["Sure,", "No"]},
    ]
    regex, choices, lark, prefixed = (run(tiny, [ask(n=12, top_k=0, top_p=1, **each)]) for each in fields)
    assert all(re.fullmatch(r"\d{3}-[a-f]{2}", result.text) for result in regex)
    assert {result.text for result in choices} <= set(options)
    assert all(re.fullmatch(r"\d+\+\d+\+\d+=", result.text) for result in lark)
    assert {result.finish_reason for result in regex + choices + lark} == {"grammar"}
    assert all(result.text.startswith(("Sure,", "No")) and result.new_tokens == 80 for result in prefixed)


def test_a_sentencepiece_tokenizer_keeps_its_spaces(model_copy):
    write_sentencepiece_tokenizer(model_copy)
    results = run(
        Engine(model_copy),
        [
            *(ask(choices=[text]) for text in ["the cat", " the cat 🦜"]),
            ask(json_schema=PERSON, max_new_tokens=200),
        ],
    )
    assert {result.text for result in results[:-1]} == {"the cat", " the cat 🦜"}
    jsonschema.validate(json.loads(results[-1].text), PERSON)


@pytest.mark.parametrize("stop", [0, 2, 198])
def test_no_stop_token_ends_a_document_early(model_copy, stop):
    edit_json(model_copy / "generation_config.json", eos_token_id=[0, 2])
    fields = {"stop": [198], "logit_bias": {stop: 100}}
    text, digits = run(
        Engine(model_copy), [ask(json_schema=PERSON, **fields), ask(regex=r"\d{4,}", **fields)]
    )
    jsonschema.validate(json.loads(text.text), PERSON)
    assert (digits.finish_reason, len(digits.text)) == ("stop_token", 4)


def test_whitespace_cannot_run_away(tiny):
    spaces = {token: 100 for text in (" ", "\n", "  ", "\t") for token in tiny.encode(text)}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    [result] = run(
        tiny, [ask(json_schema=schema | {"x-guidance": {"whitespace_pattern": r"\s+"}}, logit_bias=spaces)]
    )
    assert re.fullmatch(r"\[(true|false), (true|false)\]", result.text)


def test_a_huge_grammar_runs_or_is_refused_and_the_engine_lives(tiny):
    def chain(rules):
        return "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(rules)) + f'r{rules}: "x"'

    references = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5000)} | {"d5000": {}}
    schema = {"$defs": references, "$ref": "#/$defs/d0"}
    long, too_long, *others = run(
        tiny,
        [
            ask(grammar=chain(30_000)),
            ask(grammar=chain(50_000)),
            ask(json_schema=schema),
            ask(regex="(" * 9000),
        ],
    )
    assert long.text == "x" and "the most is 500,000" in too_long.error
    assert all(result.text or "compile" in result.error for result in others)


def test_a_finished_grammar_beats_the_minimum_length(tiny):
    [result] = run(tiny, [ask(choices=["yes"], min_new_tokens=50)])
    assert (result.text, result.finish_reason) == ("yes", "grammar")


def test_a_grammar_with_no_token_left_is_an_error_of_that_job(tiny):
    stuck, fine = run(tiny, [ask(choices=["yes"], allowed_tokens=[500]), ask(choices=["yes"])])
    assert "no token is left" in stuck.error and fine.text == "yes"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": {"type": "string", "pattern": "("}}, "`json_schema` does not compile.*unclosed"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
            "uniqueItems",
        ),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 2}}, "`json_schema`.*minimum"),
        ({"regex": "[a-"}, "`regex` does not compile"),
        ({"regex": "(?=a)b"}, "`regex` does not compile"),
        ({"grammar": "start: missing"}, "`grammar` does not compile.*missing"),
        ({"choices": []}, "`choices` is empty"),
        ({"regex": "a", "choices": ["a"]}, "`regex` cannot be used with `choices`"),
        ({"regex": "a", "stop": "b"}, "`regex` cannot be used with `stop`"),
        ({"regex": "a", "ignore_eos": True}, "`regex` cannot be used with `ignore_eos`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_submission(tiny, fields, message):
    [result] = run(tiny, [ask(**fields)])
    assert re.search(message, result.error) and result.prompt_tokens == 0


def test_a_draft_may_run_past_a_forced_prefix(smol):
    checkpoint = Checkpoint.open(smol)
    vocabulary = Vocabulary(checkpoint)
    assert vocabulary.size % 32 == 0  # where llguidance's masks have a word to spare
    start = Compiler(vocabulary).compile(ask(forced_prefix=["Hello", "Hi there"]))
    draft = checkpoint.tokenizer.encode("Hi there you", False)
    masks = Grammar(start, vocabulary, frozenset(), prefix=True).masks(draft)
    assert [allows(mask, draft[2]) for mask in masks] == [False, False, True, True]


def test_equal_vocabularies_share_their_tables(tiny_model, model_copy):
    write_sentencepiece_tokenizer(model_copy)
    models = tiny_model, tiny_model, model_copy
    first, second, other = (Vocabulary(Checkpoint.open(str(model))) for model in models)
    assert first.for_grammars is second.for_grammars is not other.for_grammars
