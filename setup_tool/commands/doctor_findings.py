"""What `doctor` finds wrong with the machine and with an environment's packages, the root cause first."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from ..environment.advice import NEW_ENVIRONMENT, how_to_reinstall
from ..environment.interpreter import Interpreter
from ..environment.inventory import Distribution
from ..host import advisories, driver_faults
from ..host.driver import Driver
from ..host.driver_faults import driver_fault
from ..host.hardware import CudaBuild
from ..install.choose.refusals import vendor_build, vendor_fault
from ..messages import Finding, Severity
from ..packages import GPU_RUNTIME, RUNTIMES, cuda_of_library, nvidia_library, share_files
from ..providers import MAIN
from ..smoke.causes import (
    DRIVER_LIBRARIES,
    SYSTEM_LIBRARIES,
    SYSTEM_LIBRARIES_HERE,
    defective_operators,
    libcuda_off_the_path,
    unloadable,
)
from ..smoke.run import SmokeResult
from ..state.current_runtime import Current
from ..state.interference import Interference
from ..state.survey import Snapshot
from ..user_python.imprint_runtime.cuda import cudnn_major_for
from ..user_python.imprint_runtime.loading import HOW_TO_CLEAR, foreign_copies
from ..user_python.imprint_runtime.records import is_on
from ..versions import major, release

_SET_UP = "Run `imprint-setup`."
_REPAIR = "Run `imprint-setup --repair`."


def machine_findings(driver: Driver, build: CudaBuild, python: Interpreter, has_gpu_build: bool) -> list[Finding]:
    """With the CPU build, an unusable GPU is a missed chance. With the GPU build it is a fault."""
    severity: Severity = "error" if has_gpu_build else "warning"
    has_gpu = driver_faults.has_nvidia_hardware() or driver_faults.expects_gpu()
    fault, gate = driver_fault(driver), build.gate(driver)
    unfound = libcuda_off_the_path(python)
    if unfound and not gate and driver.trouble in (None, "no_nvml"):
        return [Finding(unfound.code, severity, unfound.message, unfound.fix)]
    if driver_faults.in_container() and not gate and _is_cut_off(driver, has_gpu):
        message = "This container was started without access to the GPU's compute functions, or has lost it."
        fix = "Start it with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility, or request nvidia.com/gpu."
        return [Finding("container_without_gpu", severity, message, fix)]
    if fault is None:
        return [Finding(gate.code, severity, gate.message, gate.fix or "")] if gate else []
    message, fix = fault.message, fault.fix or ""
    if driver.trouble == "mismatch":
        return [Finding("driver_mismatch", "error", message, fix)]
    if driver.trouble == "hidden":
        return [Finding("gpu_hidden", severity, message, fix)]
    if driver.trouble == "no_mig_instance":
        return [Finding("no_mig_instance", severity, message, fix)]
    if driver.trouble:
        return [Finding("driver_unavailable", "error", message, fix)]
    return [Finding("no_driver", severity if has_gpu or has_gpu_build else "info", message, fix)]


def _is_cut_off(driver: Driver, has_gpu: bool) -> bool:
    if driver.state == "answering":
        return driver.cuda is None
    return has_gpu and (driver.state == "absent" or driver.trouble in ("error", "no_devices", "not_loaded"))


def installed_findings(snapshot: Snapshot, now: Current, obstacle: Interference | None) -> list[Finding]:
    if snapshot.has_unfinished_swap:  # whatever else looks wrong follows from it
        message = "A change to this environment is under way, or was cut short."
        return [Finding("swap_unfinished", "error", message, "Run `imprint-setup update`: it undoes it first.")]

    findings = []
    explained: list[Distribution] = []  # the packages whose damage a clash accounts for
    inventory = snapshot.contents.inventory
    clash = _clash_of_builds(snapshot, now)
    if clash:
        findings.append(clash)
        explained += inventory.builds
    elif not (now.build or inventory.unlisted_version):
        fix = NEW_ENVIRONMENT if snapshot.environment.is_the_systems_by_default else _SET_UP
        findings.append(Finding("runtime_missing", "error", "ONNX Runtime is not installed here.", fix))
    for one, other in combinations(inventory.nvidia, 2):
        if share_files(one.name, other.name) and one.site == other.site:
            findings.append(_clash_of_libraries(snapshot, now, one, other))
            explained += [one, other]
    findings += _damage(snapshot, now, explained)

    if obstacle and not (findings and obstacle.reason.code == "files_damaged"):  # which those have told
        findings.append(Finding(obstacle.reason.code, "error", obstacle.reason.message, obstacle.reason.fix or ""))
    findings += _system_libraries(snapshot, now)
    if now.is_gpu_build and all(finding.severity != "error" for finding in findings):
        findings += _unfit_libraries(snapshot, now)
        findings += _foreign_libraries(snapshot)
    if now.library_names and snapshot.is_hook_missing and all(each.code != "no_autoload" for each in findings):
        message = "A program that does not call onnxruntime.preload_dlls() will run on CPU, or on the system's CUDA."
        findings.append(Finding("no_autoload", "warning", message, "Run `imprint-setup --autoload`."))
    return findings


def _clash_of_builds(snapshot: Snapshot, now: Current) -> Finding | None:
    """What two builds that write one folder have done to it."""
    contents, inventory = snapshot.contents, snapshot.contents.inventory
    builds = {build.name: build for build in inventory.builds}
    severity: Severity = "error"
    for_now = ""
    if now.overlay:
        severity, for_now = "warning", " Programs get a whole copy from `.imprint` for now."

    theirs = vendor_build(contents)
    if theirs:
        fault = vendor_fault(contents, theirs)
        if fault and fault.severity == "error":
            return replace(fault, severity=severity, message=fault.message + for_now)
        return fault

    if not inventory.is_importable and (builds or os.path.isdir(inventory.folder)):
        message = "The onnxruntime package is hollow: uninstalling one build took the files that both shared."
        return Finding("hollow_package", severity, message + for_now, _REPAIR)
    if set(builds) == set(RUNTIMES) and builds[GPU_RUNTIME] in contents.damaged:
        message = "The CPU build was installed over the GPU build, which silently removes CUDA."
        return Finding("cpu_build_shadows_gpu", severity, message + for_now, _REPAIR)
    if len(inventory.builds) > 1:
        names = " and ".join(map(str, inventory.builds))
        message = f"{names} share one folder, so removing or upgrading either breaks both."
        return Finding("builds_clash", severity, message, _REPAIR)
    return None


def _clash_of_libraries(snapshot: Snapshot, now: Current, one: Distribution, other: Distribution) -> Finding:
    contents = snapshot.contents
    fix = _SET_UP
    if not (one.ours or other.ours):
        whole, overwritten = sorted([one, other], key=lambda package: package in contents.damaged)
        fix = how_to_reinstall(contents, whole, removing=[overwritten])
    message = f"{one} and {other} have overwritten each other's files."
    if now.is_gpu_build and not contents.active_overlay:
        return Finding("nvidia_wheels_clash", "error", message, fix)
    return Finding("nvidia_wheels_clash", "warning", message, fix)


def _damage(snapshot: Snapshot, now: Current, explained: list[Distribution]) -> Iterator[Finding]:
    contents = snapshot.contents
    if snapshot.is_overlay_missing:
        yield Finding("files_damaged", "error", "The overlay with the GPU runtime is missing.", _SET_UP)
    for plugin in snapshot.decision.beside:
        if plugin.name not in now.plugins_beside and plugin.is_damaged:
            yield Finding("files_damaged", "error", f"The overlay with the {plugin.title} plugin is missing.", _SET_UP)
    for package, fault in contents.damaged.items():
        if package not in explained and now.can_use(package):
            fix = _REPAIR if package.ours else how_to_reinstall(contents, package)
            yield Finding("files_damaged", "error", f"{package.name} is damaged: {fault}.", fix)


def _system_libraries(snapshot: Snapshot, now: Current) -> Iterator[Finding]:
    """The driver's library has a finding of its own, and only cuDNN needs zlib."""
    unneeded = list(DRIVER_LIBRARIES)
    if "cudnn" not in now.library_names:
        unneeded.append("libz.so.1")
    names = [name for name in SYSTEM_LIBRARIES_HERE if name not in unneeded]
    missing = unloadable(snapshot.machine.python, names) if names else []
    if missing:
        message = f"{', '.join(missing)} could not be loaded."
        yield Finding("system_library_missing", "error", message, SYSTEM_LIBRARIES[missing[0]])


def _unfit_libraries(snapshot: Snapshot, now: Current) -> Iterator[Finding]:
    """Why the GPU build cannot use the NVIDIA wheels here. Where the system has CUDA, it may work all the same."""
    unused: dict[str | None, Distribution] = {}
    for package in snapshot.contents.inventory.nvidia:
        if nvidia_library(package.name) not in now.library_names:
            unused.setdefault(nvidia_library(package.name), package)
    runtime, cudnn = unused.get("cuda-runtime"), unused.get("cudnn")
    cudnn_major = cudnn_major_for(now.cuda_major or 0)
    if now.missing_libraries:
        message = f"NVIDIA's {', '.join(now.missing_libraries)} was there for the test, and is no longer installed."
        yield Finding("library_missing", "error", message, _SET_UP)
    elif runtime:
        has = f"the NVIDIA wheels here are for CUDA {cuda_of_library(runtime.name)} ({runtime})"
        message = f"{now.build} is built for CUDA {now.cuda_major}, but {has}."
        yield Finding("cuda_major_mismatch", "error", message, _SET_UP)
    elif cudnn and major(cudnn.version) != cudnn_major:
        message = f"{now.build} needs cuDNN {cudnn_major}, and the environment has {cudnn}."
        yield Finding("cudnn_major_mismatch", "error", message, _SET_UP)


def _foreign_libraries(snapshot: Snapshot) -> Iterator[Finding]:
    foreign = foreign_copies(snapshot.decision.libraries)
    if foreign:
        message = (
            f"The library path has its own {', '.join(foreign[:3])}. "
            "A program that loads it before it imports onnxruntime gets that copy, and not the tested one."
        )
        yield Finding("system_library_masks_wheel", "warning", message, HOW_TO_CLEAR)


def with_known_defects(
    earlier: list[Finding], snapshot: Snapshot, now: Current, driver: Driver, test: SmokeResult
) -> list[Finding]:
    """Adds the known defects to the findings. One that the smoke test has seen too is named once."""
    accepted = _accepted_defects(snapshot)
    capabilities = [gpu.capability for gpu in driver.gpus if gpu.capability]
    seen = defective_operators(test.checks)
    findings = list(earlier)
    for package in _packages_on_the_gpu(now, driver):
        told: set[str] = set()
        for advisory in advisories.advisories_for(package.name, package.version, capabilities):
            if seen.isdisjoint(advisory.operators):
                continue
            if advisory.name in accepted:  # then the test's own warning says all
                told.update(advisory.operators)
            else:  # it is an error, which says more than the warning
                findings = [finding for finding in findings if finding.code != "average_pool_defect"]
        for finding in advisories.findings_for({package.name: package.version}, capabilities, accepted, told):
            findings.append(_if_pinned_by_another(finding, package, snapshot))
    return findings


def telemetry_findings(now: Current, python: Interpreter) -> list[Finding]:
    is_affected = now.build and (1, 29) <= release(now.build.version)[:2] <= (1, 32)
    if not is_affected or not python.platform.startswith("linux") or is_on("ORT_DISABLE_TELEMETRY"):
        return []
    message = f"{now.build} has telemetry on. With that, a child of os.fork() hangs when it exits."
    return [Finding("telemetry_hang", "info", message, "If your program forks, set ORT_DISABLE_TELEMETRY=1 for it.")]


def _accepted_defects(snapshot: Snapshot) -> list[str]:
    """The names of the defects that the locks of the providers on offer accept."""
    active = snapshot.active.document
    locks = [snapshot.locks.get(active.backend or "") or snapshot.locks.get(MAIN.lock)]
    locks += [snapshot.locks.get(plugin.backend) for plugin in active.providers[1:]]
    accepted = []
    for lock in filter(None, locks):
        accepted += lock.noted("accept")
    return accepted


def _packages_on_the_gpu(now: Current, driver: Driver) -> list[Distribution]:
    packages = []
    if now.provider.plugin:
        packages = [now.package_of(now.provider)]
    elif now.is_gpu_build and driver.state == "answering":
        packages = [now.build, *now.libraries]
    return list(filter(None, [*packages, *now.plugins_beside.values()]))


def _if_pinned_by_another(finding: Finding, package: Distribution, snapshot: Snapshot) -> Finding:
    """To upgrade a library that PyTorch pins would break PyTorch, so its defect is no error for the user to repair."""
    if finding.severity == "info" or finding.code == "defect_unsupported":
        return finding
    for demand in snapshot.contents.neighbours.demands(package.name):
        if demand.accepts(package.version) and any(each.operator == "==" for each in demand.requirement.specifier):
            fix = f"{demand.by} requires this version. If the defect affects you, upgrade {demand.by.name}."
            return replace(finding, severity="warning", fix=fix)
    return finding
