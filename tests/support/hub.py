"""As much of the Hugging Face hub as its client needs, on loopback."""

import hashlib
import http.server
import json
import re
import threading


class Hub(http.server.ThreadingHTTPServer):
    """One repository, with a folder for each revision. With a token it is gated.

    It serves files, and a listing only if told to. A mirror's 404 does not say what is missing.
    """

    REPO = "someone/tiny"

    def __init__(self, scratch, revisions=None, token=None, stalls=None, is_mirror=False, has_listing=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.token, self.stalls, self.is_mirror = revisions or {}, token, stalls, is_mirror
        self.asked, self.broken, self.has_listing = [], None, has_listing
        self.is_stalling, self.is_closed = threading.Event(), threading.Event()
        home = scratch / "hub-home"
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home), "HF_TOKEN": ""}
        self.env["HF_HUB_CACHE"] = str(home / "hub")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.is_closed.set()
        self.shutdown()
        self.server_close()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        if hub.has_listing and path == f"/api/models/{Hub.REPO}/tree/main":
            listed = [
                {"type": "file", "path": file.name, "size": 1, "oid": ""} for file in hub.revisions["main"].iterdir()
            ]
            return self._answer(200, json.dumps(listed).encode())
        asked = re.fullmatch(rf"/{Hub.REPO}/resolve/([^/]+)/(.+)", path)
        if not (asked and hub.revisions):
            return self._answer(404, headers={"X-Error-Code": "RepoNotFound"})
        revision, name = asked.groups()
        hub.asked.append(name)
        commits = {_digest(branch.encode()): folder for branch, folder in hub.revisions.items()}
        commit = revision if revision in commits else _digest(revision.encode())
        if commit not in commits:
            return self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        if name == hub.broken:
            return self._answer(400)
        if name not in files:
            why = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self._answer(404, headers=None if hub.is_mirror else why)
        if name == hub.stalls and self.command == "GET":
            hub.is_stalling.set()
            return hub.is_closed.wait()
        return self._answer(200, files[name], {"ETag": f'"{_digest(files[name])}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
