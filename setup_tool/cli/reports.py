"""The text of the commands that report: `doctor`, `clean`, `uninstall`, `audit`, `lock` and `bundle`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from .._plumbing.words import amount, count, listed, quoted
from ..documents.reports import Audit, Bundle, Coverage, Diagnosis, Locked
from ..documents.runs import Attempt, Cleaned, Uninstalled
from ..host.hardware import architecture, tables
from ..messages import Finding
from .console import Console
from .render import FAULT, OK, describe_change, describe_driver, row, table

_VERBS = {"chosen": "take", "skipped": "skip", "failed": "fail with"}


def exit_code(findings: list[Finding]) -> int:
    if any(finding.severity == "error" for finding in findings):
        return FAULT
    return OK


def diagnosis(console: Console, found: Diagnosis) -> None:
    row(console, "Driver", describe_driver(found.driver.version, found.driver.cuda, found.driver.mig) or "no answer")
    gpus = []
    for gpu, number in Counter(found.gpus).items():
        family = architecture(gpu.capability or "") or "compute capability"
        gpus.append(f"{number} x {gpu.name} ({family} {gpu.capability or 'unknown'})")
    row(console, "GPUs", *gpus or ["none visible"])
    row(console, "Environment", found.environment, found.python)
    build = _with_versions(found.builds) or "none"
    if found.cuda_needed:
        build += f", for CUDA {found.cuda_needed}"
    row(console, "Build", build)
    row(console, "Placement", found.placement)
    row(console, "A run would", *map(_intention, found.attempts))
    row(console, "Beside it", *map(_intention, found.beside))
    row(console, "NVIDIA", _with_versions(found.nvidia_wheels).replace("nvidia-", "") or "no wheels")
    row(console, "Files", f"{found.files_hashed} checked by hash; damaged: {', '.join(found.damaged) or 'none'}")
    row(console, "Loaded from", *_grouped(map(os.path.split, found.libraries.values())))
    row(console, "Checks", *_grouped(zip(found.checks.values(), found.checks, strict=True)))
    _findings(console, found.findings)
    console.document(found.to_dict())


def cleaned(console: Console, done: Cleaned) -> None:
    _warn(console, done.warnings)
    row(console, "Packages", listed(done.removed))
    row(console, "Cache", f"{done.cache} ({amount(done.cache_bytes)})")
    row(console, "Would free" if done.dry_run else "Freed", amount(done.freed_bytes), tone="good")
    console.document(done.to_dict())


def uninstalled(console: Console, done: Uninstalled) -> None:
    _warn(console, done.warnings)
    row(console, "Environment", done.environment)
    row(console, "Changes", *map(describe_change, done.to_dict()["changes"]))
    if console.verbose:
        row(console, "Files", *done.removed)
    stays = f"ONNX Runtime {done.onnxruntime}" if done.onnxruntime else "no ONNX Runtime"
    if not done.removed:
        row(console, "Done", "imprint-setup has left nothing here.", tone="good")
    elif done.dry_run:
        row(console, "Dry run", f"Programs would get {stays}. Nothing was written.", tone="info")
    else:
        row(console, "Done", f"Programs get {stays}.", tone="good")
        row(console, "Next", "To free the disk of the downloads too, run `imprint-setup clean`.")
    console.document(done.to_dict())


def audit(console: Console, report: Audit) -> None:
    row(console, "Locks", report.locks)
    for lock, pins in groupby(report.coverage, lambda pin: pin.lock):
        console.line()
        table(console, _coverage_table(f"{lock}.lock.txt", list(pins)))
    _findings(console, report.findings)
    console.document(report.to_dict())


def locked(console: Console, done: Locked) -> None:
    """What moved and what needs attention. `audit` has the rest."""
    row(console, "Locks", f"{done.audit.locks}: {', '.join(done.audit.cudnn_exposure)}")
    locks_by_change = defaultdict(list)
    for move in done.to_dict()["moves"]:
        locks_by_change[describe_change(move)].append(move["lock"])
    moves = _grouped((", ".join(locks), change) for change, locks in locks_by_change.items())
    row(console, "Moved", *moves or ["no pin"])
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


def _with_versions(versions: Mapping[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items()))


def _intention(attempt: Attempt) -> str:
    return f"{_VERBS[attempt.outcome]} {attempt.backend} [{attempt.reason.code}]"


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each heading, with the items that have it."""
    groups = defaultdict(list)
    for heading, item in pairs:
        groups[heading].append(item)
    return [f"{heading}: {listed(items)}" for heading, items in groups.items()]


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
    text = ",".join(pythons) or "NONE"
    has_no_gap = text in ",".join(tables().pythons)
    if len(pythons) > 1 and has_no_gap:
        text = f"{pythons[0]}-{pythons[-1]}"
    if pythons and missing:
        text += " !"
    return text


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
