"""The session that a program asked for, which a tuned one stands in for. It is made only when it is needed."""

from __future__ import annotations

import _thread
import os
import sys
from contextlib import contextmanager
from typing import Any, Iterable, Iterator
from weakref import WeakValueDictionary

from .. import logs
from ..interruptions import ignoring
from ..names import CPU
from ..sessions import Request, plain_session
from . import identity, protobuf, session_options
from .identity import Source

_ABOUT_PROVIDERS = ("_providers", "_provider_options", "_fallback_providers")  # attributes of a session

_locks: dict[int, Any] = {}  # by process, since a fork can copy a lock that another thread holds
_MOST_OPEN = 64  # in a process. The rest of its descriptors are the program's
_CHUNK = 1 << 20

_open: set[int] = set()
_files: WeakValueDictionary[tuple[str, str], _File] = WeakValueDictionary()


def what_its_providers_tell(onnxruntime: Any, request: Request) -> dict[str, Any]:
    """The attributes that the program's providers give any session. ONNX Runtime warns and raises as it would."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, logs.FATAL
    arguments = protobuf.SMALLEST_MODEL, options, *request.arguments()
    probe = logs.silently(plain_session, onnxruntime, *arguments, enable_fallback=0)
    return {name: vars(probe)[name] for name in _ABOUT_PROVIDERS}


class OwnSession:
    """It has copies of all that the program gave, and none of the program's objects."""

    def __init__(
        self, onnxruntime: Any, request: Request, copy: dict[str, Any], files: ModelFiles, entry: dict[str, Any]
    ):
        self._onnxruntime, self._files, self._entry = onnxruntime, files, entry
        self._copy = session_options.with_attributes(copy, **{"log_severity_level": logs.level, **copy["attributes"]})
        self._providers, self._path, self.name = request.granted(), request.model, request.name
        self._made: dict[tuple[str, ...], Any] = {}

    @property
    def provider(self) -> str:
        return self._providers[0][0]

    def as_asked(self, why: str, may_fall_back: bool) -> Any:
        """`may_fall_back` is ONNX Runtime's own switch, which the program can change at any time."""
        session = self._on(self._providers, why, may_fall_back)
        session._enable_fallback = may_fall_back
        return session

    def on_the_cpu(self, why: str) -> Any:
        return self._on([(CPU, {})], why, may_fall_back=False)

    def _on(self, providers: list[tuple[str, dict[str, str]]], why: str, may_fall_back: bool) -> Any:
        names = tuple(name for name, _ in providers)
        with _locks.setdefault(os.getpid(), _thread.RLock()):
            if names not in self._made:
                try:
                    with self._files.as_they_were(self._entry) as source:
                        session = self._load(source, providers, may_fall_back)
                except (ModelChangedError, OSError) as error:
                    raise RuntimeError(
                        f"imprint-setup: {self.name} has to be loaded again without its tuned setting ({why}), and "
                        f"cannot be: {error}. Make the session again, or run the program with IMPRINT_TUNED=0."
                    ) from None
                self._made[names] = session
            return self._made[names]

    def _load(self, source: Source, providers: list[tuple[str, dict[str, str]]], may_fall_back: bool) -> Any:
        copy = self._copy
        if source.path is None and self._entry["data_files"]:
            copy = session_options.with_entry(copy, session_options.DATA_FOLDER, source.folder)
        if self._entry["is_random"] and session_options.SET_SEED not in session_options.functions_called:
            session_options.originals[session_options.SET_SEED](
                int.from_bytes(os.urandom(3), "little")
            )  # or it repeats its first draws
        options = session_options.rebuilt(self._onnxruntime, copy)
        named = {**copy["named"], "enable_fallback": int(may_fall_back)}
        session = plain_session(self._onnxruntime, source.path or source.content, options, providers, **named)
        session._model_path = self._path
        return session


class ModelChangedError(RuntimeError):
    pass


class ModelFiles:
    def __init__(self, source: Source, data_files: Iterable[str]) -> None:
        self.source = source
        self._model = _file_at(source.path) if source.path else None
        self._data_files = {name: _file_at(source.data_file(name)) for name in data_files}

    def are_in_place(self) -> bool:
        return all(file.is_in_place() for file in (self._model, *self._data_files.values()) if file)

    @contextmanager
    def as_they_were(self, entry: dict[str, Any]) -> Iterator[Source]:
        """Where to load the model from, during the block. Raises ModelChangedError if it cannot be had."""
        if self.are_in_place() and is_unicode(self.source.path or self.source.folder):
            yield self.source
            if not self.are_in_place():
                raise ModelChangedError("its files changed while they were read")
            return
        import shutil
        import tempfile

        folder = tempfile.mkdtemp(prefix="imprint-")
        try:
            for name, file in entry["data_files"].items():
                self._data_files[name].copy_to(os.path.join(folder, name), file["sha256"])
            if self._model and self.source.path:
                path = os.path.join(folder, os.path.basename(self.source.path))
                self._model.copy_to(path, entry["sha256"])
                yield Source(path)
            else:
                yield Source(self.source.content or b"", folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def is_unicode(path: str) -> bool:
    """ONNX Runtime takes no other path."""
    return not any("\ud800" <= letter <= "\udfff" for letter in path)


def _file_at(path: str) -> _File:
    """Sessions of one file share its descriptor."""
    key = path, identity.stamp_of(path)
    return _files.get(key) or _files.setdefault(key, _File(*key))


class _File:
    def __init__(self, path: str, stamp: str) -> None:
        self._descriptor: int | None = None
        self._path, self._stamp = path, stamp
        self._inode: tuple[int, ...] = ()
        self._fstat, self._close, self._open = os.fstat, os.close, _open  # `__del__` can outlive the modules
        # Windows would not let the program delete a file that is open.
        if sys.platform != "win32" and len(_open) < _MOST_OPEN:
            descriptor = os.open(path, os.O_RDONLY)
            self._inode = os.fstat(descriptor)[1:3]
            self._descriptor = descriptor
            _open.add(descriptor)

    def __del__(self) -> None:
        if self._descriptor is not None:
            self._open.discard(self._descriptor)
            if self._is_still_open(self._descriptor):
                self._close(self._descriptor)

    def is_in_place(self) -> bool:
        with ignoring(OSError):
            return identity.stamp_of(self._path) == self._stamp
        return False

    def copy_to(self, path: str, digest: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as copy:
            copy.writelines(self._chunks())
        if identity.digest_of(identity.chunks_of(path)) != digest:
            raise ModelChangedError(f"{self._path} has been overwritten")

    def _chunks(self) -> Iterator[bytes]:
        if sys.platform != "win32" and self._descriptor is not None and self._is_still_open(self._descriptor):
            for offset in range(0, os.fstat(self._descriptor).st_size, _CHUNK):
                yield os.pread(self._descriptor, _CHUNK, offset)  # forked processes share the file's position
        else:
            yield from identity.chunks_of(self._path)

    def _is_still_open(self, descriptor: int) -> bool:
        """A daemon closes every descriptor, and then uses the numbers again."""
        try:
            return self._fstat(descriptor)[1:3] == self._inode
        except OSError:
            return False
