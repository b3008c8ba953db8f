"""The index that pip-compile is given: the catalogue, on loopback, as wheels that hold only their metadata.

pip merges all the indexes that it knows, so it cannot follow uv's ranks. Here it sees only the releases that a lock may
choose from. It also needs no credentials, and downloads no wheel.
"""

import io
import platform
import re
import secrets
import socketserver
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote, unquote

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from ..errors import SetupError
from ..packages import canonical
from ..wheels.index import Offer
from .closure import Catalogue
from .targets import Target, any_needs

_REQUIREMENT = re.compile(r"^Requires-Dist:(.*)\n", re.IGNORECASE | re.MULTILINE)


@contextmanager
def stub_index(catalogue: Catalogue, targets: Sequence[Target]) -> Iterator[str]:
    """Serves the index, and yields its address.

    A source that failed is raised on leaving, since pip would take it for a missing package.
    """
    try:
        server = _Server(catalogue, targets)
    except OSError as error:
        raise SetupError(
            "index_unreachable",
            f"Could not listen on loopback, where pip-compile is given its index: {error.strerror}.",
            "Run `lock` where 127.0.0.1 can be used.",
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/{server.secret}"
        finally:
            server.shutdown()
    if server.failure:
        raise server.failure


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True  # a stalled index must not hold up Ctrl-C

    def __init__(self, catalogue: Catalogue, targets: Sequence[Target]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = secrets.token_hex(16)  # keeps the machine's other users from a private index
        self.failure: Exception | None = None
        self._catalogue, self._targets = catalogue, targets

    def handle_error(self, *_: object) -> None:
        """pip hung up."""

    def answer(self, path: str) -> bytes | None:
        asked = re.fullmatch(r"/(\w+)/([\w.-]+)/(?:\w+-([^-]+)-py3-none-any\.whl)?", unquote(path), re.ASCII)
        if self.failure or not asked or not secrets.compare_digest(asked[1], self.secret):
            return None
        name, version = canonical(asked[2]), asked[3]
        try:
            return self._wheel(name, Version(version)) if version else self._page(name)
        except Exception as error:
            self.failure = error
            return None

    def _page(self, name: str) -> bytes:
        anchors = []
        for version, offers in self._catalogue.releases(name).items():
            if _best_here(offers) or not self._catalogue.lacking(name, version, self._targets):
                filename = f"{_stem(name, version)}-py3-none-any.whl"
                anchors.append(f'<a href="{quote(filename)}">{filename}</a>')
        return "\n".join(["<!DOCTYPE html>", *anchors]).encode()

    def _wheel(self, name: str, version: Version) -> bytes:
        if offer := _best_here(self._catalogue.releases(name)[version]):
            metadata = self._catalogue.read_metadata(offer)
        else:  # it suits the targets, so this Python has no say
            metadata = self._catalogue.metadata_of(name, version, self._targets[0])
            metadata = re.sub(r"(?im)^Requires-Python:.*\n", "", metadata)
        metadata = _REQUIREMENT.sub(self._if_needed, metadata)
        file, folder = io.BytesIO(), f"{_stem(name, version)}.dist-info"
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(f"{folder}/METADATA", metadata)
            archive.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        return file.getvalue()

    def _if_needed(self, line: re.Match[str]) -> str:
        with suppress(ValueError):  # pip says what is wrong with it
            if not any_needs(self._targets, Requirement(line[1].strip())):
                return ""
        return line[0]


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def log_message(self, *_: object) -> None:
        """Only `cli/` prints."""

    def do_GET(self) -> None:
        body = self.server.answer(self.path)
        if body is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/zip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _stem(name: str, version: Version) -> str:
    return f"{name.replace('-', '_')}-{version}"


def _best_here(offers: list[Offer]) -> Offer | None:
    """The wheel that pip would take for the Python that runs it."""
    ranks = _ranks_here()
    suitable = []
    for offer in offers:
        known = [ranks[tag] for tag in offer.tags if tag in ranks]
        if known and _allows_this_python(offer):
            suitable.append((min(known), offer))
    if not suitable:
        return None
    return min(suitable, key=lambda pair: pair[0])[1]


def _allows_this_python(offer: Offer) -> bool:
    with suppress(InvalidSpecifier):
        return SpecifierSet(offer.link.requires_python).contains(platform.python_version().rstrip("+"), True)
    return True


@cache
def _ranks_here() -> dict[tags.Tag, int]:
    return {tag: rank for rank, tag in enumerate(tags.sys_tags())}
