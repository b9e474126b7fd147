"""An OpenAI-compatible server that answers each call from a script."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = "hang"


def chunk(text="", finish=None, **more):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}], **more}


GOOD = [
    {"choices": [{"index": 0, "delta": {"role": "assistant"}}]},
    chunk("Hello "),
    chunk("🦜"),
    chunk(finish="stop"),
]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self._json(200, {"data": [{"id": "mock", "owned_by": self.server.owner}]})

    def do_POST(self):
        server = self.server
        server.headers.append(self.headers)
        server.calls.append((self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))
        reply = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if isinstance(reply, int):
            self._json(reply, {"error": {"message": f"no, {self.headers['authorization']}"}})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for each in reply:
            if each == HANG:
                with suppress(OSError):
                    self.rfile.read()
                server.left.set()
                return
            data = f": a comment\r\ndata:{json.dumps(each, ensure_ascii=False)}\r\n\r\n".encode()
            for start in range(0, len(data), 7):  # which splits characters too
                self.wfile.write(data[start : start + 7])

    def _json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server(*script, owner="someone"):
    """Each reply is a status, or a list of chunks. The last one repeats."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.owner, server.calls, server.headers = list(script), owner, [], []
        server.left = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
