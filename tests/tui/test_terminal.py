import json
import signal
import sys

import pytest

from tui.pseudo_terminal import PseudoTerminal

QUICK = (
    json.dumps({"id": "quick", "prompt": "a private prompt", "max_new_tokens": 4, "ignore_eos": True}) + "\n"
)
# One at a time, these take minutes, so the run is always under way when a test ends it.
ENDLESS = QUICK + (json.dumps({"prompt": "Go on", "max_new_tokens": 2000, "ignore_eos": True}) + "\n") * 2000
MOUSE_MOVES = "\x1b[<35;10;10M" * 20


@pytest.fixture
def start(tmp_path, tiny_model):
    terminals = []

    def start(prompts, *arguments, piped=False, prelude="", model=tiny_model):
        (tmp_path / "a.jsonl").write_text(prompts)
        command = [sys.executable, "-c", f"{prelude}\nfrom treadle_tui.cli import main; main()"]
        command += ["run", "-" if piped else "a.jsonl", "-m", model, "--threads", "1", "--max-batch", "1"]
        terminals.append(PseudoTerminal([*command, *arguments], tmp_path, prompts if piped else None))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close()


def test_piped_prompts_run_and_the_dashboard_stays_open_for_keys(start):
    terminal = start(QUICK, piped=True)
    terminal.wait_for("finished in")
    terminal.type("\r")
    terminal.wait_for("a private prompt")
    terminal.type("q")
    assert terminal.wait_for_exit() == 0
    terminal.assert_restored()
    assert "1 completed" in terminal.scrollback


@pytest.mark.parametrize("ending", ["q", "\x03", signal.SIGTERM, signal.SIGHUP], ids=repr)
def test_an_interrupted_dashboard_gives_the_terminal_back(start, tmp_path, ending):
    terminal = start(ENDLESS, "-o", "out", "--report", "report")
    terminal.wait_for("length")
    if isinstance(ending, str):
        terminal.type(MOUSE_MOVES + ending)
    else:
        terminal.process.send_signal(ending)
    assert terminal.wait_for_exit(within_s=10) == 130
    terminal.assert_restored()
    assert "not finished" in terminal.scrollback and "35;10;10M" not in terminal.scrollback
    saved = (tmp_path / "out").read_bytes().splitlines()
    assert json.loads((tmp_path / "report").read_text())["completed"] == len(saved) > 0


@pytest.mark.parametrize("mode", ["dashboard", "lines"])
def test_a_closed_window_ends_the_run_and_keeps_its_report(start, tmp_path, mode):
    terminal = start(ENDLESS, "--report", "report", "--ui", mode)
    terminal.wait_for("length")
    terminal.wait_for("1 running")
    terminal.hang_up()
    assert terminal.process.wait(10) == 130
    assert json.loads((tmp_path / "report").read_text())["completed"] > 0


def test_a_file_that_was_added_by_hand_is_finished_by_the_same_command(start, tmp_path):
    (tmp_path / "more.txt").write_text("one\ntwo\n")
    terminal = start(QUICK, "--max-new-tokens", "2")
    terminal.wait_for("finished in")
    terminal.type(" ")
    terminal.wait_for("HALTED")
    terminal.type("+more.txt\r")
    terminal.wait_for("added 2 jobs")
    terminal.type("q")
    assert terminal.wait_for_exit() == 130
    assert "2 jobs not finished. The same command resumes." in terminal.scrollback
    again = start(QUICK, "--max-new-tokens", "2", "--ui", "lines")
    assert again.wait_for_exit() == 0 and "2 from a file" in again.scrollback


def test_ctrl_c_in_a_plain_mode(start):
    terminal = start(ENDLESS, "--ui", "lines")
    terminal.wait_for("length")
    terminal.wait_for("1 running")
    terminal.type("\x03")
    assert terminal.wait_for_exit(within_s=10) == 130
    terminal.assert_restored()
    assert "not finished" in terminal.screen and "running" not in terminal.screen
    assert b"\x1bP" not in terminal.output  # the terminal is not asked anything


def test_quitting_does_not_wait_for_a_stalled_load(start, tmp_path):
    stall = "import time, treadle.engine; treadle.engine.Engine = lambda *_, **__: time.sleep(600)"
    terminal = start(QUICK, "-o", "out", prelude=stall)
    terminal.wait_for("the model is loading")
    terminal.type("\x03")
    assert terminal.wait_for_exit(within_s=10) == 130
    terminal.assert_restored()
    assert not (tmp_path / "out").exists()


def test_an_unknown_model_closes_the_dashboard_with_its_message(start, tmp_path):
    terminal = start(QUICK, model=str(tmp_path / "nothing"))
    assert terminal.wait_for_exit() == 2
    terminal.assert_restored()
    assert "treadle: " in terminal.scrollback and "nothing" in terminal.scrollback


def test_a_fault_in_drawing_does_not_cost_the_run(start, tmp_path):
    fault = "import treadle_tui.dashboard.app as app; app.Dashboard.take_events = lambda self: 1 / 0"
    terminal = start(QUICK * 3, "-o", "out", prelude=fault)
    assert terminal.wait_for_exit() == 1
    assert "goes on without it" in terminal.scrollback and "3 completed" in terminal.scrollback


@pytest.mark.parametrize(
    "fault",
    [
        "import treadle_tui.board as board; board.Board._generated = lambda self, job, event: 1 / 0",
        "import treadle.engine as engine; engine.Engine.step = lambda self: 1 / 0",
    ],
    ids=["in the dashboard", "in the engine"],
)
def test_a_fault_gives_the_terminal_back_and_shows_no_prompt(start, fault):
    terminal = start(QUICK, prelude=fault)
    assert terminal.wait_for_exit() == 1
    terminal.assert_restored()
    assert "ZeroDivisionError" in terminal.scrollback and "private" not in terminal.scrollback
