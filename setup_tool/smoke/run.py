"""Runs the smoke test in the target's interpreter."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from ..child import ask
from ..environment.interpreter import Interpreter
from ..messages import Reason
from ..privacy import anonymous
from .causes import Cause, name_cause
from .report import SYSTEM_LIBRARIES_HERE, Report


class Outcome(msgspec.Struct, frozen=True):
    failure: Cause | None
    checks: dict[str, str]
    libraries: dict[str, str]  # relative to site-packages, if they come from a wheel
    warnings: list[Reason]

    @property
    def ran_on_cpu(self) -> bool:
        return self.checks.get("cpu") == "passed"


def smoke_test(
    python: Interpreter,
    timeout: float,
    *,
    cuda: bool,
    cudnn: bool = True,
    env: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
) -> Outcome:
    request = {"parent": os.getpid(), "cuda": cuda, "cudnn": cudnn, "system_libraries": SYSTEM_LIBRARIES_HERE}
    run = ask(python.executable, "smoke", request, timeout, env=env, flags=flags).wait()
    report = run.reply(Report) or Report()
    sites = [os.path.realpath(site) for site in python.sites]
    from_wheels = {
        name: Path(path).relative_to(site).as_posix()
        for name, path in ((name, os.path.realpath(path)) for name, path in report.libraries.items())
        for site in sites
        if Path(path).is_relative_to(site)
    }
    strays = {name: anonymous(path) for name, path in report.libraries.items() if name not in from_wheels}
    return Outcome(
        failure=name_cause(report, run.code, windows=os.name == "nt"),
        checks=report.checks,
        libraries=from_wheels | strays,
        warnings=_warnings(report, list(strays.values())),
    )


def unloadable(python: Interpreter, names: Sequence[str]) -> list[str]:
    """Those of the system's libraries that the target cannot load."""
    run = ask(python.executable, "libraries", {"names": names}, timeout=30, flags=["-S"]).wait()
    errors = run.reply(dict[str, str])
    return list(names if errors is None else errors)


def _warnings(report: Report, strays: list[str]) -> list[Reason]:
    warnings = []
    pools = [
        name for name, result in report.checks.items() if name.startswith("pool") and result in ("wrong", "failed")
    ]
    if pools and report.finished:
        what = (
            f"returns wrong numbers on CUDA ({pools[0]} gave {report.wrong[pools[0]]})"
            if pools[0] in report.wrong
            else "fails on CUDA"
        )
        warnings.append(
            Reason(
                "average_pool_defect",
                f"AveragePool with unequal padding or dilation {what}.",
                "Use onnxruntime-gpu 1.29.0 or later, which fixes it.",
            )
        )
    if strays:
        warnings.append(
            Reason(
                "system_library_loaded",
                f"CUDA libraries came from the system and not from the wheels: {', '.join(strays)}.",
                "Take that folder out of LD_LIBRARY_PATH, LD_PRELOAD or PATH, and check that the lock pins its wheel.",
            )
        )
    return warnings
