"""Everything that a key can do. The help screen and the command palette are made from this."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from treadle_tui.dashboard.app import Dashboard

# Where an action's keys work. The table, the details and the prompt box bind their own.
Scope = Literal["anywhere", "panel", "tokens", "candidates", "own"]


class Action(NamedTuple):
    label: str  # its keys, as people write them
    text: str
    run: Callable[["Dashboard"], object] | None = None
    keys: str = ""  # as Textual names them, where that differs
    scope: Scope = "anywhere"


def _view(key: str, name: str, text: str) -> Action:
    return Action(key, f"{name}: {text}", lambda app: app.show_view(name))


GROUPS = {
    "jobs": [
        Action("↑ ↓  k j", "move; or click a row, or turn the wheel"),
        Action("PgUp PgDn  g G", "move by a page; go to the first or last job"),
        Action("enter", "open the job's details", lambda app: app.table.action_open(), scope="own"),
        Action("← →  h l  tab", "in details: another job; the next pane"),
        Action("f", "follow the running jobs, or stop", lambda app: app.table.action_follow(), scope="own"),
        Action("/", "filter by a stage or any text; ! negates", lambda app: app.start_filter(), scope="own"),
        Action("s", "sort by the next column", lambda app: app.table.action_sort(), scope="own"),
        Action("r", "reverse the order", lambda app: app.table.action_reverse(), scope="own"),
        Action("p", "pause the job, or resume it; the others go on", lambda app: app.pause_job()),
        Action("x", "cancel the job; its text so far is kept", lambda app: app.cancel_job()),
    ],
    "debugger": [
        Action("space", "halt the whole engine, or let it go on", lambda app: app.debugging.toggle()),
        Action("n", "take one step", lambda app: app.debugging.step()),
        Action("N", "take a number of steps", lambda app: app.debugging.ask_steps()),
        Action("u", "run until the job does something", lambda app: app.debugging.until()),
        Action("c", "continue, up to a breakpoint", lambda app: app.debugging.go()),
        Action("[", "look at the step before", lambda app: app.debugging.look(-1), "left_square_bracket"),
        Action("]", "look at the step after", lambda app: app.debugging.look(1), "right_square_bracket"),
        Action("{", "look 10 steps back", lambda app: app.debugging.look(-10), "left_curly_bracket"),
        Action("}", "look 10 steps on", lambda app: app.debugging.look(10), "right_curly_bracket"),
        Action("b", "set a breakpoint, or remove one", lambda app: app.debugging.ask_breakpoint()),
        Action("B", "remove all breakpoints", lambda app: app.debugging.clear_breakpoints()),
        Action("D", "turn drafting off or on", lambda app: app.debugging.toggle_drafts()),
        Action("L", "change the batch limit", lambda app: app.debugging.ask_batch_limit()),
    ],
    "views": [
        _view("1", "step", "its batch, its waits and its time"),
        _view("2", "events", "all that the step told, raw"),
        _view("3", "tokens", "inspect the job's tokens and their candidates"),
        _view("4", "drafts", "what was proposed, accepted and rejected"),
        _view("5", "cache", "a map of its pages"),
        _view("6", "prompt", "the exact text after the chat template"),
        _view("7", "chat", "the conversation, and samples side by side"),
        Action(
            "tab", "give the arrows to the view, or the table", lambda app: app.swap_focus(), scope="panel"
        ),
        Action("esc", "close the view or the details", lambda app: app.go_back(), "escape"),
    ],
    "tokens": [
        Action("←  h", "the token before", lambda app: app.debugging.move(-1), "left h", "tokens"),
        Action("→  l", "the token after", lambda app: app.debugging.move(1), "right l", "tokens"),
        Action("PgUp PgDn  g G", "move by a line; go to the first or last token"),
        Action(
            "<", "the last token below 10%", lambda app: app.debugging.seek(-1), "less_than_sign", "tokens"
        ),
        Action(
            ">", "the next one below 10%", lambda app: app.debugging.seek(1), "greater_than_sign", "tokens"
        ),
        Action(
            "m", "colour by probability, or by origin", lambda app: app.debugging.recolour(), "", "tokens"
        ),
        Action("↑ ↓  k j", "choose a candidate"),
        Action("enter", "branch: force that candidate", lambda app: app.talking.branch(), "", "candidates"),
        Action("=", "branch: force a token id", lambda app: app.talking.ask_token(), "equals_sign", "tokens"),
    ],
    "talk": [
        Action("i", "type a prompt; it goes ahead of the batch", lambda app: app.talking.write()),
        Action("a", "reply to the job's answer", lambda app: app.talking.reply()),
        Action("R", "regenerate the job, with another seed", lambda app: app.talking.regenerate()),
        Action("e", "edit the job's prompt, and send it again", lambda app: app.talking.edit()),
        Action("o", "change a setting: sampling, system, n, raw…", lambda app: app.talking.choose_setting()),
        Action("+", "add a prompt file to the queue", lambda app: app.talking.ask_file(), "plus"),
        Action("y", "copy the job's text", lambda app: app.talking.copy()),
        Action("w", "save the job's text", lambda app: app.talking.ask_to_save_text()),
        Action("W", "save the conversation as a prompt file", lambda app: app.talking.ask_to_save_chat()),
    ],
    "prompt box": [
        Action("enter  esc", "send; leave the box"),
        Action("ctrl+j", "a new line; so is shift+enter, where it is told apart"),
        Action("↑ ↓", "earlier and later prompts"),
        Action("ctrl+n", "start a new conversation, or reply after all"),
        Action("ctrl+r  ctrl+o", "regenerate; change a setting"),
    ],
    "screen": [
        Action("v", "show or hide the charts of latency and cache", lambda app: app.toggle_charts()),
        Action("t", "switch between the dark and light themes", lambda app: app.toggle_theme()),
        Action("ctrl+p", "find any of these by name"),
        Action("?  f1", "help", lambda app: app.show_help(), "question_mark f1"),
        Action("q  ctrl+c", "quit; the same command resumes the run", lambda app: app.exit(), "q"),
    ],
}
BY_KEY = {
    key: action
    for actions in GROUPS.values()
    for action in actions
    if action.run and action.scope != "own"
    for key in (action.keys or action.label).split()
}
