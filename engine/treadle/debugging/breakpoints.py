"""Decides from a step's events whether the engine should halt."""

import math
import re
from collections.abc import Iterable, Iterator

from treadle.commands import Breakpoint
from treadle.events import Drafted, Event, Finished, Generated, Prefilled, Queued, Stepped, Waiting

# A match of text may start this many characters before the step's own.
TEXT_REMEMBERED = 1000

Hit = tuple[int | None, str]  # the job, if one did it, and what happened


class Watch:
    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def first_hit(self, breakpoints: Iterable[Breakpoint], events: list[Event]) -> Hit | None:
        breakpoints = list(breakpoints)
        hits = (
            hit
            for event in events
            for each in breakpoints
            for hit in self._hits(each, event)
            if each.job is None or hit[0] in {each.job, None}
        )
        hit = next(hits, None)
        if any(each.trigger == "text" for each in breakpoints):
            self._remember(events)
        else:
            self._texts.clear()
        return hit

    def _remember(self, events: list[Event]) -> None:
        for event in events:
            if type(event) is Generated:
                self._texts[event.job] = (self._texts.get(event.job, "") + event.text)[-TEXT_REMEMBERED:]
            elif type(event) is Finished:
                self._texts.pop(event.job, None)

    def _hits(self, point: Breakpoint, event: Event) -> Iterator[Hit]:
        match point.trigger, event:
            case "start", Stepped():
                yield from ((job, f"job {job} started") for job in event.admitted)
            case "first-token", Generated(first=True):
                yield event.job, f"job {event.job} gave its first token"
            case "end", Finished():
                yield event.job, f"job {event.job} ended as {event.result.finish_reason}"
            case "text", Generated():
                before = self._texts.get(event.job, "")
                # What matched without the new text has halted the engine already.
                seen = {match.start() for match in re.finditer(point.pattern, before)} if before else set()
                for match in re.finditer(point.pattern, before + event.text):
                    if match.end() > len(before) and match.start() not in seen:
                        yield event.job, f"job {event.job} wrote {match[0]!r}"
            case "prob", Generated():
                for _, logprob, _ in event.tokens:
                    if (probability := math.exp(logprob)) < point.limit:
                        yield event.job, f"job {event.job} chose a token of probability {probability:.2g}"
            case "reject", Drafted() if event.accepted < len(event.pieces):
                if (piece := event.pieces[event.accepted]) != event.instead:  # or it only ended the answer
                    yield event.job, f"job {event.job} rejected the draft token {piece!r}"
            case "preempt", Waiting(preempted=True):
                yield event.job, f"job {event.job} was {event.reason}"
            case "slow", Stepped() if event.seconds * 1000 > point.limit:
                if point.job is None or any(rows[0] == point.job for rows in event.batch):
                    yield None, f"step {event.step} took {event.seconds * 1000:.0f} ms"
            case "change", Queued() | Waiting() | Prefilled() | Generated() | Finished():
                yield event.job, f"job {event.job} changed"
