"""`--dry-run`: each prompt as the model would see it. No weights are loaded."""

import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.errors import RequestError
from treadle.preparation import Preparer
from treadle.request import Request, Unreadable, job_id
from treadle_tui import terminal
from treadle_tui.plan import Plan
from treadle_tui.session import ExitStatus
from treadle_tui.text import NO_TEMPLATE, counted, json_line, visible


def print_prompts(plan: Plan) -> ExitStatus:
    plan.announce()
    checkpoint = Checkpoint.open(plan.model, options=plan.options)
    if checkpoint.tokenizer.template is None:
        terminal.tell(NO_TEMPLATE)
    preparer = Preparer(checkpoint, seed=plan.options.seed, cache_tokens=plan.options.cache_tokens)
    status, lengths = ExitStatus.FINISHED, []
    for position in dict.fromkeys(ticket.position for ticket in plan.tickets):
        entry = plan.entries[position - 1]
        line: dict[str, Any] = {"id": job_id(entry.request, position)}
        try:
            line |= _rendered(entry.request, preparer, checkpoint)
            lengths.append(line["prompt_tokens"])
        except RequestError as error:
            line["error"] = f"{entry.request.origin}: {error}"
            terminal.complain(visible(line["error"]))
            status = ExitStatus.SOME_FAILED
        if entry.later_turns:
            line["later_turns"] = entry.later_turns
        try:
            print(json_line(line), flush=True)
        except BrokenPipeError:  # as after `| head`
            terminal.discard(terminal.STDOUT)
            return ExitStatus.INTERRUPTED
    if lengths:
        terminal.tell(
            f"{counted(len(lengths), 'prompt')} can run, of {min(lengths):,} to {max(lengths):,} tokens "
            f"(median {statistics.median_low(lengths):,}, {sum(lengths):,} in all)"
        )
    return status


def _rendered(request: Request | Unreadable, preparer: Preparer, checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(request, Unreadable):
        raise RequestError(request.error)
    prepared = preparer.prepare(request)
    if request.lora is not None and not _is_folder(request.lora):
        raise RequestError(f"`lora`: {request.lora} is not a folder")
    text = prepared.text
    if text is None:
        text = checkpoint.tokenizer.decode(prepared.token_ids, skip_special_tokens=False)
    return {"prompt": text, "prompt_tokens": len(prepared.token_ids)}


def _is_folder(name: str) -> bool:
    with suppress(OSError, RuntimeError):
        return Path(name).expanduser().is_dir()
    return False
