"""`audit`: the locks' platform coverage and known defects."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .._plumbing.threads import run_all
from ..documents.reports import Audit, Coverage
from ..errors import SetupError
from ..host import advisories
from ..host.hardware import cuda_of_runtime, tables
from ..lockfile import REQUIRED_LOCKS, Lock, Pin, locks_in, read_lock
from ..locking.entries import cuda_of_package
from ..locking.releases import read_hash
from ..locking.targets import Target, by_platform, describe, narrowed
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, nvidia_library
from ..wheels.index import Index, Offer
from ..wheels.sources import configured_sources

_REFRESH = "Run `imprint-setup lock`."


def audit(folder: Path, options: Options, progress: Progress) -> Audit:
    locks = [read_lock(folder, name, unhashed_ok=True) for name in locks_in(folder)]
    return audit_locks(locks, options, progress, file_options_of(locks))


def file_options_of(locks: Sequence[Lock]) -> list[tuple[str, str]]:
    """The options in these locks that say where their wheels are."""
    file_options: list[tuple[str, str]] = []
    for lock in locks:
        file_options += lock.options
    return file_options


def audit_locks(
    locks: Sequence[Lock], options: Options, progress: Progress, file_options: Sequence[tuple[str, str]]
) -> Audit:
    """`file_options` say where the wheels are. The locks need not have been written yet."""
    findings: list[Finding] = []
    for lock in locks:
        findings += _offline_findings(lock)
        findings += defects_of(lock, accepted_by_user=locks[0].noted("accept"))
    coverage, coverage_findings = _check_coverage(locks, options, progress, file_options)
    findings += coverage_findings
    exposure = {lock.name: _cudnn_pins(lock) for lock in locks}
    findings += _platform_limits()
    return Audit(
        findings=worst_first(dict.fromkeys(findings)),
        coverage=coverage,
        cudnn_exposure=exposure,
        locks=str(locks[0].path.parent),
    )


def _cudnn_pins(lock: Lock) -> str:
    pins = [str(pin) for pin in lock.pins if nvidia_library(pin.name) == "cudnn"]
    return ", ".join(pins) or "none"


def _offline_findings(lock: Lock) -> Iterator[Finding]:
    """What is wrong with a lock, as far as can be told without an index."""
    for pin in lock.pins:
        if not pin.hashes:
            yield Finding("pin_unhashed", "error", f"{pin.origin}: {pin} has no sha256 hash.", _REFRESH)
        if pin.name == GPU_RUNTIME:
            yield from _cuda_mismatch(lock, pin)
    yield from _excluded_platforms(lock)
    if lock.build == GPU_RUNTIME and lock.cuda_major is None:
        yield Finding(
            "cuda_unpinned",
            "warning",
            f"{lock.path.name} does not pin nvidia-cuda-runtime, so old drivers are found out only by the smoke test.",
            f"Require {GPU_RUNTIME}[cuda,cudnn]. {_REFRESH}",
        )


def _cuda_mismatch(lock: Lock, runtime: Pin) -> Iterator[Finding]:
    """An error if the lock pins NVIDIA libraries for another CUDA major than the runtime's."""
    needed = cuda_of_runtime(runtime.version)
    if not needed:
        return
    targets = [target for target in narrowed(lock.build, lock.noted("targets")) if runtime.applies(target.markers)]
    others = []
    for pin in lock.pins:
        is_beside_it = not targets or any(pin.applies(target.markers) for target in targets)
        if is_beside_it and cuda_of_package(pin.name, pin.version) not in (None, needed):
            others.append(str(pin))
    if others:
        yield Finding(
            "cuda_major_mismatch",
            "error",
            f"{runtime} is built for CUDA {needed}, but these pins are for another: {', '.join(others)}.",
            f"Require NVIDIA's wheels for CUDA {needed}, or another runtime. {_REFRESH}",
        )


def _excluded_platforms(lock: Lock) -> Iterator[Finding]:
    """A finding if a marker keeps the runtime from some of the lock's targets."""
    targets = narrowed(lock.build, lock.noted("targets"))
    excluded = [target for target in targets if not _serves(lock, target)]
    if excluded and lock.application:
        message = f"{lock.path.name} is not for {describe(excluded, targets)}."
        yield Finding("platform_excluded", "info", message, f"{lock.application.name} rules that out.")
    elif excluded:
        yield Finding(
            "platform_excluded",
            "warning" if lock.name in REQUIRED_LOCKS else "info",
            f"A marker keeps {lock.path.name}'s runtime from {describe(excluded)}.",
            "If that is not meant, remove the marker. " + _REFRESH,
        )


def _serves(lock: Lock, target: Target) -> bool:
    """Whether the lock has a runtime for this target."""
    return any(pin.name == lock.build and pin.applies(target.markers) for pin in lock.pins)


def _check_coverage(
    locks: Sequence[Lock], options: Options, progress: Progress, file_options: Sequence[tuple[str, str]]
) -> tuple[list[Coverage], list[Finding]]:
    """Asks the index which targets each pin has wheels for. An error becomes a finding, after those made so far."""
    if options.offline:  # a wheelhouse is for one machine, and says nothing of the others
        return [], [Finding("coverage_unchecked", "info", "Coverage was not checked.", "Leave out --offline.")]
    coverage: list[Coverage] = []
    findings: list[Finding] = []
    try:
        progress(Event("step", "Checking which wheels the index has"))
        application = locks[0].application
        sources = configured_sources(options, file_options=file_options, application=application, for_locking=True)
        with Index(sources) as index:
            for lock in locks:
                for row, pin_findings in _coverage(lock, index):
                    coverage.append(row)
                    findings += pin_findings
    except SetupError as error:
        findings.append(Finding(error.code, "error", f"Coverage was not checked. {error.message}", error.fix))
    return coverage, findings


def _coverage(lock: Lock, index: Index) -> Iterator[tuple[Coverage, list[Finding]]]:
    """For each pin, the targets that need it and those that lack a wheel, and its findings."""
    every_target = narrowed(lock.build, lock.noted("targets"), required=False)
    targets = [target for target in every_target if _serves(lock, target)]
    wheels = run_all(lambda pin: _locked_wheels(pin, index), lock.pins, 8, index.stop)
    for pin, offers in zip(lock.pins, wheels, strict=True):
        needed = [target for target in targets if pin.applies(target.markers)]
        missing = [target for target in needed if not target.best(offers)]
        findings = _wheel_findings(lock, pin, offers, missing)
        yield Coverage(lock.name, pin.name, pin.version, by_platform(needed), by_platform(missing)), findings


def _locked_wheels(pin: Pin, index: Index) -> list[Offer]:
    """The wheels on offer whose hashes the pin lists; or all of its release, if it lists none."""
    offers = index.everything(pin.name, pin.version, pin.hashes)
    if not pin.hashes:
        return offers
    return [offer for offer in offers if read_hash(index, offer) in pin.hashes]


def _wheel_findings(lock: Lock, pin: Pin, offers: list[Offer], missing: list[Target]) -> list[Finding]:
    """Errors for a required target that is `missing` a wheel, and for a yanked wheel."""
    findings = []
    required = [target for target in missing if tables().platforms[target.platform].required]
    if required:
        message = f"{lock.path.name}: {pin} has no wheel with a locked hash for {describe(required)}."
        findings.append(Finding("wheel_missing", "error", message, f"{_REFRESH} It steps back to a release that has."))
    if any(offer.link.is_yanked for offer in offers):
        findings.append(Finding("pin_yanked", "error", f"{lock.path.name}: {pin} was yanked.", _REFRESH))
    return findings


def _platform_limits() -> list[Finding]:
    """Notes on the platforms that ONNX Runtime has no GPU build for, or no build at all."""
    cpu_only = []
    without_build = []
    for name, platform in tables().platforms.items():
        if not platform.builds:
            without_build.append(name)
        elif list(platform.builds) == [CPU_RUNTIME]:
            cpu_only.append(name)
    no_gpu_build = f"ONNX Runtime has no GPU build for {', '.join(cpu_only)}."
    no_build = f"ONNX Runtime has no build at all for {', '.join(without_build)}."
    return [
        Finding("no_gpu_build", "info", no_gpu_build, "They get the CPU build."),
        Finding("no_build", "info", no_build, "Build it from source there."),
    ]


def defects_of(lock: Lock, accepted_by_user: Collection[str]) -> list[Finding]:
    """A lock's findings for `audit`."""
    findings = _findings(lock.pins, lock.noted("accept"))
    if not _is_our_fallback(lock):
        return findings
    if_only_the_user_accepted = _findings(lock.pins, accepted_by_user)
    attributed = []
    for finding in findings:
        if finding not in if_only_the_user_accepted:
            finding = replace(finding, fix="imprint-setup accepts it for a lock that only --fallback installs.")
        attributed.append(finding)
    return attributed


def as_lock_reports_them(findings: Sequence[Finding], locks: Sequence[Lock], runtime_lines: str) -> list[Finding]:
    """The audit's findings, for `lock --from`. `runtime_lines` are those that limit the GPU build, if any do.

    The fallbacks' warnings become one line. A defect of the application's own runtime is a warning: the locks hold
    what it asked for, and can be installed.
    """
    accepted = locks[0].noted("accept")
    fallbacks = []
    main_pins: list[Pin] = []
    for lock in locks:
        if _is_our_fallback(lock):
            fallbacks.append(lock)
        else:
            main_pins += lock.pins

    of_runtime = _findings([pin for pin in main_pins if pin.name == GPU_RUNTIME], accepted)
    of_main_locks = _findings(main_pins, accepted)
    summarized = []
    for lock in fallbacks:
        for finding in defects_of(lock, accepted):
            if finding.severity == "warning" and finding not in of_main_locks:
                summarized.append(finding)

    reported = []
    for finding in findings:
        if finding in of_runtime and finding.severity == "error":
            reported.append(_as_warning(finding, runtime_lines))
        elif finding not in summarized:
            reported.append(finding)
    return reported + _summary(fallbacks, told=_wrong_results(main_pins))


def _findings(pins: Iterable[Pin], accepted: Collection[str]) -> list[Finding]:
    findings = []
    for pin in pins:  # one at a time, since a package can have several
        findings += advisories.findings_for({pin.name: pin.version}, accepted=accepted)
    return findings


def _wrong_results(pins: Iterable[Pin]) -> list[advisories.Advisory]:
    found = []
    for pin in pins:
        for advisory in advisories.advisories_for(pin.name, pin.version):
            if advisory.kind == "wrong_results":
                found.append(advisory)
    return found


def _is_our_fallback(lock: Lock) -> bool:
    return lock.application is not None and lock.name not in REQUIRED_LOCKS


def _as_warning(finding: Finding, runtime_lines: str) -> Finding:
    cause = "`imprint-setup lock --upgrade` takes the newest release that your other packages allow."
    if runtime_lines:
        cause = f"That release follows your requirements: {runtime_lines}."
    fix = f"{cause} {finding.fix} Until you do either and lock again, `imprint-setup audit` exits 1."
    return replace(finding, severity="warning", fix=fix)


def _summary(fallbacks: Sequence[Lock], told: Sequence[advisories.Advisory]) -> list[Finding]:
    """One warning for the wrong results that the fallbacks accept, but for those that are `told` in full."""
    parts = []
    for lock in fallbacks:
        names = []
        for advisory in _wrong_results(lock.pins):
            if advisory.name in lock.noted("accept") and advisory not in told:
                names += advisory.operators or [advisory.name]
        if names:
            parts.append(f"{lock.name} ({', '.join(dict.fromkeys(names))})")
    if not parts:
        return []
    message = f"imprint-setup's own fallback locks have known defects: {', '.join(parts)}."
    fix = "They are installed only with --fallback or --beside. `imprint-setup audit` describes each."
    return [Finding("defect_wrong_results", "warning", message, fix)]
