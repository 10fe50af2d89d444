"""A stand-in for the Hugging Face hub, on loopback, that records what is downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders = {}  # (repo, revision) -> folder
        self.tokens = {}  # gated repo -> the token that opens it
        self.downloads = []
        self.accounts = None  # the tokens that it knows, if it is particular
        self.refusals = []  # (part of a path, status, headers), each for the next request that fits
        self.private = set()  # repos
        self.parameters = {}  # repo -> what it has counted in the safetensors files

    def publish(self, repo, folder, revision="main"):
        self.folders[repo, revision] = self.folders[repo, _commit(folder)] = folder


def _commit(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not (info or file):
            return self._send(404)
        for refusal in self.server.refusals:
            if refusal[0] in f"{self.command} {path}":
                self.server.refusals.remove(refusal)
                return self._send(refusal[1], **refusal[2])
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and self.server.accounts is not None and token not in self.server.accounts:
            return self._send(401, **{"X-Error-Message": "Invalid credentials in Authorization header"})
        repo, revision = (info or file)[1], (info or file)[2] or "main"
        if (repo, "main") not in self.server.folders:
            return self._send(404 if token else 401, **{"X-Error-Code": "RepoNotFound"})
        if not (folder := self.server.folders.get((repo, revision))):
            return self._send(404, **{"X-Error-Code": "RevisionNotFound"})
        if info:
            return self._send(200, json.dumps(self._info(repo, folder)).encode())
        if repo in self.server.tokens and token != self.server.tokens[repo]:
            return self._send(403 if token else 401, **{"X-Error-Code": "GatedRepo"})
        data = (folder / file[3]).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(f"{repo}/{file[3]}")
        return self._send(200, data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', **{"X-Repo-Commit": _commit(folder)})

    do_HEAD = do_GET

    def _info(self, repo, folder):
        sized = "blobs=true" in self.path.lower()
        siblings = [
            {"rfilename": path.name, "size": path.stat().st_size if sized else None} for path in folder.iterdir()
        ]
        count = self.server.parameters.get(repo)
        counted = {"safetensors": {"parameters": {"BF16": count}, "total": count}} if count else {}
        return {
            "id": repo,
            "sha": _commit(folder),
            "siblings": siblings,
            "private": repo in self.server.private,
            **counted,
        }

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
