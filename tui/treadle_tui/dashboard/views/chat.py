"""A job as a conversation, with its request's samples side by side."""

from dataclasses import replace
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style

from treadle.request import Request
from treadle_tui.dashboard.details import abridged
from treadle_tui.dashboard.drawing import Line, head
from treadle_tui.dashboard.views.view import LABEL_CELLS, Scene, View
from treadle_tui.job import Job
from treadle_tui.text import counted, rate

NARROWEST_SAMPLE = 22
WIDEST_TEXT = 120


class ChatView(View):
    needs_engine: ClassVar[bool] = False
    grows: ClassVar[bool] = True

    def lines(self, scene: Scene) -> list[Line]:
        job, ink = scene.job, scene.ink
        page = replace(scene, width=min(scene.width, WIDEST_TEXT))
        lines: list[Line] = []
        for role, text in job.turns():
            label = head(role or "prompt", LABEL_CELLS - 1)
            style = {"assistant": ink.settled, "system": ink.muted}.get(role, ink.done)
            lines += [*page.fact(label, abridged(text), style), []]
        samples = _samples(scene)
        if len(samples) == 1:
            return lines + page.fact("answer", *_answer(scene, job)) + page.fact("", _figures(job), ink.muted)
        width = (scene.width + 3) // len(samples) - 3
        column, blocks = replace(scene, width=width), []
        for each in samples:
            selected = each.number == job.number
            title = f"{'▌' * selected}{each.choice} job {each.number}, {each.stage}"
            heading = [Segment(title, ink.brand if selected else ink.muted)]
            blocks.append(([heading, *column.say(*_answer(scene, each))], width))
        return lines + scene.columns(blocks, max(len(block) for block, _ in blocks))


def _answer(scene: Scene, job: Job) -> tuple[str, Style]:
    if job.error:
        return job.error, scene.ink.error
    if job.text or job.result:
        return abridged(job.text) + "▏" * (not job.result), scene.ink.text
    return scene.board.why_waiting(job) or "reading the prompt…", scene.ink.muted


def _figures(job: Job) -> str:
    if not job.new_tokens:
        return ""
    cached = f"; {job.cached_tokens:,} of {job.prompt_tokens:,} prompt tokens cached" * (not job.remote)
    return f"{job.stage}, {counted(job.new_tokens, 'token')}, {rate(job.tokens_per_s)} tok/s{cached}"


def _samples(scene: Scene) -> list[Job]:
    """As many as fit, the selected one among them."""
    job, board = scene.job, scene.board
    if not isinstance(job.request, Request) or job.request.n == 1:
        return [job]
    fitting, choice = max(1, (scene.width + 3) // (NARROWEST_SAMPLE + 3)), job.request.choice or 0
    start = max(0, min(choice // fitting * fitting, job.request.n - fitting))
    numbers = (job.number - choice + each for each in range(start, min(job.request.n, start + fitting)))
    nearby = [board.job(number) for number in numbers if 1 <= number <= board.total]
    return [each for each in nearby if each.number == job.number or each.turns() == job.turns()]
