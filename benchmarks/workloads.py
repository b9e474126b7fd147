"""The bundled prompt sets as token ids, so that every engine gets exactly the same work."""

import json
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from benchmarks.trial import Workload

PROMPTS = Path(__file__).parent.parent / "prompts"
SCORED_PROMPT = "garden-spring"  # ordinary prose
SCORED_TOKENS = 1500


class Shape(NamedTuple):
    prompt_set: str
    at_once: int
    new_tokens: int
    first: int | None = None
    natural: bool = False


SHAPES = {
    "stress": Shape("stress", at_once=20, new_tokens=256),
    "chat": Shape("chat", at_once=20, new_tokens=128),
    "single": Shape("chat", at_once=1, new_tokens=256, first=3),
    "edit": Shape("edit", at_once=1, new_tokens=384, natural=True),
}


def _token_ids(file: Path, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    prompts = {}
    for number, line in enumerate(file.read_text().splitlines()):
        record = json.loads(line)
        messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
        prompts[record.get("id", number)] = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    return prompts


def load_workload(name: str, tokenizer: PreTrainedTokenizerBase, file: Path | None = None) -> Workload:
    shape = SHAPES[name]
    prompts = list(_token_ids(file or PROMPTS / f"{shape.prompt_set}.jsonl", tokenizer).values())[
        : shape.first
    ]
    return Workload(name, prompts, shape.at_once, shape.new_tokens, shape.natural)


def scored_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return _token_ids(PROMPTS / "stress.jsonl", tokenizer)[SCORED_PROMPT][:SCORED_TOKENS]
