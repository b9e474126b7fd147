"""Constraints on an answer, as llguidance grammars."""

import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from treadle.decoding.vocabulary import Masks, Vocabulary, allows, set_allowed
from treadle.errors import RequestError
from treadle.request import Request, listed

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from llguidance._lib import JsonCompileOptions

GRAMMARS_KEPT = 256
# llguidance follows a chain of rules by recursion, and a few thousand would overflow the usual stack.
LONGEST_SOURCE = 500_000
STACK_BYTES = 1 << 30
# Fixed whitespace cannot run away, and lets the grammar force a key with its punctuation.
JSON_LAYOUT: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}
_STACK_SIZE = threading.Lock()  # the setting belongs to the whole process


class Compiler:
    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        self.last_compile_s = 0.0  # of processor time
        self._compiled = lru_cache(GRAMMARS_KEPT)(self._compile_on_a_deep_stack)

    def compile(self, request: Request) -> "LLMatcher | None":
        """A matcher at its start, shared by all requests with this constraint."""
        if request.json_schema is not None:
            return self._compiled("json_schema", json.dumps(request.json_schema))
        if request.regex is not None:
            return self._compiled("regex", request.regex)
        if request.grammar is not None:
            return self._compiled("grammar", request.grammar)
        if request.choices is not None:
            return self._compiled("choices", f"start: TEXT\nTEXT: {_alternatives(request.choices)}")
        if request.forced_prefix is not None:
            starts = _alternatives(listed(request.forced_prefix))
            return self._compiled("forced_prefix", f"start: TEXT\nTEXT: ({starts}) /(?s:.*)/")
        return None

    def _compile_on_a_deep_stack(self, field: str, source: str) -> "LLMatcher":
        if len(source) > LONGEST_SOURCE:
            raise RequestError(f"`{field}` has {len(source):,} characters; the most is {LONGEST_SOURCE:,}")
        with ThreadPoolExecutor(1) as thread:
            with _STACK_SIZE:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    matcher = thread.submit(self._compile, field, source)
                except RuntimeError as error:
                    raise RequestError(f"there is no memory to compile `{field}`: {error}") from None
                finally:
                    threading.stack_size(usual)
            return matcher.result()

    def _compile(self, field: str, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        tokenizer, began = self._vocabulary.for_grammars, time.thread_time()
        if field == "json_schema":
            try:
                grammar = LLMatcher.grammar_from_json_schema(source, overrides=JSON_LAYOUT)
            except ValueError as error:
                raise RequestError(f"`json_schema` does not compile: {error}") from None
        elif field == "regex":  # \d would otherwise match the digits of every script
            grammar = f"start: /{regex_to_lark(source, 'd')}/"
        else:
            grammar = LLMatcher.grammar_from_lark(source)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        # A grammar that matches nothing shows only at its first mask.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        self.last_compile_s = time.thread_time() - began
        if problem := trial.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise RequestError(f"`{field}` does not compile: {_summary(problem)}")
        return matcher


class Grammar:
    """One answer's place in its constraint."""

    def __init__(
        self, start: "LLMatcher", vocabulary: Vocabulary, stop_tokens: frozenset[int], *, prefix: bool
    ):
        """A `prefix` constrains nothing once it is satisfied."""
        self._start = start
        self._vocabulary = vocabulary
        self._eos = vocabulary.for_grammars.eos_token
        self._other_stops = stop_tokens - vocabulary.eos_ids
        self._prefix = prefix
        self._tokens: list[int] = []  # that the matcher has taken
        self._free = False
        self._next: Masks | None = None  # the mask for the next token, once computed

    @cached_property
    def _matcher(self) -> "LLMatcher":
        return self._start.deep_copy()  # not before the job starts, since thousands may be waiting

    def copy(self) -> "Grammar":
        twin = copy(self)
        twin._matcher, twin._tokens = self._matcher.deep_copy(), self._tokens.copy()
        return twin

    @property
    def error(self) -> str:
        return (
            f"the constraint failed: {_summary(self._matcher.get_error())}"
            if self._matcher.is_error()
            else ""
        )

    @property
    def satisfied(self) -> bool:
        return not self._prefix and self._matcher.is_accepting()

    def push(self, token: int) -> bool:
        """False if nothing can follow."""
        if self._free:
            return True
        self._tokens.append(token)
        self._next = None
        self._matcher.consume_token(token)
        self._free = self._prefix and self._matcher.is_accepting()
        return not self._matcher.is_stopped()

    def rewind(self, count: int) -> None:
        """Keeps that many tokens."""
        if count >= len(self._tokens):
            return
        surplus = len(self._tokens) - count
        del self._tokens[count:]
        self._free, self._next = False, None
        if not self._matcher.rollback(surplus):  # it never leaves a state of error
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._tokens)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if self._free or np.count_nonzero(self._mask()) > 1:
            return []
        return self._matcher.compute_ff_tokens()

    def masks(self, draft: list[int]) -> Masks | None:
        """One for each row. The draft is cut where the grammar would refuse it or end."""
        if self._free:
            return None
        first, count = self._mask(), len(self._tokens)
        if not draft:
            return first
        rows = [first]
        for token in draft:
            if token >= self._vocabulary.size or not allows(rows[-1][0], token) or not self.push(token):
                break
            mask = self._vocabulary.open_masks(1) if self._free else self._mask()
            if self._matcher.is_error():
                break
            rows.append(mask)
        del draft[len(rows) - 1 :]
        self.rewind(count)
        self._next = first
        return np.concatenate(rows)

    def _mask(self) -> Masks:
        if self._next is None:
            words = self._vocabulary.mask_words  # llguidance may give one more
            self._next = mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, words)[None]
            if self._other_stops:  # they may end the answer exactly where EOS may
                self._next = mask = mask.copy()
                set_allowed(mask[0], self._other_stops, allows(mask[0], self._eos))
        return self._next


def _alternatives(strings: Sequence[str]) -> str:
    return " | ".join(json.dumps(string, ensure_ascii=False) for string in strings)


def _summary(problem: str) -> str:
    return " ".join(problem.partition("\n<state>")[0].split())[:300]
