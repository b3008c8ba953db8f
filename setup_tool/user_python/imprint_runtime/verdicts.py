"""Picks the verdict that a program goes by. Environments, and machines, can share a data folder."""

from __future__ import annotations

from .records import as_dict, as_key, as_list, as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HARM = {"wrong_results": "gave wrong numbers", "smoke_crashed": "crashed"}  # by the cause of a failed test


def latest_on(record: dict[str, Any], python: str, state: dict[str, Any]) -> dict[str, Any]:
    """The verdict on a plugin. The `ort_gpu` keys speak of CUDA alone."""
    history = _history_of(record, python, state)
    return history[0] if history else {}


def verdict_on(record: dict[str, Any], python: str, state: dict[str, Any]) -> dict[str, Any]:
    """The verdict on the CUDA build in `record`.

    Of its verdicts on several GPUs or drivers, the one in the `ort_gpu` keys is the last that a run went by.
    """
    history = _history_of(record, python, state)
    here = _on_this_machines_gpu(history)
    key = as_key(state.get("ort_gpu_env"))
    result = str(state.get("ort_gpu")).strip().lower()
    for verdict in here:
        if as_key(verdict.get("key")) == key:
            return {**verdict, "result": result} if result == "broken" else verdict  # as the application found
    if here == history and _is_key_of(key, record, python):
        return {"key": key, "result": result}
    return here[0] if here else {}


def by_gpu(record: dict[str, Any], python: str, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The latest verdict on this runtime for each model of GPU."""
    return {_gpu_of(verdict): verdict for verdict in reversed(_history_of(record, python, state))}


def harm_in(verdict: dict[str, Any]) -> str | None:
    """What the runtime did in its test, if it must not get the chance to do that to a program."""
    if verdict.get("result") != "broken":
        return None
    for check, result in as_dict(verdict.get("checks")).items():  # release 0.2.0 stored no cause
        if result == "wrong" and not check.startswith("pool"):
            return _HARM["wrong_results"]
    return _HARM.get(as_text(verdict.get("cause")))


def _history_of(record: dict[str, Any], python: str, state: dict[str, Any]) -> list[dict[str, Any]]:
    """The newest first. A read-only environment cannot record a new digest, so there its packages identify it."""
    by_digest, by_packages = [], []
    for verdict in map(as_dict, reversed(as_list(state.get("verdicts")))):
        key = as_key(verdict.get("key"))
        if _is_key_of(key, record, python):
            by_digest.append(verdict)
        elif key.get("python") == python and record.get("packages") and verdict.get("packages") == record["packages"]:
            by_packages.append(verdict)
    return by_digest or by_packages


def _is_key_of(key: dict[str, Any], record: dict[str, Any], python: str) -> bool:
    return "runtime" in key and key["runtime"] == record.get("digest") and key.get("python") == python


def _on_this_machines_gpu(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Asking takes a process, so it is done only where the runtime did harm on one model of GPU and not on another."""
    harmed = {_gpu_of(verdict) for verdict in history if harm_in(verdict)}
    if not harmed or all(_gpu_of(verdict) in harmed for verdict in history):
        return history
    from .devices import installed_gpus

    names = installed_gpus()
    return [verdict for verdict in history if _gpu_of(verdict) in names] or history


def _gpu_of(verdict: dict[str, Any]) -> str:
    return as_text(as_key(verdict.get("key")).get("gpu"))
