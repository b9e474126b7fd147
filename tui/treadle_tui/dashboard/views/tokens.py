"""The token inspector: a job's text token by token, and the candidates for the one under the cursor."""

from rich.segment import Segment
from rich.style import Style

from treadle.events import InspectedToken, Inspection
from treadle_tui.dashboard.drawing import Line, cells, head, meter
from treadle_tui.dashboard.palette import Palette
from treadle_tui.dashboard.views.view import Scene, View, flowed, quoted, spelt
from treadle_tui.text import counted, visible

RECOMPUTING = "replaying the job to recompute its tokens…"
UNLIKELY = 0.1
DOUBTFUL = 0.5
BARS_FROM = 110  # cells
_CURSOR = Style(reverse=True)


class PromptView(View):
    def lines(self, scene: Scene) -> list[Line]:
        if not (inspection := scene.debugger.inspection(job := scene.job)):
            return scene.say(RECOMPUTING)
        if not inspection.prompt:
            return scene.say(inspection.error or "", scene.ink.error)
        counts = f": {counted(job.prompt_tokens, 'token')}, {job.cached_tokens:,} from the cache"
        title = f"job {job.number}, exactly as the model sees it{counts if job.prompt_tokens else ''}"
        return scene.say(title) + scene.say(inspection.prompt.replace("\n", "↵\n"), scene.ink.text)


class TokensView(View):
    def __init__(self) -> None:
        self.by_origin = False
        self._inspection = Inspection(0)
        self._place: int | None = None  # None stays on the last token
        self._candidate: int | None = None  # None is the token that was chosen
        self._top = 0
        self._laid_out_for: object = None
        self._rows: list[list[tuple[int, str]]] = []  # of tokens: their places and text
        self._row_of: list[int] = []

    @property
    def place(self) -> int:
        last = len(self._inspection.tokens) - 1
        return last if self._place is None else min(self._place, last)

    def forced(self, job: int, token: int | None = None) -> list[int]:
        """The job's tokens before the cursor, and then this one or else the candidate."""
        tokens = self._inspection.tokens
        if not tokens or self._inspection.key != job:
            return []
        if token is None:
            token = tokens[self.place].candidates[self._candidate_index()].token
        return [*(each.token for each in tokens[: self.place]), token]

    def move(self, places: int) -> None:
        place = max(0, self.place + places)
        self._place, self._candidate = None if place >= len(self._inspection.tokens) - 1 else place, None

    def move_lines(self, lines: int) -> None:
        if self._row_of:
            row = self._rows[min(max(self._row_of[self.place] + lines, 0), len(self._rows) - 1)]
            self.move(row[0][0] - self.place)

    def seek_unlikely(self, direction: int) -> bool:
        tokens = self._inspection.tokens
        for place in range(self.place + direction, len(tokens) if direction > 0 else -1, direction):
            if tokens[place].probability < UNLIKELY:
                self.move(place - self.place)
                return True
        return False

    def choose(self, rows: int) -> None:
        if tokens := self._inspection.tokens:
            self._candidate = (self._candidate_index() + rows) % len(tokens[self.place].candidates)

    def lines(self, scene: Scene) -> list[Line]:
        if not (inspection := scene.debugger.inspection(scene.job)):
            return scene.say(RECOMPUTING)
        if inspection is not self._inspection:
            if inspection.key != self._inspection.key:
                self._place = self._candidate = None
            elif self._place is None:
                self._candidate = None
            self._inspection = inspection
        if not inspection.tokens:
            return scene.say(inspection.error or f"job {scene.job.number} has no tokens yet")
        right = 56 if scene.width >= BARS_FROM else min(42, scene.width // 2 + 4)
        left = max(4, scene.width - right - 3)
        blocks = [(self._text(scene, left), left), (self._candidates(scene, right), right)]
        return scene.columns(blocks, scene.height)

    def _candidate_index(self) -> int:
        token = self._inspection.tokens[self.place]
        chosen = [each.token for each in token.candidates].index(token.token)
        return chosen if self._candidate is None else self._candidate

    def _text(self, scene: Scene, width: int) -> list[Line]:
        ink, tokens, place = scene.ink, self._inspection.tokens, self.place
        self._lay_out(width)
        notes = self._notes(scene, width)
        height, row = max(1, scene.height - len(notes)), self._row_of[place]
        self._top = max(0, min(max(self._top, row - height + 1), row, len(self._rows) - height))

        def segment(at: int, text: str) -> Segment:
            style = self._style(tokens[at], ink)
            return Segment(text, style + _CURSOR if at == place else style)

        lines = [[segment(*piece) for piece in row] for row in self._rows[self._top : self._top + height]]
        return lines + [[]] * (height - len(lines)) + notes

    def _lay_out(self, width: int) -> None:
        if self._laid_out_for == (self._inspection, width):
            return
        self._laid_out_for, self._rows, self._row_of = (self._inspection, width), [[]], []
        rewound, room = {each.place for each in self._inspection.rewinds}, width
        for place, token in enumerate(self._inspection.tokens):
            text = visible(token.text) or "‹"
            size = cells(text) + (place in rewound)
            if size > room and self._rows[-1]:
                self._rows.append([])
                room = width
            self._rows[-1].append((place, "↶" * (place in rewound) + text))
            self._row_of.append(len(self._rows) - 1)
            room = 0 if token.text.endswith("\n") else room - size

    def _notes(self, scene: Scene, width: int) -> list[Line]:
        ink, job, inspection = scene.ink, scene.job, self._inspection
        notes = [(inspection.error, ink.error)] if inspection.error else []
        taken = [quoted(each.text) for each in inspection.rewinds if each.place == self.place]
        if taken:
            notes.append((f"↶ a ban took back {', '.join(taken)}", ink.error))
        if job.held and not job.result:
            notes.append((f"held back: {quoted(job.held)}", ink.prefill))
        if job.new_tokens > len(inspection.tokens) and not (job.result or scene.debugger.halted):
            notes.append(("it has gone on; space catches up", ink.muted))
        names = ("sampled", "drafted", "forced", "healed", "stop")
        legend = zip(names if self.by_origin else ("≥50%", "<50%", "<10%"), self._styles(ink), strict=True)
        keys = [each for name, style in legend for each in (Segment(name, style), Segment(" ", ink.text))]
        return [[Segment(head(text, width), style)] for text, style in notes] + flowed(keys, width)

    def _styles(self, ink: Palette) -> list[Style]:
        """Each differs from the others in more than colour."""
        if self.by_origin:
            return [ink.text, ink.drafted, ink.forced, ink.healed, ink.muted]
        return [ink.text, ink.doubtful, ink.unlikely]

    def _style(self, token: InspectedToken, ink: Palette) -> Style:
        if self.by_origin:
            return self._styles(ink)[("sampled", "drafted", "forced", "healed", "stop").index(token.origin)]
        return self._styles(ink)[(token.probability < DOUBTFUL) + (token.probability < UNLIKELY)]

    def _candidates(self, scene: Scene, width: int) -> list[Line]:
        ink, tokens, marked = scene.ink, self._inspection.tokens, self._candidate_index()
        token, roomy = tokens[self.place], scene.width >= BARS_FROM
        name_cells = 12 if roomy else 10
        title = [
            Segment(f"token {self.place + 1} of {len(tokens)}  ", ink.strong),
            Segment(f"{token.origin}, {_chance(token.probability)}", ink.text),
        ]
        heading = f"  {'id':>6} {'text':<{name_cells}}{' ' * 9 * roomy} {'raw':>5} final, or cut by"
        rows = []
        for index, each in enumerate(token.candidates):
            style = ink.strong if each.token == token.token else ink.muted if each.removed_by else ink.text
            mark = ("▌" if index == marked else " ") + ("✓" if each.token == token.token else " ")
            bar = meter([(each.raw, ink.done_earlier if each.removed_by else ink.done)], 1, 8, ink)
            rows.append(
                [
                    Segment(mark, ink.brand),
                    Segment(f"{each.token:>6} ", ink.muted),
                    Segment(f"{head(spelt(each.text), name_cells)} ", style),
                    *([*bar, Segment(" ", ink.text)] if roomy else []),
                    Segment(f"{_chance(each.raw):>5} ", style),
                    Segment(each.removed_by, ink.error)
                    if each.removed_by
                    else Segment(f"{_chance(each.final):>5}", ink.generating),
                ]
            )
        top = max(0, marked - (scene.height - 3))
        return [title, [Segment(heading[:width], ink.muted)], *rows[top:]]


def _chance(probability: float) -> str:
    if probability < 0.0001:
        return f"{probability:.0e}" if probability else "0"
    return f"{probability:.{0 if probability >= 0.9995 else 1 if probability >= 0.01 else 2}%}"
