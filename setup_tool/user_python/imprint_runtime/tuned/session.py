"""Makes a session's calls with its tuned setting, and has the program's own session make those that it cannot.

That one is loaded only when it is needed. By then the model may be deleted or replaced, so its files are held open.
"""

from __future__ import annotations

import _thread
import os
import re
import sys
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator
from weakref import WeakValueDictionary

from .. import logs, option_calls, records
from ..interruptions import ignoring, is_from_a_signal_handler
from ..names import CPU, CUDA
from ..sessions import NEVER_TUNED, Request, plain_session
from . import gpu_use, identity, session_options
from .guarded_session import GuardedSession, RefusedError
from .handlers import HANDLER, SHRINK, Handler, arenas_to_shrink, why_not_plain
from .identity import Source
from .setting import Setting
from .thread_pool import options_with

# The checks of inputs and outputs come before any node runs, and a cancelled call ends alike on every provider.
_SAME_ON_EVERY_PROVIDER = (
    *("INVALID_ARGUMENT : Got invalid dimensions", "INVALID_ARGUMENT : Invalid rank"),
    *("INVALID_ARGUMENT : Invalid input", "INVALID_ARGUMENT : Invalid output", "INVALID_ARGUMENT : Unexpected input"),
    *("Required inputs (", "Exiting due to terminate flag"),
)
_ABOUT_AN_INDEX = ("out of data bounds", "invalid indice", "invalid index", "in index tensor", "division by zero")
_ODD_CALLS = 2  # in a row, too large or too small for a rewritten copy, after which it still gets the next
_MOST_OPEN = 64  # in a process. The rest of its descriptors are the program's
_CHUNK = 1 << 20

_locks: dict[int, Any] = {}  # by process, since a fork can copy a lock that another thread holds
_open: set[int] = set()
_files: WeakValueDictionary[tuple[str, str], _File] = WeakValueDictionary()


class TunedSession(Handler):
    def __init__(self, inner: GuardedSession, own: OwnSession, on_end: Callable[..., None]):
        """`on_end` is told why it gives way."""
        self._inner: GuardedSession | None = inner
        self._provider, self._own, self._on_end = inner.setting.provider, own, on_end
        self._initializers = {each.name for each in inner.session.get_overridable_initializers()}
        self._has_cuda = CUDA in dict(own.providers)
        self._why_ended, self._failures_in_a_row = "", 0
        self._is_required = records.is_tuning_required()
        self._free_unused = gpu_use.free_unused if gpu_use.is_plugin(self._provider) else None

    def __del__(self) -> None:
        self._inner = None
        if self._free_unused:
            self._free_unused()

    @property
    def provider(self) -> str:
        if self._inner is None or gpu_use.why_out_of_reach(self._provider):
            return self._own.providers[0][0]
        return self._provider

    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        inner = self._inner
        why = self._why_ended or gpu_use.why_out_of_reach(self._provider)
        why = why or why_not_plain(feeds, run_options, self._initializers, self._has_cuda)
        if why or inner is None:
            self.hand_over(session, why or self._why_ended)
            return method(session, output_names, feeds, run_options)

        try:
            outputs = self._run_tuned(method, inner, output_names, feeds, run_options)
            self._failures_in_a_row = 0
            return outputs
        except RefusedError as refusal:
            is_refused, why = True, str(refusal)
        except Exception as error:
            if is_from_a_signal_handler(error) or _says(error, _SAME_ON_EVERY_PROVIDER):
                raise
            is_refused, why = _says(error, _ABOUT_AN_INDEX), cause_of(error)
        if is_refused:  # the program's own providers may be on a GPU, which would answer
            return method(self._own.on_the_cpu(why), output_names, feeds, _without_gpu_arenas(run_options))
        if inner.setting.rewrites:  # which may hold the memory that the program's own session needs
            logs.silently(inner.free_its_arena, feeds)
        # If this fails too, the call is at fault: the program gets its usual error, and the setting stays.
        outputs = method(self._own.as_asked(session, why), output_names, feeds, run_options)
        self._require(why)
        self._failures_in_a_row += 1
        if not inner.setting.rewrites or self._failures_in_a_row > _ODD_CALLS:
            self.hand_over(session, why, has_failed=True)
        return outputs

    def hand_over(self, session: Any, why: str, has_failed: bool = False) -> None:
        """In one step, since another thread may be calling it."""
        self._require(why)
        attributes = dict(vars(self._own.as_asked(session, why)))
        for name in (NEVER_TUNED, "_sess_options", "_sess_options_initial"):  # the session has the program's
            del attributes[name]
        vars(session).update(attributes)
        vars(session).pop(HANDLER, None)
        if not self._why_ended:
            self._why_ended = why
            self._inner = None
            self._on_end(why, has_failed)
        if self._free_unused:
            self._free_unused()

    def _require(self, why: str) -> None:
        if self._is_required:
            message = f"--require-tuned was given, and {self._own.name} cannot go on with its tuned setting: {why}."
            fix = "If that is how it is to run, run `imprint-setup tune --forget MODEL`, and tune again."
            raise RuntimeError(f"imprint-setup: {message} {fix}")

    def _run_tuned(self, method: Any, inner: GuardedSession, output_names: Any, feeds: Any, run_options: Any) -> Any:
        if self._provider == CUDA:
            return logs.silently(inner.run, method, output_names, feeds, run_options)
        run_options = _without_gpu_arenas(run_options)
        if self._provider == CPU:
            return inner.run(method, output_names, feeds, run_options)
        with gpu_use.plugin_lock:
            why = gpu_use.why_out_of_reach(self._provider)  # which can change while a call waits for its turn
            if why:
                raise RuntimeError(why)
            return logs.silently(inner.run, method, output_names, feeds, run_options)


def _says(error: Exception, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error) for phrase in phrases)


def cause_of(error: Exception) -> str:
    """ONNX Runtime's own text has C++ signatures and the host's name."""
    text = " ".join(str(error).split())
    known = re.search(r"\bCU\w* failure[^;]*|Failed to allocate memory[\w ]*", text)
    cause = known[0] if known else re.sub(r".*(::\S*|was false\.)", "", text)
    return cause[:200].strip(" .") or type(error).__name__


def _without_gpu_arenas(run_options: Any) -> Any:
    """RunOptions for a session that is not on CUDA, although its program's is. ONNX Runtime would fail the call."""
    if run_options is None:
        return None
    arenas = arenas_to_shrink(run_options).split(";")
    others = [arena for arena in arenas if not arena.startswith("gpu")]
    if others == arenas:
        return run_options
    ours = type(run_options)()
    if others:
        ours.add_run_config_entry(SHRINK, ";".join(others))
    ours.only_execute_path_to_fetches = run_options.only_execute_path_to_fetches
    option_calls.cancel_with(run_options, ours)
    return ours


class OwnSession:
    """The session that the program asked for. It has copies of all that it gave, and none of its objects."""

    def __init__(
        self, onnxruntime: Any, request: Request, copy: dict[str, Any], files: ModelFiles, entry: dict[str, Any]
    ):
        self._onnxruntime, self._files, self._entry = onnxruntime, files, entry
        self._copy = session_options.with_attributes(copy, **{"log_severity_level": logs.level, **copy["attributes"]})
        self.providers, self._path, self.name = request.granted(), request.model, request.name
        self._made: dict[tuple[str, ...], Any] = {}

    def as_asked(self, session: Any, why: str) -> Any:
        may_fall_back = vars(session).get("_enable_fallback", True)  # which the program can switch at any time
        own = self._on(self.providers, why, may_fall_back)
        own._enable_fallback = may_fall_back
        return own

    def on_the_cpu(self, why: str) -> Any:
        return self._on([(CPU, {})], why, may_fall_back=False)

    def _on(self, providers: list[tuple[str, dict[str, str]]], why: str, may_fall_back: bool) -> Any:
        names = tuple(dict(providers))
        with _locks.setdefault(os.getpid(), _thread.RLock()):
            if names not in self._made:
                try:
                    with self._files.as_they_were(self._entry) as source:
                        session = self._load(source, providers, may_fall_back)
                except OSError as error:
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
        if self._entry["is_random"] and option_calls.SET_SEED not in option_calls.functions_called:
            set_seed = option_calls.originals[option_calls.SET_SEED]
            set_seed(int.from_bytes(os.urandom(3), "little"))  # or it repeats its first draws
        options = options_with(self._onnxruntime, copy, Setting(CPU))
        named = {**copy["named"], "enable_fallback": int(may_fall_back)}
        session = plain_session(self._onnxruntime, source.path or source.content, options, providers, **named)
        session._model_path = self._path
        return session


class ModelFiles:
    def __init__(self, source: Source, data_files: Iterable[str]) -> None:
        self.source = source
        self._model = _file_at(source.path) if source.path else None
        self._data_files = {name: _file_at(source.data_file(name)) for name in data_files}

    def are_in_place(self) -> bool:
        return all(file.is_in_place() for file in (self._model, *self._data_files.values()) if file)

    @contextmanager
    def as_they_were(self, entry: dict[str, Any]) -> Iterator[Source]:
        """Where to load the model from, during the block. Raises OSError if it cannot be had."""
        is_unicode = not any("\ud800" <= letter <= "\udfff" for letter in self.source.path or self.source.folder)
        if is_unicode and self.are_in_place():  # ONNX Runtime takes no other path
            yield self.source
            if not self.are_in_place():
                raise OSError("its files changed while they were read")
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
            raise OSError(f"{self._path} has been overwritten")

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
