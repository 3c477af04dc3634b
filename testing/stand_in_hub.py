"""A hub on loopback, with one model and the faults that a test asks for."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL, COMMIT, WEIGHTS = "tiny/llama", "c0ffee" + "0" * 34, "model.safetensors"
CUT_BYTES = 1 << 20


class StandInHub(ThreadingHTTPServer):
    def __init__(self, files, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.cache, self.storage = dict(files), cache, cache / "models--tiny--llama"
        self.url = f"http://127.0.0.1:{self.server_port}"
        # The commit that `main` has among the files, and the one that the listing gives.
        self.head = self.listed = COMMIT
        self.token, self.honours_ranges = None, True
        # What happens to the next downloads of weights: a status, "cut" or "damage".
        self.faults = []
        # Given a request, it may return a status, headers and a body to answer with.
        self.intercept = lambda request: None
        self.on_listing = lambda: None
        # Given a file's name, it returns more headers.
        self.file_headers = lambda name: {}
        # Where each download of weights began, and the bytes of all answers.
        self.resumed_at, self.sent = [], 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may leave once it has the range that it wanted."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if answer := hub.intercept(self):
            return self.answer(*answer)
        path = urlsplit(self.path).path
        route = re.match(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not route or route[1] != MODEL:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, kind, revision, name = map(unquote, route.groups())
        if revision not in ("main", "refs/pr/1", hub.head, COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            hub.on_listing()
            siblings = [{"rfilename": name} for name in hub.files]
            listing = {
                "id": MODEL,
                "sha": hub.listed,
                "pipeline_tag": "text-generation",
                "siblings": siblings,
            }
            return self.answer(200, {}, json.dumps(listing).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(hub.files[name]), "oid": "0"} for name in hub.files
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        self.send_file(name, COMMIT if revision == COMMIT else hub.head)

    do_HEAD = do_GET

    def send_file(self, name, commit):
        hub, content = self.server, self.server.files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        headers |= hub.file_headers(name)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        status, body, fault = 200, content, None
        if wanted and hub.honours_ranges:
            start, end = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            status, body = 206, content[start:end]
        if wanted and not wanted[2]:
            hub.resumed_at.append(int(wanted[1]))
            fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        body = body[:-1] + b"?" if fault == "damage" else body
        self.answer(status, headers, body, CUT_BYTES if fault == "cut" else None)

    def answer(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body[:sent])
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass
