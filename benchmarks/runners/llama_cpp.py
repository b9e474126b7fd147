"""Any `llama-server`, on a free loopback port.

Settings: the `program`, its extra `arguments`, the number of `slots` if fewer than the workload's
jobs at once are faster, and for scoring the `scorer` built from `llama_logits.cpp`.
"""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.runners import Loaded, serve
from benchmarks.trial import Setup, Workload

HOST = "127.0.0.1"
CONTEXT_PADDING = 256
START_TIMEOUT_S = 300


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _call(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        content = response.read().decode(errors="replace")
    if response.status != HTTPStatus.OK:
        raise ConnectionError(f"{path} answered {response.status}: {content}")
    return json.loads(content)


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            _call(port, "/health")
            return
        time.sleep(0.1)
    raise RuntimeError("llama-server did not start")


def _context_tokens(workload: Workload, slots: int, unified: bool) -> int:
    if unified:
        return workload.cache_tokens(CONTEXT_PADDING)
    # Separate caches are of one size, so each must hold the longest job.
    return slots * replace(workload, at_once=1).cache_tokens(CONTEXT_PADDING)


@contextmanager
def load(setup: Setup, workload: Workload) -> Iterator[Loaded]:
    port = _free_port()
    arguments = setup.settings["arguments"]
    slots = min(workload.at_once, setup.settings.get("slots", workload.at_once))
    command = [
        *(setup.settings["program"], "-m", setup.model, "--host", HOST, "--port", port),
        *("-t", setup.threads, "-np", slots, "-c", _context_tokens(workload, slots, "-kvu" in arguments)),
        *arguments,
    ]

    def generate(work: Workload) -> list[int]:
        def complete(prompt: list[int]) -> int:
            body = {
                "prompt": prompt,
                "n_predict": work.new_tokens,
                "ignore_eos": not work.natural,
                "cache_prompt": True,
                # The cheapest greedy chain.
                "samplers": ["top_k"],
                "top_k": 1,
                "temperature": 0,
            }
            return _call(port, "/completion", body)["tokens_predicted"]

        with ThreadPoolExecutor(slots) as clients:
            return list(clients.map(complete, work.prompts))

    with subprocess.Popen([str(part) for part in command]) as server:
        try:
            _wait_until_ready(server, port)
            yield Loaded(generate, server.pid)
        finally:
            server.kill()


def score(setup: Setup, token_ids: list[int], output: Path) -> None:
    command = [setup.settings["scorer"], setup.model, setup.threads, output, *token_ids]
    subprocess.run([str(part) for part in command], check=True)


if __name__ == "__main__":
    serve(load, score)
