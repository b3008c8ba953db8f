"""Runs pip-compile, kept apart from this machine's Python, constraints and local wheels.

pip merges all the indexes that it knows, and judges wheels and markers by the Python that runs it. Here it sees only
stubs: empty wheels of the releases that a lock may choose from, with the dependencies that those have on the targets.
It also needs no credentials, and downloads no real wheel.
"""

import io
import json
import os
import re
import secrets
import socketserver
import sys
import tempfile
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from itertools import chain
from pathlib import Path
from urllib.parse import quote, unquote

from packaging.version import Version

from .._plumbing.children import Child
from .._plumbing.redaction import hide_addresses
from ..errors import SetupError
from ..packages import canonical
from ..wheels.sources import Role
from .catalogue import Catalogue
from .entries import Entry
from .targets import Target

_TIMEOUT = 3600
_SETTINGS = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_ONLY_BINARY": ":all:",
    "PIP_NO_INPUT": "1",
    "PIP_TIMEOUT": str(_TIMEOUT),  # our own requests to the real sources have the timeouts and retries
    "PIP_RETRIES": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "no_proxy": "*",
}


class Conflict(Exception):
    """No choice of releases meets the requirements. Each cause is a package, and the release that requires it."""

    def __init__(self, causes: Sequence[tuple[str, str | None, str | None]]) -> None:
        self.name = causes[0][0]
        self.parents: dict[str, Version] = {}  # the newest release of each, since its older ones failed alike
        for name, parent, version in causes:
            if name == self.name and parent and version:
                self.parents[parent] = max(Version(version), self.parents.get(parent, Version(version)))
        self.involved = {name for name, _, _ in causes} | set(self.parents)


class Stubs:
    def __init__(self, catalogue: Catalogue, targets: list[Target], hidden: Collection[tuple[str, Version]]) -> None:
        self.catalogue, self._targets, self._hidden = catalogue, targets, hidden
        self.made: dict[str, set[Version]] = {}  # the releases that the resolver may have looked at
        self._required: set[str] = set()  # by those

    def filenames(self, name: str) -> dict[Version, str]:
        """A file for each release that has a wheel for any of the targets."""
        filenames = {}
        for version in self.catalogue.releases(name):
            has_a_wheel = any(self.catalogue.wheel(name, version, target) for target in self._targets)
            if has_a_wheel and (name, version) not in self._hidden:
                filenames[version] = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        return filenames

    def wheel(self, name: str, version: Version) -> bytes:
        self.made.setdefault(name, set()).add(version)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        for target in self._targets:
            for extra, requirements in self.catalogue.requires(name, version, target).items():
                for requirement in requirements:
                    self._required.add(requirement.name)
                    if extra:
                        lines += [f"Provides-Extra: {extra}", f'Requires-Dist: {requirement} ; extra == "{extra}"']
                    else:
                        lines.append(f"Requires-Dist: {requirement}")
        file, folder = io.BytesIO(), f"{name.replace('-', '_')}-{version}.dist-info"
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(f"{folder}/METADATA", "\n".join(dict.fromkeys(lines)) + "\n")
            archive.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        return file.getvalue()

    def write(self, names: Iterable[str], folder: Path) -> None:
        """Writes every release of these packages, and of all that those can bring in."""
        self._required.update(names)
        written: set[str] = set()
        while self._required != written:
            name = min(self._required - written)
            written.add(name)
            for version, filename in self.filenames(name).items():
                (folder / filename).write_bytes(self.wheel(name, version))


def resolve(
    entries: Mapping[Target, Sequence[Entry]], preferred: Mapping[str, Version], stubs: Stubs, scratch: Path
) -> dict[str, Version]:
    """The versions that pip-compile chooses."""
    folder = Path(tempfile.mkdtemp(dir=scratch)).absolute()
    roots, constraints = {}, {}
    for entry in chain(*entries.values()):
        if entry.is_constraint:
            constraints[f"{entry.name}{entry.requirement.specifier}"] = entry.name
        else:
            roots[str(entry.requirement)] = entry.name
    pins = [f"{name}=={version}" for name, version in preferred.items()]
    for filename, lines in (("roots.in", roots), ("constraints.txt", constraints), ("pins.txt", pins)):
        (folder / filename).write_text("\n".join(lines), encoding="utf-8")

    command = [sys.executable, "-P", str(Path(__file__).with_name("compile_child.py"))]
    command += [str(folder / "roots.in"), "-c", str(folder / "constraints.txt"), "-o", str(folder / "pins.txt")]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--cache-dir", str(folder)]
    command += ["--max-rounds", str(len(pins) + 10)]  # a round gives up one pin
    variables = _SETTINGS | {"TMPDIR": str(folder), "PIP_CACHE_DIR": str(folder)}
    for name, value in os.environ.items():
        if not name.startswith("PIP_") and not name.lower().endswith("_proxy"):
            variables.setdefault(name, value)
    with _offered(stubs, roots.values(), folder) as where:
        run = Child(command, _TIMEOUT, env=variables | where, with_stderr=True).wait()

    if run.code == 0:
        chosen = re.findall(r"^([\w.-]+)===?(\S+)", (folder / "pins.txt").read_text(encoding="utf-8"), re.MULTILINE)
        return {canonical(name): Version(version) for name, version in chosen}
    if (folder / "causes.json").exists():
        raise Conflict(json.loads((folder / "causes.json").read_bytes()))
    errors = re.findall(r"^\s*ERROR: (.*)", run.text, re.MULTILINE) or run.text.strip().splitlines()[-1:]
    cause = hide_addresses(" ".join(errors))[:600] or "it timed out"
    raise SetupError("resolution_failed", f"pip-compile failed: {cause}", "Narrow the ranges in the requirements.")


@contextmanager
def _offered(stubs: Stubs, names: Iterable[str], folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that tell pip where the stubs are. An option would show the address in the process list.

    Each stub is made when pip asks for it, on loopback. Plain folders have few wheels, so their stubs are written
    out: that works without loopback too.
    """
    sources = stubs.catalogue.index.sources
    if all(source.is_local and source.role in (Role.WHEELHOUSE, Role.LINKS) for source in sources.places):
        stubs.write(names, folder)
        yield {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder.as_uri()}
        return
    try:
        server = _Server(stubs)
    except OSError as error:
        message = f"Could not listen on loopback, where pip-compile is given its index: {error.strerror}."
        raise SetupError("index_unreachable", message, "Run this where 127.0.0.1 can be used.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield {"PIP_INDEX_URL": f"http://127.0.0.1:{server.server_address[1]}/{server.secret}"}
        finally:
            server.shutdown()
    if server.failure:  # of a real source, which pip has taken for a missing package
        raise server.failure


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True  # a stalled index must not hold up Ctrl-C

    def __init__(self, stubs: Stubs) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stubs = stubs
        self.secret = secrets.token_hex(16)  # keeps the machine's other users from a private index
        self.failure: Exception | None = None

    def handle_error(self, *_: object) -> None:
        """pip hung up."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def log_message(self, *_: object) -> None:
        """Only `cli/` prints."""

    def do_GET(self) -> None:
        asked = re.fullmatch(r"/(\w+)/([\w.-]+)/(?:\w+-([^-]+)-py3-none-any\.whl)?", unquote(self.path), re.ASCII)
        if self.server.failure or not asked or not secrets.compare_digest(asked[1], self.server.secret):
            return  # which hangs up
        name, version = canonical(asked[2]), asked[3]
        try:
            if version:
                kind, body = "application/zip", self.server.stubs.wheel(name, Version(version))
            else:
                links = [f'<a href="{quote(file)}"></a>' for file in self.server.stubs.filenames(name).values()]
                kind, body = "text/html", "\n".join(["<!DOCTYPE html>", *links]).encode()
        except Exception as error:
            self.server.failure = error
            return
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
