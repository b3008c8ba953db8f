"""The text for `doctor`, `check`, `audit`, `lock` and `bundle`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..host.hardware import architecture, tables
from ..messages import Finding, amount, count
from ..packages import RUNTIME
from .console import Console
from .render import WIDTH, describe_change

if TYPE_CHECKING:
    from ..diagnose.check import Checked
    from ..diagnose.doctor import Diagnosis
    from ..maintain.audit import Audit, Coverage
    from ..maintain.bundle import Bundle
    from ..maintain.refresh import Refreshed


def diagnosis(console: Console, found: Diagnosis) -> None:
    driver = found.driver
    gpus = [
        f"{gpu.name} ({architecture(gpu.capability or '') or 'compute capability'} {gpu.capability or 'unknown'})"
        for gpu in found.gpus
    ]
    needs = f", for CUDA {found.cuda_needed}" if found.cuda_needed else ""
    folders = _grouped({name: os.path.dirname(path) for name, path in found.libraries.items()})
    rows = {
        "Driver": [
            f"{driver.version or 'unknown'}, CUDA {driver.cuda or 'unknown'}"
            if driver.version or driver.cuda
            else "no answer"
        ],
        "GPUs": [f"{gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(gpus)] or ["none visible"],
        "Environment": [found.environment, found.python],
        "Build": [", ".join(f"{name} {version}" for name, version in found.builds.items()) + needs or "none"],
        "NVIDIA": [
            ", ".join(f"{name.removeprefix('nvidia-')} {v}" for name, v in found.nvidia_wheels.items()) or "no wheels"
        ],
        "Files": [f"{found.files_hashed} checked by hash; damaged: {', '.join(found.damaged) or 'none'}"],
        "Loaded from": [f"{folder}: {', '.join(_stems(names))}" for folder, names in folders.items()],
        "Checks": [f"{result}: {', '.join(names)}" for result, names in _grouped(found.checks).items()],
    }
    _rows(console, rows)
    _findings(console, found.findings)


def checked(console: Console, model: Checked) -> None:
    left = model.cpu_operators
    agreement = [
        f"{each.name}: {'agrees' if each.agrees else 'DIFFERS'}"
        + (f" (largest error {each.max_error:.2g}, cosine {each.cosine:.6f})" if each.cosine is not None else "")
        for each in model.outputs
    ]
    rows = {
        "Model": [f"{model.model} ({model.precision})"],
        "Inputs": [
            ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in model.inputs.items())
        ],
        "CPU": [f"{model.cpu_ms:.2f} ms (median)"],
        "CUDA": [f"{model.cuda_ms:.2f} ms on {model.gpu}, speed-up {model.speedup:.2f}"] if model.cuda_ms else [],
        "Left on CPU": [] if left is None else [", ".join(f"{name} x{n}" for name, n in left.items()) or "nothing"],
        "Outputs": agreement,
        "cuDNN": [] if model.needs_cudnn is None else ["needed" if model.needs_cudnn else "not needed"],
    }
    _rows(console, rows)
    tone = {"gpu_faster": "good", "outputs_differ": "error", "model_fails_on_cuda": "error"}.get(
        model.reason.code, "warning"
    )
    console.line(f"{model.recommendation} {model.reason.fix or ''}", "Advice", tone, WIDTH)


def audit(console: Console, report: Audit) -> None:
    console.line(report.locks, "Locks", width=WIDTH)
    for build in RUNTIME:
        if rows := [row for row in report.coverage if row.lock == build]:
            console.line()
            _coverage(console, f"{build}.lock.txt", rows)
    console.line()
    console.line("; ".join(f"{build} lock: {what}" for build, what in report.cudnn_exposure.items()), "cuDNN exposure")
    _findings(console, report.findings)


def refreshed(console: Console, done: Refreshed) -> None:
    moves = {
        f"{build}.lock.txt": [
            describe_change(m.name, m.old, m.new, "new hashes") for m in done.moves if m.lock == build
        ]
        or ["no pin moved"]
        for build in RUNTIME
    }
    _rows(console, moves | {"Note": done.stepped_back})
    audit(console, done.audit)


def bundle(console: Console, made: Bundle) -> None:
    for warning in made.warnings:
        console.warn(warning)
    folder = f'"{made.folder}"' if " " in made.folder else made.folder
    has_tool = any(name.startswith("imprint_setup-") for name in made.wheels)
    steps = [f"pip install --no-index --find-links {folder} imprint-setup"] if has_tool else []
    _rows(console, {"Over there": [*steps, f"imprint-setup --offline --wheelhouse {folder} --locks {folder}"]})
    what = f"{count(len(made.wheels), 'wheel')} ({amount(made.size_bytes)}) for Python {made.python} on {made.platform}"
    console.line(f"{made.folder} has {what}.", "Ready", "good", WIDTH)


def _coverage(console: Console, title: str, rows: list[Coverage]) -> None:
    """The Python versions that have a wheel. A dash means that the platform does not need the pin."""
    platforms = [name for name in tables().platforms if any(name in row.needed for row in rows)]
    heads = [name.split("_", 1) for name in platforms]
    table = [["", *(head[0] for head in heads)], [title, *(head[1] for head in heads)]]
    table += [[f"{row.name} {row.version}", *(_cell(row, name) for name in platforms)] for row in rows]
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


def _rows(console: Console, rows: dict[str, list[str]]) -> None:
    for label, lines in rows.items():
        for number, text in enumerate(lines):
            console.line(text, "" if number else label, width=WIDTH)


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
