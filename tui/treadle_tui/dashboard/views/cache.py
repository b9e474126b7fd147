"""The cache, one cell a page."""

from collections import Counter
from itertools import groupby

from rich.segment import Segment

from treadle.events import CacheMap
from treadle_tui.dashboard.drawing import Line
from treadle_tui.dashboard.views.view import LABEL_CELLS, Scene, View, flowed
from treadle_tui.text import counted

FREE, CACHED, HELD, SHARED, OWN, OWN_SHARED = "·", "○", "●", "◇", "■", "◆"
PARTNERS_LISTED = 12


class CacheView(View):
    def __init__(self) -> None:
        self._drawn_for: object = None
        self._lines: list[Line] = []

    def lines(self, scene: Scene) -> list[Line]:
        if not (cache := scene.debugger.cache_map()):
            return scene.say("asking the engine…")
        if (
            moment := (cache, scene.job.number, scene.width, scene.height, scene.ink.text)
        ) != self._drawn_for:
            self._drawn_for, self._lines = moment, _map(scene, cache)
        return self._lines


def _map(scene: Scene, cache: CacheMap) -> list[Line]:
    ink, number = scene.ink, scene.job.number
    own = set(cache.pages.get(number, ()))
    marks = [SHARED if count > 1 else (FREE, HELD, CACHED)[count] for count in cache.holders]
    counts = Counter(marks)
    for page in own:
        marks[page] = OWN_SHARED if marks[page] == SHARED else OWN
    styles = {FREE: ink.faint, CACHED: ink.cached, HELD: ink.generating, SHARED: ink.done}
    styles |= {OWN: ink.brand, OWN_SHARED: ink.brand}
    names = {FREE: "free", CACHED: "cached", HELD: "held", SHARED: "shared"}
    legend = [
        Segment(f"{mark} {counts[mark]:,} {name}   ", ink.muted if mark == FREE else styles[mark])
        for mark, name in names.items()
    ]
    size = scene.board.ready.page_tokens if scene.board.ready else 0
    lines = flowed([*legend, Segment(f"{size} tokens a page", ink.muted)], scene.width)
    lines += [*_sharing(scene, cache, own), []]
    margin = len(str(len(marks)))
    room = scene.width - margin - 1
    gap = " " * (2 * len(marks) <= room * (scene.height - len(lines) - 1))  # where they all fit even so
    per_line = max(4, room // (1 + len(gap)) // 4 * 4)
    rows = [(start, marks[start : start + per_line]) for start in range(0, len(marks), per_line)]
    for free, group in groupby(rows, key=lambda row: set(row[1]) == {FREE}):
        stretch = list(group)
        for start, row in stretch[:1] if free else stretch:
            runs = [Segment(gap.join(run) + gap, styles[mark]) for mark, run in groupby(row)]
            lines.append([Segment(f"{start:>{margin}} ", ink.muted), *runs])
        if free and (more := sum(len(row) for _, row in stretch[1:])):
            lines.append([Segment(f"{'':{margin}} and {counted(more, 'more free page')}", ink.muted)])
    return [*lines, [], *_holders(scene, cache)]


def _holders(scene: Scene, cache: CacheMap) -> list[Line]:
    """Each running job's pages, in the order of its text."""
    ink, room, lines = scene.ink, max(1, scene.width - LABEL_CELLS - 12), []
    for job, pages in sorted(cache.pages.items()):
        selected = job == scene.job.number
        alone, shared = (OWN, OWN_SHARED) if selected else (HELD, SHARED)
        marks = "".join(shared if cache.holders[page] > 1 else alone for page in pages[:room])
        styles = {HELD: ink.generating, SHARED: ink.done}
        lines.append(
            [
                Segment(f"job {job}".ljust(LABEL_CELLS), ink.brand if selected else ink.muted),
                Segment(counted(len(pages), "page").ljust(12), ink.text),
                *(Segment("".join(run), styles.get(mark, ink.brand)) for mark, run in groupby(marks)),
            ]
        )
    return lines


def _sharing(scene: Scene, cache: CacheMap, own: set[int]) -> list[Line]:
    label = f"job {scene.job.number}"
    if not own:
        return scene.fact(label, "holds no pages, since it is not running", scene.ink.muted)
    shared = sum(cache.holders[page] > 1 for page in own)
    text = f"{OWN} {counted(len(own) - shared, 'page')} of its own, {OWN_SHARED} {shared:,} shared"
    common = Counter({job: len(own.intersection(pages)) for job, pages in cache.pages.items()})
    del common[scene.job.number]
    lines = scene.fact(label, text, scene.ink.brand)
    for count, group in groupby((+common).most_common(), key=lambda partner: partner[1]):
        jobs = [str(job) for job, _ in group]
        more = f" and {len(jobs) - PARTNERS_LISTED} more" if len(jobs) > PARTNERS_LISTED else ""
        lines += scene.fact("", f"{count:,} with job {', '.join(jobs[:PARTNERS_LISTED])}{more}")
    return lines
