"""The base of the widgets that change in every frame."""

from typing import ClassVar

from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from treadle_tui.dashboard.drawing import Line


class Canvas(ScrollView, can_focus=False):
    """Shows the lines of `draw`, and repaints only those that differ from the last frame's.

    The engine shares the interpreter with the screen, so this skips Textual's styling of each line,
    which costs more than all the rest of a frame. So a canvas can have no CSS border or padding.
    """

    ALLOW_SELECT: ClassVar[bool] = False

    def __init__(self, id: str | None = None):
        super().__init__(id=id)
        self._drawn: list[Line] = []
        self._strips: list[Strip] = []

    def draw(self, width: int, height: int) -> list[Line]:
        """The lines in view, each of exactly `width` cells."""
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.scrollable_content_region.size
        lines = self.draw(width, height) if width and height else []
        if len(lines) != len(self._drawn):
            self._strips = [self._strip(line, width) for line in lines]
            self.refresh()
        elif changed := [y for y, line in enumerate(lines) if line != self._drawn[y]]:
            for y in changed:
                self._strips[y] = self._strip(lines[y], width)
            self.refresh(*(Region(0, y, width, 1) for y in changed))
        self._drawn = lines
        if self.show_vertical_scrollbar:  # Textual does not move a bar that appeared after the scroll
            self.vertical_scrollbar.position = self.scroll_y

    def set_line_count(self, count: int) -> None:
        """Without laying the screen out again, which would repaint all of it."""
        self.set_reactive(Widget.virtual_size, Size(0, count))
        self.vertical_scrollbar.window_virtual_size = count

    def on_resize(self) -> None:
        self.redraw()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.redraw()

    def render_line(self, y: int) -> Strip:
        return self._strips[y] if y < len(self._strips) else Strip([], 0)

    def render_lines(self, crop: Region) -> list[Strip]:
        gutter = self.rich_style  # a crop can reach past the lines, into the scroll bar's column
        return [self.render_line(y).crop_extend(crop.x, crop.right, gutter) for y in crop.line_range]

    def _strip(self, line: Line, width: int) -> Strip:
        strip = Strip(line, width)
        if self.app.no_color:
            for line_filter in self.get_line_filters():
                strip = strip.apply_filter(line_filter, self.background_colors[1])
        return strip
