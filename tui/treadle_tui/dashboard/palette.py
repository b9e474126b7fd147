"""The dashboard's colours."""

from functools import cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme

THEME = Theme(
    name="treadle",
    primary="#7aa2f7",
    secondary="#bb9af7",
    accent="#ff9e64",
    success="#9ece6a",
    warning="#e0af68",
    error="#f7768e",
    foreground="#d5daf0",
    background="#15161e",
    surface="#15161e",
    panel="#232637",
)
LIGHT_THEME = Theme(
    name="treadle-light",
    primary="#2e5cc5",
    secondary="#7c45c4",
    accent="#b85200",
    success="#38761d",
    warning="#8f6400",
    error="#c62848",
    foreground="#14172a",
    background="#fafafc",
    surface="#fafafc",
    panel="#e3e6f0",
    dark=False,
)


class Palette:
    """A theme's colours on one background. Each style is complete, so drawing never has to combine two."""

    def __init__(self, theme: Theme, background: Color):
        self.mix(theme, background)

    def mix(self, theme: Theme, background: Color) -> None:
        foreground = _colour(theme.foreground)

        def ink(colour: Color, bold: bool = False) -> Style:
            return Style(color=colour.rich_color, bgcolor=background.rich_color, bold=bold or None)

        self.text = ink(foreground)
        self.strong = ink(foreground, bold=True)
        self.settled = ink(background.blend(foreground, 0.74))
        self.muted = ink(background.blend(foreground, 0.58))
        self.faint = ink(background.blend(foreground, 0.22))
        self.brand = ink(_colour(theme.accent), bold=True)
        self.done = ink(_colour(theme.primary))
        self.cached = ink(_colour(theme.secondary))
        self.done_earlier = ink(background.blend(_colour(theme.primary), 0.55))
        self.cached_earlier = ink(background.blend(_colour(theme.secondary), 0.55))
        self.generating = ink(_colour(theme.success))
        self.prefill = ink(_colour(theme.warning))
        self.error = ink(_colour(theme.error))

        def marker(colour: str | None, attributes: str) -> Style:
            """With an attribute too, since colour may be off."""
            tint = background.blend(_colour(colour), 0.2).rich_color
            return Style(color=_colour(colour).rich_color, bgcolor=tint) + Style.parse(attributes)

        self.fresh = marker(theme.success, "bold underline")
        self.doubtful = marker(theme.warning, "italic")
        self.unlikely = marker(theme.error, "bold underline")
        self.drafted = marker(theme.success, "underline")
        self.forced = marker(theme.accent, "bold")
        self.healed = marker(theme.secondary, "italic")
        self._stages = {
            "waiting": self.muted,
            "prefill": self.prefill,
            "generating": self.generating,
            "paused": self.cached,
            "cancelled": self.muted,
            "error": self.error,
        }

    def stage(self, name: str) -> Style:
        return self._stages.get(name, self.done)


class Palettes:
    def __init__(self, theme: Theme):
        self.plain, self.band, self.selected = (Palette(theme, each) for each in _backgrounds(theme))

    def switch(self, theme: Theme) -> None:
        """In place, since every widget holds on to its palette."""
        for palette, background in zip(
            (self.plain, self.band, self.selected), _backgrounds(theme), strict=True
        ):
            palette.mix(theme, background)


def _backgrounds(theme: Theme) -> tuple[Color, Color, Color]:
    background = _colour(theme.background)
    return background, _colour(theme.panel), background.blend(_colour(theme.primary), 0.2)


@cache
def _colour(name: str) -> Color:
    return Color.parse(name)
