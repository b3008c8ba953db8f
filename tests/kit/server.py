"""A package index on loopback that serves a folder, and misbehaves on request."""

import base64
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from .wheels import sha256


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
        self.password = None
        self.yanked = set()
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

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
        expected = server.password and "Basic " + base64.b64encode(f"me:{server.password}".encode()).decode()
        if expected and self.headers["Authorization"] != expected:
            return self._send(401)
        kind, _, name = urlsplit(self.path).path.strip("/").partition("/")
        return self._listing(name) if kind == "simple" else self._file(name)

    def _listing(self, name):
        server = self.server
        paths = sorted(server.folder.glob(f"{name.replace('-', '_')}-*.whl"))
        if not paths:
            return self._send(404)
        if server.html:
            links = [f"/files/{p.name}" + (f"#sha256={sha256(p)}" if server.hashes else "") for p in paths]
            return self._send(200, "".join(f'<a href="{link}">x</a>' for link in links).encode(), "text/html")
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
        if isinstance(fault, int):
            return self._send(fault)
        data = bytes(len(data)) if fault == "tamper" else data
        span = server.ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if not span:
            return self._send(200, data, fault=fault)
        start = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
        end = min(len(data), int(span[2]) + 1) if span[1] and span[2] else len(data)
        if start >= len(data):
            return self._send(416)
        return self._send(206, data[start:end], fault=fault, span=f"bytes {start}-{end - 1}/{len(data)}")

    def _send(self, status, body=b"", kind="application/octet-stream", fault=None, span=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if span:
            self.send_header("Content-Range", span)
        self.end_headers()
        with suppress(ConnectionError):
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
            if fault == "stall":
                self.server.stalled.set()
                self.server.closing.wait(60)
