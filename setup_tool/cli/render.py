"""The text and exit code of a run and of `status`. They take plain documents, as a repeated reply has no model."""

import os
from typing import Any, NamedTuple

from .._plumbing.words import amount, count, sentences, setting_in_words
from ..errors import SetupError
from .console import Console, echo, one_line

OK, FAULT, NO_GPU = 0, 1, 3
WIDTH = 13

_AS_EXPECTED = ("gpu_ok", "profile_cpu", "no_gpu", "platform_unsupported", "smoke_pending", "smoke_skipped")
_SOURCES = {
    "option": "from the command line",
    "saved": "saved by an earlier run, in {file}",
    "project": "from {file}",
    "bundle": "from {file}",
    "application": "from the application",
    "folder": "found by its name",
}
_KEY_PARTS = {"gpu": "the GPU", "driver": "the driver", "cuda": "the driver's CUDA", "python": "Python"}
_BUILDS = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
_NOT_TESTED = ("smoke_pending", "smoke_skipped")
# No test has ruled the GPU out, so a GPU build may well use it, although `device` says `cpu`.
_UNDECIDED = ("smoke_inconclusive", "runtime_shadowed", "no_autoload")


def show(console: Console, document: dict[str, Any], require_gpu: bool) -> int:
    lacks_gpu = require_gpu and document["device"] in (None, "cpu")
    if "up_to_date" in document:
        _status(console, document)
    else:
        if document["reason"]["code"] == "smoke_pending":  # a dry run, whose test may yet pass
            lacks_gpu = False
        _warnings(console, document, lacks_gpu)
        _result(console, document)
    console.document(document)
    return NO_GPU if lacks_gpu else OK


def show_packages(console: Console, status: dict[str, Any], require_gpu: bool) -> int:
    """`status --freeze`. Only the packages go to stdout."""
    from ..messages import Event  # `dataclasses` is slow to import, and other repeated replies do without it

    if not os.path.isdir(status["environment"]):
        fix = "Install the project first, or name another environment with --venv or --python."
        raise SetupError("no_environment", f"There is no environment at {status['environment']}.", fix)
    console.progress(Event("step", f"{count(len(status['packages']), 'package')} in {status['environment']}"))
    for warning in status["warnings"]:
        console.warn(warning)
    for name, version in status["packages"].items():
        echo(one_line(f"{name}=={version}"))
    if require_gpu and status["device"] in (None, "cpu"):
        return NO_GPU
    return OK


def describe_change(name: str, old: str | None, new: str | None, same: str = "again") -> str:
    if not old:
        return f"+ {name} {new}"
    if not new:
        return f"- {name} {old}"
    if old == new:
        return f"~ {name} {old} ({same})"
    return f"~ {name} {old} -> {new}"


def describe_changes(changes: list[dict[str, Any]]) -> list[str]:
    """The packages, and then the start-up hook. It is no package, although the JSON lists it as one."""
    from ..packages import HELPER  # which a repeated reply need not wait for

    packages, hook = [], []
    for change in changes:
        if change["name"] != HELPER:
            packages.append(describe_change(**change))
        elif not change["old"]:
            hook.append("+ the start-up hook")
        elif not change["new"]:
            hook.append("- the start-up hook")
        else:
            hook.append("~ the start-up hook")
    return packages + hook


def describe_driver(version: str | None, cuda: str | None, mig: bool) -> str | None:
    if not (version or cuda):
        return None
    return f"{version or 'unknown'}, CUDA {cuda or 'unknown'}" + (", on a MIG slice" if mig else "")


def row(console: Console, label: str, *lines: str | None, tone: str | None = None) -> None:
    """The label stands before the first line. With no lines, there is no row."""
    for line in lines:
        if line is not None:
            console.line(line, label, tone, WIDTH)
            label = ""


def table(console: Console, rows: list[list[str]]) -> None:
    """In a terminal that is too narrow, each row's first cell gets a line of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gaps = 2 * (len(widths) - 1)
    fits = console.has_room_for(sum(widths) + gaps)
    for cells in rows:
        first, *others = map(str.ljust, cells, widths)
        if fits:
            console.line("  ".join([first, *others]).rstrip())
        else:
            console.line(first.rstrip())
            console.line("  ".join(["", *others]).rstrip())


def _warnings(console: Console, run: dict[str, Any], lacks_gpu: bool) -> None:
    """They come before the rows, so that the output ends with the result."""
    reason = run["reason"]
    for warning in run["warnings"]:
        console.warn(warning)
    if not _is_expected(run) and not _has_a_why_row(console, run):
        console.warn(reason["message"], reason["fix"], f"[{reason['code']}]")
    if lacks_gpu:
        unsaid = reason["message"] if console.quiet and _is_expected(run) else None
        console.warn("--require-gpu was given, and no GPU is proven.", unsaid)


def _result(console: Console, run: dict[str, Any]) -> None:
    _situation(console, run)
    if run["dry_run"] or console.verbose:
        row(console, "Changes", *describe_changes(run["changes"]))

    if run["dry_run"]:
        label, sentence, tone = what_programs_would_get(run)
    else:
        label, sentence, tone = what_programs_get(run)
        if not (run["changed"] or run["smoke_tested"]):
            sentence += " Nothing changed."
    row(console, label, sentence, tone=tone)
    if _has_a_why_row(console, run):
        row(console, "Why", _why(run))
    row(console, "Next", run["next_step"])


def _has_a_why_row(console: Console, run: dict[str, Any]) -> bool:
    """In a terminal, a fault's cause is a row above Next. With redirected output, it is a warning on stderr."""
    if _is_expected(run):
        return run["reason"]["code"] in ("no_gpu", "platform_unsupported")
    return run["device"] in (None, "cpu") and console.shows_rows_to_a_person


def _why(run: dict[str, Any]) -> str:
    reason = run["reason"]
    if _is_expected(run):
        return str(reason["message"])
    return f"{reason['message']} [{reason['code']}]"


def _is_expected(run: dict[str, Any]) -> bool:
    """Whether the run's reason is an ordinary one."""
    code = run["reason"]["code"]
    if code == "platform_unsupported":
        return bool(run["profile"] != "gpu")
    return code in _AS_EXPECTED


def _status(console: Console, now: dict[str, Any]) -> None:
    reason = now["reason"]
    _situation(console, now)
    row(console, "Driver", describe_driver(**now["driver"]))
    row(console, "GPU test", _last_test(now))
    is_told_by_the_test = now["applies"] and now["verdict"] == "broken" and reason["code"] != "runtime_shadowed"
    needs_a_run = not now["up_to_date"]
    row(console, "Models", *map(_model, now["models"]))
    for warning in now["warnings"]:
        row(console, "Note", warning, tone="warning")
    label, sentence, tone = what_programs_get(now)
    row(console, label, sentence, tone=tone)
    if reason["code"] not in ("gpu_ok", "smoke_pending") and not is_told_by_the_test:
        row(console, "Why", sentences(reason["message"], reason["fix"] if needs_a_run else None))
    elif needs_a_run:
        row(console, "To fix it", reason["fix"])
    if needs_a_run:
        row(console, "Next", now["next_step"], tone="warning")
    else:
        row(console, "Next", reason["fix"])


def _situation(console: Console, document: dict[str, Any]) -> None:
    row(console, "Environment", document["environment"])
    row(console, "Settings", *_settings(document))
    row(console, "Placement", _placement(document))
    row(console, "Passed over", *_passed_over(document))
    for plugin in document["beside"]:
        if plugin["outcome"] == "chosen":  # the warnings tell of the others
            row(console, "Beside", sentences(plugin["reason"]["message"], plugin["reason"]["fix"]))


def _placement(document: dict[str, Any]) -> str | None:
    """The text of the Placement row. None where programs get the plain CPU build, or no runtime."""
    if document["pip_shows"]:
        return f"overlay: your packages stay as they are, so `pip list` shows {document['pip_shows']}"
    if document["runtime"] != "gpu" and document["backend"] == "cpu":
        return None
    if document["runtime"] is None:
        return None
    if document["placement"] == "overlay":
        return "overlay: your packages stay as they are"
    return "in place: in site-packages"


def _settings(document: dict[str, Any]) -> list[str]:
    """The profile, and each other setting that is not the default. Those of one origin share a line."""
    by_origin: dict[str, list[str]] = {}
    for origin in document["origins"]:
        name = origin["setting"].replace("_", "-")
        by_origin.setdefault(_origin_in_words(origin), []).append(f"{name} {origin['value']}")
    lines = [f"{', '.join(settings)} ({origin})" for origin, settings in by_origin.items()]
    if all(origin["setting"] != "profile" for origin in document["origins"]):
        lines.insert(0, f"profile {document['profile']}")
    return lines


def _origin_in_words(origin: dict[str, Any]) -> str:
    setting = origin["setting"].upper()
    if origin["source"] == "variable":
        return "from IMPRINT_NO_AUTOLOAD" if setting == "AUTOLOAD" else f"from IMPRINT_{setting}"
    return _SOURCES[origin["source"]].format(file=origin["file"])


def _passed_over(document: dict[str, Any]) -> list[str]:
    """Each cause once, and not the one that the reply's own reason gives."""
    earlier = document["attempts"][:-1]
    told = {document["reason"]["message"]}
    if document["reason"]["code"] == "kept_previous":  # which says why the lock that would replace it did not
        replacements = [attempt for attempt in earlier if attempt["backend"] == document["backend"]]
        if document["device"] == "cuda" or not replacements:
            replacements = earlier
        told.add(replacements[0]["reason"]["message"])
    lines = []
    for attempt in earlier:
        message = attempt["reason"]["message"]
        if message not in told:
            lines.append(f"{attempt['backend']}: {message}")
            told.add(message)
    return lines


def _last_test(now: dict[str, Any]) -> str:
    if not now["verdict"]:
        return "none has run here"
    result = "passed" if now["verdict"] == "ok" else "failed"
    test = f"{result} on {now['recorded_key']['gpu'] or 'no GPU'}"
    if now["verdict_time"]:
        test += f", {now['verdict_time'][:10]}"
    test += "."
    if now["verdict"] != "ok":
        test = sentences(test, now["verdict_reason"])
    if now["applies"] or not now["current_key"]:
        return test
    return f"{test} That no longer counts: {_what_has_changed(now)}."


def _what_has_changed(now: dict[str, Any]) -> str:
    changes = []
    for part in now["key_changes"]:
        if part == "runtime":
            changes.append("the runtime or the packages around it have changed")
        else:
            before, after = now["recorded_key"][part] or "unknown", now["current_key"][part] or "unknown"
            changes.append(f"{_KEY_PARTS[part]} was {before} and is {after}")
    return "; ".join(changes) or "its cause may be gone"


def _model(saved: dict[str, Any]) -> str:
    line = f"{saved['model']}: {setting_in_words(saved['provider'], saved['options'])}"
    if saved["lapsed"]:
        return f"{line} (tuned, and lapsed: {saved['lapsed']}. Tune its program again)"
    if saved["applies"]:
        return f"{line} (tuned)" if saved["source"] == "tune" else line
    return f"{line} (out of date: run `imprint-setup check --save` again)"


class Ending(NamedTuple):
    label: str
    sentence: str
    tone: str


def what_programs_get(document: dict[str, Any]) -> Ending:
    """Only a proven GPU, or the CPU that was asked for, is called ready."""
    code = document["reason"]["code"]
    if document["runtime"] is None:
        return Ending("No runtime", "Programs get no usable ONNX Runtime.", "warning")
    if document["onnxruntime"] is None:
        return Ending("Not in use", "Programs do not get the runtime that was set up.", "warning")

    gets = f"Programs get {_runtime(document)}"
    if document["device"] not in (None, "cpu"):
        return Ending("Ready", f"{gets}, which works on {_gpu(document)}.", "good")
    if document["device"] is None and not document["warnings"]:  # which would name any damage
        return Ending("Not tested", f"{gets}, which has yet to be tested here.", "info")
    if document["device"] is None:
        return Ending("Not proven", f"{gets}, which is not known to work.", "warning")
    if document["runtime"] == "gpu" and code in _NOT_TESTED:
        return Ending("Not tested", f"{gets}, which has yet to be tested on a GPU.", "info")
    if document["runtime"] == "gpu" and code in _UNDECIDED:
        return Ending("Not proven", f"{gets}, which is not proven on the GPU.", "warning")
    if code == "profile_cpu":
        return Ending("Ready", f"{gets}, which works on the CPU.", "good")
    return Ending("CPU only", f"{gets}, and run on the CPU.", "warning")


def what_programs_would_get(dry_run: dict[str, Any]) -> Ending:
    if dry_run["onnxruntime"] is None:
        sentence = "Programs would not get the runtime that is set up."
    elif dry_run["reason"]["code"] == "smoke_pending":
        sentence = f"Programs would get {_runtime(dry_run)}, if it passes its test on the GPU."
    elif dry_run["changes"]:
        sentence = f"Programs would get {_runtime(dry_run)}."
    else:
        sentence = f"Programs would keep {_runtime(dry_run)}."

    size = dry_run["would_download_bytes"]
    if size is None:
        sentence += " The download's size is not known."
    elif size:
        sentence += f" The download is {amount(size)}."
    return Ending("Dry run", f"{sentence} Nothing was written.", "info")


def _runtime(document: dict[str, Any]) -> str:
    return f"{_BUILDS[document['runtime']]} {document['onnxruntime']}"


def _gpu(document: dict[str, Any]) -> str:
    gpu = "the GPU"
    if document.get("gpu"):
        gpu += f" ({document['gpu']})"
    if document["device"] != "cuda":
        from ..providers import title_of_device  # which a repeated reply for CUDA need not wait for

        gpu += f", through {title_of_device(document['device'])}"
    return gpu
