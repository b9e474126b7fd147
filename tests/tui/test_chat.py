"""The prompt box, on a real engine."""

import pytest

from treadle import Engine, Request
from treadle.runs.files.prompts import Reading, read_prompt_file
from treadle.runs.report import Report
from treadle.runs.results import Results, ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.schedule import Entry, Load, schedule
from treadle_tui.chat import Chat
from treadle_tui.text import UNPRINTABLE
from tui.live import driving

SHORT = {"max_new_tokens": 8, "ignore_eos": True}
LONG_PROMPT = "Count [/b] with me: " + "one two three " * 20


@pytest.fixture
def talking(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda requests=(), **more: driving(tiny_model, tmp_path / "out", requests, defaults=SHORT, **more)


async def test_a_conversation_reuses_the_cache_and_is_saved_as_a_prompt_file(talking, tiny_model, tmp_path):
    async with talking() as user:
        await user.paste(f"{LONG_PROMPT}\n\x1b[2J")
        await user.press("ctrl+j", "q", "x")
        assert not UNPRINTABLE.search((await user.until("␛[2J", "new conversation")).replace("\n", ""))
        await user.press("enter")
        await user.until("reply to job 1")
        await user.press("o", "k", "enter")
        await user.until("reply to job 2", "prompt tokens cached")
        first, second = user.record(1), user.record(2)
        assert [turn["content"] for turn in second.request["messages"]] == [
            f"{LONG_PROMPT}\n\x1b[2J\nqx",
            first.text,
            "ok",
        ]
        assert second.cached_tokens >= 64
        await user.press("ctrl+n", "up", "enter")
        await user.until("reply to job 3")
        assert user.record(3).request["prompt"] == "ok"
        await user.press("escape", "6")
        await user.until("exactly as the model sees it", "ok")
        await user.press("up", "y", "w", "enter", "W", "enter", "W", "enter")
        await user.until("job-2.jsonl already exists")
        assert user.app.clipboard == second.text == (tmp_path / "job-2.txt").read_bytes().decode()
    saved = read_prompt_file(tmp_path / "job-2.jsonl", Reading()).requests
    assert Engine(tiny_model, threads=1).generate(saved)[0].token_ids == second.token_ids


async def test_settings_samples_regenerating_and_editing(talking):
    async with talking(size=(120, 30)) as user:
        await user.choose("ctrl+o", "temperature")
        await user.press("-", "1", "enter")
        await user.until("✗")
        await user.press("ctrl+u", "2", "enter")
        await user.choose("ctrl+o", "system")
        await user.press("4", "2", "enter")
        user.session.chat.change("n", "3")
        await user.press("h", "i", "enter")
        await user.until("#0 job 1, length", "#2 job 3, length", "temperature=2.0")
        user.session.chat.change("n", "")
        await user.press("ctrl+r")
        await user.until("reply to job 4")
        user.session.chat.change("system", "")
        user.session.chat.change("raw", "true")
        await user.press("escape", "e", "!", "enter")
        await user.until("new prompt, raw", lambda: user.board.finished == 5)
        await user.press("escape", "a", "?", "enter")
        await user.until(lambda: user.board.finished == 6)
        requests = [user.record(job).request for job in range(1, 7)]
        assert len({tuple(user.record(job).token_ids) for job in (1, 2, 3, 4)}) == 4
        assert requests[5]["prompt"] == f"hi!{user.record(5).text}?"
    assert [(each["prompt"], each.get("system"), each["raw"]) for each in requests[:5]] == [
        *[("hi", "42", False)] * 4,
        ("hi!", None, True),
    ]


async def test_a_typed_prompt_goes_ahead_of_a_batch_and_a_file_behind_it(talking, tmp_path):
    batch = [Request(prompt=f"question {number}", **SHORT) for number in range(4)]
    (tmp_path / "more.txt").write_text("one\ntwo\n")
    async with talking(batch, max_batch=1) as user:
        await user.answer("+", "absent.txt")
        await user.until("No such file")
        await user.press("escape")
        await user.answer("+", "more.txt")
        await user.until("added 2 jobs, from job 5")
        await user.press("n", "i", "c", "n", "enter", "escape", "c")
        await user.finish()
    with Results.open(tmp_path / "out") as results:
        assert [record.id for record in results] == ["chat-7", "1", "2", "3", "4", "5", "6"]
        assert Report(results).figures()["added"] == {"file": 2, "typed": 1}
    with ResultsFile(tmp_path / "out") as file:
        ledger = Ledger(file, schedule([Entry(each) for each in batch], Load()), Load(), {})
        assert (ledger.done, ledger.strays, ledger.next_position) == (4, 0, 8)


async def test_a_reply_keeps_the_system_prompt_of_its_conversation(tiny_model, tmp_path):
    own = Request(prompt="Hi", system="Its own.", chat_template_kwargs={"mood": "dry"}, **SHORT)
    async with driving(tiny_model, tmp_path / "out", [own], defaults=SHORT | {"system": "Other."}) as user:
        await user.press("c")
        await user.until("finished")
        board = user.app.session.board
        (job,) = Chat(board, SHORT | {"system": "Other."}).reply(board.job(1), "And?")
        reply = board.given(job)
    assert (reply.system, reply.chat_template_kwargs) == (own.system, own.chat_template_kwargs)
