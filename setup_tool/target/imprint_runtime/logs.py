"""Keeps out of a program's stderr what only a tuned setting makes ONNX Runtime log."""

from __future__ import annotations

from contextlib import contextmanager

from .sessions import named_like

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

_WARNING, _ERROR, _FATAL = 2, 3, 4  # ONNX Runtime's levels


class Log:
    def __init__(self, onnxruntime: Any) -> None:
        self._set_level = getattr(onnxruntime, "set_default_logger_severity", lambda level: None)
        self._level = _WARNING  # ONNX Runtime does not tell it, so the program's changes are noted

        def set_default_logger_severity(level: int) -> None:
            self._set_level(level)
            self._level = level

        onnxruntime.set_default_logger_severity = named_like(self._set_level, set_default_logger_severity)

    @contextmanager
    def quiet(self, options: Any, *, from_now_on: bool) -> Iterator[None]:
        """A session keeps the level that it is made with. Some kernels warn of each new shape in the default log."""
        if self._level < _WARNING:  # the program wants details
            yield
            return
        has_own_level = getattr(options, "log_severity_level", None) == _WARNING
        self._set_level(_FATAL)
        if has_own_level:
            options.log_severity_level = _FATAL
        try:
            yield
            if from_now_on:
                self._level = max(self._level, _ERROR)
        finally:
            self._set_level(self._level)
            if has_own_level:
                options.log_severity_level = _WARNING
