"""CSV, TSV and Parquet."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from treadle.errors import RequestError
from treadle.request import FIELDS
from treadle.runs.errors import PromptFileError
from treadle.runs.files.layouts import PROMPT_COLUMNS, column_name
from treadle.runs.records import MAX_RECORD_CHARACTERS, TOO_LONG, Row, json_row, parse_json

HEADER_WITHIN_LINES = 20
PARQUET_BATCH_ROWS = 256
DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # no delimiter, so that commas in the only column need no quotes
_HEADER_CHARACTERS = 100_000
_TEXT_FIELDS = {"id", "prompt", "system", "negative_prompt", "regex", "grammar", "lora"}
_MAY_HOLD_JSON = (FIELDS | {"turns", "conversations", "conversation"}) - _TEXT_FIELDS
_THOUSANDS_POINT = re.compile(r"\d{1,3}\.\d{3}")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,\d\d?)")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    sure: bool  # that it is no title and no sentence


def find_header(text: str, field: str | None) -> Header | None:
    """The first row that names a prompt column, unless it is doubtful and a later one is not."""
    wanted = {column_name(field)} if field else PROMPT_COLUMNS
    lines = text[:_HEADER_CHARACTERS].split("\n")
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    doubtful, quotes = None, 0
    for index, (number, line) in enumerate(itertools.islice(filled, HEADER_WITHIN_LINES)):
        within_a_cell, quotes = quotes % 2, quotes + line.count('"') * bool(doubtful)
        for delimiter in () if within_a_cell else (_ONE_COLUMN, *filter(line.__contains__, DELIMITERS)):
            read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            names = [column_name(cell) for cell in next(read([line]))]
            if not wanted.intersection(names):
                continue
            lone = sum(map(bool, names)) == 1
            if not lone and (f"{delimiter} " not in line or _same_width(read(lines[number - 1 :]))):
                return Header(number, delimiter, names, sure=True)
            if lone or not index:
                doubtful = doubtful or Header(number, delimiter, names, sure=False)
    return doubtful


def _same_width(rows: Iterator[list[str]]) -> bool:
    """Whether most rows have as many cells as the first. After "Compare audio, text, and video" few do."""
    first, *others = (len(row) for row in itertools.islice(rows, HEADER_WITHIN_LINES) if "".join(row).strip())
    return 2 * others.count(first) > len(others)


def table_rows(text: str, name: str, field: str | None) -> Iterator[Row]:
    if not (header := find_header(text, field)):
        first = text.lstrip().partition("\n")[0][:100]
        wanted = f"`{field}`" if field else "a prompt column, such as `prompt` or `question`"
        raise PromptFileError(
            f"{name}:1: no header names {wanted}; the table starts with: {first}\n"
            "Name the column with --field, or pass --format text if each line is a prompt"
        )
    names = [each or f"column_{index}" for index, each in enumerate(header.names, 1)]
    if twice := next((each for each, count in Counter(names).items() if count > 1), None):
        raise PromptFileError(f"{name}:{header.line}: two columns are named `{twice}`")
    # A spreadsheet may write thousands of empty columns after the last.
    del names[max(index for index, name in enumerate(header.names, 1) if name) :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = list(itertools.islice(io.StringIO(text), header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    # The reader's own strict mode would also refuse a space after a closing quote.
    delimiter = re.escape(header.delimiter)
    cell = rf' *+(?:"(?:[^"]++|"")*+" *+|(?!")[^{delimiter}\n]*+)'
    well_quoted = re.compile(rf"{cell}(?:{delimiter}{cell})*+\s*")
    end = 0
    for written in reader:
        start, end = end, reader.line_num
        line, cells = header.line + start + 1, [cell.rstrip(" \t\xa0") for cell in written]
        if not well_quoted.fullmatch("".join(lines[start:end])):
            problem = "a cell opens with a quote mark, and does not end with one"
            if end - start > 1:  # the rows after it were swallowed
                raise PromptFileError(f"{name}:{line}: {problem}")
            yield Row(line, error=f'{problem}. Put the whole cell in quotes, and write each inner one as ""')
        elif any(cells) and not _repeats(header, cells):
            yield _row(line, header, names, cells)


def _repeats(header: Header, cells: list[str]) -> bool:
    """As where files were joined."""
    return len(cells) == len(header.names) and all(
        len(cell) < _HEADER_CHARACTERS // 100 and column_name(cell) == name
        for cell, name in zip(cells, header.names, strict=True)
    )


def _row(line: int, header: Header, names: list[str], cells: list[str]) -> Row:
    if sum(map(len, cells)) > MAX_RECORD_CHARACTERS:
        return Row(line, error=TOO_LONG)
    named = len(names)
    if any(cells[named:]):
        return Row(
            line,
            error=f"the row has {len(cells)} cells and the header names {named}. "
            f"A cell that holds {header.delimiter!r} needs quotes",
        )
    columns = itertools.zip_longest(names, header.names[:named], cells[:named], fillvalue="")
    record = {name: _value(name, cell) for name, written, cell in columns if written or cell}
    for name in record.keys() & FIELDS:
        if name.endswith("_tokens") and _THOUSANDS_POINT.fullmatch(str(record[name])):
            return Row(
                line, error=f"`{name}` is {record[name]}, which may mean thousands. Write only its digits"
            )
    return Row(line, record)


def _value(column: str, cell: str) -> Any:
    if column in _MAY_HOLD_JSON and cell.startswith(("[", "{")):
        with suppress(RequestError):
            return parse_json(cell)
    if column in _MAY_HOLD_JSON and column != "stop" and _DECIMAL_COMMA.fullmatch(cell):
        return cell.replace(",", ".")
    return cell or None


def parquet_rows(data: bytes, name: str, max_bytes: int) -> Iterator[Row]:
    """A row's number stands in for its line."""
    try:
        import pyarrow  # type: ignore[import-untyped]
        from pyarrow import parquet
    except ImportError:
        raise PromptFileError(
            f"{name}: Parquet needs pyarrow: pip install '.[parquet]' in Treadle's clone"
        ) from None
    numbers, size = itertools.count(1), 0
    try:
        for batch in parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(PARQUET_BATCH_ROWS):
            if (size := size + batch.nbytes) > max_bytes:
                raise PromptFileError(f"{name}: it unpacks to more than {max_bytes:,} bytes. Split it")
            for record in batch.to_pylist():
                # Through JSON, dates and bytes become what a results file will hold, and the limits apply.
                yield json_row(next(numbers), msgspec.json.encode(record, enc_hook=str).decode())
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise PromptFileError(f"{name}: this Parquet file cannot be read: {error}") from None
