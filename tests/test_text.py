"""Streamed pieces, joined, are the decoding of the tokens, cut at the earliest stop."""

import random
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from tiny_models import write_sentencepiece_tokenizer
from treadle.checkpoint import Checkpoint
from treadle.decoding.text import BROKEN, Pieces, TextStream

TEXT = "the cat 🦜鬱 sat, naïve\n\nthe 👩‍👩‍👧 end"


@pytest.fixture(params=["byte level", "sentencepiece"])
def tokenizers(request, model_copy):
    if request.param == "sentencepiece":
        write_sentencepiece_tokenizer(model_copy, add_prefix_space=False)
    return Checkpoint.open(str(model_copy)).tokenizer, AutoTokenizer.from_pretrained(model_copy)


def stream(tokenizer, tokens, stops=(), stops_from=0):
    text, pieces = TextStream(Pieces(tokenizer), stops), []
    for index, token in enumerate(tokens):
        if not text.stopped:
            pieces.append(text.push(token, index >= stops_from))
    return [*pieces, text.flush()]


def tokenizations(tokenizer):
    rng = random.Random(0)
    for _ in range(40):
        cuts = [0, *sorted(rng.sample(range(1, len(TEXT)), rng.randrange(12))), len(TEXT)]
        parts = [TEXT[start:end] for start, end in pairwise(cuts)]
        yield [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]


def test_no_piece_splits_a_character(tokenizers):
    tokenizer, _ = tokenizers
    for tokens in tokenizations(tokenizer):
        pieces = stream(tokenizer, tokens)
        assert "".join(pieces) == TEXT
        assert "" in pieces[:-1] and pieces[-1] == ""


@pytest.mark.parametrize(
    "stops", [["鬱 s"], ["\n\n", "ve\n\nthe"], ["the"], ["sat!", "end."], ["cat 🦜", "at"]]
)
def test_text_ends_before_a_stop(tokenizers, stops):
    tokenizer, _ = tokenizers
    ends = {TEXT.index(stop) + len(stop): TEXT.index(stop) for stop in stops if stop in TEXT}
    for tokens in tokenizations(tokenizer):
        assert "".join(stream(tokenizer, tokens, stops)) == TEXT[: ends[min(ends)] if ends else None]


def test_a_stop_before_the_minimum_is_text(tokenizers):
    tokenizer, _ = tokenizers
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)
    assert "".join(stream(tokenizer, tokens, ["the"], stops_from=4)) == TEXT[: TEXT.rindex("the")]


def test_any_tokens_give_what_transformers_decodes(tiny_model):
    tokenizer, oracle = Checkpoint.open(tiny_model).tokenizer, AutoTokenizer.from_pretrained(tiny_model)
    rng, broken = random.Random(0), 0
    for _ in range(300):
        tokens = [rng.randrange(400) for _ in range(12)]  # special tokens and lone bytes are among these
        expected = oracle.decode(tokens, skip_special_tokens=True)
        assert "".join(stream(tokenizer, tokens)) == expected
        broken += BROKEN in expected
    assert broken > 100
