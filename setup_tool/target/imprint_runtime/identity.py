"""Knows a model by its content, so that a copy, or the same bytes in memory, is the same model.

Only a sample of the content is read, which takes no longer for a large model.
"""

from __future__ import annotations

import io
import os
import zlib

from .interruptions import ignoring
from .records import as_dict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BLOCKS, _BLOCK_SIZE = 32, 8192
_LOCATION = b"\x0a\x08location\x12"  # how a tensor's entry for its external file starts, in protobuf
_SEARCHED = 64_000_000  # bytes. A model with its weights elsewhere is seldom larger
_EXTERNAL_FILES_SAMPLED = 2


def identity_of(source: str | bytes) -> dict[str, Any]:
    """`source` is a path or the model's bytes. Two models can have one graph, and other weights beside it."""
    external = {}
    if isinstance(source, str):
        paths = external_files(source)
        largest = sorted(paths, key=lambda name: -os.path.getsize(paths[name]))[:_EXTERNAL_FILES_SAMPLED]
        external = {name: _checksum(paths[name]) for name in largest}
    return {"size": size_of(source), "checksum": _checksum(source), "external": external}


def matching(entries: list[dict[str, Any]], source: str | bytes) -> dict[str, Any] | None:
    """The first of the entries that has this model's identity."""
    with ignoring(OSError, ValueError):
        size = size_of(source)
        of_this_size = [entry for entry in entries if entry.get("size") == size]
        checksum = _checksum(source) if of_this_size else None
        for entry in of_this_size:
            if entry.get("checksum") == checksum and _has_external_files(source, as_dict(entry.get("external"))):
                return entry
    return None


def external_files(path: str) -> dict[str, str]:
    """The path of each file with external data, by the name that the model has for it."""
    if size_of(path) > _SEARCHED:
        return {}
    with open(path, "rb") as file:
        _, *entries = file.read().split(_LOCATION)
    paths = {}
    for entry in filter(None, entries):
        length, start = entry[0], 1
        if length > 127:  # a varint of two bytes
            length, start = length - 128 + 128 * entry[1], 2
        name = os.fsdecode(entry[start : start + length])
        paths[name] = os.path.join(os.path.dirname(path), name)
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def size_of(source: str | bytes) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _has_external_files(source: str | bytes, checksums: dict[str, Any]) -> bool:
    if isinstance(source, bytes):
        return True
    with ignoring(OSError, ValueError):
        return all(_checksum(os.path.join(os.path.dirname(source), name)) == checksums[name] for name in checksums)
    return False


def _checksum(source: str | bytes) -> str:
    """The CRC-32 of blocks that are spread evenly from the first byte to the last. They cover all of a small file."""
    last_start = max(0, size_of(source) - _BLOCK_SIZE)
    starts = sorted({last_start * number // (_BLOCKS - 1) for number in range(_BLOCKS)})
    checksum = 0
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", buffering=0) as file:
        for start in starts:
            file.seek(start)
            checksum = zlib.crc32(file.read(_BLOCK_SIZE), checksum)
    return f"{checksum:08x}"
