"""Keeps the capture of a CUDA graph apart from whatever waits for the whole GPU, since both would fail.

ONNX Runtime waits so when it makes or frees a session, and for a binding. Other libraries may at any time.
So while other threads run, none is captured if such a library is loaded; on Windows, which does not tell, none at all.
"""

from __future__ import annotations

import _thread
import mmap
import os
import sys
import weakref
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, Iterator

from ..interruptions import ignoring

_WAITS = (b"cudaDeviceSynchronize", b"cuCtxSynchronize")  # the functions, as a library that calls one names it
_WAITS_FROM_PYTHON = "numba.cuda"
# How the names of ONNX Runtime's files start, and of NVIDIA's that it loads.
_OURS = (
    *("libonnxruntime.", "libonnxruntime_providers_", "onnxruntime_pybind11_state."),
    *("libnvidia-", "libnvrtc", "libnvJitLink"),
    *("libcuda.", "libcudart", "libcublas", "libcudnn", "libcufft", "libcurand"),
)

idle_threads = 0  # those of our own, in a measuring child

_lock = _thread.RLock()  # held during a capture
_under_way: set[object] = set()  # a token for each call that may wait for the GPU
_natives: weakref.WeakSet[Any] = weakref.WeakSet()  # of all sessions
_has_seen_another_library = False


@lru_cache(maxsize=None)  # onnxruntime may be reloaded
def watch(onnxruntime: Any) -> None:
    _keep_apart(onnxruntime.InferenceSession, "_create_inference_session")
    _keep_apart(onnxruntime.IOBinding, "synchronize_inputs")
    _keep_apart(onnxruntime.IOBinding, "synchronize_outputs")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_other_threads)


@contextmanager
def alone_on_the_gpu() -> Iterator[bool]:
    """Yields whether a graph may be captured during the block."""
    with _lock:
        held = list(_natives)  # so that no other thread frees one
        try:
            has_other_threads = _thread._count() > idle_threads
            yield not _under_way and not (has_other_threads and _may_have_another_library())
        finally:
            held.clear()


def _may_have_another_library() -> bool:
    """One that can wait for the GPU. It stays loaded, and looking takes longer than the calls that graphs are for."""
    global _has_seen_another_library
    if not _has_seen_another_library:
        try:
            _has_seen_another_library = _WAITS_FROM_PYTHON in sys.modules or any(map(_can_wait, _loaded_libraries()))
        except OSError:  # only Linux tells which are loaded, and a library's file may have been deleted
            _has_seen_another_library = True
    return _has_seen_another_library


def _loaded_libraries() -> set[str]:
    files = set()
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            _, permissions, *rest = line.rstrip(b"\n").split(maxsplit=5)
            if b"x" in permissions and rest[-1].startswith(b"/"):
                files.add(os.fsdecode(rest[-1]))
    return files


@lru_cache(maxsize=None)
def _can_wait(library: str) -> bool:
    name = os.path.basename(library)
    if name.startswith(_OURS) or not (".so" in name or os.path.isfile(library)):  # as code made at run time
        return False
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(function) >= 0 for function in _WAITS)


def _keep_apart(kind: Any, name: str) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def between_captures(self: Any, *arguments: Any, **named: Any) -> Any:
        token = object()
        try:
            with _lock:
                _under_way.add(token)
            result = method(self, *arguments, **named)
            with ignoring(KeyError, TypeError), _lock:  # a binding has none, and a test's may be anything
                _natives.add(vars(self)["_sess"])
            return result
        finally:
            _under_way.discard(token)

    setattr(kind, name, between_captures)


def _forget_other_threads() -> None:
    global _lock
    _lock = _thread.RLock()
    _under_way.clear()
