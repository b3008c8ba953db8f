"""A session with one thread has no pool for `run_async`. Where that was our choice, threads of Python's stand in."""

from __future__ import annotations

import os
from functools import lru_cache, partial, wraps
from typing import Any


@lru_cache(maxsize=None)
def keep_run_async(onnxruntime: Any) -> None:
    kind = onnxruntime.InferenceSession
    plain = getattr(kind, "run_async", None)
    if plain is None:  # before 1.16
        return

    @wraps(plain)
    def run_async(
        self: Any, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> Any:
        try:
            return plain(self, output_names, input_feed, callback, user_data, run_options)
        except Exception as error:
            own = self._sess_options.intra_op_num_threads or os.environ.get("ORT_INTRA_OP_NUM_THREADS")
            if own in (1, "1") or "at least one thread for RunAsync" not in str(error):
                raise
        run = partial(self._sess.run, output_names or [each.name for each in self._outputs_meta], dict(input_feed))
        _callers(os.getpid()).submit(_call_back, partial(run, run_options), callback, user_data)
        return None

    kind.run_async = run_async


@lru_cache(maxsize=None)
def _callers(process: int) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor()


def _call_back(run: Any, callback: Any, user_data: Any) -> None:
    try:
        outputs, message = run(), ""
    except Exception as error:
        outputs, message = [], str(error).split(" : ", 3)[-1]  # without the code, as ONNX Runtime gives it
    callback(outputs, user_data, message)
