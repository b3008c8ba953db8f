"""`audit`: the locks' platform coverage and known defects."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from .. import advisories
from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, numbers, tables
from ..lockfile.lock import Lock, Pin
from ..lockfile.read import read_lock
from ..messages import Document, Event, Finding, Progress, worst_first
from ..options import Options
from ..packages import GPU_RUNTIME, RUNTIME, Build, cuda_suffix, nvidia_library
from ..parallel import run_all
from ..wheels.index import Index, Offer
from ..wheels.metadata import read_hash
from ..wheels.sources import configured_sources
from .targets import Target, by_platform, describe, targets_of

_REFRESH = "Run `imprint-setup lock`."
_VERSIONED_AS_CUDA = ("cuda-runtime", "cuda-nvrtc", "cublas", "nvjitlink")


class Coverage(msgspec.Struct, frozen=True):
    """The Python versions that need the pin on each platform, and those of them that lack a wheel."""

    lock: Build
    name: str
    version: str
    needed: dict[str, list[str]]
    missing: dict[str, list[str]]


class Audit(Document, frozen=True):
    findings: list[Finding]
    coverage: list[Coverage]
    cudnn_exposure: dict[Build, str]  # the pinned cuDNN, or "none"
    locks: str


def audit(folder: Path, options: Options, progress: Progress) -> Audit:
    locks = [read_lock(folder, build, unhashed_ok=True) for build in RUNTIME]
    findings = [finding for lock in locks for finding in _offline_findings(lock)]
    coverage: list[Coverage] = []
    try:
        if options.offline and not options.wheelhouse:
            findings.append(Finding("coverage_unchecked", "info", "Coverage was not checked.", "Leave out --offline."))
        else:
            progress(Event("step", "Checking which wheels the index has"))
            for lock in locks:
                for row, found in _coverage(lock, options):
                    coverage.append(row)
                    findings += found
    except SetupError as error:
        findings.append(Finding(error.code, "error", f"Coverage was not checked. {error.message}", error.fix))
    exposure = {
        lock.build: ", ".join(str(pin) for pin in lock.pins if nvidia_library(pin.name) == "cudnn") or "none"
        for lock in locks
    }
    return Audit(worst_first([*findings, *_platform_limits()]), coverage, exposure, str(folder))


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
        yield from advisories.findings_for({pin.name: pin.version})
    if excluded := [target for target in targets_of(lock.build) if not _serves(lock, target)]:
        yield Finding(
            "platform_excluded",
            "warning",
            f"A marker keeps {lock.path.name}'s runtime from {describe(excluded)}.",
            "If that is not meant, remove the marker. " + _REFRESH,
        )
    if lock.build == "gpu" and lock.cuda_major is None:
        yield Finding(
            "cuda_unpinned",
            "warning",
            f"{lock.path.name} does not pin nvidia-cuda-runtime, so old drivers are found out only by the smoke test.",
            f"Require {GPU_RUNTIME}[cuda,cudnn]. {_REFRESH}",
        )


def _serves(lock: Lock, target: Target) -> bool:
    return any(pin.name == RUNTIME[lock.build] and pin.applies(target.markers) for pin in lock.pins)


def _cuda_of(pin: Pin) -> int | None:
    by_version = numbers(pin.version)[0] if nvidia_library(pin.name) in _VERSIONED_AS_CUDA else None
    return cuda_suffix(pin.name) or by_version


def _coverage(lock: Lock, options: Options) -> Iterator[tuple[Coverage, list[Finding]]]:
    targets = [target for target in targets_of(lock.build, required=False) if _serves(lock, target)]
    with Index(configured_sources(options, lock_options=lock.options, shared_only=True)) as index:

        def locked_wheels(pin: Pin) -> list[Offer]:
            offers = index.everything(pin.name, pin.version)
            return [offer for offer in offers if not pin.hashes or read_hash(index, offer) in pin.hashes]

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
        yield Coverage(lock.build, pin.name, pin.version, by_platform(needed), by_platform(missing)), findings


def _platform_limits() -> list[Finding]:
    platforms = tables().platforms
    cpu_only = ", ".join(name for name, each in platforms.items() if list(each.builds) == ["cpu"])
    neither = ", ".join(name for name, each in platforms.items() if not each.builds)
    return [
        Finding("no_gpu_build", "info", f"ONNX Runtime has no GPU build for {cpu_only}.", "They get the CPU build."),
        Finding("no_build", "info", f"ONNX Runtime has no build at all for {neither}.", "Build it from source there."),
    ]
