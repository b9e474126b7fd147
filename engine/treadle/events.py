"""What comes out of the engine. Front ends see nothing else.

`job` is the number that `submit` returned: 1, 2, 3 and so on. Every job's last event is one `Finished`.
`time` is `time.perf_counter()` on the engine's thread, less any time for which a debugger has held it.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct

from treadle.commands import Command, Inspect
from treadle.request import Request, Unreadable

# "stop" is from a server that does not say whether it was a token or a string.
FinishReason = Literal[
    "stop_token", "stop_string", "stop", "length", "grammar", "loop", "callback", "cancelled", "error"
]
DraftSource = Literal["grammar", "ngram", "model"]
Origin = Literal["sampled", "drafted", "forced", "healed", "stop"]
TopLogprobs = list[tuple[int, float]]  # tokens, the likeliest first


class Provenance(Struct, frozen=True):
    """Everything besides the request that a job's tokens depend on."""

    model: str
    checkpoint: str  # a hash of the checkpoint's content
    weights: str
    kv: str
    backend: str  # "cpu", "cuda" or "reference"
    instruction_set: str
    version: str
    replayable: bool = True
    rope_scale: float = 1.0
    rope_alpha: float = 1.0
    url: str | None = None  # of a server; what it does not tell is ""
    chat_template: str | None = None  # a hash, if it is not the checkpoint's own
    long_rope: bool = False  # LongRoPE has its factors for long contexts
    experts_per_token: int | None = None


class Result(Struct, frozen=True, kw_only=True):
    """One finished job, and one line of a results file."""

    format: int = 1
    id: str
    occurrence: int = 0  # how many earlier requests had the same id and content
    choice: int = 0
    text: str = ""
    prompt_token_ids: list[int] = []
    token_ids: list[int] = []  # those kept; no stop token
    finish_reason: FinishReason
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    draft_steps: int = 0
    preemptions: int = 0
    released_at: float  # Unix time
    queue_s: float = 0.0  # release to admission
    prefill_s: float = 0.0  # admission to the first token
    decode_s: float = 0.0  # the first token to the last
    itl_ms: list[float] = []  # gaps between tokens; 0 between those of one step
    logprobs: list[float] | None = None  # one a token, from the model's own distribution
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float | None] | None = None  # the first token has none
    prompt_top_logprobs: list[TopLogprobs] | None = None  # where both were asked for
    drafted: list[tuple[int, int]] = []  # the place and length of each run of accepted draft tokens
    meta: Mapping[str, Any] = {}
    request: dict[str, Any] = {}  # flat fields, every value resolved
    adapter: str | None = None  # a hash of the LoRA adapter's content and scale
    replica: int | None = None  # counted from 1
    retries: int = 0
    faults: list[str] = []  # why each failed attempt failed, such as "429" or "replica"
    absent: list[str] = []  # fields that a server did not tell: at their defaults here, and null in a file
    engine: Provenance

    def told(self, name: str) -> Any:
        """A field's value, or None if it is absent."""
        return None if name in self.absent else getattr(self, name)

    def inspection_order(self, key: int = 0) -> Inspect:
        fields = {name: getattr(self, name) for name in ("request", "token_ids", "drafted", "finish_reason")}
        return Inspect(key=key, **fields)


class Loading(Struct, frozen=True):
    stage: Literal["download", "load"]
    done: int  # bytes
    total: int


class Ready(Struct, frozen=True):
    """The model is loaded and warm. Sizes are totals over the replicas, and 0 where a server hides them."""

    engine: Provenance
    threads: int
    context_tokens: int
    page_tokens: int
    pages: int
    max_batch: int
    time: float
    replicas: int = 0
    has_template: bool = True  # if not, prompts are completed as raw text


class Queued(Struct, frozen=True):
    """A job was accepted. One that was refused has only its `Finished`."""

    job: int
    id: str
    request: Request  # resolved, with `max_new_tokens` cut to the room that there is
    prompt_tokens: int  # 0 if a server has yet to tell
    time: float


class Placed(Struct, frozen=True):
    """A job was given to a replica, or moved to another."""

    job: int
    replica: int


class Waiting(Struct, frozen=True):
    """Why a job gets no work now. It holds until the job's next event.

    A job in the queue that has no reason of its own, or "", waits for `Stepped.queue_reason`.
    """

    job: int
    reason: str
    preempted: bool = False  # it was running until now
    paused: bool = False  # until `resume`, which gives another `Waiting`
    restarted: bool = False  # it was lost, and its text and counts begin again


class Prefilled(Struct, frozen=True):
    """A chunk of the prompt is done. After a preemption `total` includes the tokens generated so far."""

    job: int
    computed: int  # the cached ones included
    total: int
    cached: int  # prompt tokens found in the cache when the job first started
    time: float


class Generated(Struct, frozen=True, gc=False):
    """A step gave a job one token or more. The counts are totals so far."""

    job: int
    text: str  # joined, these pieces are the result's text; "" while text is held back
    new_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
    time: float
    first: bool = False
    held: str = ""  # text that waits: for a stop string, a ban, the rest of a character, or other beams
    tokens: tuple[tuple[int, float, TopLogprobs], ...] = ()  # behind `text`, where logprobs are asked for


class Drafted(Struct, frozen=True):
    """A draft was checked. It comes before the step's `Generated`."""

    job: int
    source: DraftSource
    pieces: list[str]  # the text of each token
    accepted: int
    instead: str  # what the model chose after those
    saved_s: float  # an estimate; negative if the draft cost more time than it gained


class Rewound(Struct, frozen=True):
    """A banned string was taken back."""

    job: int
    place: int  # how many tokens stayed
    text: str


class Finished(Struct, frozen=True):
    job: int
    result: Result
    time: float


class Gpu(Struct, frozen=True):
    name: str
    used_bytes: int
    total_bytes: int
    load: float  # the share of recent time that it was working, from 0 to 1


class Stepped(Struct, frozen=True):
    """Closes the events of one step."""

    step: int
    prefill_rows: int
    decode_rows: int
    draft_rows: int
    held_pages: int  # by running jobs
    cached_pages: int  # kept for reuse, and given up on demand
    queue_reason: str
    compute_s: float  # inside the backend
    time: float
    gpus: tuple[Gpu, ...] = ()
    batch: list[tuple[int, int, int, int]] = []  # each job, with its prefill, decode and draft rows
    admitted: list[int] = []
    plan_s: float = 0.0
    draft_s: float = 0.0
    commit_s: float = 0.0

    @property
    def seconds(self) -> float:
        return self.plan_s + self.draft_s + self.compute_s + self.commit_s


class Halted(Struct, frozen=True):
    """The engine takes no step until `Go`, and its clock stands at `time`."""

    reason: str  # "paused", "stepped", or what met a breakpoint
    culprit: int | None  # that job
    time: float


class Continued(Struct, frozen=True):
    time: float
    left_out_s: float  # by which `time` is behind `time.perf_counter()` from now on


class Candidate(Struct, frozen=True):
    token: int
    text: str
    raw: float  # its probability under the model
    final: float  # and after the job's controls
    removed_by: str  # a control, or ""


class InspectedToken(Struct, frozen=True):
    token: int
    text: str
    origin: Origin
    probability: float  # under the model
    candidates: list[Candidate]  # the likeliest first, itself among them


class Inspection(Struct, frozen=True):
    key: int
    prompt: str = ""  # exactly as the model saw it
    tokens: list[InspectedToken] = []  # a stop token is the last
    rewinds: list[Rewound] = []
    error: str | None = None


class CacheMap(Struct, frozen=True):
    holders: list[int]  # of each page: how many sequences hold it, or -1 if it is only cached
    pages: dict[int, list[int]]  # of each running job


class Failed(Struct, frozen=True):
    """The source has stopped for good. Jobs that have not finished by now never will."""

    message: str
    bad_input: bool  # a model or option that the user can correct, not a fault in Treadle


JobEvent = Queued | Placed | Waiting | Prefilled | Generated | Drafted | Rewound | Finished
Event = Loading | Ready | JobEvent | Stepped | Halted | Continued | Inspection | CacheMap | Failed
OnLoading = Callable[[Loading], None]


class Source(Protocol):
    """Takes requests and yields events, from any thread. It never waits for its reader."""

    def submit(self, request: Request | Unreadable) -> int:
        """Returns the job's number. Each of `request.samples()` is a job, and they are numbered in a row."""
        ...

    def cancel(self, job: int) -> None: ...

    def pause(self, job: int) -> None: ...

    def resume(self, job: int) -> None: ...

    def clear_cache(self) -> None:
        """Forgets the prefixes that no job holds, before any job that is submitted later starts."""
        ...

    def debug(self, command: Command) -> None:
        """Only a source with an engine of its own obeys."""
        return

    def poll(self, timeout: float = 0.0) -> list[Event]:
        """The events since the last call, in order. Waits up to `timeout` seconds if there are none."""
        ...

    def close(self) -> None:
        """Stops after the present step. Unfinished jobs get no result."""
        ...
