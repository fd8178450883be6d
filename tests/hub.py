"""A stand-in for the Hugging Face Hub on a loopback port, which the real client talks to. It notes every request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from megatron_patch.checkpoint import hub as our_client

API = re.compile(r"/api/(models|datasets)/(?P<name>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>.+))?")
FILE = re.compile(r"(/datasets)?/(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.commits, self.requests = {}, {}, []
        self.gated = self.overloaded = False

    def push(self, name, folder, branch="main", pattern="*"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits[commit] = {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.glob(pattern) if file.is_file()
        }
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def take_requests(self):
        taken, self.requests = sorted(self.requests), []
        return taken


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if not (asked := API.fullmatch(path) or FILE.fullmatch(path)):
            return self._answer(404)
        hub.requests.append(f"{self.command} {path}")
        if hub.overloaded:
            return self._answer(429)
        if asked["name"] not in hub.revisions:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions[asked["name"]].get(asked["revision"] or "main")):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if asked["kind"] == "tree":
            entries = [{"type": "file", "path": name, "size": len(c), "oid": _oid(c)} for name, c in files.items()]
            return self._answer(200, body=json.dumps(entries).encode())
        if asked["kind"] != "resolve":
            model = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, body=json.dumps(model).encode())
        if hub.gated:  # as on the real one, anybody may list the files
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        content = files[asked["file"]]
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(content)}"'}, content)

    do_HEAD = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def as_new_process(monkeypatch, cache):
    """With this cache, and no memory of the hub's answers."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(our_client, "_commits", {})
    monkeypatch.setattr(our_client, "_snapshots", {})
    monkeypatch.setattr(our_client, "_datasets", {})


@contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        # The client has read its variables already.
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        as_new_process(monkeypatch, cache)
        try:
            yield hub
        finally:
            hub.shutdown()
