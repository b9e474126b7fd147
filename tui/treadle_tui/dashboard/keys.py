"""Which part of the dashboard has the keys."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from textual import events
from textual.command import CommandList

from treadle_tui.dashboard.actions import BY_KEY

if TYPE_CHECKING:
    from treadle_tui.dashboard.app import Dashboard


def taker(app: "Dashboard", event: events.Key | events.Paste) -> Callable[[], object] | None:
    """What to do for a key, or None to leave it to the widget in focus."""
    key = event.key if isinstance(event, events.Key) else ""
    if key in {"ctrl+c", "ctrl+q", "ctrl+p"}:
        return None
    if app.footer.question:
        return partial(app.footer.take, event)
    if app.writing and key != "f1":
        return partial(app.set_writing, False) if key in {"escape", "tab"} else None
    viewing = None if app.details_open else app.panel.shown
    active = bool(viewing) and app.panel.active
    if not app.details_open and app.table.take(event):
        return lambda: None
    if active and app.debugging.scroll(key):
        return lambda: None
    action = BY_KEY.get(key)
    scopes = {
        "panel": viewing,
        "tokens": viewing == "tokens",
        "candidates": viewing == "tokens" and active,
    }
    if action and action.run and scopes.get(action.scope, True):
        return partial(action.run, app)
    return None


def footer_mode(app: "Dashboard") -> str:
    shown = app.panel.shown
    if app.writing or app.details_open:
        return "writing" if app.writing else "details"
    if app.panel.active:
        return "tokens" if shown == "tokens" else "scrolling"
    if app.session.debugger.halted or app.session.debugger.halting:
        return "halted"
    return "chat" if shown == "chat" else "view" if shown else "table"


def pages_an_empty_list(app: "Dashboard", event: events.Event) -> bool:
    """Textual's command palette fails on that."""
    if not (isinstance(event, events.Key) and event.key in {"pageup", "pagedown"}):
        return False
    return any(not (each.option_count and each.size.height) for each in app.screen.query(CommandList))
