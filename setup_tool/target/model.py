"""Runs a user's model with one setting, and measures it against the CPU. The parent judges."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import Counter
from typing import Any, Iterable

from .imprint_runtime import loading, plugins
from .imprint_runtime.names import CPU, CUDA
from .parent import exit_with
from .protocol import reply
from .view import decide_for, import_runtime

_WARM_UP, _RUNS, _CHANGING_RUNS = 3, 50, 12
_SECONDS = 3.0  # for one series of runs, however much time there is


def answer(parent: int, view: dict[str, Any], **request: Any) -> dict[str, Any]:
    exit_with(parent)
    report: dict[str, Any] = {}
    try:
        _run(report, import_runtime(view, decide_for(view))[0], **request)
    except Exception as error:
        report["error"] = str(error) or type(error).__name__
    return {**report, "finished": True}


def _run(
    report: dict[str, Any],
    onnxruntime: Any,
    path: str,
    inputs: list[str],
    shapes: dict[str, list[int]],
    provider: str,
    plugin: str | None,
    options: dict[str, str],
    seconds: float,
    try_without_cudnn: bool,
) -> None:
    from . import feeds
    from .outputs import compare

    def begin(stage: str) -> None:
        report["stage"] = stage
        reply(report)

    deadline = time.monotonic() + seconds
    begin("load")
    session = _session(onnxruntime, path, CPU, {})
    begin("inputs")
    signature, names = session.get_inputs(), [each.name for each in session.get_outputs()]
    samples = [feeds.from_file(each, signature) for each in inputs] or [feeds.generated(signature, shapes)]
    axes, varies = feeds.varying_axes(signature, shapes)
    report["inputs"] = {name: list(array.shape) for name, array in samples[0].items()}
    report["varies_in_use"] = varies if len(samples) == 1 else _differ_in_shape(samples)
    report["operators"] = sorted(_operators(session, CPU) or ())
    report["half"] = any("float16" in each.type for each in (*signature, *session.get_outputs()))
    begin("cpu")
    expected = [session.run(None, sample) for sample in samples]

    if provider != CPU:
        begin("gpu")
        if plugin:
            plugins.register(onnxruntime, provider, plugin)
        elif provider == CUDA:
            loading.preload_dlls(onnxruntime)
        session = _session(onnxruntime, path, provider, options)
        report["on_cpu"], report["on_gpu"] = _operators(session, CPU), _operators(session, provider)
    # On the CPU this is its second run, which shows whether the model draws random numbers.
    report["outputs"] = [
        {"name": name, **compare(right, actual)}
        for sample, rights in zip(samples, expected)
        for name, right, actual in zip(names, rights, session.run(None, sample))
    ]
    share = min(_SECONDS, (deadline - time.monotonic()) / 3)
    _median_ms(session, [samples[0]] * _WARM_UP, share / 2)
    report["ms"] = _median_ms(session, [samples[0]] * _RUNS, share)
    if axes:
        begin("changing")
        series = itertools.islice(feeds.changing(samples, axes), _CHANGING_RUNS)
        try:
            report["changing_ms"] = _median_ms(session, series, min(2 * _SECONDS, deadline - time.monotonic()))
        except Exception:  # many models take only some sizes
            report["changing_ms"] = None
    if try_without_cudnn and time.monotonic() < deadline:
        begin("no_cudnn")
        session = _session(onnxruntime, path, CUDA, {"enable_cudnn": "0"})
        session.run(None, samples[0])
        report["runs_without_cudnn"] = _operators(session, CPU) == report["on_cpu"]


def _differ_in_shape(samples: list[dict[str, Any]]) -> bool:
    return len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1


def _session(onnxruntime: Any, path: str, provider: str, options: dict[str, str]) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [CPU] if provider == CPU else [(provider, options), CPU]
    session = onnxruntime.InferenceSession(path, settings, providers=providers, enable_fallback=0)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load")
    return session


def _operators(session: Any, provider: str) -> dict[str, int] | None:
    """How many nodes of each operator run on `provider`. Old runtimes don't tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()).most_common())


def _median_ms(session: Any, series: Iterable[dict[str, Any]], seconds: float) -> float:
    """Stops early when the time is up, but makes one run in any case."""
    times: list[float] = []
    for feeds in series:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
        if sum(times) + times[-1] > seconds:
            break
    return statistics.median(times) * 1000
