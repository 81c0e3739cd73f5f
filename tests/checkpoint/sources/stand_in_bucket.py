"""Cloud Storage's JSON API on loopback, as far as gcsfs uses it here. Its one bucket is named `b`."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from gcsfs.core import GCSFileSystem

from jaxmodels import remote


class Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        parsed = super().parse_request()
        url = urlsplit(self.path)
        self.name, self.query = unquote(url.path.partition("/b/b/o")[2].removeprefix("/")), dict(parse_qsl(url.query))
        return parsed

    def do_GET(self):
        objects = self.server.objects
        if not self.name:
            prefix = self.query.get("prefix", "")
            inside = [name.removeprefix(prefix) for name in sorted(objects) if name.startswith(prefix)]
            folders = sorted({f"{prefix}{name.split('/')[0]}/" for name in inside if "/" in name})
            items = [self.entry(prefix + name) for name in inside if "/" not in name]
            return self.answer(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if self.name not in objects:
            return self.answer(404, {"error": {"code": 404, "message": "No such object"}})
        if not self.path.startswith("/download/"):
            return self.answer(200, self.entry(self.name))
        if self.server.failures:
            return self.answer(status := self.server.failures.pop(), {"error": {"code": status, "message": "Later"}})
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        return self.answer(200, objects[self.name][int(first) : int(last) + 1 if last else None])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        _, about, content, _ = (part.partition(b"\n\n")[2][:-1] for part in body.split(body.partition(b"\n")[0]))
        name = json.loads(about)["name"]
        if self.query.get("ifGenerationMatch") == "0" and name in self.server.objects:
            return self.answer(412, {"error": {"code": 412, "message": "The pre-conditions did not hold"}})
        self.server.objects[name] = content
        return self.answer(200, self.entry(name))

    def do_DELETE(self):
        self.answer(404 if self.server.objects.pop(self.name, None) is None else 204, b"")

    def entry(self, name):
        content = self.server.objects[name]
        about = {"size": str(len(content)), "generation": str(hash(content)), "updated": "2026-01-01T00:00:00.000Z"}
        return {"kind": "storage#object", "bucket": "b", "name": name, **about}

    def answer(self, status, body):
        self.send_response(status)
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch):
    """Lets the real gcsfs serve bucket://b/, a scheme that no library could take for Google's own hosts.

    Put files in the result's `objects`, and in its `failures` the statuses to answer downloads with first.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as bucket:
        bucket.objects, bucket.failures = {}, []
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        files = GCSFileSystem(
            token="anon", endpoint_url=f"http://127.0.0.1:{bucket.server_port}", use_listings_cache=False
        )
        monkeypatch.setattr(remote, "URL_PREFIXES", ("bucket://",))
        monkeypatch.setattr(remote, "_file_system", lambda scheme: files)
        try:
            yield bucket
        finally:
            bucket.shutdown()
