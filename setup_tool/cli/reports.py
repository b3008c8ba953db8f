"""The text of the commands that report: `doctor`, `check`, `clean`, `uninstall`, `audit`, `lock` and `bundle`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from .._plumbing.words import amount, count, duration, listed, quoted, sentences, setting_in_words
from ..documents.reports import Audit, Bundle, Checked, Coverage, Diagnosis, GpuSeen, Locked, Move, Output, Timing
from ..documents.runs import Attempt, Cleaned, Uninstalled
from ..host.hardware import architecture, tables
from ..messages import Finding
from .console import Console
from .render import FAULT, OK, describe_change, describe_changes, describe_driver, row, table

_VERBS = {"chosen": "take", "skipped": "skip", "failed": "fail with"}
_ANSWERS = {True: "right", False: "DIFFER", None: "-"}
_TONE_OF_ADVICE = {"gpu_faster": "good", "outputs_differ": "error", "model_fails_on_cuda": "error"}


def exit_code(findings: list[Finding]) -> int:
    if any(finding.severity == "error" for finding in findings):
        return FAULT
    return OK


def diagnosis(console: Console, found: Diagnosis) -> None:
    row(console, "Driver", describe_driver(found.driver.version, found.driver.cuda, found.driver.mig) or "no answer")
    row(console, "GPUs", *_gpus(found.gpus))
    row(console, "Environment", found.environment, found.python)
    build = _with_versions(found.builds) or "none"
    if found.cuda_needed:
        build += f", for CUDA {found.cuda_needed}"
    row(console, "Build", build)
    row(console, "Placement", found.placement)
    row(console, "A run would", *map(_intention, found.attempts))
    row(console, "Beside it", *map(_intention, found.beside))
    row(console, "NVIDIA", _with_versions(found.nvidia_wheels, dropping="nvidia-") or "no wheels")
    row(console, "Files", f"{found.files_hashed} checked by hash; damaged: {', '.join(found.damaged) or 'none'}")
    row(console, "Loaded from", *_libraries_by_folder(found.libraries))
    row(console, "Checks", *_checks_by_result(found.checks))
    _findings(console, found.findings)
    console.document(found.to_dict())


def checked(console: Console, model: Checked) -> None:
    _warn(console, model.warnings)
    row(console, "Model", f"{model.model} ({model.precision})")
    row(console, "Inputs", _shapes(model.inputs))
    row(console, "GPU", model.gpu)
    if model.cpu_operators is not None:
        operators = ", ".join(f"{name} x{number}" for name, number in model.cpu_operators.items())
        row(console, "Left on CPU", operators or "nothing")
    row(console, "Outputs", *map(_agreement, model.outputs))
    if model.needs_cudnn is not None:
        row(console, "cuDNN", "needed" if model.needs_cudnn else "not needed")

    cells = [["Median time", "One shape", "Changing", "First answer", "GPU memory", "Answers", ""]]
    for setting in model.settings:
        cells.append(_cells_of_setting(setting, is_best=setting == model.best))
    console.line()
    table(console, cells)
    console.line()

    tone = _TONE_OF_ADVICE.get(model.reason.code, "warning")
    row(console, "Advice", sentences(model.recommendation, model.reason.fix), tone=tone)
    row(console, "Use", f"providers={model.providers}")
    if model.saved:
        row(console, "Saved", "imprint_runtime.providers(model_path) now returns that.")
    console.document(model.to_dict())


def cleaned(console: Console, done: Cleaned) -> None:
    _warn(console, done.warnings)
    if done.removed:
        row(console, "Packages", listed(done.removed))
    row(console, "Cache", f"{done.cache} ({amount(done.cache_bytes)})")
    row(console, "Would free" if done.dry_run else "Freed", amount(done.freed_bytes), tone="good")
    console.document(done.to_dict())


def uninstalled(console: Console, done: Uninstalled) -> None:
    _warn(console, done.warnings)
    row(console, "Environment", done.environment)
    row(console, "Changes", *describe_changes(done.to_dict()["changes"]))
    if console.verbose:
        row(console, "Files", *done.removed)
    if not done.removed:
        row(console, "Done", "imprint-setup has left nothing here.", tone="good")
    elif done.dry_run and done.onnxruntime is None:
        row(console, "Dry run", "No ONNX Runtime would be left.", tone="info")
    elif done.dry_run:
        row(console, "Dry run", f"ONNX Runtime {done.onnxruntime} would stay. Nothing was written.", tone="info")
    elif done.onnxruntime is None:
        row(console, "Done", "No ONNX Runtime is left.", tone="info")
    else:
        row(console, "Done", f"Programs get ONNX Runtime {done.onnxruntime}, which stays installed.", tone="good")
    if done.removed and not done.dry_run:
        row(console, "Next", "To free the disk of the downloads too, run `imprint-setup clean`.")
    console.document(done.to_dict())


def audit(console: Console, report: Audit) -> None:
    row(console, "Locks", report.locks)
    pins_by_lock = defaultdict(list)
    for pin in report.coverage:
        pins_by_lock[pin.lock].append(pin)
    for lock, pins in pins_by_lock.items():
        console.line()
        table(console, _coverage_table(f"{lock}.lock.txt", pins))
    _findings(console, report.findings)
    console.document(report.to_dict())


def locked(console: Console, done: Locked) -> None:
    """What moved and what needs attention. `audit` has the rest."""
    row(console, "Locks", f"{done.audit.locks}: {', '.join(done.audit.cudnn_exposure)}")
    row(console, "Moved", *_moves_by_locks(done.moves))
    row(console, "Note", *done.stepped_back)
    _findings(console, [finding for finding in done.findings if finding.severity != "info"])
    console.document(done.to_dict())


def bundle(console: Console, made: Bundle) -> None:
    _warn(console, made.warnings)
    folder = quoted(made.folder)
    commands = [f"imprint-setup --offline --wheelhouse {folder} --locks {folder}"]
    if any(name.startswith("imprint_setup-") for name in made.wheels):
        commands.insert(0, f"pip install --no-index --find-links {folder} imprint-setup")
    row(console, "Over there", *commands)
    wheels = f"{count(len(made.wheels), 'wheel')} ({amount(made.size_bytes)})"
    row(console, "Ready", f"{made.folder} has {wheels} for Python {made.python} on {made.platform}.", tone="good")
    console.document(made.to_dict())


def _gpus(gpus: Sequence[GpuSeen]) -> list[str]:
    lines = []
    for gpu, number in Counter(gpus).items():
        family = architecture(gpu.capability or "") or "compute capability"
        lines.append(f"{number} x {gpu.name} ({family} {gpu.capability or 'unknown'})")
    return lines or ["none visible"]


def _with_versions(versions: Mapping[str, str], dropping: str = "") -> str:
    return ", ".join(f"{name.removeprefix(dropping)} {version}" for name, version in versions.items())


def _intention(attempt: Attempt) -> str:
    return f"{_VERBS[attempt.outcome]} {attempt.backend} [{attempt.reason.code}]"


def _libraries_by_folder(paths: Mapping[str, str]) -> list[str]:
    stems = defaultdict(set)
    for name, path in paths.items():
        stems[os.path.dirname(path)].add(name.removeprefix("lib").partition(".")[0])
    return [f"{folder}: {', '.join(sorted(names))}" for folder, names in stems.items()]


def _checks_by_result(results: Mapping[str, str]) -> list[str]:
    checks = defaultdict(list)
    for check, result in results.items():
        checks[result].append(check)
    return [f"{result}: {', '.join(names)}" for result, names in checks.items()]


def _shapes(inputs: Mapping[str, list[int]]) -> str:
    shapes = []
    for name, shape in inputs.items():
        sizes = "x".join(map(str, shape))
        shapes.append(f"{name} {sizes or 'scalar'}")
    return ", ".join(shapes)


def _agreement(output: Output) -> str:
    line = f"{output.name}: {'agrees' if output.agrees else 'DIFFERS'}"
    if output.cosine is not None:
        line += f" (largest error {output.max_error:.2g}, cosine {output.cosine:.6f})"
    return line


def _cells_of_setting(setting: Timing, is_best: bool) -> list[str]:
    return [
        setting_in_words(setting.provider, setting.options),
        _milliseconds(setting.ms),
        _milliseconds(setting.changing_ms),
        duration(setting.first_answer_ms),
        amount(setting.gpu_memory_bytes) if setting.gpu_memory_bytes else "-",
        "fails" if setting.error else _ANSWERS[setting.agrees],
        "<- best" if is_best else "",
    ]


def _milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.2f} ms" if time >= 0.1 else f"{time:.3f} ms"


def _moves_by_locks(moves: Sequence[Move]) -> list[str]:
    """One line for each set of locks that share moves."""
    locks_by_change = defaultdict(list)
    for move in moves:
        locks_by_change[describe_change(move.name, move.old, move.new, "new hashes")].append(move.lock)
    changes_by_locks = defaultdict(list)
    for change, locks in locks_by_change.items():
        changes_by_locks[", ".join(locks)].append(change)
    return [f"{locks}: {listed(changes)}" for locks, changes in changes_by_locks.items()] or ["no pin"]


def _coverage_table(title: str, pins: Sequence[Coverage]) -> list[list[str]]:
    """A column for each platform that needs any of the pins, headed by its system and its machine."""
    systems, machines = [""], [title]
    lines = [[f"{pin.name} {pin.version}"] for pin in pins]
    for platform in tables().platforms:
        if not any(platform in pin.needed for pin in pins):
            continue
        system, _, machine = platform.partition("_")
        systems.append(system)
        machines.append(machine)
        for pin, cells in zip(pins, lines, strict=True):
            cells.append(_pythons_with_a_wheel(pin, platform))
    return [systems, machines, *lines]


def _pythons_with_a_wheel(pin: Coverage, platform: str) -> str:
    """A dash if the platform does not need the pin, and `!` if a Python that needs it has no wheel."""
    if platform not in pin.needed:
        return "-"
    missing = pin.missing.get(platform, [])
    pythons = [python for python in pin.needed[platform] if python not in missing]
    if not pythons:
        return "NONE"
    if missing:
        return f"{_as_range(pythons)} !"
    return _as_range(pythons)


def _as_range(pythons: list[str]) -> str:
    known = tables().pythons
    first, last = known.index(pythons[0]), known.index(pythons[-1])
    if len(pythons) > 1 and pythons == known[first : last + 1]:
        return f"{pythons[0]}-{pythons[-1]}"
    return ",".join(pythons)


def _warn(console: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        console.warn(warning)


def _findings(console: Console, findings: list[Finding]) -> None:
    console.line()
    for finding in findings:
        console.line(f"[{finding.code}] {finding.message} {finding.fix}", finding.severity, finding.severity, 9)
    numbers = Counter(finding.severity for finding in findings)
    summary = f"{count(numbers['error'], 'error')}, {count(numbers['warning'], 'warning')}."
    console.line(summary, "Result", "error" if numbers["error"] else "good", 9)
