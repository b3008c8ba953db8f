"""The text and exit code of a run and of `status`. They take plain documents, as a repeated reply has no model."""

from typing import Any

from .._plumbing.words import amount, sentences
from .console import Console

OK, FAULT, NO_GPU = 0, 1, 3
WIDTH = 13

_AS_EXPECTED = ("gpu_ok", "profile_cpu", "no_gpu", "platform_unsupported", "smoke_pending", "smoke_skipped")
_BUILDS = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
_KEY_PARTS = {"gpu": "the GPU", "driver": "the driver", "cuda": "the driver's CUDA", "python": "Python"}


def show(console: Console, document: dict[str, Any], require_gpu: bool) -> int:
    is_status = "up_to_date" in document
    (_status if is_status else _result)(console, document)
    console.document(document)
    may_yet_pass = not is_status and document["reason"]["code"] == "smoke_pending"
    if not require_gpu or document["device"] in ("cuda", "webgpu") or may_yet_pass:
        return OK
    if not is_status:
        console.warn("--require-gpu was given, and no GPU is proven.")
    return NO_GPU


def describe_change(name: str, old: str | None, new: str | None, same: str = "again") -> str:
    if old and new:
        return f"~ {name} {old} " + (f"({same})" if old == new else f"-> {new}")
    return f"+ {name} {new}" if new else f"- {name} {old}"


def rows(console: Console, labelled: dict[str, list[str]]) -> None:
    for label, lines in labelled.items():
        for number, text in enumerate(lines):
            console.line(text, "" if number else label, width=WIDTH)


def _result(console: Console, run: dict[str, Any]) -> None:
    for warning in run["warnings"]:
        console.warn(warning)
    code, message, fix = (run["reason"][name] for name in ("code", "message", "fix"))
    is_expected = code in _AS_EXPECTED and not (run["profile"] == "gpu" and code == "platform_unsupported")
    if not is_expected:
        console.warn(message, fix, f"[{code}]")
    changes = [describe_change(**change) for change in run["changes"]]
    rows(console, _situation(run))
    if is_expected and code not in ("gpu_ok", "profile_cpu"):
        console.line(sentences(message, fix), "GPU", width=WIDTH)
    rows(console, {"Changes": changes if run["dry_run"] or console.verbose else []})
    runtime = _runtime(run)
    if run["dry_run"]:
        size = "size unknown" if run["would_download_bytes"] is None else amount(run["would_download_bytes"])
        what = f"Programs would get {runtime} (download: {size})" if changes else f"{runtime} would stay as it is"
        console.line(f"{what}. Nothing was written.", "Dry run", "info", WIDTH)
        return
    where = {"cpu": "the CPU", "cuda": "the GPU ({})", "webgpu": "the GPU ({}), through WebGPU"}[run["device"]]
    summary = f"{runtime} runs on {where.format(run['gpu'] or 'CUDA')}."
    if _is_unproven(run):
        summary = f"{runtime} is not proven on the GPU."
    unchanged = None if run["changed"] else "Nothing changed."
    console.line(sentences(summary, unchanged), "Ready", "good", WIDTH)
    if run["changed"] and run["device"] == "cuda":
        console.line("A session must ask for it: providers=imprint_runtime.providers()", "Use it", width=WIDTH)


def _status(console: Console, now: dict[str, Any]) -> None:
    def line(label: str, text: str, tone: str | None = None) -> None:
        console.line(text, label, tone, WIDTH)

    rows(console, _situation(now))
    driver, reason = now["driver"], now["reason"]
    if driver["version"] or driver["cuda"]:
        line("Driver", f"{driver['version'] or 'unknown'}, CUDA {driver['cuda'] or 'unknown'}")
    line("GPU test", _last_test(now))
    is_told_by_the_test = now["applies"] and now["verdict"] == "broken" and reason["code"] != "runtime_shadowed"
    if reason["code"] not in ("gpu_ok", "smoke_pending") and not is_told_by_the_test:
        line("Why", sentences(reason["message"], reason["fix"]))
    elif reason["fix"]:
        line("To mend it", reason["fix"])
    rows(console, {"Models": [_model(saved) for saved in now["models"]]})
    for warning in now["warnings"]:
        line("Note", warning, "warning")
    runtime = _runtime(now) if now["runtime"] else "no usable ONNX Runtime"
    where = {"cuda": " runs on the GPU", "webgpu": " runs on the GPU, through WebGPU", "cpu": " runs on the CPU"}
    if _is_unproven(now):
        where["cpu"] = " is not proven on the GPU"
    untested = ", not known to work" if now["runtime"] else ""
    line("Runtime", runtime + where.get(now["device"], untested), "good" if now["device"] else "warning")
    if not now["up_to_date"]:
        line("Next", now["next_step"], "warning")


def _is_unproven(document: dict[str, Any]) -> bool:
    """A GPU build that no test has ruled out can well run on the GPU, although `device` says `cpu`."""
    return document["runtime"] == "gpu" and document["reason"]["code"] in ("runtime_shadowed", "smoke_pending")


def _runtime(document: dict[str, Any]) -> str:
    return f"{_BUILDS[document['runtime']]} {document['onnxruntime'] or '(version unknown)'}"


def _situation(document: dict[str, Any]) -> dict[str, list[str]]:
    options = [f"profile {document['profile']}"]
    options += [f"{name} {','.join(document[name])}" for name in ("fallback", "without") if document[name]]
    placement = "in place: in site-packages"
    if document["placement"] == "overlay":
        placement = "overlay: your packages stay as they are."
    if document["pip_shows"]:
        placement += f" `pip list` shows {document['pip_shows']}, and programs get the one below."
    shown = {document["reason"]["message"]}
    passed_over = []
    for attempt in document["attempts"][:-1]:
        message = attempt["reason"]["message"]
        if not any(message in earlier for earlier in shown):
            passed_over.append(f"{attempt['backend']}: {message}")
            shown.add(message)
    return {
        "Environment": [document["environment"]],
        "Settings": [", ".join(options)],
        "Locks": [] if document["locks"] == "shipped" else [document["locks"]],
        "Placement": [placement],
        "Passed over": passed_over,
    }


def _last_test(now: dict[str, Any]) -> str:
    if not now["verdict"]:
        return "none has run here"
    recorded, current = now["recorded_key"], now["current_key"]
    when = f", {now['verdict_time'][:10]}" if now["verdict_time"] else ""
    test = f"{'passed' if now['verdict'] == 'ok' else 'failed'} on {recorded['gpu'] or 'no GPU'}{when}."
    if now["verdict"] != "ok":
        test = sentences(test, now["verdict_reason"])
    if now["applies"] or not current:
        return test
    changes = [
        f"{_KEY_PARTS[name]} was {recorded[name] or 'unknown'} and is {current[name] or 'unknown'}"
        for name in now["key_changes"]
        if name in _KEY_PARTS
    ]
    if "runtime" in now["key_changes"]:
        changes.append("the runtime or the packages around it have changed")
    return f"{test} That no longer counts: {'; '.join(changes) or 'its cause may be gone'}."


def _model(saved: dict[str, Any]) -> str:
    words = [saved["provider"].removesuffix("ExecutionProvider"), *(f"{k}={v}" for k, v in saved["options"].items())]
    lapsed = "" if saved["applies"] else " (out of date: run `imprint-setup check --save` again)"
    return f"{saved['model']}: {' '.join(words)}{lapsed}"
