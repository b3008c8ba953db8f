"""Runs a user's model on CPU and on CUDA, and measures. The parent judges."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from typing import Any

import numpy as np
import onnxruntime

from . import feeds as make_feeds
from . import lifeline
from .imprint_runtime import CPU, CUDA, load_libraries
from .protocol import reply

_WARM_UP, _RUNS, _SECONDS = 3, 50, 3.0


def answer(parent: int, **request: Any) -> dict[str, Any]:
    lifeline.follow(parent)
    report: dict[str, Any] = {}
    try:
        _run(report, **request)
    except Exception as error:
        report["error"] = str(error) or type(error).__name__
    return {**report, "finished": True}


def _run(
    report: dict[str, Any],
    path: str,
    inputs: str | None,
    shapes: dict[str, list[int]],
    cuda: bool,
    cudnn_optional: bool,
) -> None:
    def begin(stage: str) -> None:
        report["stage"] = stage
        reply(report)

    begin("load")
    session = _session(path, [CPU])
    begin("inputs")
    signature = session.get_inputs()
    feeds = make_feeds.from_file(inputs, signature) if inputs else make_feeds.generated(signature, shapes)
    report["inputs"] = {name: list(array.shape) for name, array in feeds.items()}
    report["operators"] = sorted(_operators(session, CPU) or ())
    report["half"] = any("float16" in each.type for each in (*signature, *session.get_outputs()))
    begin("cpu")
    expected = session.run(None, feeds)
    report["cpu_ms"] = _latency(session, feeds)
    if not cuda:
        return

    begin("cuda")
    load_libraries(onnxruntime)
    session = _session(path, [CUDA, CPU])
    report["on_cpu"], report["on_cuda"] = _operators(session, CPU), _operators(session, CUDA)
    outputs = zip(session.get_outputs(), expected, session.run(None, feeds))
    report["outputs"] = [{"name": each.name, **_compare(right, actual)} for each, right, actual in outputs]
    report["cuda_ms"] = _latency(session, feeds)
    if cudnn_optional:
        begin("no_cudnn")
        session = _session(path, [(CUDA, {"enable_cudnn": "0"}), CPU])
        session.run(None, feeds)
        report["runs_without_cudnn"] = _operators(session, CPU) == report["on_cpu"]


def _session(path: str, providers: list[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(path, options, providers=providers, enable_fallback=0)
    if len(providers) > 1 and CUDA not in session.get_providers():
        raise RuntimeError("the CUDA provider did not load")
    return session


def _operators(session: Any, provider: str) -> dict[str, int] | None:
    """How many nodes of each operator run on `provider`. Old runtimes don't tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()).most_common())


def _latency(session: Any, feeds: dict[str, Any]) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP + 3 or (len(times) < _WARM_UP + _RUNS and sum(times[_WARM_UP:]) < _SECONDS):
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP:]) * 1000


def _flat(output: Any) -> Any:
    """Sequences and maps of tensors count as one long tensor."""
    parts = list(output.values()) if isinstance(output, dict) else output
    return np.concatenate([_flat(part) for part in parts]) if isinstance(parts, list) and parts else np.ravel(parts)


def _compare(right: Any, actual: Any) -> dict[str, Any]:
    a, b = _flat(right), _flat(actual)
    if a.shape != b.shape:
        return {"exact": True, "equal_share": 0.0}
    exact = a.dtype.kind != "f"
    same = (a == b) | ((a != a) & (b != b))
    measures = {"exact": exact, "equal_share": float(same.mean()) if a.size else 1.0}
    if a.dtype.kind not in "fiub":
        return measures
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not (finite | same).all():  # NaN or infinity on one side only
        return measures
    a, b = a[finite], b[finite]
    norms, error = float(np.linalg.norm(a) * np.linalg.norm(b)), float(np.abs(a - b).max(initial=0))
    cosine = float(a @ b) / norms if norms else float(error == 0)
    return {**measures, "max_error": error, "scale": float(np.abs(a).max(initial=0)), "cosine": cosine}
