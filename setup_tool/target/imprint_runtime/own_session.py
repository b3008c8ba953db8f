"""The session that a program asked for, which a tuned one stands in for. It is made only when it is needed."""

from __future__ import annotations

import _thread
import os

from . import logs, noting, protobuf, session_options
from .model_files import ModelChangedError, ModelFiles
from .names import CPU
from .sessions import plain_session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .identity import Source
    from .sessions import Request

_X, _Y = (protobuf.tensor(name, protobuf.FLOAT, [1]) for name in "xy")
_SMALLEST_MODEL = protobuf.model([protobuf.node("Relu", ["x"], "y")], [_X], [_Y], "probe")
_ABOUT_PROVIDERS = ("_providers", "_provider_options", "_fallback_providers")  # attributes of a session

_locks: dict[int, Any] = {}  # by process, since a fork can copy a lock that another thread holds


def what_its_providers_tell(onnxruntime: Any, request: Request) -> dict[str, Any]:
    """The attributes that the program's providers give any session. ONNX Runtime warns and raises as it would."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, logs.FATAL
    arguments = _SMALLEST_MODEL, options, *request.arguments()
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
        if self._entry["is_random"] and noting.SET_SEED not in noting.functions_called:
            noting.originals[noting.SET_SEED](int.from_bytes(os.urandom(3), "little"))  # or it repeats its first draws
        options = session_options.rebuilt(self._onnxruntime, copy)
        named = {**copy["named"], "enable_fallback": int(may_fall_back)}
        session = plain_session(self._onnxruntime, source.path or source.content, options, providers, **named)
        session._model_path = self._path
        return session
