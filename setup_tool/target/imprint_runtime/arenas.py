"""Lets a program ask a tuned session to free the memory of a GPU that the session does not use.

ONNX Runtime fails such a call. fastembed makes one whenever a session lists CUDA.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .logs import Log

_KEY = "memory.enable_memory_arena_shrinkage"


class SkipGpuArenas:
    """Intercepts the calls of a session."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __call__(self, name: str, proceed: Any, session: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return proceed(session, *arguments, **named)
        except Exception as error:
            if "arena shrink list: gpu" not in str(error):
                raise
        for argument in (*arguments, *named.values()):
            if hasattr(argument, "get_run_config_entry"):
                self._remove_gpu_arenas(argument)
        return proceed(session, *arguments, **named)

    def _remove_gpu_arenas(self, run_options: Any) -> None:
        """Changes the program's own object, since RunOptions cannot be copied."""
        arenas = run_options.get_run_config_entry(_KEY).split(";")
        with self._log.quiet(None, from_now_on=False):
            run_options.add_run_config_entry(_KEY, ";".join(each for each in arenas if not each.startswith("gpu")))
