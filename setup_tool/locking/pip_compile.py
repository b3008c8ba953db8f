"""Runs pip-compile, kept apart from this machine's Python, constraints and local wheels.

pip merges all the indexes that it knows, and judges wheels and markers by the Python that runs it. Here it sees only
the releases that a lock may choose from, with the dependencies that they have on the targets. It also needs no
credentials, and downloads no wheel.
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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.children import Child
from .._plumbing.redaction import hide_addresses
from ..errors import SetupError, file_errors
from ..lockfile import logical_lines
from ..packages import canonical
from ..wheels.source import Role
from .catalogue import Catalogue
from .entries import Entry
from .targets import Target

_TIMEOUT = 3600
_PROGRAM = Path(__file__).with_name("compile_child.py")


class Cause(NamedTuple):
    """One side of a conflict: a package, and the release that requires it. Without one, a file requires it."""

    name: str
    parent: str | None
    parents_version: str | None


class Conflict(Exception):
    """No choice of releases meets the requirements."""

    def __init__(self, causes: list[Cause], tried: Mapping[str, set[Version]]) -> None:
        self.causes = causes
        self.tried = tried


class Stubs:
    """Makes the wheels for a group of targets."""

    def __init__(self, catalogue: Catalogue, targets: Sequence[Target]) -> None:
        self._catalogue, self._targets = catalogue, targets
        self.made: dict[str, set[Version]] = {}  # the releases that the resolver may have looked at

    def filenames(self, name: str) -> dict[Version, str]:
        """A file for each release that has a wheel for any of the targets."""
        filenames = {}
        for version in self._catalogue.releases(name):
            if any(self._catalogue.wheel(name, version, target) for target in self._targets):
                filenames[version] = f"{_stem(name, version)}-py3-none-any.whl"
        return filenames

    def wheel(self, name: str, version: Version) -> bytes:
        self.made.setdefault(name, set()).add(version)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        for extra, requirement in self._dependencies(name, version):
            if extra:
                lines += [f"Provides-Extra: {extra}", f'Requires-Dist: {requirement} ; extra == "{extra}"']
            else:
                lines.append(f"Requires-Dist: {requirement}")
        file, folder = io.BytesIO(), f"{_stem(name, version)}.dist-info"
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(f"{folder}/METADATA", "\n".join(dict.fromkeys(lines)) + "\n")
            archive.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        return file.getvalue()

    def write(self, names: Iterable[str], folder: Path) -> None:
        """Writes every release of these packages, and of all that those can bring in."""
        waiting, seen = list(names), set()
        while waiting:
            name = waiting.pop()
            if name in seen:
                continue
            seen.add(name)
            for version, filename in self.filenames(name).items():
                (folder / filename).write_bytes(self.wheel(name, version))
                waiting += [canonical(requirement.name) for _, requirement in self._dependencies(name, version)]

    def _dependencies(self, name: str, version: Version) -> Iterator[tuple[str, Requirement]]:
        for target in self._targets:
            for extra, requirements in self._catalogue.requires(name, version, target).items():
                for requirement in requirements:
                    yield extra, requirement


def resolve(
    entries: Sequence[Entry],
    limits: Mapping[str, SpecifierSet],
    preferred: Mapping[str, Version],
    catalogue: Catalogue,
    targets: Sequence[Target],
    scratch: Path,
) -> dict[str, Version]:
    """The versions that pip-compile chooses. Asked for hashes too, it would download every platform's wheel."""
    input_file = scratch / "requirements.in"
    limits_file = scratch / "limits.txt"
    pins_file = scratch / "pins.txt"
    causes_file = scratch / "causes.json"
    roots = [entry for entry in entries if not entry.is_constraint]
    constraints = [f"{entry.name}{entry.requirement.specifier}" for entry in entries if entry.is_constraint]
    constraints += [f"{name}{limit}" for name, limit in limits.items()]
    _write_lines(input_file, [str(entry.requirement) for entry in roots])
    _write_lines(limits_file, constraints)
    _write_lines(pins_file, [f"{name}=={version}" for name, version in preferred.items()])
    causes_file.unlink(missing_ok=True)

    command = [sys.executable, "-P", str(_PROGRAM), str(causes_file), str(input_file)]
    command += ["-c", str(limits_file), "-o", str(pins_file)]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--no-annotate", "--no-emit-options"]
    command += ["--cache-dir", str(scratch), "--max-rounds", str(len(preferred) + 10)]  # a round gives up one pin
    stubs = Stubs(catalogue, targets)
    with _where_to_look(catalogue, stubs, roots, scratch) as settings:
        run = Child(command, _TIMEOUT, env=_pip_variables(settings, scratch), with_stderr=True).wait()
    if run.code == 0:
        return _read_pins(pins_file)
    if causes_file.exists():
        causes = [Cause(*row) for row in json.loads(causes_file.read_text(encoding="utf-8"))]
        raise Conflict(causes, stubs.made)
    cause = hide_addresses(" ".join(_error_lines(run.text)))[:600] or "it timed out"
    raise SetupError("resolution_failed", f"pip-compile failed: {cause}", "Narrow the ranges in the requirements.")


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in dict.fromkeys(lines)), encoding="utf-8")


def _read_pins(path: Path) -> dict[str, Version]:
    pins = {}
    for _, line in logical_lines(path.read_text(encoding="utf-8")):
        with suppress(InvalidRequirement):
            pin = Requirement(line)
            pins[canonical(pin.name)] = Version(next(iter(pin.specifier)).version)
    return pins


def _error_lines(output: str) -> list[str]:
    """The lines that pip marks as errors, or else the last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR")]
    return errors or lines[-1:]


@contextmanager
def _where_to_look(
    catalogue: Catalogue, stubs: Stubs, roots: Sequence[Entry], scratch: Path
) -> Iterator[dict[str, str]]:
    """The settings that tell pip where the stubs are.

    Plain folders have few wheels, so their stubs are written out: that works without loopback too.
    """
    sources = catalogue.index.sources
    folders = [source for source in sources.having(Role.WHEELHOUSE, Role.LINKS) if source.is_local]
    if len(folders) == len(sources.places):
        with file_errors(scratch):
            folder = Path(tempfile.mkdtemp(dir=scratch)).absolute()
            stubs.write([entry.name for entry in roots], folder)
        yield {"NO_INDEX": "1", "FIND_LINKS": folder.as_uri()}
    else:
        with stub_index(stubs) as address:
            yield {"INDEX_URL": address}


def _pip_variables(where: dict[str, str], scratch: Path) -> dict[str, str]:
    """pip-compile's environment. The settings are variables so that the index's address is not in the process list."""
    settings = where | {
        "CONFIG_FILE": os.devnull,
        "ONLY_BINARY": ":all:",
        "NO_INPUT": "1",
        "TIMEOUT": str(_TIMEOUT),  # our own requests to the real sources have the timeouts and retries
        "RETRIES": "0",
        "CACHE_DIR": str(scratch),
        "DISABLE_PIP_VERSION_CHECK": "1",
    }
    variables = {"TMPDIR": str(scratch), "no_proxy": "*"}
    for name, value in os.environ.items():
        if not name.startswith("PIP_") and not name.lower().endswith("_proxy"):
            variables.setdefault(name, value)
    for name, value in settings.items():
        variables[f"PIP_{name}"] = value
    return variables


@contextmanager
def stub_index(stubs: Stubs) -> Iterator[str]:
    """Serves the index on loopback, and yields its address.

    A source that failed is raised on leaving, since pip would take it for a missing package.
    """
    try:
        server = _Server(stubs)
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

    def __init__(self, stubs: Stubs) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = secrets.token_hex(16)  # keeps the machine's other users from a private index
        self.failure: Exception | None = None
        self._stubs = stubs

    def handle_error(self, *_: object) -> None:
        """pip hung up."""

    def answer(self, path: str) -> bytes | None:
        asked = re.fullmatch(r"/(\w+)/([\w.-]+)/(?:\w+-([^-]+)-py3-none-any\.whl)?", unquote(path), re.ASCII)
        if self.failure or not asked or not secrets.compare_digest(asked[1], self.secret):
            return None
        name, version = canonical(asked[2]), asked[3]
        try:
            return self._stubs.wheel(name, Version(version)) if version else self._page(name)
        except Exception as error:
            self.failure = error
            return None

    def _page(self, name: str) -> bytes:
        anchors = [f'<a href="{quote(filename)}">{filename}</a>' for filename in self._stubs.filenames(name).values()]
        return "\n".join(["<!DOCTYPE html>", *anchors]).encode()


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
