"""`audit`: the locks' platform coverage and known defects."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .._plumbing.threads import run_all
from .._plumbing.words import listed
from ..documents.reports import Audit, Coverage
from ..errors import SetupError
from ..host import advisories
from ..host.hardware import cuda_of_runtime, tables
from ..lockfile import REQUIRED_LOCKS, Lock, Pin, locks_in, read_lock
from ..locking.catalogue import read_hash
from ..locking.entries import cuda_of_package
from ..locking.targets import Target, by_platform, describe, targets_of, without
from ..messages import Event, Finding, Progress, Severity, worst_first
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, nvidia_library
from ..wheels.configuration import configured_sources
from ..wheels.index import Index, Offer

_REFRESH = "Run `imprint-setup lock`."


def audit(folder: Path, options: Options, progress: Progress) -> Audit:
    return audit_locks([read_lock(folder, name, unhashed_ok=True) for name in locks_in(folder)], options, progress)


def file_options_of(locks: Sequence[Lock]) -> list[tuple[str, str]]:
    """The options in these locks that say where their wheels are."""
    return [option for lock in locks for option in lock.options]


def audit_locks(
    locks: Sequence[Lock], options: Options, progress: Progress, file_options: Sequence[tuple[str, str]] = ()
) -> Audit:
    """The locks need not have been written yet. `file_options` replace their own, which have no passwords."""
    findings: list[Finding] = []
    coverage: list[Coverage] = []
    exposure = {}
    for lock in locks:
        findings += [*_faults(lock), *_defects(lock.pins, lock.noted("accept"))]
        exposure[lock.name] = listed(pin for pin in lock.pins if nvidia_library(pin.name) == "cudnn") or "none"

    if options.offline:  # a wheelhouse is for one machine, and says nothing of the others
        findings.append(Finding("coverage_unchecked", "info", "Coverage was not checked.", "Leave out --offline."))
    else:
        progress(Event("step", "Checking which wheels the index has"))
        file_options, application = file_options or file_options_of(locks), locks[0].application
        try:
            sources = configured_sources(options, file_options=file_options, application=application, for_locking=True)
            with Index(sources) as index:
                for lock in locks:
                    coverage += _coverage(lock, index, findings)
        except SetupError as error:
            findings.append(Finding(error.code, "error", f"Coverage was not checked. {error.message}", error.fix))

    findings = worst_first(dict.fromkeys([*findings, *_platform_limits()]))
    return Audit(findings=findings, coverage=coverage, cudnn_exposure=exposure, locks=str(locks[0].path.parent))


def _faults(lock: Lock) -> Iterator[Finding]:
    """What is wrong with a lock, as far as can be told without an index."""
    targets = targets_of(lock.build, lock.noted("targets"))
    for pin in lock.pins:
        if not pin.hashes:
            yield Finding("pin_unhashed", "error", f"{pin.origin}: {pin} has no sha256 hash.", _REFRESH)
        if pin.name == GPU_RUNTIME:
            yield from _cuda_mismatch(pin, lock, _needing(pin, targets))

    excluded = without(targets, _served(lock, targets))
    if excluded:
        severity: Severity = "warning" if lock.name in REQUIRED_LOCKS and not lock.application else "info"
        message = f"A marker keeps {lock.path.name}'s runtime from {describe(excluded)}."
        yield Finding("platform_excluded", severity, message, f"If that is not meant, allow those. {_REFRESH}")
    if lock.build == GPU_RUNTIME and lock.cuda_major is None:
        message = f"{lock.path.name} does not pin nvidia-cuda-runtime, so only the smoke test finds an old driver."
        yield Finding("cuda_unpinned", "warning", message, f"Require {GPU_RUNTIME}[cuda,cudnn]. {_REFRESH}")


def _cuda_mismatch(runtime: Pin, lock: Lock, targets: list[Target]) -> Iterator[Finding]:
    """An error if the runtime's targets get NVIDIA libraries for another CUDA major than its own."""
    needed = cuda_of_runtime(runtime.version)
    others = []
    for pin in lock.pins:
        is_installed_with_it = _needing(pin, targets) or not targets
        if is_installed_with_it and cuda_of_package(pin.name, pin.version) not in (None, needed):
            others.append(pin)
    if needed and others:
        message = f"{runtime} is built for CUDA {needed}, but these pins are for another: {listed(others)}."
        fix = f"Require NVIDIA's wheels for CUDA {needed}, or another runtime. {_REFRESH}"
        yield Finding("cuda_major_mismatch", "error", message, fix)


def _needing(pin: Pin, targets: Iterable[Target]) -> list[Target]:
    return [target for target in targets if pin.applies(target.markers)]


def _served(lock: Lock, targets: list[Target]) -> list[Target]:
    """Those for which the lock has a runtime."""
    runtimes = [pin for pin in lock.pins if pin.name == lock.build]
    return [target for target in targets if any(pin.applies(target.markers) for pin in runtimes)]


def _coverage(lock: Lock, index: Index, findings: list[Finding]) -> Iterator[Coverage]:
    """For each pin, the targets that need it and those that lack a wheel. What is wrong is added to `findings`."""

    def locked_wheels(pin: Pin) -> list[Offer]:
        offers = index.everything(pin.name, pin.version, pin.hashes)
        return [offer for offer in offers if not pin.hashes or read_hash(index, offer) in pin.hashes]

    targets = _served(lock, targets_of(lock.build, lock.noted("targets"), required=False))
    for pin, offers in zip(lock.pins, run_all(locked_wheels, lock.pins, 8, index.stop), strict=True):
        needed = _needing(pin, targets)
        missing = [target for target in needed if not target.best(offers)]
        required = [target for target in missing if tables().platforms[target.platform].required]
        if required:
            message = f"{lock.path.name}: {pin} has no wheel with a locked hash for {describe(required)}."
            findings.append(Finding("wheel_missing", "error", message, f"{_REFRESH} It steps back to one that has."))
        if any(offer.link.is_yanked for offer in offers):
            findings.append(Finding("pin_yanked", "error", f"{lock.path.name}: {pin} was yanked.", _REFRESH))
        yield Coverage(lock.name, pin.name, pin.version, by_platform(needed), by_platform(missing))


def _platform_limits() -> Iterator[Finding]:
    """Notes on the platforms that ONNX Runtime has no GPU build for, or no build at all."""
    builds = {name: list(platform.builds) for name, platform in tables().platforms.items()}
    cpu_only = listed(name for name in builds if builds[name] == [CPU_RUNTIME])
    neither = listed(name for name in builds if not builds[name])
    yield Finding("no_gpu_build", "info", f"ONNX Runtime has no GPU build for {cpu_only}.", "They get the CPU build.")
    yield Finding("no_build", "info", f"ONNX Runtime has no build at all for {neither}.", "Build it from source there.")


def _defects(pins: Iterable[Pin], accepted: Collection[str]) -> list[Finding]:
    findings = []
    for pin in pins:  # one at a time, since a package can have several
        findings += advisories.findings_for({pin.name: pin.version}, accepted=accepted)
    return findings


def as_lock_reports_them(findings: Sequence[Finding], locks: Sequence[Lock], runtime_lines: str) -> list[Finding]:
    """The audit's findings, for `lock --from`. `runtime_lines` are those that limit the GPU build.

    The fallbacks' warnings become one line. A defect of the application's own runtime is a warning: the locks hold
    what it asked for, and can be installed.
    """
    accepted = locks[0].noted("accept")
    main_pins: list[Pin] = []
    for lock in locks:
        if lock.name in REQUIRED_LOCKS or not lock.application:
            main_pins += lock.pins
    of_main_locks = _defects(main_pins, accepted)
    of_runtime = _defects([pin for pin in main_pins if pin.name == GPU_RUNTIME], accepted)
    cause = f"That release follows {runtime_lines}. `imprint-setup lock --upgrade` takes the newest that fits."

    reported, summary = [], []
    for finding in findings:
        only_in_a_fallback = finding.code.startswith("defect_") and finding not in of_main_locks
        if finding.severity == "error" and finding in of_runtime:
            fix = f"{cause} {finding.fix} Until you do either and lock again, `imprint-setup audit` exits 1."
            reported.append(replace(finding, severity="warning", fix=fix))
        elif finding.severity != "warning" or not only_in_a_fallback:
            reported.append(finding)
        elif finding.code == "defect_wrong_results":
            fix = "They are installed only with --fallback or --beside. `imprint-setup audit` describes each."
            summary = [replace(finding, message="imprint-setup's own fallback locks have known defects.", fix=fix)]
    return reported + summary
