"""The text and exit code of a run and of `status`. They take plain documents, as a repeated reply has no model."""

import os
import sys
from typing import Any

from .._plumbing.words import amount, sentences
from ..errors import SetupError
from .console import Console, columns, echo, is_terminal, one_line

OK, FAULT, NO_GPU = 0, 1, 3
WIDTH = 13

_NOT_TESTED = ("smoke_pending", "smoke_skipped")
_AS_ASKED = ("gpu_ok", "profile_cpu", *_NOT_TESTED)
_NO_GPU_HERE = ("no_gpu", "platform_unsupported")
# No test has ruled the GPU out, so a GPU build may well use it, although `device` says `cpu`.
_UNDECIDED = ("smoke_inconclusive", "runtime_shadowed", "no_autoload")
_SOURCES = {
    "option": "from the command line",
    "variable": "from IMPRINT_{variable}",
    "saved": "saved by an earlier run, in {file}",
    "project": "from {file}",
    "bundle": "from {file}",
    "application": "from the application",
    "folder": "found by its name",
}
_KEY_PARTS = {"gpu": "the GPU", "driver": "the driver", "cuda": "the driver's CUDA", "python": "Python"}
_BUILDS = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
_PLACEMENTS = {"overlay": "overlay: your packages stay as they are", "in-place": "in place: in site-packages"}
_TONES = {"Ready": "good", "Not tested": "info", "Dry run": "info"}


def show(console: Console, document: dict[str, Any], require_gpu: bool) -> int:
    lacks_gpu = require_gpu and not _is_on_gpu(document)
    if "up_to_date" in document:
        _status(console, document)
    else:
        lacks_gpu &= document["reason"]["code"] != "smoke_pending"  # a dry run, whose test may yet pass
        _run(console, document, lacks_gpu)
    console.document(document)
    return NO_GPU if lacks_gpu else OK


def show_packages(console: Console, status: dict[str, Any], require_gpu: bool) -> int:
    """`status --freeze`. Only the packages go to stdout."""
    if not os.path.isdir(status["environment"]):
        fix = "Install the project first, or name another environment with --venv or --python."
        raise SetupError("no_environment", f"There is no environment at {status['environment']}.", fix)
    for warning in status["warnings"]:
        console.warn(warning)
    for name, version in status["packages"].items():
        echo(one_line(f"{name}=={version}"))
    return NO_GPU if require_gpu and not _is_on_gpu(status) else OK


def row(console: Console, label: str, *lines: str | None, tone: str | None = None) -> None:
    """The label stands before the first line. With no lines, there is no row."""
    for line in filter(None, lines):
        console.line(line, label, tone, WIDTH)
        label = ""


def table(console: Console, rows: list[list[str]]) -> None:
    """In a terminal that is too narrow, each row's first cell gets a line of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_too_wide = is_terminal(sys.stdout) and sum(widths) + 2 * (len(widths) - 1) > columns()
    for cells in rows:
        first, *others = map(str.ljust, cells, widths)
        if is_too_wide:
            console.line(first.rstrip())
            first = ""
        console.line("  ".join([first, *others]).rstrip())


def describe_change(change: dict[str, Any]) -> str:
    from ..packages import HELPER  # which a repeated reply need not wait for

    name, old, new = change["name"], change["old"], change["new"]
    if not old:
        sign, versions = "+", new
    elif not new:
        sign, versions = "-", old
    else:
        sign, versions = "~", f"{old} (same version)" if old == new else f"{old} -> {new}"
    if name == HELPER:  # it is no package, although the JSON lists it as one
        return f"{sign} the start-up hook"
    return f"{sign} {name} {versions}"


def describe_driver(version: str | None, cuda: str | None, mig: bool) -> str | None:
    if not (version or cuda):
        return None
    return f"{version or 'unknown'}, CUDA {cuda or 'unknown'}" + (", on a MIG slice" if mig else "")


def _run(console: Console, run: dict[str, Any], lacks_gpu: bool) -> None:
    """The warnings come before the rows, so that the output ends with the result."""
    for warning in run["warnings"]:
        console.warn(warning)
    reason, why = run["reason"], None
    is_expected = reason["code"] in _NO_GPU_HERE and run["profile"] != "gpu" and not lacks_gpu
    is_read_by_a_person = is_terminal(sys.stdout) and is_terminal(sys.stderr) and not (console.as_json or console.quiet)
    if reason["code"] not in _AS_ASKED or lacks_gpu:
        if is_expected or (is_read_by_a_person and not _is_on_gpu(run)):
            why = f"{reason['message']} [{reason['code']}]"
        else:
            console.warn(reason["message"], reason["fix"], f"[{reason['code']}]")
    if lacks_gpu:
        console.warn("--require-gpu was given, and no GPU is proven. Leave it out to go on with the CPU.")

    _situation(console, run)
    if run["dry_run"] or console.verbose:
        row(console, "Changes", *map(describe_change, run["changes"]))
    if run["dry_run"]:
        label, sentence = "Dry run", _what_programs_would_get(run)
    else:
        label, sentence = what_programs_get(run)
        if not (run["changed"] or run["smoke_tested"]):
            sentence += " Nothing changed."
    row(console, label, sentence, tone=_TONES.get(label, "warning"))
    row(console, "Why", why)
    row(console, "Next", run["next_step"])


def _status(console: Console, now: dict[str, Any]) -> None:
    reason = now["reason"]
    _situation(console, now)
    row(console, "Driver", describe_driver(**now["driver"]))
    row(console, "Smoke test", _last_test(now))
    row(console, "Models", *map(_model, now["models"]))
    row(console, "Last got", *map(_session, now["sessions"]))
    for warning in now["warnings"]:
        row(console, "Note", warning, tone="warning")
    label, sentence = what_programs_get(now)
    row(console, label, sentence, tone=_TONES.get(label, "warning"))
    if reason["code"] not in ("gpu_ok", "smoke_pending"):
        row(console, "Why", reason["message"])
    row(console, "Next", reason["fix"], now["next_step"])


def _situation(console: Console, document: dict[str, Any]) -> None:
    row(console, "Environment", document["environment"])
    row(console, "Options", *_options(document))
    if document["pip_shows"]:
        row(console, "Placement", f"{_PLACEMENTS['overlay']}, so `pip list` shows {document['pip_shows']}")
    elif document["runtime"] == "gpu" or (document["runtime"] and document["backend"] != "cpu"):
        row(console, "Placement", _PLACEMENTS[document["placement"]])
    row(console, "Passed over", *_passed_over(document))
    for plugin in document["beside"]:
        if plugin["outcome"] == "chosen":  # the warnings tell of the others
            row(console, "Beside", sentences(plugin["reason"]["message"], plugin["reason"]["fix"]))


def _options(document: dict[str, Any]) -> list[str]:
    """The profile, and each other option that is not the default."""
    lines = {"profile": f"profile {document['profile']}"}
    for origin in document["origins"]:
        name, value = origin["setting"], origin["value"]
        variable = "NO_AUTOLOAD" if (name, value) == ("autoload", "off") else name.upper()
        source = _SOURCES[origin["source"]].format(file=origin["file"], variable=variable)
        lines[name] = f"{name.replace('_', '-')} {value} ({source})"
    return list(lines.values())


def _passed_over(document: dict[str, Any]) -> list[str]:
    """Each cause once, and none that the reply's own reason gives."""
    lines: dict[str, str] = {}
    for attempt in document["attempts"][:-1]:
        message = attempt["reason"]["message"]
        if message not in document["reason"]["message"]:
            lines.setdefault(message, f"{attempt['backend']}: {message}")
    return list(lines.values())


def _last_test(now: dict[str, Any]) -> str:
    if not now["verdict"]:
        return "none has run on a GPU here"
    result = "passed" if now["verdict"] == "ok" else "failed"
    test = f"{result} on {now['recorded_key']['gpu'] or 'no GPU'}, {(now['verdict_time'] or 'undated')[:10]}."
    if result == "failed" and (now["verdict_reason"] or "") not in now["reason"]["message"]:
        test += f" {now['verdict_reason']}"
    if now["applies"] or not now["current_key"]:
        return test
    changes = []
    for part in now["key_changes"]:
        if part == "runtime":
            changes.append("the runtime or the packages around it have changed")
        else:
            before, after = now["recorded_key"][part] or "unknown", now["current_key"][part] or "unknown"
            changes.append(f"{_KEY_PARTS[part]} was {before} and is {after}")
    return f"{test} That no longer counts: {'; '.join(changes) or 'its cause may be gone'}."


def _model(saved: dict[str, Any]) -> str:
    from ..user_python.imprint_runtime.tuned.setting import Setting  # which most repeated replies need not wait for
    from ..user_python.imprint_runtime.tuned.store import in_words

    line = f"{saved['model']}: {Setting.of(saved)}"
    if saved.get("holds_for"):
        line += f", for {in_words(saved['holds_for'])}"
    if saved["shared"]:
        line += ", from imprint-tuned.json"
    if saved["lapsed"]:
        return f"{line} (tuned, and lapsed: {saved['lapsed']}. Tune its program again)"
    if saved["as_is"]:
        return f"{line} ({saved['as_is']})"
    if saved["source"] == "tune":
        return f"{line} (tuned)" if saved["applies"] else f"{line} (tuned, and not used under the profile cpu)"
    if saved["applies"]:
        return line
    return f"{line} (out of date: run `imprint-setup check --save` again)"


def _session(got: dict[str, Any]) -> str:
    from ..user_python.imprint_runtime.tuned.setting import Setting

    return f"{got['model']}: {Setting.of(got)}, " + ("tuned" if got["tuned"] else f"since {got['why_not']}")


def what_programs_get(document: dict[str, Any]) -> tuple[str, str]:
    """A label and a sentence. Only a proven GPU, or the CPU that was asked for, is called ready."""
    if document["runtime"] is None:
        return "No runtime", "Programs get no usable ONNX Runtime."
    if document["onnxruntime"] is None:
        return "Not in use", "Programs do not get the runtime that was set up."

    gets = f"Programs get {_BUILDS[document['runtime']]} {document['onnxruntime']}"
    code, is_gpu_build = document["reason"]["code"], document["runtime"] == "gpu"
    if _is_on_gpu(document):
        return "Ready", f"{gets}, which works on {_gpu(document)}."
    if document["device"] is None and document["warnings"]:  # which name any damage
        return "Not proven", f"{gets}, which is not known to work."
    if document["device"] is None or (is_gpu_build and code in _NOT_TESTED):
        return "Not tested", f"{gets}, which has yet to be tested."
    if is_gpu_build and code in _UNDECIDED:
        return "Not proven", f"{gets}, which is not proven on the GPU."
    if code == "profile_cpu":
        return "Ready", f"{gets}, which works on the CPU."
    return "CPU only", f"{gets}, and run on the CPU."


def _what_programs_would_get(dry_run: dict[str, Any]) -> str:
    sentence = "Programs would not get the runtime that is set up"
    if dry_run["onnxruntime"]:
        sentence = f"Programs would get {_BUILDS[dry_run['runtime']]} {dry_run['onnxruntime']}"
    if dry_run["reason"]["code"] == "smoke_pending":
        sentence += ", if it passes the smoke test"
    size = dry_run["would_download_bytes"]
    if size is None:
        sentence += ". The download's size is not known"
    elif size:
        sentence += f". The download is {amount(size)}"
    return f"{sentence}. Nothing was written."


def _is_on_gpu(document: dict[str, Any]) -> bool:
    return document["device"] not in (None, "cpu")


def _gpu(document: dict[str, Any]) -> str:
    gpu = "the GPU"
    if document.get("gpu"):
        gpu += f" ({document['gpu']})"
    if document["device"] != "cuda":
        from ..providers import title_of_device  # which a repeated reply for CUDA need not wait for

        gpu += f", through {title_of_device(document['device'])}"
    return gpu
