"""A stand-in for the W&B server on loopback: enough for the real client to start, resume, stream and sync a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WandbServer(ThreadingHTTPServer):
    """Holds one run. As on the real server, lines land at the offset that the client gives, over what was there.

    It is down for as long as the file `outage` exists.
    """

    def __init__(self, outage: Path):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.outage, self.names, self.lines, self.summary = outage, set(), {}, "{}"
        self.variables = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "local-" + "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def history(self):
        return [json.loads(self.lines[offset]) for offset in sorted(self.lines)]

    def stream(self, files):
        if history := files.get("wandb-history.jsonl"):
            self.lines |= enumerate(history["content"], history["offset"])
        if summary := files.get("wandb-summary.json"):
            self.summary = summary["content"][-1]
        return {}

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            self.names |= {variables["name"]} if variables.get("name") else set()
            project = {"id": "p", "name": "distrain", "entity": {"id": "e", "name": "me"}}
            return {"upsertBucket": {"bucket": {"id": "b", "name": min(self.names), "project": project}}}
        if "RunResumeStatus" in query and variables["name"] in self.names:
            counts = {"historyLineCount": len(self.lines), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]), "eventsTail": "[]"}
            run = {"id": "b", "summaryMetrics": self.summary, "config": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": {"id": "p", "bucket": run | counts | tails}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer} if "viewer" in query else {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.server.outage.exists():
            return self.send_error(503)
        if self.path.endswith("file_stream"):
            answer = self.server.stream(request.get("files") or {})
        else:
            answer = {"data": self.server.graphql(request["query"], request.get("variables") or {})}
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
