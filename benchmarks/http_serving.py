"""What `treadle serve` costs against `treadle run`, and how many streams it holds."""

import argparse
import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from treadle.network.system import allow_many_connections

TREADLE = [sys.executable, "-m", "treadle_tui"]
CHAT = Path(__file__).parent.parent / "prompts" / "chat.jsonl"
STREAMS = 20


def seconds_of_run(flags: list[str], prompts: Path = CHAT) -> float:
    """From the first release to the last token."""
    with tempfile.TemporaryDirectory() as folder:
        files = ["-o", f"{folder}/results", "--report", f"{folder}/report"]
        subprocess.run([*TREADLE, "run", prompts, "--ui", "quiet", *files, *flags], check=True)
        return json.loads(Path(folder, "report").read_text())["duration"]


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[int, psutil.Process]]:
    command = [*TREADLE, "serve", "--port", "0", "--ui", "quiet", *flags]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/v1", server.stderr.readline())[1])
            asyncio.run(stream(port, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}))
            yield port, server
        finally:
            server.terminate()


async def stream(port: int, fields: dict[str, Any], on_open: Any = lambda: None, eager: bool = False) -> int:
    """The tokens of one complete stream.

    The client shares the engine's cores. Unless it is `eager`, it spares them by waking only at the end.
    """
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
    await reader.readuntil(b"\r\n\r\n")
    on_open()
    if not eager:
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1 << 16)
    data = await reader.read()
    writer.close()
    counts = re.findall(rb'"completion_tokens":(\d+)', data)
    return int(counts[-1]) if counts and b"data: [DONE]" in data else 0


async def closed_loop(port: int, calls: list[dict[str, Any]], at_once: int, eager: bool = False) -> float:
    left = iter(calls)

    async def client() -> None:
        for call in left:
            assert await stream(port, call, eager=eager) == call["max_new_tokens"] * call.get("n", 1)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(at_once)))
    return time.perf_counter() - began


def chat_calls(count: int, new_tokens: int) -> list[dict[str, Any]]:
    records = [json.loads(line) for line in CHAT.read_text().splitlines()]
    shared = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    return [
        {"messages": record.get("messages") or [{"role": "user", "content": record["prompt"]}]} | shared
        for record in (records[index % len(records)] for index in range(count))
    ]


def overhead(flags: list[str], repeats: int) -> str:
    count, new_tokens, rounds = 80, 128, []
    load = f"--limit {count} --concurrency {STREAMS} --output-len {new_tokens} --temperature 0".split()

    def served(eager: bool) -> float:
        with serving(flags) as (port, _):
            return asyncio.run(closed_loop(port, chat_calls(count, new_tokens), STREAMS, eager))

    for _ in range(repeats):
        rounds.append((served(False), seconds_of_run(flags + load), served(True)))

    def against_its_round(side: int) -> str:
        ratios = [each[side] / each[1] for each in rounds]
        return f"{median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    return (
        f"a run takes {median(each[1] for each in rounds):.2f} s; {STREAMS} streams take "
        f"{against_its_round(0)} that, and {against_its_round(2)} if the client wakes for every chunk"
    )


def streams(flags: list[str], _: int) -> str:
    count, new_tokens, opened = 500, 16, []

    async def all_at_once(port: int) -> tuple[list[int], int]:
        tasks = [
            asyncio.create_task(stream(port, call, lambda: opened.append(1)))
            for call in chat_calls(count, new_tokens)
        ]
        most = 0
        while not all(task.done() for task in tasks):
            most = max(most, len(opened) - sum(task.done() for task in tasks))
            await asyncio.sleep(0.05)
        return [task.result() for task in tasks], most

    with serving(flags) as (port, _):
        tokens, most = asyncio.run(all_at_once(port))
    return f"{tokens.count(new_tokens)} of {count} streams came whole; {most} were open at once"


def memory(flags: list[str], repeats: int) -> str:
    sizes, calls = [], 2000
    with serving(flags) as (port, server):
        for _ in range(1 + repeats):
            asyncio.run(closed_loop(port, chat_calls(1, 1) * calls, STREAMS))
            sizes.append(f"{server.memory_info().rss / 1e6:.1f}")
    return f"resident MB after each {calls:,} calls: {', '.join(sizes)}"


def main() -> None:
    parts = {part.__name__: part for part in (overhead, streams, memory)}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to Treadle.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    allow_many_connections()
    for name in arguments.parts:
        print(parts[name](["--weights", "q8", *flags], arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
