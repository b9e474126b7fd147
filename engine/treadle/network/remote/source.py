"""Sends each job to a server as one streamed call, and tries again when that fails."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.errors import OptionError, RequestError
from treadle.events import Finished, FinishReason, Provenance, Queued, Ready, Result, Waiting
from treadle.network.relay import Relay, Submission
from treadle.network.remote.address import base_url, key_for
from treadle.network.remote.answer import TOLD, Answer, AttemptError, message_of
from treadle.network.remote.dialect import Card, Dialect
from treadle.network.system import KEY_VARIABLE, allow_many_connections
from treadle.request import Request, Unreadable, job_id

MAX_CONNECTIONS = 1000
MAX_REPLY_BYTES = 8 << 20  # of an error, or of the list of models
MESSAGE_CHARACTERS = 400


class Patience(Struct, frozen=True):
    retries: int = 4
    first_wait_s: float = 0.5  # it doubles with each retry
    longest_wait_s: float = 60.0  # whatever Retry-After says
    connect_s: float = 10.0
    silence_s: float = 300.0
    loading_s: float = 300.0  # for a server that answers 503 at the start

    def wait_s(self, retry: int, asked: float | None) -> float:
        """Jobs that failed together do not come back together."""
        own = self.first_wait_s * 2**retry * random.uniform(0.75, 1.25)
        return min(max(own, asked or 0.0), self.longest_wait_s)


class _Cards(Struct):
    data: list[Card]


class Remote(Relay):
    """With no `model` it asks for the first that the server lists."""

    def __init__(self, url: str, model: str | None = None, seed: int = 0, patience: Patience | None = None):
        self.url = base_url(url)
        self._key = key_for(self.url)
        self._model, self._seed = model, seed
        self._patience = patience or Patience()
        self._session: aiohttp.ClientSession | None = None
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._cancelled: set[int] = set()
        self._heard = 0.0  # when the server last sent anything, to any job
        allow_many_connections()
        super().__init__()

    async def _connect(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self._patience.connect_s),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
        )
        card = await self._find_model()
        engine = Provenance(card.id, "", "", "", "", "", "", replayable=False)
        if card.owned_by == "treadle":
            engine = msgspec.convert(card.engine, Provenance)
        self._dialect = Dialect(card, replace(engine, model=card.id, url=self.url), self._seed)
        self._ready = Ready(self._dialect.engine, 0, card.max_model_len or 0, 0, 0, 0, perf_counter())
        self._publish(self._ready)

    async def _disconnect(self) -> None:
        if self._session:
            await self._session.close()

    def _accept(self, submission: Submission) -> None:
        self._jobs[submission.job] = self._tasks.create_task(self._carry_out(submission))

    def _obey(self, command: str, job: int) -> None:
        if job not in self._jobs:
            return
        if command == "cancel":
            self._cancelled.add(job)
            self._loop.call_soon(self._jobs[job].cancel)  # by then it has begun, and so can give its result
        elif command == "pause":
            self._publish(Waiting(job, "a job on a server cannot be paused"))

    async def _find_model(self) -> Card:
        try:
            cards = await self._list_models()
        except AttemptError as error:
            if not (self._model and error.cause in {"404", "405", "reply"}):
                hint = f"; the key comes from {KEY_VARIABLE}" * (error.cause in {"401", "403"})
                raise OptionError(f"{self.url}/models: {self._fit_to_show(error)}{hint}") from None
            cards = []
        if not (cards or self._model):
            raise OptionError(f"{self.url} lists no models; name one with --model")
        name = self._model or cards[0].id
        unlisted = replace(cards[0], id=name) if cards else Card(name)
        return next((card for card in cards if card.id == name), unlisted)

    async def _list_models(self) -> list[Card]:
        began, retry = perf_counter(), 0
        while True:
            try:
                async with self._calling("GET", "/models") as response:
                    return msgspec.json.decode(await _beginning(response), type=_Cards).data
            except msgspec.DecodeError:
                raise AttemptError("reply", "the reply is not a list of models") from None
            except AttemptError as error:
                loading = error.cause == "503" and perf_counter() - began < self._patience.loading_s
                if not (loading or (error.retry and retry < self._patience.retries)):
                    raise
                await asyncio.sleep(self._patience.wait_s(retry, error.wait_s))
                retry += not loading

    async def _carry_out(self, submission: Submission) -> None:
        job, request = submission.job, submission.request
        released = max(submission.released, self._ready.time)
        attempts: list[Answer] = []
        faults: list[str] = []
        reason: FinishReason = "error"
        problem = None
        try:
            if isinstance(request, Unreadable):
                raise RequestError(request.error)
            route, body = self._dialect.call(request)
            self._publish(Queued(job, job_id(request, job), request, 0, released))
            reason = await self._persist(job, request, route, msgspec.json.encode(body), attempts, faults)
        except (RequestError, AttemptError) as error:
            problem = f"{request.origin}: " * bool(request.origin) + self._fit_to_show(error)
            problem += f" (tried {len(attempts)} times)" * (len(attempts) > 1)
        except asyncio.CancelledError:
            if job not in self._cancelled:
                raise
            reason = "cancelled"
        del self._jobs[job]
        self._cancelled.discard(job)
        now = perf_counter()
        fields: dict[str, Any] = attempts[-1].fields(released, now) if attempts else {"absent": list(TOLD)}
        if isinstance(request, Request):
            fields |= {"occurrence": request.occurrence, "choice": request.choice or 0}
        result = Result(
            id=job_id(request, job),
            finish_reason=reason,
            error=problem,
            released_at=released + self._unix_offset,
            meta=request.meta,
            retries=max(len(attempts) - 1, 0),
            faults=faults,
            engine=self._dialect.engine,
            **fields,
        )
        self._publish(Finished(job, result, now))

    async def _persist(
        self, job: int, request: Request, route: str, body: bytes, attempts: list[Answer], faults: list[str]
    ) -> FinishReason:
        while True:
            attempts.append(answer := Answer(job, request))
            try:
                if self._connections.locked():
                    self._publish(Waiting(job, f"all {MAX_CONNECTIONS:,} connections are in use"))
                async with self._connections:
                    self._publish(Waiting(job, "sent; the server has not answered yet"))
                    return await self._attempt(answer, route, body)
            except AttemptError as error:
                faults.append(error.cause)
                if not error.retry or len(faults) > self._patience.retries:
                    raise
                wait_s = self._patience.wait_s(len(faults) - 1, error.wait_s)
                retry = f"retry {len(faults)} of {self._patience.retries} after {wait_s:.1f} s"
                self._publish(Waiting(job, f"{retry}: {self._fit_to_show(error)}", restarted=True))
                attempts[-1] = Answer(job, request)  # what it had received is void
            await asyncio.sleep(wait_s)

    async def _attempt(self, answer: Answer, route: str, body: bytes) -> FinishReason:
        async with self._calling("POST", route, body) as response:
            if response.content_type in {"application/json", "text/html"}:
                words = message_of(await _beginning(response))
                raise AttemptError("reply", f"the server did not stream its answer: {words}", retry=False)
            async for data in response.content.iter_any():
                self._heard = perf_counter()
                for event in answer.read(data, self._heard):
                    self._publish(event)
        if not answer.finish_reason:
            raise AttemptError("stream", "the stream ended before the answer did")
        return answer.finish_reason

    @asynccontextmanager
    async def _calling(
        self, method: str, route: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Every failure, also while the reply is read, becomes an `AttemptError`."""
        assert self._session
        headers, answered = {"Content-Type": "application/json"} if body else {}, False
        try:
            async with (
                self._unless_silent(),
                # A redirection could take the key and the prompts elsewhere.
                self._session.request(
                    method, self.url + route, data=body, headers=headers, allow_redirects=False
                ) as response,
            ):
                answered = True
                if response.status != 200:
                    raise await _refusal(response)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            if answered:
                raise AttemptError("stream", "the stream broke off") from None
            # Other errors' own words can include the request's headers.
            known = isinstance(error, OSError | aiohttp.ServerDisconnectedError)
            raise AttemptError(
                "connection", f"no connection: {error if known else type(error).__name__}"
            ) from None

    @asynccontextmanager
    async def _unless_silent(self) -> AsyncIterator[None]:
        """A job may wait in a server's queue for any time, as long as the server is answering others."""
        limit, began = self._patience.silence_s, perf_counter()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left := max(began, self._heard) + limit - perf_counter()) > 0:
                timer = self._loop.call_later(left, look)
            else:
                timeout.reschedule(0)

        timer = self._loop.call_later(limit, look)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise AttemptError("timeout", f"the server sent nothing for {limit:g} seconds") from None
        finally:
            timer.cancel()

    def _fit_to_show(self, error: Exception) -> str:
        """Some servers quote the key in their errors."""
        message = str(error).replace(self._key, "[key]") if self._key else str(error)
        return message[:MESSAGE_CHARACTERS]


async def _beginning(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_REPLY_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


async def _refusal(response: aiohttp.ClientResponse) -> AttemptError:
    status, wait_s = response.status, None
    with suppress(ValueError):
        wait_s = float(response.headers.get("Retry-After", ""))
    message = f"the server answered {status}: {message_of(await _beginning(response)) or response.reason}"
    return AttemptError(str(status), message, retry=status in {408, 429} or status >= 500, wait_s=wait_s)
