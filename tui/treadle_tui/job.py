"""What a front end knows about one job."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from treadle.errors import RequestError
from treadle.events import Result
from treadle.request import Request, Unreadable, is_chat, with_system
from treadle.runs.conversation import messages_of
from treadle.runs.report import ratio
from treadle.runs.schedule import Ticket

_COPIED = (
    "prompt_tokens",
    "cached_tokens",
    "new_tokens",
    "draft_tokens",
    "accepted_draft_tokens",
    "preemptions",
)


class Job(Struct, gc=False):
    number: int
    id: str
    request: Request | Unreadable  # as submitted, and then as the engine resolved it
    stage: str = "waiting"  # "prefill", "generating", "paused", and then the finish reason
    reason: str = ""  # its own reason for getting no work
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed: int = 0
    to_compute: int = 0  # after a preemption, more than the prompt
    max_new_tokens: int = 0  # 0 until the engine has accepted the job
    new_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    preemptions: int = 0
    text: str = ""
    held: str = ""  # text that waits, for a stop string or a ban, say
    replica: int | None = None
    remote: bool = False  # on a server, which tells its counts late or never
    queued_at: float | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    result: Result | None = None  # without its per-token lists

    @classmethod
    def finished_earlier(cls, number: int, ticket: Ticket, result: Result) -> Self:
        """A job as its line of the results file tells it."""
        job = cls(number, result.id, ticket.request)
        if result.request:
            with suppress(RequestError):
                resolved = Request.from_fields(result.request, ticket.request.origin)
                job.request, job.max_new_tokens = replace(resolved, meta=result.meta), resolved.max_new_tokens
        for name in _COPIED:
            setattr(job, name, getattr(result, name))
        job.remote = result.engine.url is not None
        job.stage, job.to_compute = result.finish_reason, result.prompt_tokens
        if result.new_tokens or result.finish_reason not in {"error", "cancelled"}:
            job.computed, job.started_at, job.first_token_at = result.prompt_tokens, 0.0, 0.0
        job.keep(result)
        return job

    def keep(self, result: Result) -> None:
        lists = dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"))
        self.result = replace(result, prompt_token_ids=[], token_ids=[], itl_ms=[], request={}, **lists)
        self.id, self.text, self.reason = result.id, result.text, ""
        self.replica = result.replica

    def told(self, name: str) -> int | None:
        """One of its counts, or None if that is absent."""
        count: int = getattr(self, name)
        absent = name in self.result.absent if self.result else self.remote and not count
        return None if absent else count

    @property
    def choice(self) -> str:
        """Such as "#0" to "#3" for a request's four samples, as in its results, and "" if it has only one."""
        request = self.request
        return f"#{request.choice or 0}" if isinstance(request, Request) and request.n > 1 else ""

    @property
    def name(self) -> str:
        return f"{self.id} {choice}" if (choice := self.choice) else self.id

    @property
    def tokens_per_s(self) -> float | None:
        forced = len(self.request.forced_tokens) if isinstance(self.request, Request) else 0
        if (later := self.new_tokens - forced - 1) < 1:  # forced tokens come together with the first
            return None
        if self.result:
            return ratio(later, self.result.decode_s)
        return ratio(later, self.last_token_at - (self.first_token_at or 0.0))

    @property
    def draft_efficiency(self) -> float | None:
        return ratio(self.accepted_draft_tokens, self.draft_tokens)

    @property
    def error(self) -> str | None:
        return self.result.error if self.result else None

    def timings(self, now: float) -> tuple[float | None, float | None, float | None]:
        """Seconds in the queue, in prefill and in decode: so far, or None for a stage not reached."""
        if self.result:
            return self.result.told("queue_s"), self.result.prefill_s, self.result.decode_s

        def between(start: float | None, end: float | None) -> float | None:
            return None if start is None else max(0.0, (now if end is None else end) - start)

        if self.remote:  # the time to the first token is all that can be seen from here
            return None, between(self.queued_at, self.first_token_at), between(self.first_token_at, None)
        return (
            between(self.queued_at, self.started_at),
            between(self.started_at, self.first_token_at),
            between(self.first_token_at, None),
        )

    def words(self) -> list[str]:
        return [
            self.id,
            *(text for _, text in self.turns()),
            *map(str, self.request.meta.values()),
            self.text,
        ]

    def turns(self) -> list[tuple[str, str]]:
        """The prompt as (role, text) pairs. The role is "" where the prompt is not a chat."""
        request = self.request
        if isinstance(request, Unreadable):
            return []
        if request.token_ids is not None:
            return [("", " ".join(map(str, request.token_ids)))]
        if not is_chat(request):
            return [("", request.prompt or "")]
        messages = with_system(messages_of(request), request.system)
        return [(str(each.get("role", "")), _content(each)) for each in messages]


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", part) if isinstance(part, dict) else part) for part in content)
    return "" if content is None else str(content)
