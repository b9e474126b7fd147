"""One step: its batch, who waited and why, where its time went, and its raw events."""

from collections.abc import Iterator
from itertools import islice

from rich.segment import Segment

from treadle.events import Drafted, Finished, Generated, JobEvent, Prefilled, Rewound, Waiting
from treadle_tui.dashboard.drawing import Line, graph, meter
from treadle_tui.dashboard.views.view import LABEL_CELLS, Scene, View, quoted
from treadle_tui.history import Step, event_line
from treadle_tui.text import counted, milliseconds

NO_STEP_YET = "No step has been taken. n takes one, and c runs on to a breakpoint."
WAITS_LISTED = 4
EVENT_CHARACTERS = 4000


class StepView(View):
    def lines(self, scene: Scene) -> list[Line]:
        if not (step := scene.debugger.step_in_view):
            return scene.say(NO_STEP_YET)
        events = step.by_job()
        gap: list[Line] = [[]] * (scene.height > 16)
        return [
            *_time(scene, step),
            *gap,
            *_selected(scene, step, events),
            *_decisions(scene, step),
            *gap,
            *_batch(scene, step, events),
        ]


class EventsView(View):
    def lines(self, scene: Scene) -> list[Line]:
        if not (step := scene.debugger.step_in_view):
            return scene.say(NO_STEP_YET)
        ink, lines = scene.ink, []
        own = sorted(step.events, key=lambda event: event.job != scene.job.number)
        for event in (*own, step.stepped):
            fields = "{" + event_line(event).partition(",")[2]
            text = fields[:EVENT_CHARACTERS].replace(',"', ', "') + "…" * (len(fields) > EVENT_CHARACTERS)
            selected = getattr(event, "job", None) == scene.job.number
            lines += scene.fact(type(event).__name__, text, ink.strong if selected else ink.settled)
        return lines


def _time(scene: Scene, step: Step) -> list[Line]:
    ink, stepped, room = scene.ink, step.stepped, scene.width - LABEL_CELLS
    steps = scene.debugger.history.steps
    later = scene.debugger.history.last_number - stepped.step
    shown = list(islice(reversed(steps), max(0, later - room // 2), max(room, later + room - room // 2)))[
        ::-1
    ]
    [[bars]] = graph([each.stepped.seconds for each in shown], len(shown), 1, ink.done_earlier)
    at = stepped.step - shown[0].stepped.step
    recent = [
        Segment(f"step {stepped.step}".ljust(LABEL_CELLS), ink.strong),
        Segment(bars.text[:at], ink.done_earlier),
        Segment("◆", ink.brand),
        Segment(bars.text[at + 1 :], ink.done_earlier),
    ]
    parts = {
        "plan": (stepped.plan_s, ink.prefill),
        "draft": (stepped.draft_s, ink.cached),
        "compute": (stepped.compute_s, ink.generating),
        "commit": (stepped.commit_s, ink.done),
    }
    spent = [Segment(f"{milliseconds(1000 * stepped.seconds)} ms".ljust(LABEL_CELLS), ink.strong)]
    for name, (seconds, style) in parts.items():
        spent += [Segment(f"{name} ", style), Segment(f"{milliseconds(1000 * seconds)}  ", ink.text)]
    spare = scene.width - sum(len(each.text) for each in spent)
    rows = f"{stepped.prefill_rows} prefill, {stepped.decode_rows} decode, {stepped.draft_rows} draft"
    pages = (
        f"{stepped.held_pages:,} of {counted(scene.board.ready.pages if scene.board.ready else 0, 'page')}"
    )
    return [
        recent,
        spent + meter(list(parts.values()), stepped.seconds * 0.999, max(0, spare), ink),
        *scene.fact("tokens", f"{rows}; {pages} held"),
    ]


def _selected(scene: Scene, step: Step, events: dict[int, list[JobEvent]]) -> list[Line]:
    job, ink, stepped = scene.job, scene.ink, step.stepped
    label, latest = f"job {job.number}", not scene.debugger.looking_at
    if any(rows[0] == job.number for rows in stepped.batch):
        lines = scene.fact(label, "; ".join(_deeds(events.get(job.number, []))), ink.strong)
    elif reason := step.waits.get(job.number) or (latest and scene.board.why_waiting(job)):
        lines = scene.fact(label, f"waits: {reason}", ink.prefill)
    else:
        lines = scene.fact(label, "had no part in this step", ink.muted)
    earlier = [wait for wait in scene.debugger.history.story(job.number).waits if wait[0] < stepped.step]
    for number, reason in earlier[-1 if scene.height <= 16 else -WAITS_LISTED :]:
        lines += scene.fact("", f"from step {number}: {reason}", ink.muted)
    return lines


def _decisions(scene: Scene, step: Step) -> list[Line]:
    ink, stepped, lines = scene.ink, step.stepped, []
    if stepped.admitted:
        lines += scene.fact("admitted", f"job {', '.join(map(str, stepped.admitted))}", ink.generating)
    preempted = {each.job: each.reason for each in step.events if type(each) is Waiting and each.preempted}
    for job, reason in preempted.items():
        lines += scene.fact("preempted", f"job {job}: {reason.removeprefix('preempted: ')}", ink.error)
    others = [(job, why) for job, why in step.waits.items() if job not in {*preempted, scene.job.number}]
    listed = 2 if scene.height <= 16 else WAITS_LISTED
    for index, (job, reason) in enumerate(others[:listed]):
        lines += scene.fact("" if index else "waiting", f"job {job}: {reason}", ink.prefill)
    if len(others) > listed:
        lines += scene.fact("", f"and {len(others) - listed:,} more; select one for its reason", ink.muted)
    return lines + (scene.fact("the queue", stepped.queue_reason) if stepped.queue_reason else [])


def _batch(scene: Scene, step: Step, events: dict[int, list[JobEvent]]) -> list[Line]:
    ink = scene.ink
    digits = max(3, len(str(scene.board.total)))
    lines = [[Segment(f" {'job':>{digits}} prefill decode draft  what came of it", ink.muted)]]
    for job, prefill, decode, draft in step.stepped.batch:
        selected = job == scene.job.number
        lines.append(
            [
                Segment(f"{'▌' if selected else ' '}{job:>{digits}}", ink.strong if selected else ink.muted),
                Segment(f"{prefill or '·':>8}", ink.prefill if prefill else ink.faint),
                Segment(f"{decode or '·':>7}", ink.generating if decode else ink.faint),
                Segment(f"{draft or '·':>6}  ", ink.cached if draft else ink.faint),
                Segment("; ".join(_deeds(events.get(job, []))), ink.strong if selected else ink.text),
            ]
        )
    return lines


def _deeds(events: list[JobEvent]) -> Iterator[str]:
    for event in events:
        match event:
            case Prefilled():
                cached = f", {event.cached:,} cached" if event.cached else ""
                yield f"read {event.computed:,} of {event.total:,}{cached}"
            case Drafted():
                yield f"kept {event.accepted} of {len(event.pieces)} drafted"
            case Rewound():
                yield f"a ban took back {quoted(event.text)}"
            case Generated():
                if event.text or not event.held:
                    yield f"wrote {quoted(event.text)}" if event.text else "wrote no text"
                if event.held:
                    yield f"holds back {quoted(event.held)}"
            case Finished():
                yield f"ended as {event.result.finish_reason}"
