"""The text of the commands that report: `doctor`, `check`, `clean`, `uninstall`, `audit`, `lock` and `bundle`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .._plumbing.words import amount, count, listed, quoted, sentences
from ..host.hardware import architecture, tables
from ..messages import Finding
from .console import Console
from .render import FAULT, OK, WIDTH, describe_change, rows

if TYPE_CHECKING:
    from ..documents.reports import Audit, Bundle, Checked, Coverage, Diagnosis, Locked, Setting
    from ..documents.runs import Cleaned, Uninstalled

_VERBS = {"chosen": "take", "skipped": "skip", "failed": "fail with"}


def exit_code(findings: list[Finding]) -> int:
    return FAULT if any(finding.severity == "error" for finding in findings) else OK


def diagnosis(console: Console, found: Diagnosis) -> None:
    driver = found.driver
    gpus = [
        f"{gpu.name} ({architecture(gpu.capability or '') or 'compute capability'} {gpu.capability or 'unknown'})"
        for gpu in found.gpus
    ]
    needs = f", for CUDA {found.cuda_needed}" if found.cuda_needed else ""
    folders = _grouped({name: os.path.dirname(path) for name, path in found.libraries.items()})
    lines: dict[str, list[str]] = {
        "Driver": [
            f"{driver.version or 'unknown'}, CUDA {driver.cuda or 'unknown'}"
            if driver.version or driver.cuda
            else "no answer"
        ],
        "GPUs": [f"{gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(gpus)] or ["none visible"],
        "Environment": [found.environment, found.python],
        "Build": [", ".join(f"{name} {version}" for name, version in found.builds.items()) + needs or "none"],
        "Placement": [found.placement] if found.placement else [],
        "A run would": [f"{_VERBS[each.outcome]} {each.backend} [{each.reason.code}]" for each in found.attempts],
        "NVIDIA": [
            ", ".join(f"{name.removeprefix('nvidia-')} {v}" for name, v in found.nvidia_wheels.items()) or "no wheels"
        ],
        "Files": [f"{found.files_hashed} checked by hash; damaged: {', '.join(found.damaged) or 'none'}"],
        "Loaded from": [f"{folder}: {', '.join(_stems(names))}" for folder, names in folders.items()],
        "Checks": [f"{result}: {', '.join(names)}" for result, names in _grouped(found.checks).items()],
    }
    rows(console, lines)
    _findings(console, found.findings)
    console.document(found.to_dict())


def checked(console: Console, model: Checked) -> None:
    for warning in model.warnings:
        console.warn(warning)
    left = model.cpu_operators
    shapes = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in model.inputs.items()]
    agreement = [
        f"{each.name}: {'agrees' if each.agrees else 'DIFFERS'}"
        + (f" (largest error {each.max_error:.2g}, cosine {each.cosine:.6f})" if each.cosine is not None else "")
        for each in model.outputs
    ]
    lines = {
        "Model": [f"{model.model} ({model.precision})"],
        "Inputs": [", ".join(shapes)],
        "GPU": [model.gpu] if model.gpu else [],
        "Left on CPU": [] if left is None else [", ".join(f"{name} x{n}" for name, n in left.items()) or "nothing"],
        "Outputs": agreement,
        "cuDNN": [] if model.needs_cudnn is None else ["needed" if model.needs_cudnn else "not needed"],
    }
    rows(console, lines)
    console.line()
    heading = ["Median time", "One shape", "Changing", "Answers", ""]
    _table(console, [heading, *(_setting(each, each == model.best) for each in model.settings)])
    console.line()
    tone = "error" if model.reason.code in ("outputs_differ", "model_fails_on_cuda") else "warning"
    advice = sentences(model.recommendation, model.reason.fix)
    console.line(advice, "Advice", "good" if model.reason.code == "gpu_faster" else tone, WIDTH)
    console.line(f"providers={model.providers}", "Use", width=WIDTH)
    if model.saved:
        console.line("imprint_runtime.providers(model_path) now returns that.", "Saved", width=WIDTH)
    console.document(model.to_dict())


def cleaned(console: Console, done: Cleaned) -> None:
    for warning in done.warnings:
        console.warn(warning)
    if done.removed:
        console.line(listed(done.removed), "Packages", width=WIDTH)
    console.line(f"{done.cache} ({amount(done.cache_bytes)})", "Cache", width=WIDTH)
    console.line(amount(done.freed_bytes), "Would free" if done.dry_run else "Freed", "good", WIDTH)
    console.document(done.to_dict())


def uninstalled(console: Console, done: Uninstalled) -> None:
    for warning in done.warnings:
        console.warn(warning)
    changes = [describe_change(each.name, each.old, each.new) for each in done.changes]
    rows(
        console,
        {"Environment": [done.environment], "Changes": changes, "Files": done.removed if console.verbose else []},
    )
    if not done.removed:
        console.line("imprint-setup has left nothing here.", "Done", "good", WIDTH)
    elif done.onnxruntime is None:
        label, verb = ("Dry run", "would be") if done.dry_run else ("Done", "is")
        console.line(f"No ONNX Runtime {verb} left.", label, "info", WIDTH)
    elif done.dry_run:
        console.line(f"ONNX Runtime {done.onnxruntime} would stay. Nothing was written.", "Dry run", "info", WIDTH)
    else:
        console.line(f"ONNX Runtime {done.onnxruntime} stays, and runs on the CPU.", "Done", "good", WIDTH)
    console.document(done.to_dict())


def audit(console: Console, report: Audit) -> None:
    console.line(report.locks, "Locks", width=WIDTH)
    for lock in dict.fromkeys(row.lock for row in report.coverage):
        console.line()
        _coverage(console, f"{lock}.lock.txt", [row for row in report.coverage if row.lock == lock])
    _findings(console, report.findings)
    console.document(report.to_dict())


def locked(console: Console, done: Locked) -> None:
    """What moved and what needs attention. `audit` has the rest."""
    moves: dict[str, list[str]] = {}
    for move in done.moves:
        moves.setdefault(describe_change(move.name, move.old, move.new, "new hashes"), []).append(move.lock)
    by_locks = _grouped({move: ", ".join(locks) for move, locks in moves.items()})
    moved = [f"{locks}: {listed(changes)}" for locks, changes in by_locks.items()]
    names = ", ".join(done.audit.cudnn_exposure)
    rows(console, {"Locks": [f"{done.audit.locks}: {names}"], "Moved": moved or ["no pin"], "Note": done.stepped_back})
    _findings(console, [finding for finding in done.findings if finding.severity != "info"])
    console.document(done.to_dict())


def bundle(console: Console, made: Bundle) -> None:
    for warning in made.warnings:
        console.warn(warning)
    folder = quoted(made.folder)
    has_tool = any(name.startswith("imprint_setup-") for name in made.wheels)
    steps = [f"pip install --no-index --find-links {folder} imprint-setup"] if has_tool else []
    rows(console, {"Over there": [*steps, f"imprint-setup --offline --wheelhouse {folder} --locks {folder}"]})
    what = f"{count(len(made.wheels), 'wheel')} ({amount(made.size_bytes)}) for Python {made.python} on {made.platform}"
    console.line(f"{made.folder} has {what}.", "Ready", "good", WIDTH)
    console.document(made.to_dict())


def _setting(setting: Setting, is_best: bool) -> list[str]:
    words = [setting.provider.removesuffix("ExecutionProvider"), *(f"{k}={v}" for k, v in setting.options.items())]
    times = ["-" if ms is None else f"{ms:.2f} ms" for ms in (setting.ms, setting.changing_ms)]
    answers = "fails" if setting.error else {True: "right", False: "DIFFER", None: "-"}[setting.agrees]
    return [" ".join(words), *times, answers, "<- best" if is_best else ""]


def _coverage(console: Console, title: str, pins: list[Coverage]) -> None:
    """The Python versions that have a wheel. A dash means that the platform does not need the pin."""
    platforms = [name for name in tables().platforms if any(name in row.needed for row in pins)]
    heads = [name.split("_", 1) for name in platforms]
    table = [["", *(head[0] for head in heads)], [title, *(head[1] for head in heads)]]
    _table(console, table + [[f"{row.name} {row.version}", *(_cell(row, name) for name in platforms)] for row in pins])


def _table(console: Console, table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        console.line("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip())


def _cell(row: Coverage, platform: str) -> str:
    known = tables().pythons
    have = [python for python in row.needed.get(platform, ()) if python not in row.missing.get(platform, ())]
    if not have:
        return "NONE" if platform in row.needed else "-"
    unbroken = known[known.index(have[0]) :][: len(have)] == have and len(have) > 1
    return (f"{have[0]}-{have[-1]}" if unbroken else ",".join(have)) + (" !" if platform in row.missing else "")


def _findings(console: Console, findings: list[Finding]) -> None:
    console.line()
    for finding in findings:
        console.line(f"[{finding.code}] {finding.message} {finding.fix}", finding.severity, finding.severity, 9)
    errors, warnings = (sum(each.severity == kind for each in findings) for kind in ("error", "warning"))
    console.line(f"{count(errors, 'error')}, {count(warnings, 'warning')}.", "Result", "error" if errors else "good", 9)


def _grouped(values: dict[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(value, []).append(name)
    return groups


def _stems(files: list[str]) -> list[str]:
    return sorted({name.removeprefix("lib").partition(".")[0] for name in files})
