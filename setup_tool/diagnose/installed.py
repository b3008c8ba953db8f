"""What `doctor` finds wrong with an environment's packages, the root cause first."""

import os
from collections.abc import Iterator
from itertools import combinations

from ..engine.current import Current
from ..engine.obstacles import Obstacle
from ..engine.survey import Snapshot
from ..environment.inventory import Distribution
from ..messages import Finding, Severity
from ..packages import GPU_RUNTIME, RUNTIMES, cuda_of_library, nvidia_library, share_files
from ..smoke.report import SYSTEM_LIBRARIES, SYSTEM_LIBRARIES_HERE
from ..smoke.run import unloadable
from ..target.imprint_runtime.cuda import cudnn_major_for
from ..target.imprint_runtime.loading import HOW_TO_CLEAR, foreign_copies
from ..versions import major

_SET_UP = "Run `imprint-setup`."
_REPAIR = "Run `imprint-setup --repair`."


def installed_findings(snapshot: Snapshot, now: Current, obstacle: Obstacle | None) -> list[Finding]:
    if snapshot.has_unfinished_swap:  # whatever else looks wrong follows from it
        message = "A change to this environment is under way, or was cut short."
        return [Finding("swap_unfinished", "error", message, "Run `imprint-setup update`: it undoes it first.")]
    explained: set[Distribution] = set()
    findings = [*_builds(snapshot, now, explained), *_clashes(snapshot, now, explained)]
    findings += _damage(snapshot, now, explained)
    is_told_above = obstacle is not None and obstacle.reason.code == "files_damaged" and bool(findings)
    if obstacle and not is_told_above:
        findings.append(Finding(obstacle.reason.code, "error", obstacle.reason.message, obstacle.reason.fix or ""))
    findings += _system_libraries(snapshot, now)
    if now.is_gpu_build and all(finding.severity != "error" for finding in findings):
        findings += _libraries(snapshot, now)
    if now.library_names and snapshot.is_hook_missing and all(each.code != "no_autoload" for each in findings):
        message = "A program that does not call onnxruntime.preload_dlls() will run on CPU, or on the system's CUDA."
        findings.append(Finding("no_autoload", "warning", message, "Run `imprint-setup --autoload`."))
    return findings


def _builds(snapshot: Snapshot, now: Current, explained: set[Distribution]) -> Iterator[Finding]:
    contents = snapshot.contents
    inventory, builds = contents.inventory, contents.inventory.builds
    severity: Severity = "warning" if now.overlay else "error"
    for_now = " Programs get a whole copy from `.imprint` for now." if now.overlay else ""
    gpu_build = next((each for each in builds if each.name == GPU_RUNTIME), None)
    fix = _REPAIR if all(each.name in RUNTIMES for each in builds) else "Run `imprint-setup --replace`."
    if not inventory.is_importable and (builds or os.path.isdir(inventory.folder)):
        message = "The onnxruntime package is hollow: uninstalling one build took the files that both shared."
        yield Finding("hollow_package", severity, message + for_now, fix)
    elif {each.name for each in builds} == set(RUNTIMES) and gpu_build in contents.damaged:
        message = "The CPU build was installed over the GPU build, which silently removes CUDA."
        yield Finding("cpu_build_shadows_gpu", severity, message + for_now, fix)
    elif len(builds) > 1:
        message = f"{' and '.join(map(str, builds))} share one folder, so removing or upgrading either breaks both."
        yield Finding("builds_clash", severity, message, fix)
    else:
        if not (now.build or inventory.unlisted_version):
            yield Finding("runtime_missing", "error", "ONNX Runtime is not installed here.", _SET_UP)
        return
    explained.update(builds)


def _clashes(snapshot: Snapshot, now: Current, explained: set[Distribution]) -> Iterator[Finding]:
    contents = snapshot.contents
    for one, other in combinations(contents.inventory.nvidia, 2):
        if share_files(one.name, other.name) and one.site == other.site:
            explained.update([one, other])
            whole = min(one, other, key=contents.damaged.__contains__)
            theirs = f"Uninstall {(other if whole is one else one).name}. {contents.reinstall(whole)}"
            yield Finding(
                "nvidia_wheels_clash",
                "error" if now.is_gpu_build and not contents.active_overlay else "warning",
                f"{one} and {other} have overwritten each other's files.",
                _SET_UP if one.ours or other.ours else theirs,
            )


def _damage(snapshot: Snapshot, now: Current, explained: set[Distribution]) -> Iterator[Finding]:
    contents = snapshot.contents
    if snapshot.is_overlay_missing:
        yield Finding("files_damaged", "error", "The overlay with the GPU runtime is missing.", _SET_UP)
    for package, fault in contents.damaged.items():
        if package not in explained and now.can_use(package):
            fix = _REPAIR if package.ours else contents.reinstall(package)
            yield Finding("files_damaged", "error", f"{package.name} is damaged: {fault}.", fix)


def _system_libraries(snapshot: Snapshot, now: Current) -> Iterator[Finding]:
    needs_zlib = "cudnn" in now.library_names
    names = [name for name in SYSTEM_LIBRARIES_HERE if "cuda" not in name and (needs_zlib or name != "libz.so.1")]
    missing = unloadable(snapshot.machine.python, names) if names else []
    if missing:
        message = f"{', '.join(missing)} could not be loaded."
        yield Finding("system_library_missing", "error", message, SYSTEM_LIBRARIES[missing[0]])


def _libraries(snapshot: Snapshot, now: Current) -> Iterator[Finding]:
    """For an environment with the GPU build. Where the system has CUDA, the first two need not stop it."""
    unfit = [each for each in snapshot.contents.inventory.nvidia if nvidia_library(each.name) not in now.library_names]
    runtimes = [each for each in unfit if nvidia_library(each.name) == "cuda-runtime"]
    cudnns = [each for each in unfit if nvidia_library(each.name) == "cudnn"]
    if now.missing_libraries:
        message = f"NVIDIA's {', '.join(now.missing_libraries)} was there for the test, and is no longer installed."
        yield Finding("library_missing", "error", message, _SET_UP)
    elif runtimes:
        has = f"the NVIDIA wheels here are for CUDA {cuda_of_library(runtimes[0].name)} ({runtimes[0]})"
        yield Finding(
            "cuda_major_mismatch", "error", f"{now.build} is built for CUDA {now.cuda_major}, but {has}.", _SET_UP
        )
    elif cudnns and major(cudnns[0].version) != cudnn_major_for(now.cuda_major or 0):
        needs = f"{now.build} needs cuDNN {cudnn_major_for(now.cuda_major or 0)}"
        yield Finding("cudnn_major_mismatch", "error", f"{needs}, and the environment has {cudnns[0]}.", _SET_UP)
    foreign = foreign_copies(snapshot.decision.libraries)
    if foreign:
        message = (
            f"The library path has its own {', '.join(foreign[:3])}. "
            "A program that loads it before it imports onnxruntime gets that copy, and not the tested one."
        )
        yield Finding("system_library_masks_wheel", "warning", message, HOW_TO_CLEAR)
