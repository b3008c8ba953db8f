"""A package index on loopback that serves a folder, and misbehaves on request."""

import base64
import gzip
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from .wheels import sha256

PATIENCE = 600  # seconds; the limit of every wait, which only a test that fails reaches


class Server(ThreadingHTTPServer):
    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder = folder
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.address}/simple"
        self.downloads = []  # (file name, Range header)
        self.requests = []
        self.faults = {}  # by the start of a file's name: what to do to its next requests
        self.ranges, self.html, self.hashes = True, False, True
        self.login = None  # user:password
        self.page = None  # what to answer in place of every listing: the body and its type
        self.refuses = None  # the status for every request
        self.is_busy = False  # for its next request
        self.compresses, self.suffix_ranges = False, True
        self.stalls_until_resumed = False
        self.connections = 0
        self.yanked = set()
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def get_request(self):
        self.connections += 1
        return super().get_request()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    @property
    def fetched(self):
        return sorted({name.split("-")[0] for name, _ in self.downloads})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        expected = server.login and "Basic " + base64.b64encode(server.login.encode()).decode()
        if expected and self.headers["Authorization"] != expected:
            return self._send(401)
        kind, _, name = urlsplit(self.path).path.strip("/").partition("/")
        if server.refuses:
            return self._send(server.refuses)
        if server.is_busy:
            server.is_busy = False
            return self._send(429, headers={"Retry-After": "0"})
        if kind == "moved":
            return self._send(301, headers={"Location": f"/simple/{name}/"})
        return self._listing(name) if kind == "simple" else self._file(name)

    def _listing(self, name):
        server = self.server
        if server.page:
            return self._send(200, *server.page)
        paths = sorted(server.folder.glob(f"{name.replace('-', '_')}-*"))
        if not paths:
            return self._send(404)
        if server.html:
            links = [f"/files/{p.name}" + (f"#sha256={sha256(p)}" if server.hashes else "") for p in paths]
            page = "".join(f'<a href="{link}">x</a>' for link in links).encode()
            if server.compresses:
                return self._send(200, gzip.compress(page), "text/html", headers={"Content-Encoding": "gzip"})
            return self._send(200, page, "text/html")
        files = [
            {
                "filename": p.name,
                "url": f"/files/{p.name}",
                "hashes": {"sha256": sha256(p)},
                "yanked": p in server.yanked,
            }
            for p in paths
        ]
        page = json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": files}).encode()
        return self._send(200, page, "application/vnd.pypi.simple.v1+json")

    def _file(self, name):
        server, path = self.server, self.server.folder / name
        if not path.is_file():
            return self._send(404)
        data, fault = path.read_bytes(), None
        if self.command == "GET":
            server.downloads.append((name, self.headers["Range"]))
            fault = next(
                (queue.pop(0) for start, queue in server.faults.items() if name.startswith(start) and queue), None
            )
        if server.stalls_until_resumed and self.command == "GET" and not self.headers["Range"]:
            fault = "stall"
        if isinstance(fault, int):
            return self._send(fault)
        if fault == "endless":
            return self._never_end()
        data = bytes(len(data)) if fault == "tamper" else data
        span = server.ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if not span:
            return self._send(200, data, fault=fault)
        start = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        end = min(len(data), int(span[2]) + 1) if span[1] and span[2] else len(data)
        if start >= len(data) or not (span[1] or server.suffix_ranges):
            return self._send(416)
        return self._send(
            206, data[start:end], fault=fault, headers={"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        )

    def _never_end(self):
        self.send_response(200)
        self.end_headers()
        for _ in range(2000):  # which is as good as never
            self.wfile.write(bytes(1 << 16))

    def _send(self, status, body=b"", kind="application/octet-stream", fault=None, headers=()):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
            if fault == "stall":
                self.server.stalled.set()
                self.server.closing.wait(PATIENCE)
