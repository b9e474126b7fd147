"""A job's row in the table, and the heading above it."""

from dataclasses import dataclass
from typing import Self

from rich.segment import Segment

from treadle_tui.board import Board
from treadle_tui.dashboard.drawing import Line, fit, head, meter, spread, tail
from treadle_tui.dashboard.palette import Palette
from treadle_tui.job import Job
from treadle_tui.text import ABSENT, duration, percent, rate, visible

STAGE_CELLS = len("stop_string")


@dataclass(frozen=True)
class Columns:
    """Widths in cells. A column of width 0 is left out."""

    total: int
    number: int
    choice: int
    replica: int
    id: int
    prompt: int
    bar: int
    prompt_digits: int
    output_digits: int
    roomy: bool  # there is room for cached tokens, and the time to the first token

    @classmethod
    def fitting(cls, width: int, board: Board) -> Self:
        id_cells = board.longest_id and max(board.longest_id, len("id"))
        return cls(
            total=width,
            number=len(str(board.total)),
            choice=len(str(board.most_samples - 1)) + 2 if board.most_samples > 1 else 0,
            replica=max(len("rep"), len(str(board.most_replicas))) + 1 if board.most_replicas else 0,
            id=min(id_cells, 18 if width >= 140 else 10) if width >= 96 else 0,
            prompt=width // 6 if width >= 160 else 0,
            bar=16 if width >= 160 else 10 if width >= 110 else 7,
            prompt_digits=max(4, len(str(board.longest_prompt))),
            output_digits=max(3, len(str(board.longest_output))),
            roomy=width >= 130,
        )

    @property
    def names_width(self) -> int:
        labels = self.number + 1 + self.choice + self.replica
        return labels + (self.id and self.id + 3) + (self.prompt and self.prompt + 2)

    def figures(self, prefill: str, cached: str, tokens: str, speed: str, draft: str, first: str) -> str:
        tokens = tokens.rjust(2 * self.output_digits + 1)
        if not self.roomy:
            return f" {prefill:>{self.prompt_digits}} {tokens} {speed:>5} {draft:>5}  "
        prefill = prefill.rjust(2 * self.prompt_digits + 1)
        return f" {prefill}  {cached:>6}  {tokens}  {speed:>5}  {draft:>5}  {first:>7}  "

    def names(self, number: str, choice: str, replica: str, id: str, prompt: str) -> str:
        text = f"{number:>{self.number}} " + (choice.ljust(self.choice) if self.choice else "")
        if self.replica:
            text += f"{replica:^{self.replica - 1}} "
        if self.id:
            text += f" {head(id, self.id)}  "
        if self.prompt:
            text += f"{head(prompt, self.prompt)}  "
        return text


def heading(columns: Columns, status: Line, ink: Palette) -> Line:
    figures = columns.figures("", "cached", "tokens", "tok/s", "draft", "ttft")
    names = columns.names("#", "n", "rep", "id", "prompt")
    text = f" {names}{'stage':<{STAGE_CELLS}} {'prefill':<{columns.bar}}{figures}output"
    return fit(spread([Segment(text, ink.muted)], status, columns.total, ink), columns.total, ink)


def row(
    job: Job, reason: str, columns: Columns, selected: bool, ink: Palette, fresh: str | None = None
) -> Line:
    """`reason` is why the job waits, if it does. `fresh` is its text of the last step, if it was in that."""
    names = _names(job, columns)
    line = [
        Segment(
            f"{'▌' if selected else ' ' if fresh is None else '•'}{names}",
            ink.strong if selected or fresh is not None else ink.muted,
        ),
        Segment(f"{job.stage:<{STAGE_CELLS}} ", ink.stage(job.stage)),
    ]
    used = 1 + columns.names_width + STAGE_CELLS + 1
    if job.prompt_tokens or job.max_new_tokens:
        line += _prefill_bar(job, columns.bar, ink)
        figures = _figures(job, columns)
        still = ink.muted if job.result or job.stage == "waiting" else ink.text
        line.append(Segment(figures, still if fresh is None else ink.strong))
        used += columns.bar + len(figures)
    room = columns.total - used - 1
    if job.error:
        text, style = head(job.error, room), ink.error
    elif reason:
        text, style = head(reason, room), ink.prefill if job.reason else ink.muted
    else:
        text, style = tail(job.text, room), ink.settled if job.result and not selected else ink.text
        if fresh and job.text.endswith(fresh):
            end = min(len(text), len(text.rstrip(" ")) + len(fresh) - len(fresh.rstrip(" ")))
            start = max(0, end - len(visible(fresh)))
            line += [Segment(text[:start], style), Segment(text[start:end], ink.fresh)]
            text = text[end:]
    line.append(Segment(f"{text} ", style))
    return line if room >= 0 else fit(line, columns.total, ink)


def _names(job: Job, columns: Columns) -> str:
    turns = job.turns() if columns.prompt else []
    replica = str(job.replica or "")
    return columns.names(str(job.number), job.choice, replica, job.id, turns[-1][1] if turns else "")


def _prefill_bar(job: Job, width: int, ink: Palette) -> Line:
    cached = min(job.cached_tokens, job.computed)
    if job.result:
        parts = [(cached, ink.cached_earlier), (job.computed - cached, ink.done_earlier)]
    else:
        parts = [
            (cached, ink.cached),
            (job.computed - cached, ink.prefill if job.stage == "prefill" else ink.done),
        ]
    return meter(parts, job.to_compute, width, ink)


def _figures(job: Job, columns: Columns) -> str:
    progress = f"{job.computed}/{job.to_compute}" if columns.roomy else str(job.to_compute)
    if job.told("prompt_tokens") is None:
        progress = ABSENT
    cached, new = job.told("cached_tokens"), job.told("new_tokens")
    if job.started_at is None and not columns.roomy:  # the reason it waits needs the room
        return f" {progress:>{columns.prompt_digits}}  "
    first = None
    if job.first_token_at is not None:
        queue, prefill, _ = job.timings(job.first_token_at)
        first = (queue or 0.0) + (prefill or 0.0)
    return columns.figures(
        progress,
        ABSENT if job.started_at is None or cached is None else str(cached),
        f"{ABSENT if new is None else new}/{job.max_new_tokens}",
        rate(job.tokens_per_s),
        percent(job.draft_efficiency),
        duration(first),
    )
