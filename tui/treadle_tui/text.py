"""How text and numbers are written, in every mode."""

import re

import msgspec

ABSENT = "-"
EIGHTHS = " ▁▂▃▄▅▆▇█"

NO_TEMPLATE = "the model has no chat template, so prompts are completed as raw text; see --chat-template"
# What a terminal would obey or hide: controls, direction marks, line separators and lone surrogates.
UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_MARKS = {chr(code): chr(0x2400 + code) for code in range(0x20)} | {"\x7f": "␡", "\n": "↵", "\t": "→"}


def visible(text: str, keep: str = "") -> str:
    """Replaces each character that a terminal would obey or hide with a mark, except those in `keep`."""
    if text.isprintable():
        return text

    def mark(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else _MARKS.get(character) or f"<U+{ord(character):04X}>"

    return UNPRINTABLE.sub(mark, text)


def json_line(value: object) -> str:
    """In which nothing could act on a terminal."""
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{fraction:.0%}"


def rate(per_second: float | None) -> str:
    if per_second is None:
        return ABSENT
    return f"{per_second:.1f}" if 0 < per_second < 9.95 else f"{per_second:,.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 100 else clock(seconds)


def milliseconds(value: float | None) -> str:
    """A number of them, to at least three digits."""
    return ABSENT if value is None else f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def bytes_done(done: int, total: int) -> str:
    return f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB"


def draft_outcome(accepted: int, drafted: int) -> str:
    return f"{accepted:,} of {drafted:,} accepted, {percent(accepted / drafted)}" if drafted else "none"


def whole(count: int | None) -> str:
    return ABSENT if count is None else f"{count:,}"


def counted(count: int | None, noun: str) -> str:
    return f"{whole(count)} {noun}{'' if count == 1 else 's'}"
