"""What the keys do that add jobs, change their settings or save their text."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from textual.content import Content

from treadle.errors import OptionError
from treadle_tui import chat
from treadle_tui.dashboard.drawing import head
from treadle_tui.flags import JOB_FLAGS
from treadle_tui.job import Job
from treadle_tui.text import counted

if TYPE_CHECKING:
    from treadle_tui.dashboard.app import Dashboard
    from treadle_tui.dashboard.prompt_box import PromptBox

FIRST_SETTINGS = ("temperature", "system", "n", "raw", "max_new_tokens", "top_p", "top_k")
NO_SETTINGS = {"priority", "choice"}
VALUE_CELLS = 24


class Talking:
    def __init__(self, app: "Dashboard"):
        self.box: PromptBox | None = None
        self._app = app
        self._board = app.session.board
        # What Enter in the box does: it replies to a job, sends one again, or else starts a conversation.
        self._replying: int | None = None
        self._editing: int | None = None
        self._decided = False  # by a key, and so not by the selection
        self._titles: object = None

    async def write(self) -> "PromptBox":
        self._chat()
        if not self.box:
            from treadle_tui.dashboard.prompt_box import PromptBox

            keys = {"enter": self._send, "ctrl+n": self._toggle_reply}
            keys |= {"ctrl+r": self.regenerate, "ctrl+o": self.choose_setting}
            self.box = PromptBox({key: partial(self._app.attempt, run) for key, run in keys.items()})
            await self._app.footer.screen.mount(self.box, before=self._app.footer)
        self._app.set_writing(True)
        self.update()
        return self.box

    async def reply(self) -> None:
        job = self._answered(self._app.job)
        await self.write()
        self._replying, self._editing, self._decided = job.number, None, True
        self._app.show_view("chat")

    async def edit(self) -> None:
        if not (turns := (job := self._app.job).turns()):
            raise OptionError(f"job {job.number} has no prompt")
        (await self.write()).put(turns[-1][1])
        self._replying, self._editing, self._decided = None, job.number, True

    def update(self) -> None:
        """Until typing begins, the box offers a reply to the selected job, if that is a finished chat."""
        if not self.box:
            return
        settings = self._chat().settings
        if not (self._decided or self.box.text):
            job = self._app.table.selected
            own = self._board.total and self._board.added(job.number) in {"typed", "branch"}
            replies = own and job.result and not job.error and not settings.get("raw")
            self._replying = job.number if replies else None
        title = "new prompt, raw" if settings.get("raw") else "new conversation"
        if self._editing or self._replying:
            title = f"edit job {self._editing}" if self._editing else f"reply to job {self._replying}"
        listed = " ".join(
            f"{name}={head(self._chat().written(name), VALUE_CELLS).rstrip()}" for name in settings
        )
        if (title, listed) != self._titles:
            self._titles = title, listed
            self.box.border_title, self.box.border_subtitle = Content(title), Content(listed)

    def regenerate(self) -> None:
        self._show(self._chat().again(self._app.job))

    def branch(self, token: int | None = None) -> None:
        job, adding = self._app.job, self._chat()
        if not (tokens := self._app.debugging.tokens().forced(job.number, token)):
            raise OptionError(f"job {job.number} has no token to replace yet")
        [number] = adding.branch(job, tokens)
        self._app.table.select(number)
        waits = "; it starts with the next step" if self._app.session.debugger.halted else ""
        self._app.footer.say(f"job {number} branches from job {job.number} at token {len(tokens)}{waits}")

    def ask_token(self) -> None:
        def force(text: str) -> None:
            if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text):
                raise OptionError("expected a token's id")
            self.branch(int(text))

        self._app.ask("force", "the id of a token, in place of the one under the cursor", force)

    def choose_setting(self) -> None:
        given, debugging = self._chat().settings, self._app.debugging
        names = [
            name for name in dict.fromkeys((*FIRST_SETTINGS, *given, *JOB_FLAGS)) if name not in NO_SETTINGS
        ]
        choices: list[tuple[str, Callable[[], object], str]] = [
            (name, partial(self._ask_setting, name), _about(name)) for name in names
        ]
        choices[len(FIRST_SETTINGS) : len(FIRST_SETTINGS)] = [
            ("drafts", debugging.toggle_drafts, "Turn drafting off or on, for every job."),
            ("max_batch", debugging.ask_batch_limit, "The most jobs that run at once."),
        ]
        self._app.choose(choices, "Which setting?")

    def ask_file(self) -> None:
        def add(name: str) -> None:
            numbers = adding.add_file(name.strip())
            self._app.footer.say(f"added {counted(len(numbers), 'job')}, from job {numbers[0]}")

        adding = self._chat()
        self._app.ask("add", "the name of a prompt file", add)

    def copy(self) -> None:
        self._app.copy_to_clipboard(text := self._app.job.text)
        self._app.footer.say(
            f"copied {counted(len(text), 'character')}; w saves them, if the terminal will not"
        )

    def ask_to_save_text(self) -> None:
        self._ask_to_save("text", ".txt", chat.save_text)

    def ask_to_save_chat(self) -> None:
        self._ask_to_save("conversation", ".jsonl", chat.save_conversation)

    def _chat(self) -> chat.Chat:
        if not self._app.session.chat:
            raise OptionError("a server's jobs come from its clients; `treadle chat --url` is one")
        return self._app.session.chat

    def _ask_to_save(self, what: str, suffix: str, save: Callable[[Job, str], None]) -> None:
        def answer(text: str) -> None:
            save(self._board.job(number), name := text.strip() or usual)
            self._app.footer.say(f"saved the {what} in {name}")

        number = self._app.job.number
        usual = f"job-{number}{suffix}"
        self._app.ask(f"save the {what} in", usual, answer)

    def _ask_setting(self, name: str) -> None:
        def change(text: str) -> None:
            self._chat().change(name, text.strip())
            self._app.footer.say(
                f"{name} is {self._chat().written(name) or 'the default'} for what you send next"
            )

        hint = f"{'true or false. ' * (name == 'raw')}{_about(name)}"
        self._app.ask(f"{name} =", hint, change, self._chat().written(name))

    def _answered(self, job: Job) -> Job:
        if not job.result or job.error:
            raise OptionError(
                f"job {job.number} has {'no answer' if job.error else 'not finished its answer'}"
            )
        return job

    def _toggle_reply(self) -> None:
        fresh = self._replying or self._editing or not self._board.total
        self._replying = None if fresh else self._answered(self._app.job).number
        self._editing, self._decided = None, True

    def _send(self) -> None:
        assert self.box
        if not (text := self.box.text).strip():
            return
        if self._editing:
            numbers = self._chat().again(self._board.job(self._editing), text)
        elif self._replying:
            numbers = self._chat().reply(self._board.job(self._replying), text)
        else:
            numbers = self._chat().ask(text)
        self.box.note_sent()
        self._replying, self._editing, self._decided = None, None, False
        self._show(numbers)

    def _show(self, numbers: range) -> None:
        self._app.table.select(numbers[0])
        if self._app.panel.shown is None:
            self._app.show_view("chat")


def _about(name: str) -> str:
    """A flag's help, without what holds only on a command line."""
    text = re.sub(r" Repeat the flag.*", " A JSON list gives several.", JOB_FLAGS.get(name, ""))
    return re.sub(r", or (of )?the one in @FILE", "", text)
