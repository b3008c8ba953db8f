"""Reads a lock as pip-compile, uv or Poetry wrote it. A line that we cannot honour is refused by name."""

import os
import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..errors import SetupError, file_errors
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIME, Build, canonical
from ..privacy import hide_credentials
from ..storage import read_text
from .lines import logical_lines
from .lock import Lock, Pin

_REMAKE = "Make the lock again with `imprint-setup lock`, or with `pip-compile --generate-hashes`."
_PIN = re.compile(r"([A-Za-z0-9][\w.-]*+)\s*+(?:\[[\w\s,.-]*+\])?\s*+(.*)", re.ASCII | re.DOTALL)
_EXACT = re.compile(r"\(?\s*===?\s*([\w.!+-]+)\s*\)?", re.ASCII)
_HASH = re.compile(r"(sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}|md5:[0-9a-f]{32})")
_SHORT = {"-i": "--index-url", "-f": "--find-links"}
_SOURCES = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host")
_ALWAYS_TRUE = ("--only-binary", "--prefer-binary", "--require-hashes", "--pre", "--use-feature")


class LineError(Exception):
    """What is wrong with one line."""


def lock_path(folder: Path, build: Build) -> Path:
    return folder / f"{build}.lock.txt"


def read_lock(folder: Path, build: Build, *, unhashed_ok: bool = False) -> Lock:
    path = lock_path(folder, build)
    if not os.path.isfile(path):
        raise SetupError(
            "lock_missing",
            f"There is no lock at {path}.",
            "Point --locks at a folder with cpu.lock.txt and gpu.lock.txt, make them with "
            "`imprint-setup lock`, or use `--locks shipped`.",
        )
    with file_errors(path):
        text = read_text(path, megabytes=16)
    pins: list[Pin] = []
    options: list[tuple[str, str]] = []
    for number, line in logical_lines(text):
        origin = f"{path}, line {number}"
        try:
            if line.startswith("-"):
                options += read_options(line, path.parent)
            else:
                pins.append(_pin(line, origin))
                if not (pins[-1].hashes or unhashed_ok):
                    raise LineError("has no sha256 hash")
        except LineError as error:
            shown = "".join(c if c.isprintable() else "?" for c in hide_credentials(line[:999]))
            shown = shown.partition(" --hash")[0].strip()[:80]
            raise SetupError("lock_invalid", f"{origin}: `{shown}` {error}.", _REMAKE) from None
    return Lock(path, build, _one_runtime(pins, path, build), tuple(options))


def _one_runtime(pins: list[Pin], path: Path, build: Build) -> tuple[Pin, ...]:
    if not pins:
        raise SetupError("lock_invalid", f"{path} is empty: it pins nothing.", _REMAKE)
    if all(pin.name != RUNTIME[build] for pin in pins):
        raise SetupError("lock_invalid", f"{path} does not pin {RUNTIME[build]}.", _REMAKE)
    if build == "cpu" and (stray := next((pin for pin in pins if pin.name == GPU_RUNTIME), None)):
        raise SetupError("lock_invalid", f"{stray.origin}: a CPU lock cannot pin {GPU_RUNTIME}.", _REMAKE)
    # Other tools add the CPU build to a GPU lock for packages that depend on it. Either build serves them.
    return tuple(pin for pin in pins if build == "cpu" or pin.name != CPU_RUNTIME)


def _pin(line: str, origin: str) -> Pin:
    requirement, *tail = re.split(r"\s(?=--)", line, maxsplit=1)
    requirement, _, marker = requirement.partition(";")
    parts = _PIN.fullmatch(requirement.strip())
    if "://" in requirement or "@" in requirement:
        raise LineError("names a URL or a path, and only `name==version` pins can be honoured")
    if not parts or (parts[2] and parts[2][0] not in "=<>~!("):
        raise LineError("is not a requirement")
    exact = _EXACT.fullmatch(parts[2])
    if not exact:
        raise LineError("is not pinned to one version with ==")
    try:
        version = str(Version(exact[1]))
    except (InvalidVersion, ValueError):
        raise LineError("has a version that is not valid") from None
    return Pin(canonical(parts[1]), version, _hashes("".join(tail)), _marker(marker), origin)


def _hashes(options: str) -> frozenset[str]:
    words = options.lower().replace("=", " ").split()
    if stray := next((word for word in words[::2] if word != "--hash"), None):
        raise LineError(f"has the option {stray[:40]}, which cannot be honoured")
    if len(words) % 2 or not all(_HASH.fullmatch(word) for word in words[1::2]):
        raise LineError("has a hash that is cut off or malformed")
    return frozenset(word.removeprefix("sha256:") for word in words[1::2] if word.startswith("sha256:"))


def _marker(text: str) -> str | None:
    if not text.strip():
        return None
    from packaging.markers import Marker

    try:
        return str(Marker(text.strip()))
    except (ValueError, SyntaxError, RecursionError):
        raise LineError("has a marker that is not valid") from None


def read_options(line: str, folder: Path) -> list[tuple[str, str]]:
    """The options on this line that say where wheels are."""
    found = []
    for option in re.split(r"\s(?=--)", line):
        name, value = (re.split(r"[=\s]+", option.strip(), maxsplit=1) + [""])[:2]  # noqa: RUF005
        name, value = _SHORT.get(name, name.lower()), os.path.expandvars(value.strip("\"'"))
        if name == "--find-links" and value and "://" not in value:
            value = str(folder / value)
        if (name in _SOURCES and value) or name == "--no-index":
            found.append((name[2:], value))
        elif name == "--hash":
            raise LineError("is a hash without a pin (is a backslash missing from the line above?)")
        elif name not in _ALWAYS_TRUE and (name, value) != ("--no-binary", ":none:"):
            raise LineError("cannot be honoured: a lock holds pinned, hashed wheels, all in one file")
    return found
