"""Which controls cannot work together, and which do nothing alone."""

from collections.abc import Iterator

from treadle.request import Request, listed

GRAMMARS = ("json_schema", "regex", "choices", "grammar")
CONSTRAINTS = (*GRAMMARS, "forced_prefix")
SEARCHES = ("num_beams", "beams")
GUIDANCE = ("guidance_scale", "negative_prompt")

# No two different fields may be set, one from each side.
CONFLICTS = (
    (CONSTRAINTS, CONSTRAINTS, "an answer has one constraint"),
    (CONSTRAINTS, ("token_healing",), "the constraint decides the first token"),
    (GRAMMARS, ("ignore_eos", "loop_window"), "the constraint decides where the answer ends"),
    (SEARCHES, SEARCHES, "they are two kinds of beam search"),
    (SEARCHES, ("forced_tokens",), "a search chooses every token"),
    (SEARCHES, GUIDANCE, "beams are not guided"),
    (("endless",), (*SEARCHES, *GUIDANCE), "only a single sequence can drop tokens"),
)
# The first of each pair does nothing without one of the second.
NEEDS = (
    ("length_penalty", ("num_beams",)),
    ("early_stopping", ("num_beams",)),
    ("beam_length", ("beams",)),
    ("lora_scale", ("lora",)),
    ("context_window", ("endless",)),
    ("discard", ("endless",)),
    ("keep", ("endless", "truncate_prompt_tokens")),
)


def clashes(request: Request) -> Iterator[str]:
    given = request.given_fields()
    for firsts, seconds, reason in CONFLICTS:
        for first in filter(given.__contains__, firsts):
            if second := next((name for name in seconds if name in given and name != first), None):
                yield f"`{first}` cannot be used with `{second}`: {reason}"
    for name in ("stop", "banned_strings", "choices", "forced_prefix"):
        if name in given and "" in listed(given[name]):
            yield f"`{name}`: the string is empty"
    if request.choices is not None and not request.choices:
        yield "`choices` is empty"
    if request.forced_prefix is not None and not request.forced_prefix:
        yield "`forced_prefix` is empty"
    if any(isinstance(stop, str) for stop in listed(request.stop)):
        for name in filter(given.__contains__, GRAMMARS):
            yield f"`{name}` cannot be used with `stop` strings, which would cut the answer short"
    if request.min_new_tokens > request.max_new_tokens:
        least, most = request.min_new_tokens, request.max_new_tokens
        yield f"`min_new_tokens` ({least}) is above `max_new_tokens` ({most})"
    if (request.choice or 0) >= request.n:
        yield f"`choice` ({request.choice}) must be below `n` ({request.n})"
    if 1 < request.num_beams < request.n:
        yield f"`n` ({request.n}) is above `num_beams` ({request.num_beams})"
    if 0 < request.loop_window < 3:
        yield "`loop_window` must be 0, or at least 3"
    if request.truncate_prompt_tokens == 0:
        yield "`truncate_prompt_tokens` must be -1, or at least 1"


def idle_controls(request: Request) -> Iterator[str]:
    given = request.given_fields()
    for name, needed in NEEDS:
        if name in given and given.keys().isdisjoint(needed):
            yield f"`{name}` has no effect without {' or '.join(f'`{each}`' for each in needed)}"
