"""Copies a program's models and inputs into the recording's folder, within bounds that all its processes share.

Each copy is a line in a ledger. No file stays open, since a program may close any descriptor and reuse its number.
At a bound the copying stops, and calls are still counted. A model that lacks its largest or smallest call is not tuned.
"""

from __future__ import annotations

import json
import os
import pickle
import shutil
from collections import Counter
from typing import Any, Iterable

from ..interruptions import ignoring
from ..tuned.identity import Source
from ..tuned.session_options import LeftAloneError

LEDGER = "ledger"
IN_MEMORY = "model.in-memory"  # the name of such a model's copy
ORT_VALUE = "Value"  # the one key of a dict that stands for an OrtValue in the CPU's memory
FIRST_CALLS = 48  # for each model, which are timed
MOST_INPUT_BYTES = 256_000_000  # for each model's first calls, and as many again for its sample
MOST_BYTES = 2_000_000_000  # of inputs in all, and as many again of models
_LARGEST_SPARE_COPY = 512_000_000
_DISK_SHARE = 0.25  # of the free space. The rest is the program's


class BoundReachedError(Exception):
    """Its argument names the bound: bytes or disk."""


def plain(value: Any) -> Any:
    """The value in types that a replay can unpickle without the program's own modules."""
    import numpy as np

    if isinstance(value, str):  # numpy's too
        return str.__str__(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "items"):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value).__name__ == "OrtValue":
        return {ORT_VALUE: value.numpy()}
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise LeftAloneError(f"a call has a value of the type {type(value).__name__}")


def size_of(value: Any) -> int:
    """About how many bytes a plain value takes."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    if isinstance(value, (str, bytes)):
        return len(value)
    if getattr(value, "dtype", None) == "O":
        return sum(map(size_of, value.flat))
    return int(getattr(value, "nbytes", 8))


def read_ledger(folder: str, start: int = 0) -> tuple[list[dict[str, Any]], int]:
    """Its whole lines from this position on, and where they end. A full disk can cut one short."""
    try:
        with open(os.path.join(folder, LEDGER), "rb") as file:
            file.seek(start)
            lines = file.read().rpartition(b"\n")[0]
    except FileNotFoundError:
        return [], start
    entries = []
    for line in lines.splitlines():
        with ignoring(ValueError):
            entries.append(json.loads(line))
    return entries, start + len(lines)


class Copies:
    """Processes do not wait for each other, so each can overstep a bound by one copy.

    Half of the room is for what a model cannot be tuned without, so that some is left for those that come last.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._position = 0  # in the ledger
        self._models: set[str] = set()
        self._bytes: Counter[str] = Counter()  # of models, and of calls
        self._bytes_by_use: Counter[tuple[str, bool]] = Counter()  # of its first calls, and of its others
        self._first_calls: Counter[str] = Counter()

    def keep_model(self, model: str, source: Source, data_files: Iterable[str]) -> None:
        """A file is copied in case the program deletes it, and only where that is cheap."""
        self._catch_up()
        if model in self._models:
            return
        name = os.path.basename(source.path) if source.path else IN_MEMORY
        files = {each: source.data_file(each) for each in data_files}
        size = source.size + sum(map(os.path.getsize, files.values()))
        bound = self._bound_on(size, "model", is_needed=not source.path)
        if source.path:
            files[name] = source.path
            if bound or size > _LARGEST_SPARE_COPY:
                return
        elif bound:
            raise BoundReachedError(bound)
        folder = os.path.join(self._folder, os.urandom(8).hex())
        os.mkdir(folder)  # which fails once `tune` has ended, as `makedirs` would not
        for each, path in files.items():
            os.makedirs(os.path.dirname(os.path.join(folder, each)), exist_ok=True)
            shutil.copyfile(path, os.path.join(folder, each))
        if source.content:
            with open(os.path.join(folder, name), "xb") as file:
                file.write(source.content)
        self._enter(kind="model", model=model, copy=os.path.join(folder, name), bytes=size)

    def wants_first_calls(self, use: str) -> bool:
        self._catch_up()
        return self._first_calls[use] < FIRST_CALLS and self._bytes_by_use[use, True] < MOST_INPUT_BYTES

    def keep_call(self, use: str, call: Any, facts: dict[str, Any], is_timed: bool, is_needed: bool) -> dict[str, Any]:
        """`is_timed` says that it is one of the first calls. Returns its line in the ledger."""
        self._catch_up()
        size = size_of(call)
        if not is_needed and self._bytes_by_use[use, is_timed] + size > MOST_INPUT_BYTES:
            raise BoundReachedError("bytes")
        bound = self._bound_on(size, "call", is_needed)
        if bound:
            raise BoundReachedError(bound)
        name = os.urandom(8).hex()
        with open(os.path.join(self._folder, name), "xb") as file:
            pickle.dump(call, file, protocol=5)
        return self._enter(kind="call", use=use, file=name, bytes=size, is_timed=is_timed, **facts)

    def drop_call(self, line: dict[str, Any]) -> None:
        self._enter(kind="call", use=line["use"], dropped=line["file"], bytes=-line["bytes"], is_timed=False)
        os.unlink(os.path.join(self._folder, line["file"]))

    def _catch_up(self) -> None:
        lines, self._position = read_ledger(self._folder, self._position)
        for line in lines:
            self._bytes[line["kind"]] += line["bytes"]
            if line["kind"] == "model":
                self._models.add(line["model"])
            else:
                self._bytes_by_use[line["use"], line["is_timed"]] += line["bytes"]
                self._first_calls[line["use"]] += line["is_timed"]

    def _bound_on(self, size: int, kind: str, is_needed: bool) -> str | None:
        share = 1 if is_needed else 0.5
        if self._bytes[kind] + size > share * MOST_BYTES:
            return "bytes"
        taken = sum(self._bytes.values())
        if taken + size > share * _DISK_SHARE * (taken + shutil.disk_usage(self._folder).free):
            return "disk"
        return None

    def _enter(self, **line: Any) -> dict[str, Any]:
        with open(os.path.join(self._folder, LEDGER), "ab", buffering=0) as file:
            file.write(f"\n{json.dumps(line)}\n".encode())
        return line
