"""A lock: what it pins, the digest that ties a verdict to it, and how it is read.

It may come from pip-compile, uv or Poetry. A line that we cannot honour is refused by name.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.version import Version

from . import shipped
from ._plumbing import reads
from ._plumbing.files import read_text
from ._plumbing.redaction import safe_line
from .errors import SetupError, file_errors
from .host.hardware import markers_of, tables
from .packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical, cuda_suffix, nvidia_library
from .providers import MAIN, ON_CPU, PROVIDERS
from .versions import major, same_version

# Each lock's name, and the build of ONNX Runtime that it pins. A folder of locks always has the first two.
BUILD_OF_LOCK = {provider.lock: provider.build for provider in PROVIDERS.values()}
GRAPH_LOCK = "graph"  # no way to run: it has the packages with which `check` and `tune` read a model's graph
BUILD_OF_LOCK[GRAPH_LOCK] = ON_CPU.build
REQUIRED_LOCKS = (ON_CPU.lock, MAIN.lock)
_HASH = re.compile(r"(sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}|md5:[0-9a-f]{32})")
_SHORT = {"-i": "--index-url", "-f": "--find-links"}
_SOURCES = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host")
_ALWAYS_TRUE = ("--only-binary", "--prefer-binary", "--require-hashes", "--pre", "--use-feature")
PROJECT_ITSELF = re.compile(r"(?:-e|--editable)[=\s]*\.[\w./-]*(?:\[.*\])?(?:\s*;.*)?")
_OF_ANOTHER_FORMAT = re.compile(  # a line that only a project tool's file or setup.py has
    r'^(lock-version ?=|version = \d+$|content_hash = "|\[\[package\]\]$|\[packages\]|\s*"pipfile-spec":'
    r"|environments:$|(from|import) setuptools\b)",
    re.MULTILINE,
)
_COMMENT = re.compile(r"#(?<!\S#).*")  # at the start of a word
_NOTE = re.compile(r"^[ \t]*#[ \t]*(accept|targets|inputs|from):[ \t]*(.*?)[ \t]*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: frozenset[str]
    marker: str | None = None
    origin: str = ""  # the file and line, for messages

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def applies(self, markers: Mapping[str, str]) -> bool:
        if self.marker is None:
            return True
        try:
            return Marker(self.marker).evaluate({**markers, "extra": ""})
        except (ValueError, KeyError) as error:
            raise _invalid(f"{self.origin}: the marker of {self.name} cannot be evaluated ({error}).") from error

    def require_hash(self) -> None:
        if not self.hashes:
            raise _invalid(f"{self.origin}: `{self.name}=={self.version}` has no sha256 hash.")


@dataclass(frozen=True)
class Lock:
    path: Path
    name: str
    pins: tuple[Pin, ...]
    options: tuple[tuple[str, str], ...] = ()  # where its author found the wheels
    notes: tuple[tuple[str, str], ...] = ()  # what `imprint-setup lock` wrote in its head
    skipped: tuple[str, ...] = ()  # a warning for each line that was left out
    set_aside: tuple[Pin, ...] = ()  # their markers hold on no platform and Python that we know

    @property
    def build(self) -> str:
        return BUILD_OF_LOCK[self.name]

    @property
    def application(self) -> Path | None:
        """The file that `lock --from` was given."""
        source = dict(self.notes).get("from")
        return Path(os.path.normpath(self.path.parent / source)) if source else None

    def noted(self, kind: str) -> list[str]:
        """The words of its `# kind: ...` lines."""
        return [word for name, words in self.notes if name == kind for word in words.replace(",", " ").split()]

    @property
    def runtime(self) -> Pin | None:
        return self.pin(self.build)

    def pin(self, name: str) -> Pin | None:
        return next((pin for pin in self.pins if pin.name == name), None)

    @property
    def cuda_major(self) -> int | None:
        """From the CUDA runtime's pin, and from nowhere else."""
        for pin in self.pins:
            if nvidia_library(pin.name) == "cuda-runtime":
                return cuda_suffix(pin.name) or major(pin.version)
        return None

    @property
    def pins_but_runtime(self) -> list[Pin]:
        """Every lock pins a runtime. The graph lock's is there only so that the others suit it."""
        return [pin for pin in self.pins if pin != self.runtime]

    def select(self, markers: Mapping[str, str]) -> "Lock":
        """The lock as one interpreter sees it: one pin for each package whose marker holds."""
        chosen: dict[str, Pin] = {}
        for pin in (*self.pins, *self.set_aside):
            if not pin.applies(markers):
                continue
            pin.require_hash()
            other = chosen.get(pin.name, pin)
            if not same_version(other.version, pin.version):
                raise _invalid(f"{pin.origin}: {pin.name} is pinned twice, to {other.version} and {pin.version}.")
            chosen[pin.name] = replace(other, hashes=other.hashes | pin.hashes)
        return replace(self, pins=tuple(chosen.values()), set_aside=())


def digest(pins: Iterable[Pin], installed: Mapping[str, str]) -> str:
    """Identifies a runtime: the pins that apply, and the versions that stay as `installed` instead."""
    lines = [f"{name} {version} installed" for name, version in installed.items()]
    for pin in pins:
        shortest = re.sub(r"(\.0)+$", "", pin.version)
        lines.append(f"{pin.name} {shortest} {','.join(sorted(pin.hashes))}")
    return "sha256:" + hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


class LineError(Exception):
    """What is wrong with one line."""


def lock_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.lock.txt"


def locks_in(folder: Path) -> list[str]:
    """The names of the locks that this folder has, or must have."""
    return [name for name in BUILD_OF_LOCK if reads.is_file(lock_path(folder, name)) or name in REQUIRED_LOCKS]


def read_lock(folder: Path, name: str, *, unhashed_ok: bool = False) -> Lock:
    path = lock_path(folder, name)
    if not os.path.isfile(path):
        fix = "Point --locks at a folder of locks, make one with `imprint-setup lock`, or use `--locks shipped`."
        raise SetupError("lock_missing", f"There is no lock at {path}.", fix)
    with file_errors(path):
        return parse_lock(path, name, read_text(path, megabytes=16), unhashed_ok=unhashed_ok)


def parse_lock(path: Path, name: str, text: str, *, unhashed_ok: bool = False) -> Lock:
    refuse_other_formats(path, text)
    build = BUILD_OF_LOCK[name]
    pins, set_aside, options, skipped = [], [], [], []
    for number, line in logical_lines(text):
        origin = f"{path}, line {number}"
        try:
            if PROJECT_ITSELF.fullmatch(line):
                skipped.append(f"{origin}: `{safe_line(line)}` was skipped. Install your own project as you always do.")
                continue
            if line.startswith("-"):
                options += read_options(line, path.parent)
                continue
            pin = _pin(line, origin)
        except LineError as error:
            raise _invalid(f"{origin}: `{safe_line(line)}` {error}.") from None
        if pin.name in RUNTIMES and pin.name != build:
            if build == CPU_RUNTIME and not _applies_nowhere(pin):
                raise _invalid(f"{origin}: a CPU lock cannot pin {GPU_RUNTIME}.")
            continue  # other tools add the CPU build for the packages that depend on it. Either build serves them
        if _applies_nowhere(pin):
            set_aside.append(pin)
            continue
        if not unhashed_ok:
            pin.require_hash()
        pins.append(pin)
    # Someone's own lock may be for a platform or a Python that we don't know.
    if not any(pin.name == build and (pin.hashes or pin in pins) for pin in pins + set_aside):
        raise _invalid(f"{path} is empty, or does not pin {build}.")
    return Lock(path, name, tuple(pins), tuple(options), tuple(notes_in(text)), tuple(skipped), tuple(set_aside))


def refuse_other_formats(path: Path, text: str) -> None:
    if _OF_ANOTHER_FORMAT.search(text):
        raise SetupError(
            "lock_invalid",
            f"{path} is another tool's file, such as uv.lock or pylock.toml, and not in pip's requirements format.",
            "In its project, run `imprint-setup lock --from pyproject.toml`; for Pipenv, with Pipfile. Is it a pylock? "
            "Name it pylock.toml, and lock from that. For setup.py, lock from what `uv pip compile --universal` gives.",
        )


def _invalid(message: str) -> SetupError:
    fix = "Correct it, or make the lock again with `imprint-setup lock` or `pip-compile --generate-hashes`."
    return SetupError("lock_invalid", message, fix)


def _applies_nowhere(pin: Pin) -> bool:
    """uv keeps a package that an override has removed, without a hash, under a marker that never holds."""
    if pin.marker:
        with suppress(SetupError):  # then a real interpreter's values decide
            return not any(pin.applies(markers_of(*each)) for each in product(tables().platforms, tables().pythons))
    return False


def _pin(line: str, origin: str) -> Pin:
    text, *options = re.split(r"\s(?=--)", line, maxsplit=1)
    if re.match(r"[^;]*(://|@)", text):
        raise LineError("names a URL or a path, and only `name==version` pins can be honoured")
    try:
        requirement = Requirement(text.strip().removesuffix(";"))
        exact = re.fullmatch(r"===?([\w.!+-]+)", str(requirement.specifier))
        if not exact:
            raise LineError("is not pinned to one version with ==")
        version = str(Version(exact[1]))
        marker = str(requirement.marker) if requirement.marker else None
    except (ValueError, SyntaxError, RecursionError):
        raise LineError("is not a requirement, or its version or its marker is not valid") from None
    return Pin(canonical(requirement.name), version, _hashes("".join(options)), marker, origin)


def _hashes(options: str) -> frozenset[str]:
    words = options.lower().replace("=", " ").split()
    for option in words[::2]:
        if option != "--hash":
            raise LineError(f"has the option {safe_line(option)[:40]}, which cannot be honoured")
    if len(words) % 2 or not all(map(_HASH.fullmatch, words[1::2])):
        raise LineError("has a hash that is cut off or malformed")
    return frozenset(word.removeprefix("sha256:") for word in words[1::2] if word.startswith("sha256:"))


def read_options(line: str, folder: Path) -> list[tuple[str, str]]:
    """The options on this line that say where wheels are."""
    found = []
    for option in re.split(r"\s(?=--)", line):
        name, value, *_ = [*re.split(r"[=\s]+", option.strip(), maxsplit=1), ""]
        name, value = _SHORT.get(name, name.lower()), os.path.expandvars(value.strip("\"'"))
        if name == "--find-links" and value and "://" not in value and "@" not in value:
            value = str(folder / value)
        if (name in _SOURCES and value) or name == "--no-index":
            found.append((name[2:], value))
        elif name == "--hash":
            raise LineError("is a hash without a pin (is a backslash missing from the line above?)")
        elif name not in _ALWAYS_TRUE and (name, value) != ("--no-binary", ":none:"):
            raise LineError("cannot be honoured: a lock holds pinned, hashed wheels, all in one file")
    return found


def notes_in(text: str) -> list[tuple[str, str]]:
    """The comments that speak to imprint-setup, such as `# accept: average-pool`. pip ignores them."""
    return [(kind.lower(), words) for kind, words in _NOTE.findall(text)]


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line without its comment and joined with its continuations, and the number of its first line."""
    parts: list[str] = []
    first = 0
    for number, physical in enumerate([*text.split("\n"), ""], start=1):
        line = _COMMENT.sub("", physical).strip()
        if not parts:
            first = number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if any(parts):
                yield first, " ".join(parts).strip()
            parts = []


def graph_lock(locks: Path) -> Lock:
    """An application's own locks have none."""
    return read_lock(locks if reads.is_file(lock_path(locks, GRAPH_LOCK)) else shipped.LOCKS, GRAPH_LOCK)
