"""The child that loads a user's model: to make calls up for it, or to replay its calls."""

from __future__ import annotations

import os
from typing import Any

from ..protocol import failure_of
from ..view import decide_for, import_runtime


def answer(view: dict[str, Any], job: str, model: str, request: dict[str, Any]) -> dict[str, Any]:
    """The job fills `report` as it goes, so that it also tells how far a failed one came."""
    report: dict[str, Any] = {}
    try:
        onnxruntime = import_runtime(view, decide_for(view))[0]
        from . import made_up, replay, workload  # after the runtime's libraries, since they import numpy

        folder, name = os.path.split(model)
        os.chdir(folder)  # whose name ONNX Runtime may not be able to take
        if job == "make up":
            made_up.write_calls(report, onnxruntime, name, **request)
        elif job == "workload":
            report["times"] = workload.Replay(onnxruntime, request).run()
        else:
            replay.Replay(report, onnxruntime, name, request).run()
    except Exception as error:
        report.update(failure_of(error))
    return {**report, "finished": True}
