"""A hub on loopback that serves one folder under any repository name."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers.get("Range")))
        if hub.is_busy(self.command, self.path):
            return self.answer(429, b"slow down", {"Retry-After": 0})
        if self.path.startswith("/api/"):
            return self.answer(200, json.dumps(self.about_repository()).encode())
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, b"gated", {"X-Error-Code": "GatedRepo"})
        file = hub.folder / unquote(self.path).partition("/resolve/")[2].partition("/")[2]
        if not file.is_file():
            return self.answer(404, b"absent", {"X-Error-Code": "EntryNotFound"})
        data = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.storage and file.suffix == ".safetensors":
            xet = f'<http://127.0.0.1:{hub.server_port}/api/token>; rel="xet-auth"'
            headers |= {"X-Xet-Hash": COMMIT, "Link": xet, "X-Linked-Size": len(data)}
            if "xet-fileinfo" in self.headers.get("Accept", ""):
                return self.answer(200, b"{}", headers)
            return self.answer(
                302, b"", headers | {"Location": f"http://127.0.0.1:{hub.storage.server_port}{self.path}"}
            )
        if wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            first, last = int(first), min(int(last or len(data)), len(data) - 1)
            return self.answer(
                206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            )
        return self.answer(200, data, headers)

    do_HEAD = do_POST = do_GET

    def about_repository(self):
        """Answers for the repository itself, for a folder's listing, or for the paths in the request's body."""
        root, url = self.server.folder, urlsplit(self.path)

        def entry(file):
            about = {"path": file.relative_to(root).as_posix(), "oid": COMMIT, "size": file.stat().st_size}
            return about | {"type": "file" if file.is_file() else "directory"}

        if "/paths-info/" in url.path:
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return [entry(root / path) for path in paths if (root / path).exists()]
        if "/tree/" in url.path:
            folder = root / unquote(url.path).partition("/tree/")[2].partition("/")[2]
            return [*map(entry, folder.glob("**/*" if "recursive=true" in url.query.lower() else "*"))]
        files = [{"rfilename": entry(file)["path"]} for file in root.rglob("*") if file.is_file()]
        return {"id": "any/any", "sha": COMMIT, "siblings": files}

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: self.server.stall_after])
            if len(body) > (self.server.stall_after or len(body)):
                self.server.stalled = True
                self.server.closing.wait()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder):
    """Set `token` on the result to gate the files, and `stall_after` to hang part-way through large ones.

    Requests for which its `is_busy(method, path)` holds are answered as the hub's rate limit answers them. With
    a second server as its `storage`, it redirects weights there, as the hub does for Xet files.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder, hub.requests, hub.closing = folder, [], threading.Event()
        hub.token = hub.stall_after = hub.stalled = hub.storage = None
        hub.is_busy = lambda method, path: False
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


COMMAND = [sys.executable, "-m", "jaxmodels"]


def environment(hub, tmp_path, **extra):
    kept = {key: value for key, value in os.environ.items() if not key.upper().startswith(("HF_", "HUGGING"))}
    stand_in = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "*"}
    return kept | stand_in | {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"} | extra


def call(command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)
