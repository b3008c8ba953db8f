"""Serves a folder of wheels on loopback for the benchmark, counts the bytes, and can be slow or cut a download off."""

import hashlib
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any


class WheelServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        self.wheels = {path.name: path for path in folder.glob("*.whl")}
        self.hashes = {name: _sha256(path) for name, path in self.wheels.items()}
        self.sent = 0
        self.cut: str | None = None  # the start of the name of the wheel that stops at 90%
        self.rate: float | None = None  # bytes a second, for all connections together
        self._link, self._link_free_at = threading.Lock(), 0.0
        self.was_cut = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def wait_for_the_link(self, size: int) -> None:
        if self.rate:
            with self._link:
                self._link_free_at = max(self._link_free_at, time.monotonic() - 0.01) + size / self.rate
                pause = self._link_free_at - time.monotonic()
            time.sleep(max(0, pause))

    def handle_error(self, *_: Any) -> None:
        """Killed clients are part of the plan."""


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: WheelServer

    def log_message(self, *_: Any) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        kind, _, name = self.path.strip("/").partition("/")
        if kind == "simple":
            found = [each for each in self.server.wheels if each.startswith(f"{name.replace('-', '_')}-")]
            page = "".join(f'<a href="/files/{each}#sha256={self.server.hashes[each]}">{each}</a>' for each in found)
            self._begin(200, len(page), {"Content-Type": "text/html"})
            self.wfile.write(page.encode())
        elif name in self.server.wheels:
            self._file(name)
        else:
            self._begin(404, 0, {})

    def _file(self, name: str) -> None:
        size = os.path.getsize(self.server.wheels[name])
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start = int(first) if first else max(0, size - int(last))
        end = min(size, int(last) + 1) if first and last else size
        span = {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if "Range" in self.headers else {}
        self._begin(
            206 if span else 200, end - start, span | {"Accept-Ranges": "bytes", "Cache-Control": "max-age=9999"}
        )
        if self.command == "GET":
            cut = not span and self.server.cut and name.startswith(self.server.cut)
            with self.server.wheels[name].open("rb") as file, suppress(ConnectionError):
                end = int(size * 0.9) if cut else end
                step = 1 << 20 if self.server.rate else size
                for offset in range(start, end, step):
                    self.server.wait_for_the_link(min(step, end - offset))
                    sent = self.connection.sendfile(file, offset, min(step, end - offset))
                    self.server.sent += sent
            if cut:
                self.server.was_cut.set()
                self.rfile.read(1)  # until the client is gone

    def _begin(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()
