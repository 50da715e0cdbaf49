"""A Hugging Face Hub on loopback that serves folders as repositories, and records each request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.commits, self.requests = {}, []  # by (repository, branch or commit)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, repository, folder, branch="main"):
        """`repository` is `org/name`, or `datasets/org/name`. Returns the new commit."""
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[repository, branch] = self.commits[repository, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        api = re.fullmatch(
            r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+))?(/.*)?", path
        )
        found = api or re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        repository, action, revision, name = found.groups() if found else [None] * 4
        if (repository, revision or "main") not in self.server.commits:
            is_known = (repository, "main") in self.server.commits
            return self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"})
        commit, files = self.server.commits[repository, revision or "main"]
        entries = [
            {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for n, b in files.items()
        ]
        if action == "resolve" and name in files:
            return self._answer(
                200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
            )
        if name:
            return self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            entries = [entry for entry in entries if entry["path"] in asked]
        info = {
            "id": repository.removeprefix("datasets/"),
            "sha": commit,
            "siblings": [{"rfilename": n} for n in files],
        }
        self._answer(200, json.dumps(entries if action in ("tree", "paths-info") else info).encode(), {})

    do_HEAD = do_POST = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
