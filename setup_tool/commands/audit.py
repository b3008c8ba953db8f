"""`audit`: the locks' platform coverage and known defects."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .._plumbing.threads import run_all
from ..documents.reports import Audit, Coverage
from ..errors import SetupError
from ..host import advisories
from ..host.hardware import cuda_of_runtime, tables
from ..lockfile.lock import REQUIRED_LOCKS, Lock, Pin
from ..lockfile.read import locks_in, read_lock
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, cuda_suffix, nvidia_library
from ..resolve.targets import Target, by_platform, describe, narrowed
from ..versions import major
from ..wheels.index import Index, Offer
from ..wheels.metadata import read_hash
from ..wheels.sources import configured_sources

_REFRESH = "Run `imprint-setup lock`."
_VERSIONED_AS_CUDA = ("cuda-runtime", "cuda-nvrtc", "cublas", "nvjitlink")


def audit(folder: Path, options: Options, progress: Progress) -> Audit:
    locks = [read_lock(folder, name, unhashed_ok=True) for name in locks_in(folder)]
    return audit_locks(locks, options, progress, [option for lock in locks for option in lock.options])


def audit_locks(
    locks: Sequence[Lock], options: Options, progress: Progress, file_options: Sequence[tuple[str, str]]
) -> Audit:
    """`file_options` say where the wheels are. The locks need not have been written yet."""
    findings = [finding for lock in locks for finding in _offline_findings(lock)]
    coverage: list[Coverage] = []
    try:
        if options.offline:  # a wheelhouse is for one machine, and says nothing of the others
            findings.append(Finding("coverage_unchecked", "info", "Coverage was not checked.", "Leave out --offline."))
        else:
            progress(Event("step", "Checking which wheels the index has"))
            application = locks[0].application
            sources = configured_sources(options, file_options=file_options, application=application, for_locking=True)
            with Index(sources) as index:
                for row, found in (each for lock in locks for each in _coverage(lock, index)):
                    coverage.append(row)
                    findings += found
    except SetupError as error:
        findings.append(Finding(error.code, "error", f"Coverage was not checked. {error.message}", error.fix))
    exposure = {}
    for lock in locks:
        exposure[lock.name] = ", ".join(str(pin) for pin in lock.pins if nvidia_library(pin.name) == "cudnn") or "none"
    findings = worst_first(dict.fromkeys([*findings, *_platform_limits()]))
    return Audit(findings=findings, coverage=coverage, cudnn_exposure=exposure, locks=str(locks[0].path.parent))


def _offline_findings(lock: Lock) -> Iterator[Finding]:
    for pin in lock.pins:
        if not pin.hashes:
            yield Finding("pin_unhashed", "error", f"{pin.origin}: {pin} has no sha256 hash.", _REFRESH)
        needs = cuda_of_runtime(pin.version) if pin.name == GPU_RUNTIME else None
        if needs and (others := [str(each) for each in lock.pins if _cuda_of(each) not in (None, needs)]):
            yield Finding(
                "cuda_major_mismatch",
                "error",
                f"{pin} is built for CUDA {needs}, but these pins are for another: {', '.join(others)}.",
                f"Require NVIDIA's wheels for CUDA {needs}, or another runtime. {_REFRESH}",
            )
        yield from advisories.findings_for({pin.name: pin.version}, accepted=lock.noted("accept"))
    if excluded := [target for target in narrowed(lock.build, lock.noted("targets")) if not _serves(lock, target)]:
        yield Finding(
            "platform_excluded",
            "warning" if lock.name in REQUIRED_LOCKS else "info",
            f"A marker keeps {lock.path.name}'s runtime from {describe(excluded)}.",
            "If that is not meant, remove the marker. " + _REFRESH,
        )
    if lock.build == GPU_RUNTIME and lock.cuda_major is None:
        yield Finding(
            "cuda_unpinned",
            "warning",
            f"{lock.path.name} does not pin nvidia-cuda-runtime, so old drivers are found out only by the smoke test.",
            f"Require {GPU_RUNTIME}[cuda,cudnn]. {_REFRESH}",
        )


def _serves(lock: Lock, target: Target) -> bool:
    return any(pin.name == lock.build and pin.applies(target.markers) for pin in lock.pins)


def _cuda_of(pin: Pin) -> int | None:
    by_version = major(pin.version) if nvidia_library(pin.name) in _VERSIONED_AS_CUDA else None
    return cuda_suffix(pin.name) or by_version


def _coverage(lock: Lock, index: Index) -> Iterator[tuple[Coverage, list[Finding]]]:
    def locked_wheels(pin: Pin) -> list[Offer]:
        offers = index.everything(pin.name, pin.version, pin.hashes)
        return [offer for offer in offers if not pin.hashes or read_hash(index, offer) in pin.hashes]

    every_target = narrowed(lock.build, lock.noted("targets"), required=False)
    targets = [target for target in every_target if _serves(lock, target)]
    wheels = run_all(locked_wheels, lock.pins, 8, index.stop)
    for pin, offers in zip(lock.pins, wheels, strict=True):
        needed = [target for target in targets if pin.applies(target.markers)]
        missing = [target for target in needed if not target.best(offers)]
        findings = []
        if required := [target for target in missing if tables().platforms[target.platform].required]:
            message = f"{lock.path.name}: {pin} has no wheel with a locked hash for {describe(required)}."
            findings.append(
                Finding("wheel_missing", "error", message, f"{_REFRESH} It steps back to a release that has.")
            )
        if any(offer.link.is_yanked for offer in offers):
            findings.append(Finding("pin_yanked", "error", f"{lock.path.name}: {pin} was yanked.", _REFRESH))
        yield Coverage(lock.name, pin.name, pin.version, by_platform(needed), by_platform(missing)), findings


def _platform_limits() -> list[Finding]:
    platforms = tables().platforms
    cpu_only = ", ".join(name for name, each in platforms.items() if list(each.builds) == [CPU_RUNTIME])
    neither = ", ".join(name for name, each in platforms.items() if not each.builds)
    return [
        Finding("no_gpu_build", "info", f"ONNX Runtime has no GPU build for {cpu_only}.", "They get the CPU build."),
        Finding("no_build", "info", f"ONNX Runtime has no build at all for {neither}.", "Build it from source there."),
    ]
