"""The results file: one self-contained JSON line a job, on disk before the job counts as finished."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct

from treadle.events import Result
from treadle.runs.errors import FileInUseError, OutputFileError, naming
from treadle.runs.output import is_stream
from treadle.runs.schedule import Addition, Key, Level

FORMAT = 1
MAX_LINE_BYTES = 1 << 28
_OPENING = b'{"format":%d,"id":' % FORMAT

Stretch = tuple[int, int, int]  # a part of a run that has no gaps
# Wide enough for any real job, and narrow enough that no sum, square or date made from them overflows.
Amount = Annotated[int, Meta(gt=-(2**53), lt=2**53)]
Lapse = Annotated[float, Meta(gt=-1e12, lt=1e12)]


class Place(Struct, frozen=True, kw_only=True):
    """Where a result stands in its run. Fields may be added, with defaults, but none may change."""

    id: str = ""  # the run's, kept when it resumes
    sitting: int = 1  # one more each time that it resumes
    position: int = 0  # in the input, from 1
    turn: int = 1
    content: str = ""
    level: int = 0
    load: Level = Level()
    paused: bool = False  # so its times say nothing about the engine
    added: Addition | None = None
    spell: int = 0  # one more each time that jobs are added after all had finished
    settings: dict[str, Any] = {}  # the run's
    fields: dict[str, Any] = {}  # the job's

    @property
    def stretch(self) -> Stretch:
        return self.sitting, self.spell, self.level


class Record(Result, frozen=True, kw_only=True):
    """A line of a results file. JSON has no infinity, so a token of probability 0 has a logprob of null."""

    prompt_tokens: Amount = 0
    cached_tokens: Amount = 0
    new_tokens: Amount = 0
    draft_tokens: Amount = 0
    accepted_draft_tokens: Amount = 0
    draft_steps: Amount = 0
    released_at: Annotated[float, Meta(ge=0, lt=1e11)]
    queue_s: Lapse = 0.0
    prefill_s: Lapse = 0.0
    decode_s: Lapse = 0.0
    itl_ms: list[Lapse] = msgspec.field(default_factory=list)
    logprobs: list[float | None] | None = None  # type: ignore[assignment]
    top_logprobs: list[list[tuple[int, float | None]]] | None = None  # type: ignore[assignment]
    run: Place = Place()

    @property
    def key(self) -> Key:
        return self.run.content or self.id, self.occurrence, self.choice, self.run.level

    @property
    def input_order(self) -> tuple[int, ...]:
        return self.run.level, self.run.position, self.occurrence, self.choice, self.run.turn

    @property
    def completed(self) -> bool:
        return self.finish_reason not in {"error", "cancelled"}


class Span(NamedTuple):
    start: int
    length: int


class _Versioned(Struct):
    format: int


_decode_whole = msgspec.json.Decoder(Record).decode


def _encode(record: Record) -> bytes:
    """What a server did not tell is null, so that no script takes it for 0."""
    if record.absent:
        return msgspec.json.encode(msgspec.structs.asdict(record) | dict.fromkeys(record.absent))
    return msgspec.json.encode(record)


def _decode(line: bytes) -> Record:
    try:
        return _decode_whole(line)
    except msgspec.ValidationError:
        fields = msgspec.json.decode(line)
        if not (isinstance(fields, dict) and isinstance(absent := fields.get("absent"), list) and absent):
            raise
        told = {name: value for name, value in fields.items() if name not in absent}
        return _decode_whole(msgspec.json.encode(told))


class Results:
    """Reads a results file, also one that a run is writing or was killed in."""

    def __init__(self, file: IO[bytes], name: str):
        self.name = name
        self._file = file
        self._end = 0  # of the last whole record

    @classmethod
    def open(cls, path: Path) -> "Results":
        with naming("read", path):
            if path.is_file():
                return Results(path.open("rb"), str(path))
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy := tempfile.TemporaryFile())  # noqa: SIM115
            copy.flush()
            return Results(copy, str(path))

    def scan(self) -> Iterator[tuple[Span, Record]]:
        """Every record. A last line that was cut off is passed over; any other bad one raises."""
        with naming("read", self.name), open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            start = 0
            for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE_BYTES), b""), 1):
                if line.strip() and (record := self._parse(line, number)):
                    self._end = start + len(line)
                    yield Span(start, len(line)), record
                start += len(line)

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self.scan())

    def line(self, span: Span) -> bytes:
        with naming("read", self.name):
            return _bare(os.pread(self._file.fileno(), span.length, span.start))

    def read(self, span: Span) -> Record:
        return _decode(self.line(span))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parse(self, line: bytes, number: int) -> Record | None:
        try:
            record = _decode(_bare(line))
            if record.format == FORMAT:
                return record
            problem = f"its format is {record.format}"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        # After a power cut, what was never written may read as zeros.
        written = line.partition(b"\0")[0]
        several = "trailing characters" in problem and written == line  # as where lines end in CR
        cut_off = not (line.endswith(b"\n") or several) and len(line) < MAX_LINE_BYTES
        if cut_off and (
            written.startswith(_OPENING) or (_OPENING.startswith(written) and (written or number > 1))
        ):
            return None
        with suppress(ValueError, RecursionError):
            if (found := msgspec.json.decode(line, type=_Versioned).format) > FORMAT:
                raise OutputFileError(f"{self.name}:{number}: format {found} needs a newer Treadle")
        if not (self._end or written.startswith(_OPENING)):
            raise OutputFileError(f"{self.name} is not a results file (line {number}: {problem})")
        raise OutputFileError(
            f"{self.name}:{number}: this result is damaged ({problem}). "
            "Delete the line, and its job runs again"
        )


class ResultsFile(Results):
    """Holds a results file for one run. It is changed only once there is something to put in it."""

    def __init__(self, path: Path, overwrite: bool = False):
        self.path = path
        self._overwriting = overwrite
        self._tidy = False
        self._stream: IO[bytes] | None = None
        with naming("write", path):
            self._created = not path.exists()
            if not is_stream(path):
                file = _locked(path)
            else:  # a pipe or a device cannot be read back, so the run keeps a copy
                self._stream = path.open("ab", buffering=0)
                file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        super().__init__(file, str(path))

    @property
    def resumable(self) -> bool:
        return self._stream is None

    @property
    def empty(self) -> bool:
        """Of this run's results. It is known once `scan` has ended."""
        return not self._end

    def scan(self) -> Iterator[tuple[Span, Record]]:
        return iter(()) if self._overwriting else super().scan()

    def append(self, records: Sequence[Record]) -> list[Span]:
        """They are on the disk when this returns. Call it only after a whole `scan`."""
        lines = [_encode(record) + b"\n" for record in records]
        descriptor = self._file.fileno()
        with naming("write", self.path):
            if not self._tidy:
                self._cut_to_whole_lines()
            try:
                _write_all(self._file, b"".join(lines))
                if self._stream:
                    _write_all(self._stream, b"".join(lines))
                else:
                    os.fsync(descriptor)
            except OSError:
                os.ftruncate(descriptor, self._end)
                raise
        spans = []
        for line in lines:
            spans.append(Span(self._end, len(line)))
            self._end += len(line)
        return spans

    def keep_only(self, wanted: Callable[[Record], bool]) -> None:
        """Puts a shorter file in this one's place in one step, so that a kill leaves one or the other."""
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.retry")
        with naming("write", draft):
            file = _locked(draft)
            try:
                file.truncate(0)
                shutil.copymode(target, draft)
                for span, record in self.scan():
                    if wanted(record):
                        _write_all(file, self.line(span) + b"\n")
                os.fsync(file.fileno())
                draft.replace(target)
            except BaseException:
                file.close()
                draft.unlink(missing_ok=True)
                raise
        self._file.close()
        self._file, self._end = file, 0

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        elif self._created and self.empty and not self._file.closed:
            self.path.unlink(missing_ok=True)
        super().close()

    def _cut_to_whole_lines(self) -> None:
        descriptor = self._file.fileno()
        os.ftruncate(descriptor, self._end)
        if self._end and os.pread(descriptor, 1, self._end - 1) != b"\n":
            self._end += self._file.write(b"\n")
        if self.resumable:
            with suppress(OSError):  # not every file system can sync a folder
                _sync_folder(self.path.resolve().parent)
        self._tidy, self._overwriting = True, False


def _bare(line: bytes) -> bytes:
    return line.removeprefix(b"\xef\xbb\xbf").strip()


def _locked(path: Path) -> IO[bytes]:
    """The lock ends with the process, however that ends."""
    file = path.open("a+b", buffering=0)
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or its last holder has replaced it
            return file
    file.close()
    raise FileInUseError(f"another run is writing to {path}")


def _write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
