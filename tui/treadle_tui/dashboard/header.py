"""The top of the screen: the model, the clock and the run's totals."""

from collections import deque
from collections.abc import Sequence
from pathlib import PurePath

from rich.segment import Segment
from rich.style import Style

from treadle.events import Gpu
from treadle.runs.report import ratio
from treadle_tui.board import Board
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, box, fit, graph, length, meter, side_by_side, spread
from treadle_tui.dashboard.palette import Palette, Palettes
from treadle_tui.pace import recent
from treadle_tui.text import bytes_done, clock, counted, percent, rate, visible

FOUR_BOXES_FROM = 140  # columns
LISTS_FROM = 4  # lines inside a box
# Totals are easier to read, and cheaper to draw, when they change less often than the rows.
TOTALS_EVERY_S = 0.5


class Header(Canvas):
    """A title line, and boxes in whatever height is left."""

    def __init__(self, board: Board, palettes: Palettes):
        super().__init__()
        self._board = board
        self._palettes = palettes
        self._drawn_for: object = None
        self._lines: list[Line] = []

    def draw(self, width: int, height: int) -> list[Line]:
        board, now = self._board, self._board.clock()
        # The counts must never disagree with the rows, so a change of stage does not wait for the clock.
        counts = (board.finished, board.running, board.stages["prefill"], board.stages["paused"])
        moment = (width, height, counts, board.ready or board.loading, board.over or now // TOTALS_EVERY_S)
        halted_at = board.clock.standing and now
        if (moment, halted_at, board.total, self._palettes.plain.text) != self._drawn_for:
            self._drawn_for = moment, halted_at, board.total, self._palettes.plain.text
            self._lines = [_title(board, now, width, self._palettes.band)]
            if height > 4:
                boxes = _totals if board.ready else _loading
                self._lines += boxes(board, now, width, height - 3, self._palettes.plain)
        return self._lines


def _title(board: Board, now: float, width: int, ink: Palette) -> Line:
    name = visible(PurePath(board.model).name or board.model)
    left = [Segment(" treadle  ", ink.brand), Segment(name, ink.strong)]
    elapsed = clock(board.elapsed(now))
    if not board.ready:
        right = [Segment(" loading ", ink.muted)]
    elif board.over and (not board.total or board.added(board.total)):
        right = [Segment(" ready ", ink.done)]
    elif board.clock.standing:
        right = [Segment(" halted at ", ink.prefill), Segment(f"{elapsed} ", ink.strong)]
    elif board.over:
        right = [Segment(" finished in ", ink.done), Segment(f"{elapsed} ", ink.strong)]
    else:
        right = [Segment(f" {elapsed} ", ink.strong)]
        if (seconds := board.seconds_left()) is not None:
            right.append(Segment(f" about {clock(seconds + 1)} left ", ink.muted))
    if ready := board.ready:
        engine = ready.engine
        facts = [engine.weights, f"{engine.backend} {engine.instruction_set} ×{ready.threads}"]
        if engine.url:
            facts = [visible(engine.url)]
        if not ready.has_template:
            facts.insert(0, "raw text: no chat template")
        if ready.replicas:
            facts.insert(0, counted(ready.replicas, "replica"))
        if board.last_step and board.last_step.gpus:
            facts.insert(0, _gpus(board.last_step.gpus, width))
        if headline := board.headline():
            facts.insert(0, headline)
        if width >= FOUR_BOXES_FROM and not engine.url:
            facts += [f"kv {engine.kv}", f"batch up to {ready.max_batch}"]
            facts += [f"step {board.last_step.step:,}"] if board.last_step else []
        for fact in facts:
            if length(left) + len(fact) + 2 + length(right) <= width:
                left.append(Segment(f"  {fact}", ink.muted))
    return fit(spread(left, right, width, ink), width, ink)


def _gpus(gpus: Sequence[Gpu], width: int) -> str:
    """Each one where there is room, and otherwise all together."""
    groups = [[gpu] for gpu in gpus] if width >= FOUR_BOXES_FROM and len(gpus) <= 2 else [list(gpus)]
    facts = []
    for group in groups:
        used, total = sum(gpu.used_bytes for gpu in group), sum(gpu.total_bytes for gpu in group)
        load = sum(gpu.load for gpu in group) / len(group)
        facts.append(f"GPU {used / 1e9:.1f}/{total / 1e9:.0f} GB {percent(load)}")
    return "  ".join(facts)


def _loading(board: Board, now: float, width: int, height: int, ink: Palette) -> list[Line]:
    loading = board.loading
    done, total = (loading.done, loading.total) if loading else (0, 0)
    title = f"{loading.stage}ing" if loading else "opening"
    if loading and loading.stage == "load" and done >= total:
        title = "warming up"
    amount = [Segment(f" {bytes_done(done, total)}", ink.text)] if total else []
    body = [
        spread([Segment(visible(board.model), ink.muted)], amount, width - 4, ink),
        meter([(done, ink.done)], total, width - 4, ink),
    ]
    note = [Segment(percent(done / total), ink.strong)] if total else []
    return box([Segment(title, ink.strong)], note, _centred(body, height), width, ink)


def _totals(board: Board, now: float, width: int, height: int, ink: Palette) -> list[Line]:
    pace = board.pace

    def speed(name: str, rates: deque[float], value: float | None, style: Style, width: int) -> list[Line]:
        note = [Segment(rate(value), ink.strong), Segment(" tok/s", ink.muted)]
        if board.over and width > 34:
            note.insert(0, Segment("mean ", ink.muted))
        return box([Segment(name, style)], note, graph(rates, width - 4, height, style), width, ink)

    if width >= FOUR_BOXES_FROM:
        jobs_width = cache_width = min(44, width // 4)
    else:
        jobs_width, cache_width = (width + 1) * 35 // 100, (width + 1) * 31 // 100
    middle = width - jobs_width - cache_width
    prefill_width = middle // 2 if width >= FOUR_BOXES_FROM else 0
    boxes = [_jobs(board, jobs_width, height, ink)]
    if prefill_width:
        prefill = ratio(pace.prefill_tokens, board.elapsed(now)) if board.over else recent(pace.prefill_rates)
        boxes.append(
            speed(
                "prefill", pace.prefill_rates, None if board.remote else prefill, ink.prefill, prefill_width
            )
        )
    boxes.append(
        speed("output", pace.output_rates, board.output_rate(), ink.generating, middle - prefill_width)
    )
    boxes.append(_cache(board, cache_width, height, ink))
    return side_by_side(*boxes)


def _jobs(board: Board, width: int, height: int, ink: Palette) -> list[Line]:
    stages, inner = board.stages, width - 4
    done = board.finished - stages["error"] - stages["cancelled"]
    counts = {
        "done": (done, ink.done),
        "failed": (stages["error"], ink.error),
        "cancelled": (stages["cancelled"], ink.muted),
        "generating": (stages["generating"], ink.generating),
        "prefill": (stages["prefill"], ink.prefill),
    }
    body = [meter(list(counts.values()), board.total, inner, ink)]
    counts |= {"waiting": (stages["waiting"], ink.text), "running": (board.running, ink.generating)}

    def figure(name: str) -> Line:
        count, style = counts[name]
        return _figure(_short(count), name, style if count else ink.muted, ink)

    counts["paused"] = (stages["paused"], ink.cached)
    if height >= LISTS_FROM:
        last = "paused" if stages["paused"] else "cancelled"
        pairs = (("generating", "done"), ("prefill", "failed"), ("waiting", last))
        body += [fit(figure(left), inner // 2, ink) + figure(right) for left, right in pairs]
    elif board.over:
        body.append(_pair(figure("done"), figure("cancelled") if stages["cancelled"] else [], inner, ink))
    else:
        body.append(_pair(figure("running"), figure("waiting"), inner, ink))
    title = figure("failed") if stages["error"] and height < LISTS_FROM else [Segment("jobs", ink.done)]
    note = [Segment(f"{board.finished:,}", ink.strong), Segment(f"/{board.total:,}", ink.muted)]
    return box(title, note, _centred(body, height), width, ink)


def _cache(board: Board, width: int, height: int, ink: Palette) -> list[Line]:
    step, inner = board.last_step, width - 4
    pages, page_tokens = (board.ready.pages, board.ready.page_tokens) if board.ready else (0, 0)
    held, kept = (step.held_pages, step.cached_pages) if step else (0, 0)
    hits = _figure(percent(board.hit_rate), "hits", ink.text, ink)
    drafts = _figure(percent(board.draft_efficiency), "drafts", ink.text, ink)
    body = [meter([(held, ink.generating), (kept, ink.cached)], pages, inner, ink)]
    if height >= LISTS_FROM and not board.remote:
        pairs = (
            (_figure(_short(held * page_tokens), "held", ink.generating, ink), hits),
            (_figure(_short(kept * page_tokens), "reusable", ink.cached, ink), drafts),
            (
                _figure(_short((pages - held - kept) * page_tokens), "free", ink.text, ink),
                _figure(_short(board.preemptions), "preempted", ink.text, ink),
            ),
        )
        body += [fit(left, inner // 2, ink) + right for left, right in pairs]
    else:
        body.append(_pair(hits, drafts, inner, ink))
    note = [Segment(percent(ratio(held, pages)), ink.strong), Segment(" held", ink.muted)]
    return box([Segment("cache", ink.cached)], note, _centred(body, height), width, ink)


def _short(count: int) -> str:
    return f"{count:,}" if count < 10_000 else f"{count / 1000:.{int(count < 99_950)}f}k"


def _figure(value: str, label: str, style: Style, ink: Palette) -> Line:
    return [Segment(value, style), Segment(f" {label}", ink.muted)]


def _pair(left: Line, right: Line, width: int, ink: Palette) -> Line:
    """Both figures, or where they would touch, the first."""
    return spread(left, right, width, ink) if length(left) + length(right) < width else left


def _centred(body: list[Line], height: int) -> list[Line]:
    above = (height - len(body)) // 2
    return [body[y - above] if 0 <= y - above < len(body) else [] for y in range(height)]
