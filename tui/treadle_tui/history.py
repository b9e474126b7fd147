"""The recent past of a run: its last steps, and its jobs' waits and drafts. All of it is bounded."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from treadle.events import Drafted, Event, Finished, Generated, JobEvent, Prefilled, Queued, Stepped, Waiting
from treadle_tui.text import json_line

STEPS_KEPT = 1000
EVENTS_KEPT = 30_000
EVENTS_OF_A_STEP = 2000  # more come only when a long queue is taken in
TOKENS_AS_AN_EVENT = 4  # a result's tokens take room too
STORIES_KEPT = 500
DRAFTS_OF_A_JOB = 40
WAITS_OF_A_JOB = 6
POSITIONS = 8  # of a draft. The last stands for all later ones too.


class Step(Struct, frozen=True):
    stepped: Stepped
    events: list[JobEvent]
    waits: Mapping[int, str]  # the jobs that had a reason of their own for getting no work
    weight: int

    def by_job(self) -> dict[int, list[JobEvent]]:
        events: dict[int, list[JobEvent]] = {}
        for event in self.events:
            events.setdefault(event.job, []).append(event)
        return events


@dataclass
class Drafts:
    checked: int = 0
    proposed: int = 0
    accepted: int = 0
    saved_s: float = 0.0
    sources: Counter[str] = field(default_factory=Counter)
    _outcomes: Counter[tuple[int, int]] = field(default_factory=Counter)

    def add(self, draft: Drafted) -> None:
        self.checked += 1
        self.proposed += len(draft.pieces)
        self.accepted += draft.accepted
        self.saved_s += draft.saved_s
        self.sources[draft.source] += 1
        self._outcomes[len(draft.pieces), draft.accepted] += 1

    def by_position(self) -> list[tuple[int, int]]:
        """How many tokens were accepted, and how many proposed, at each place of a draft."""
        accepted, proposed = Counter[int](), Counter[int]()
        for (length, kept), times in self._outcomes.items():
            for place in range(length):
                proposed[min(place, POSITIONS - 1)] += times
                accepted[min(place, POSITIONS - 1)] += times * (place < kept)
        return [(accepted[place], proposed[place]) for place in range(len(proposed))]


@dataclass
class Story:
    """Of one job. Each draft and wait comes with the number of its step."""

    drafts: Drafts = field(default_factory=Drafts)
    last_drafts: deque[tuple[int, Drafted]] = field(default_factory=lambda: deque(maxlen=DRAFTS_OF_A_JOB))
    waits: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=WAITS_OF_A_JOB))


class History:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.drafts = Drafts()
        self._stories: dict[int, Story] = {}  # the longest unchanged first
        self._events: list[JobEvent] = []
        self._waits: dict[int, str] = {}
        self._weight = 0

    @property
    def last_number(self) -> int:
        return self.steps[-1].stepped.step if self.steps else 0

    def step(self, number: int) -> Step | None:
        """That step, or the nearest that is still kept."""
        back = min(max(self.last_number - number, 0), len(self.steps) - 1)
        return self.steps[-1 - back] if self.steps else None

    def story(self, job: int) -> Story:
        return self._stories.get(job) or Story()

    def ending(self, job: int) -> Finished | None:
        events = (event for step in reversed(self.steps) for event in step.events)
        return next((event for event in events if type(event) is Finished and event.job == job), None)

    def fold(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Stepped:
                self._close(event)
            elif type(event) is Generated or isinstance(event, JobEvent):
                if len(self._events) < EVENTS_OF_A_STEP or type(event) is not Queued:
                    self._events.append(event)
                if type(event) is not Generated:
                    self._note(event)
        del self._events[: -2 * EVENTS_OF_A_STEP]  # a server tells of no steps

    def _note(self, event: JobEvent) -> None:
        if isinstance(event, Drafted):
            story = self._story(event.job)
            story.drafts.add(event)
            story.last_drafts.append((self.last_number + 1, event))
            self.drafts.add(event)
        elif isinstance(event, Waiting) and event.reason:
            self._waits[event.job] = event.reason
            self._story(event.job).waits.append((self.last_number + 1, event.reason))
        elif isinstance(event, Waiting | Prefilled | Finished):
            self._waits.pop(event.job, None)

    def _story(self, job: int) -> Story:
        story = self._stories[job] = self._stories.pop(job) if job in self._stories else Story()
        if len(self._stories) > STORIES_KEPT:
            del self._stories[next(iter(self._stories))]
        return story

    def _close(self, stepped: Stepped) -> None:
        events, self._events = self._events, []
        if self._waits:
            for job, *_ in stepped.batch:
                self._waits.pop(job, None)
        results = [event.result for event in events if type(event) is Finished]
        tokens = sum(result.prompt_tokens + result.new_tokens for result in results)
        weight = len(events) + len(self._waits) + tokens // TOKENS_AS_AN_EVENT
        self.steps.append(Step(stepped, events, dict(self._waits), weight))
        self._weight += weight
        while len(self.steps) > STEPS_KEPT or (self._weight > EVENTS_KEPT and len(self.steps) > 1):
            self._weight -= self.steps.popleft().weight


def event_line(event: Struct) -> str:
    fields: dict[str, Any] = {"event": type(event).__name__, **msgspec.structs.asdict(event)}
    if request := fields.get("request"):
        fields["request"] = request.given_fields() if hasattr(request, "given_fields") else request
    return json_line(fields)
