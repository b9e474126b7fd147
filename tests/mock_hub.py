"""A Hugging Face hub on loopback that serves folders as repositories."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0123"
INFO = re.compile(r"/api/models/([^/]+/[^/?]+)")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> folder
        self.gated = set()
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        match = INFO.match(self.path) or FILE.match(self.path)
        if not match or match[1] not in hub.repositories:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        folder = hub.repositories[match[1]]
        if match.re is INFO:
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
            return self._reply(
                200, {}, json.dumps({"id": match[1], "sha": COMMIT, "siblings": files}).encode()
            )
        if match[1] in hub.gated:
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(match[2])
        content = (folder / match[2]).read_bytes()
        return self._reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
