"""What was drafted for a job, how much of it was accepted, and whether that paid."""

from rich.segment import Segment
from rich.style import Style

from treadle.events import Drafted
from treadle_tui.dashboard.drawing import Line, meter
from treadle_tui.dashboard.views.view import Scene, View, spelt
from treadle_tui.history import POSITIONS, Drafts
from treadle_tui.text import counted, draft_outcome, duration, percent

POSITIONS_CELLS = 27
_STRUCK = Style(strike=True)


class DraftsView(View):
    def lines(self, scene: Scene) -> list[Line]:
        job, ink, history = scene.job, scene.ink, scene.debugger.history
        story = history.story(job.number)
        own, lines = story.drafts, []
        if not scene.debugger.drafting:
            lines += scene.say("Drafting is off. D turns it on.", ink.prefill)
        if own.checked:
            lines += scene.fact(f"job {job.number}", _outcome(own), ink.strong)
            steps = max(own.checked, job.new_tokens - own.accepted)
            sources = ", ".join(f"{count:,} from {source}" for source, count in own.sources.most_common())
            lines += scene.fact("", f"a draft in {own.checked:,} of {counted(steps, 'step')}: {sources}")
        elif job.draft_tokens:
            outcome = draft_outcome(job.accepted_draft_tokens, job.draft_tokens)
            lines += scene.fact(f"job {job.number}", f"{outcome}; its drafts are no longer kept")
        else:
            lines += scene.fact(f"job {job.number}", "no drafts; one is made only where it is likely to pay")
        if not history.drafts.checked:
            return lines
        lines += [*scene.fact("all jobs", _outcome(history.drafts)), []]
        positions = _positions(scene, f"job {job.number}", own) if own.checked else []
        if not positions or (scene.height > 16 and history.drafts.checked > own.checked):
            positions += [[]] * bool(positions) + _positions(scene, "all jobs", history.drafts)
        heading = [Segment("step  ✓ accepted  ✗ rejected → chosen  (dropped)", ink.muted)]
        drafts = [heading, *(_draft(scene, *each) for each in reversed(story.last_drafts))]
        blocks = [(positions, POSITIONS_CELLS), (drafts, max(0, scene.width - POSITIONS_CELLS - 3))]
        return lines + scene.columns(blocks, max(len(positions), len(drafts)))


def _outcome(drafts: Drafts) -> str:
    verdict = "saved" if drafts.saved_s >= 0 else "lost"
    return (
        f"{draft_outcome(drafts.accepted, drafts.proposed)}; {verdict} about {duration(abs(drafts.saved_s))}"
    )


def _positions(scene: Scene, name: str, drafts: Drafts) -> list[Line]:
    ink = scene.ink
    return [[Segment(f"by position, {name}", ink.muted)]] + [
        [
            Segment(f"{place}{'+' if place == POSITIONS else ' '} ", ink.muted),
            *meter([(accepted, ink.generating)], proposed, 10, ink),
            Segment(f" {percent(accepted / proposed):>4}", ink.text),
            Segment(f" of {proposed:,}", ink.muted),
        ]
        for place, (accepted, proposed) in enumerate(drafts.by_position(), 1)
    ]


def _draft(scene: Scene, step: int, draft: Drafted) -> Line:
    ink = scene.ink
    kept, lost = draft.pieces[: draft.accepted], draft.pieces[draft.accepted :]
    line = [Segment(f"{step:>4}  ", ink.muted)]
    if kept:
        line.append(Segment(f"✓ {''.join(map(spelt, kept))}  ", ink.generating))
    if lost and lost[0] == draft.instead:
        line.append(Segment(f"then {spelt(lost[0])} ended the step", ink.muted))
    elif lost:
        line.append(Segment(f"✗ {spelt(lost[0])}", ink.error))
        line.append(Segment(f" → {spelt(draft.instead)}  ", ink.text))
        if rest := "".join(map(spelt, lost[1:])):
            line += [Segment("(", ink.muted), Segment(rest, ink.muted + _STRUCK), Segment(")", ink.muted)]
    return line
