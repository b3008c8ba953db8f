"""Holds a tuned model's files open, so that the program's own session can still be made once they are gone."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager
from weakref import WeakValueDictionary

from . import identity
from .identity import Source
from .interruptions import ignoring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

_MOST_OPEN = 64  # in a process. The rest of its descriptors are the program's
_CHUNK = 1 << 20

_open: set[int] = set()
_files: WeakValueDictionary[tuple[str, str], _File] = WeakValueDictionary()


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
