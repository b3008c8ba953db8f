"""`doctor`: diagnoses any environment, changes nothing, and is safe to paste into a bug report."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from .. import advisories
from ..environment import journal
from ..environment.integrity import damage
from ..environment.inventory import Inventory
from ..environment.locate import Environment, locate
from ..environment.neighbours import Neighbours
from ..environment.plan import Planner
from ..errors import SetupError
from ..host.driver import detect
from ..lockfile.read import read_lock
from ..messages import Document, Event, Finding, Progress, Severity, worst_first
from ..options import Options
from ..packages import GPU_RUNTIME, RUNTIME, nvidia_library
from ..privacy import anonymous
from ..provision.result import DriverVersions
from ..settings import resolve
from ..smoke.report import SYSTEM_LIBRARIES, SYSTEM_LIBRARIES_HERE
from ..smoke.run import Outcome, smoke_test, unloadable
from .installed import library_findings, package_findings
from .machine import machine_findings

# Causes that only repeat a finding about the driver or the packages.
_CONSEQUENCES = (
    "system_library_missing",
    "gpu_not_visible",
    "import_failed",
    "not_gpu_build",
    "driver_too_old",
    "driver_mismatch",
    "no_kernel",
)


class GpuSeen(msgspec.Struct, frozen=True):
    name: str
    capability: str | None


class Diagnosis(Document, frozen=True, kw_only=True):
    findings: list[Finding]
    driver: DriverVersions
    gpus: list[GpuSeen]
    environment: str
    python: str
    builds: dict[str, str]
    cuda_needed: int | None
    nvidia_wheels: dict[str, str]
    files_hashed: int
    damaged: dict[str, str]
    libraries: dict[str, str]
    checks: dict[str, str]


def diagnose(options: Options, progress: Progress) -> Diagnosis:
    environment, driver = locate(options), detect()
    inventory, python = Inventory(environment), environment.python
    lock_major, locked, without = _from_locks(options, environment)
    build = inventory.get(GPU_RUNTIME)
    major = inventory.cuda_major(build) if build else lock_major
    findings = list(machine_findings(driver, major, has_gpu_build=bool(build)))
    usable_gpu = not findings

    others = [each for name in sorted({*locked, "numpy"}) for each in inventory.inside(name)]
    packages = list(dict.fromkeys([*inventory.builds, *inventory.nvidia, *others]))
    damaged: dict[str, str] = {}
    outcome = Outcome(None, {}, {}, [])
    if environment.exists:
        progress(Event("step", "Checking the installed files' hashes"))
        damaged = damage(packages, hashed=[each.name for each in packages])
        findings += _unfinished(environment)
        findings += package_findings(inventory, Planner(inventory, Neighbours(inventory, python.markers), ()), damaged)
        findings += _system_findings(environment, inventory, bool(build))
    else:
        severity: Severity = "error" if options.venv else "warning"
        message, fix = (
            f"There is no environment at {environment.root}.",
            "Name one with --venv or --python, or run `imprint-setup`.",
        )
        findings.append(Finding("no_environment", severity, message, fix))
    if inventory.builds or any(map(inventory.get, RUNTIME.values())):
        progress(Event("step", "Running the smoke test"))
        selection = driver.selecting(driver.gpu_for(major))
        outcome = smoke_test(
            python, options.smoke_timeout, cuda=bool(build), cudnn="cudnn" not in without, env=selection, flags=["-B"]
        )
    if build:
        findings += library_findings(inventory, build, cuda_works=not outcome.failure)
    elif usable_gpu and inventory.builds:
        message = "This machine can run the GPU build, but the environment does not have it."
        findings.append(
            Finding("gpu_unused", "warning", message, "`imprint-setup status` says why; `--profile auto` installs it.")
        )
    findings += _smoke_findings(outcome, explained=any(finding.severity == "error" for finding in findings))
    if build and driver.state == "answering":
        versions = {each.name: each.version for each in (build, *inventory.libraries_for(major))}
        findings += advisories.findings_for(versions, [gpu.capability for gpu in driver.gpus if gpu.capability])

    diagnosis = Diagnosis(
        findings=worst_first(findings),
        driver=DriverVersions.of(driver),
        gpus=[GpuSeen(gpu.name, gpu.capability) for gpu in driver.gpus],
        environment=str(environment.root),
        python=str(python),
        builds={
            each.name: each.version for each in inventory.builds or filter(None, map(inventory.get, RUNTIME.values()))
        },
        cuda_needed=major if build else None,
        nvidia_wheels={each.name: each.version for each in inventory.nvidia},
        files_hashed=sum(bool(line.hash) for each in packages if not each.owner for line in each.record or ()),
        damaged=damaged,
        libraries=outcome.libraries,
        checks=outcome.checks,
    )
    return msgspec.convert(_anonymous(diagnosis.to_dict()), Diagnosis)


def _from_locks(options: Options, environment: Environment) -> tuple[int | None, list[str], tuple[str, ...]]:
    """The GPU lock's CUDA major, its packages, and what is left out of it. An environment need not have locks."""
    with suppress(SetupError):
        settings = resolve(options, environment)
        lock = read_lock(settings.locks, "gpu").select(environment.python.markers)
        return lock.cuda_major, [pin.name for pin in lock.pins], settings.without
    return None, [], ()


def _unfinished(environment: Environment) -> Iterator[Finding]:
    if journal.half_done(environment.home):
        message = "A change to this environment is under way, or was cut short."
        yield Finding("swap_unfinished", "error", message, "Run `imprint-setup update`: it undoes it first.")


def _system_findings(environment: Environment, inventory: Inventory, has_gpu_build: bool) -> Iterator[Finding]:
    needs_zlib = has_gpu_build and any(nvidia_library(each.name) == "cudnn" for each in inventory.nvidia)
    names = [name for name in SYSTEM_LIBRARIES_HERE if "cuda" not in name and (needs_zlib or name != "libz.so.1")]
    if names and (missing := unloadable(environment.python, names)):
        yield Finding(
            "system_library_missing",
            "error",
            f"{', '.join(missing)} could not be loaded.",
            SYSTEM_LIBRARIES[missing[0]],
        )


def _smoke_findings(outcome: Outcome, explained: bool) -> Iterator[Finding]:
    failure = outcome.failure
    if failure and not (explained and failure.code in _CONSEQUENCES):
        yield Finding(failure.code, "error", failure.message, failure.fix)
    for warning in outcome.warnings:
        yield Finding(warning.code, "warning", warning.message, warning.fix or "")


def _anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_anonymous(item) for item in value]
    return anonymous(value) if isinstance(value, str) else value
