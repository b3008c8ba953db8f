"""Copies a program's models and inputs into the recording's folder, within bounds that all its processes share.

Each copy is a line in a ledger. No file stays open, since a program may close any descriptor and reuse its number.
"""

from __future__ import annotations

import json
import os
import pickle
import shutil

from . import identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LEDGER = "ledger"
IN_MEMORY = ".in-memory"  # how the name of such a model's copy ends
MOST_MODELS = 32
MOST_CALLS = 48  # for each model
MOST_INPUT_BYTES = 256_000_000  # for each model; its first call may be larger
MOST_BYTES = 2_000_000_000  # of inputs in all, and as many again of models
_LARGEST_SPARE_COPY = 512_000_000
_DISK_SHARE = 0.25  # of the free space. The rest is the program's


class BoundReachedError(Exception):
    """Its argument names the bound: calls, bytes, models or disk."""


class Value:
    """Stands for an OrtValue that lies in the CPU's memory."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __reduce__(self) -> Any:
        return dict, ([(Value.__name__, self.array)],)


class NotCopiedError(Exception):
    """Its argument says what cannot be copied."""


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
        if value.device_name().lower() != "cpu":
            raise NotCopiedError("values in a GPU's memory")
        return Value(value.numpy())
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise NotCopiedError(f"a value of the type {type(value).__name__}")


def size_of(value: Any) -> int:
    """About how many bytes a plain value takes."""
    if isinstance(value, Value):
        return size_of(value.array)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    if isinstance(value, (str, bytes)):
        return len(value)
    if getattr(value, "dtype", None) == "O":
        return sum(map(size_of, value.flat))
    return int(getattr(value, "nbytes", 8))


def read_ledger(folder: str) -> list[dict[str, Any]]:
    """Its whole lines. A full disk can cut one short."""
    entries = []
    try:
        with open(os.path.join(folder, LEDGER), "rb") as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        return []
    for line in lines:
        try:
            entries.append(json.loads(line))
        except ValueError:
            continue
    return entries


class Copies:
    """Processes do not wait for each other, so each can overstep a bound by one copy."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def keep_use(self, use: str, model: str, source: str | bytes, options: Any) -> None:
        """Keeps what a replay needs to make the session. `use` is one way of making sessions of the model."""
        ledger = read_ledger(self._folder)
        uses = {entry["use"]: entry["model"] for entry in ledger if entry["kind"] == "use"}
        if use in uses:
            return
        if len(uses) >= MOST_MODELS:
            raise BoundReachedError("models")
        size = size_of(options)
        self._require_room(size, ledger, "use")
        options_file = self._write_pickle(options)
        copy = next((entry["copy"] for entry in ledger if entry.get("model") == model), None)
        if copy is None:
            copy, copied = self._copy_model(source, ledger)
            size += copied
        self._enter(kind="use", use=use, model=model, options=options_file, copy=copy, bytes=size)

    def keep_call(self, use: str, call: Any, facts: dict[str, Any]) -> None:
        ledger, size = read_ledger(self._folder), size_of(call)
        sizes = [entry["bytes"] for entry in ledger if entry["kind"] == "call" and entry["use"] == use]
        if len(sizes) >= MOST_CALLS:
            raise BoundReachedError("calls")
        if sizes and sum(sizes) + size > MOST_INPUT_BYTES:
            raise BoundReachedError("bytes")
        self._require_room(size, ledger, "call")
        self._enter(kind="call", use=use, file=self._write_pickle(call), bytes=size, **facts)

    def _copy_model(self, source: str | bytes, ledger: list[dict[str, Any]]) -> tuple[str | None, int]:
        """The copy's name and size. A file is copied in case the program deletes it, and only where that is cheap."""
        folder = os.urandom(8).hex()
        if isinstance(source, bytes):
            self._require_room(len(source), ledger, "use")
            with open(os.path.join(self._folder, folder + IN_MEMORY), "xb") as file:
                file.write(source)
            return folder + IN_MEMORY, len(source)
        files = {os.path.basename(source): source, **identity.external_files(source)}
        size = sum(map(os.path.getsize, files.values()))
        is_outside = any(os.path.isabs(name) or ".." in name for name in files)
        if is_outside or size > _LARGEST_SPARE_COPY or self._bound_on(2 * size, ledger, "use"):
            return None, 0
        os.mkdir(os.path.join(self._folder, folder))  # which fails once `tune` has ended, as `makedirs` would not
        for name, path in files.items():
            copy = os.path.join(self._folder, folder, name)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copyfile(path, copy)
        return os.path.join(folder, os.path.basename(source)), size

    def _require_room(self, size: int, ledger: list[dict[str, Any]], kind: str) -> None:
        bound = self._bound_on(size, ledger, kind)
        if bound:
            raise BoundReachedError(bound)

    def _bound_on(self, size: int, ledger: list[dict[str, Any]], kind: str) -> str | None:
        if size + sum(entry["bytes"] for entry in ledger if entry["kind"] == kind) > MOST_BYTES:
            return "bytes"
        taken = sum(entry["bytes"] for entry in ledger)
        if taken + size > _DISK_SHARE * (taken + shutil.disk_usage(self._folder).free):
            return "disk"
        return None

    def _write_pickle(self, value: Any) -> str:
        name = os.urandom(8).hex()
        with open(os.path.join(self._folder, name), "xb") as file:
            pickle.dump(value, file, protocol=5)
        return name

    def _enter(self, **entry: Any) -> None:
        with open(os.path.join(self._folder, LEDGER), "ab", buffering=0) as file:
            file.write(f"\n{json.dumps(entry)}\n".encode())
