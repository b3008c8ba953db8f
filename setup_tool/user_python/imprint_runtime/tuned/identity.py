"""Knows a model by all of its bytes and of its external data, so that a copy, or those bytes in memory, is the same.

Sizes are compared first, so that other models cost nothing, and a file's digest is remembered by its stamp.
A model in memory is hashed for each session, if an entry has its size.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, Iterable, Iterator

from .. import records
from ..interruptions import ignoring

DIGESTS_FILE = "digests.json"
KEYS = ("size", "sha256", "data_files")  # of an identity

_CHUNK = 1 << 20
_MOST_STAMPS = 2000
_LOCATION = b"\x0a\x08location\x12"  # how a tensor's entry for its external file starts, in protobuf
_LONGEST_LOCATION = 4096


class Source:
    """Where a model's bytes are. The paths hold when the program changes its folder."""

    def __init__(self, model: str | bytes, data_folder: str | None = None) -> None:
        """`data_folder` has the external data of a model in memory. By default that is the working folder."""
        self.as_given = model  # for ONNX Runtime, which may be unable to take the folder's name
        self.content = model if isinstance(model, bytes) else None
        self.path = None if isinstance(model, bytes) else _absolute(model)
        self.folder = os.path.dirname(self.path) if self.path else _absolute(data_folder or "")

    @property
    def size(self) -> int:
        return os.path.getsize(self.path) if self.path else len(self.content or b"")

    def data_file(self, name: str) -> str:
        return os.path.join(self.folder, name)


class Digests:
    """The SHA-256 of files. `folder` keeps them for later programs, where it can be written."""

    def __init__(self, folder: str, *, may_write: bool = True) -> None:
        self._folder, self._may_write = folder, may_write
        self._known: dict[str, Any] = {}

    def of(self, path: str) -> str:
        stamp = stamp_of(path)
        if stamp not in self._known:
            self._known.update(self._stored())
        if stamp in self._known:
            return str(self._known[stamp])
        is_settled = _is_settled(path)
        digest = digest_of(chunks_of(path))
        if stamp_of(path) != stamp:
            raise OSError(f"{path} is being written")
        if is_settled:
            self._known[stamp] = digest
            if self._may_write:  # of two programs that write at once one loses, and hashes once more
                latest = [*self._stored().items(), (stamp, digest)][-_MOST_STAMPS:]
                write(self._folder, DIGESTS_FILE, files=dict(latest))
        return digest

    def _stored(self) -> dict[str, Any]:
        return records.as_dict(records.read(self._folder, DIGESTS_FILE).get("files"))


def write(folder: str, name: str, **content: Any) -> None:
    """One of the files that programs keep in the data folder, where they can."""
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with ignoring(OSError):
            with open(draft, "x") as file:
                json.dump({"schema": 1, **content}, file)
            os.replace(draft, os.path.join(folder, name))
    finally:
        with ignoring(OSError):
            os.unlink(draft)


def identity_of(source: Source, digests: Digests) -> dict[str, Any]:
    data_files = {}
    for name in data_file_names(source):
        path = source.data_file(name)
        data_files[name] = {"size": os.path.getsize(path), "sha256": digests.of(path)}
    return {"size": source.size, "sha256": _digest_of_model(source, digests), "data_files": data_files}


def of_this_size(entries: Iterable[dict[str, Any]], source: Source) -> list[dict[str, Any]]:
    with ignoring(OSError, ValueError):
        size = source.size
        return [entry for entry in entries if entry["size"] == size and _has_data_files(source, entry, None)]
    return []


def matching(entries: Iterable[dict[str, Any]], source: Source, digests: Digests) -> list[dict[str, Any]]:
    """The entries that have this model's identity."""
    alike = [entry for entry in of_this_size(entries, source) if "sha256" in entry]
    with ignoring(OSError, ValueError):
        digest = _digest_of_model(source, digests) if alike else None
        return [entry for entry in alike if entry["sha256"] == digest and _has_data_files(source, entry, digests)]
    return []


def stamp_of(path: str) -> str:
    """Changes with the file's content. It has no device number, which differs from one container to the next."""
    status = os.stat(path)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def digest_of(chunks: Iterable[bytes]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def chunks_of(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _absolute(path: str) -> str:
    """Not `abspath`, which takes `link/..` for the folder that has the link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _is_settled(path: str) -> bool:
    """A write within one tick of the file system's clock would leave the stamp as it is."""
    status = os.stat(path)
    tick = 0.05 if status.st_mtime_ns % 10**9 or status.st_ctime_ns % 10**9 else 2.5
    return all(abs(time.time() - changed) > tick for changed in (status.st_mtime, status.st_ctime))


def _digest_of_model(source: Source, digests: Digests) -> str:
    return digests.of(source.path) if source.path else digest_of([source.content or b""])


def _has_data_files(source: Source, entry: dict[str, Any], digests: Digests | None) -> bool:
    """Without `digests`, it goes by their sizes alone."""
    with ignoring(OSError, ValueError):
        for name, file in entry.get("data_files", {}).items():
            path = source.data_file(name)
            if os.path.getsize(path) != file["size"] or (digests and digests.of(path) != file["sha256"]):
                return False
        return True
    return False


def data_file_names(source: Source) -> list[str]:
    """A program has no `onnx` to ask, so the model's bytes are searched."""
    names, earlier = set(), b""
    for chunk in chunks_of(source.path) if source.path else [source.content or b""]:
        data = earlier + chunk
        start = data.find(_LOCATION)
        while start >= 0:
            start += len(_LOCATION)
            names.add(_text_at(data[start : start + _LONGEST_LOCATION]))
            start = data.find(_LOCATION, start)
        earlier = data[-_LONGEST_LOCATION:]
    return sorted(name for name in names if os.path.isfile(source.data_file(name)))


def _text_at(data: bytes) -> str:
    """A string of protobuf's, after its length of one or two bytes. Empty if it is cut short."""
    length, start = int.from_bytes(data[:1], "little"), 1
    if length > 127:
        length, start = length - 128 + 128 * int.from_bytes(data[1:2], "little"), 2
    text = data[start : start + length]
    return text.decode(errors="replace") if len(text) == length else ""
