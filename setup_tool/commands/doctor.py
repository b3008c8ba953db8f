"""`doctor`: diagnoses any environment, changes nothing, and is safe to paste into a bug report."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from .._plumbing.redaction import anonymous
from .._plumbing.words import listed, sentences
from ..documents.reports import Diagnosis, GpuSeen
from ..documents.runs import DriverVersions
from ..environment.advice import NEW_ENVIRONMENT, for_this_environment, how_to_reinstall
from ..environment.contents import Contents
from ..environment.integrity import checked_lines
from ..environment.inventory import Distribution
from ..environment.locate import locate_to_look
from ..environment.program import Program, ask_program
from ..errors import SetupError
from ..host import advisories
from ..host.driver import Driver, detect
from ..host.driver_faults import driver_fault, in_container, seems_to_have_a_gpu
from ..install import summary
from ..install.choose.refusals import read_only, refusal_of_a_run, require_support, vendor_build, vendor_fault
from ..install.choose.runtimes import choose
from ..install.prove.attempts import predict
from ..install.prove.outcome import Outcome
from ..messages import Event, Finding, Progress, Reason, Severity, worst_first
from ..options import Options
from ..packages import GPU_RUNTIME, RUNTIMES, cuda_of_library, nvidia_library, share_files, versions_of
from ..providers import MAIN, ON_CPU, PLUGINS, Provider
from ..smoke import causes
from ..smoke.run import SmokeResult, SmokeTest, blaming, judged_without_foreign_copies
from ..state.current_runtime import Current, current, find_interference, gpu_build, tolerant_survey
from ..state.survey import Snapshot, packages_to_check
from ..state.tuned_here import TUNE_AGAIN, warnings_on_lapsed
from ..user_python.imprint_runtime.cuda import HOW_TO_CLEAR, cudnn_major_for, foreign_copies
from ..user_python.imprint_runtime.records import SHARED_FILE, is_on
from ..versions import major, release
from .status import damaged_records

_SET_UP = "Run `imprint-setup`."
_REPAIR = "Run `imprint-setup --repair`."


def diagnose(options: Options, progress: Progress) -> Diagnosis:
    environment = locate_to_look(options)
    progress(Event("step", "Checking the installed files' hashes"))
    snapshot, unreadable = tolerant_survey(replace(options, repair=True), environment)
    driver, program = snapshot.driver or detect(), ask_program(environment.python.executable)
    now, contents = current(snapshot), snapshot.contents

    outcome, why_no_gpu = _what_a_run_would_do(replace(snapshot, options=replace(snapshot.options, repair=False)))
    findings = findings_before_the_test(snapshot, now, driver, program, why_no_gpu)
    if why_no_gpu and outcome is None:
        findings = _with_refusal(findings, why_no_gpu, has_a_build=now.build is not None)

    # A failed test is not told where an earlier error explains it.
    test, is_explained = SmokeResult(), has_an_error(findings)
    if now.build or contents.inventory.unlisted_version:
        test = _test_as_it_is(snapshot, now, now.provider, driver, progress)
    if test.failure and not is_explained:
        findings.append(test.failure.as_finding("error"))
    for plugin in PLUGINS:
        if plugin.name in now.plugins_beside and not (is_explained or test.failure):
            failure = _test_as_it_is(snapshot, now, plugin, driver, progress).failure
            if failure:
                findings.append(replace(failure, message=f"{plugin.title}: {failure.message}").as_finding("error"))
    findings += unreadable + notes_on(snapshot, now, driver, test)
    attempts, beside = [], []
    if outcome and not unreadable:  # a run would stop at such a file
        attempts, beside = summary.attempts_of(outcome), summary.beside_of(outcome)
        findings += [reason.as_finding("warning") for reason in summary.plugins_passed_over(outcome)]

    packages = [*now.overlay_packages, *contents.inventory.nvidia]
    hashed = packages_to_check(contents, snapshot.locks)
    diagnosis = Diagnosis(
        findings=[replace(each, fix=for_this_environment(each.fix, environment)) for each in worst_first(findings)],
        driver=DriverVersions(driver.version, driver.cuda, driver.is_mig),
        gpus=[GpuSeen(gpu.name, gpu.capability) for gpu in driver.gpus],
        environment=str(environment.root),
        python=str(environment.python),
        placement=snapshot.active.document.placement,
        attempts=attempts,
        beside=beside,
        builds=versions_of(filter(None, [*contents.inventory.builds, now.build])),
        cuda_needed=now.cuda_major,
        nvidia_wheels=versions_of(package for package in packages if nvidia_library(package.name)),
        files_hashed=sum(len(checked_lines(package)) for package in hashed if not package.owner),
        damaged={package.name: fault for package, fault in contents.damaged.items() if now.can_use(package)},
        libraries=test.libraries,
        checks=test.checks,
    )
    return Diagnosis.model_validate(_anonymous(diagnosis.to_dict()))


def _what_a_run_would_do(snapshot: Snapshot) -> tuple[Outcome | None, Reason | None]:
    """Its outcome, unless it would stop with an error. And why it would bring no GPU, if it would look for one."""
    try:
        require_support(snapshot)
        refusal = refusal_of_a_run(snapshot)
        if refusal:
            raise refusal
        outcome = predict(snapshot, choose(snapshot))
        if outcome.plan.changes_packages and not snapshot.is_writable:
            raise read_only(snapshot, listed(outcome.plan.to_unpack or outcome.plan.remove))
    except SetupError as error:
        return None, Reason.of(error)
    if outcome.is_on_gpu or snapshot.settings.profile == "cpu":
        return outcome, None
    return outcome, outcome.reason


def _with_refusal(findings: list[Finding], refusal: Reason, has_a_build: bool) -> list[Finding]:
    """Says why no run is predicted, unless a finding does. A build that is there may work all the same."""
    if refusal.code in ("python_unsupported", "platform_unsupported"):  # which is the root cause
        return [refusal.as_finding("warning" if has_a_build else "error")]
    if any(finding.fix == refusal.fix for finding in findings):
        return findings
    refusal = replace(refusal, message=f"A run would stop. {refusal.message}")
    if refusal.code == "other_vendor":  # the user's choice, and no fault
        return [*findings, refusal.as_finding("info")]
    return [*findings, refusal.as_finding("warning")]


def _test_as_it_is(
    snapshot: Snapshot, now: Current, provider: Provider, driver: Driver, progress: Progress
) -> SmokeResult:
    if provider.is_cuda and driver.state == "absent":  # its first check would fail, and hide the cause
        provider = ON_CPU
    progress(Event("step", f"Testing {provider.title}"))
    on_one_gpu = driver.selecting(gpu_build(snapshot, now).gpu_to_test(driver))
    has_cudnn = not (provider.is_cuda and "cudnn" in snapshot.settings.without)
    test = SmokeTest(snapshot.python, provider, snapshot.options.smoke_timeout, has_cudnn, on_one_gpu)
    result = judged_without_foreign_copies(test.run(now.view), lambda variables: test.run(now.view, variables))
    if result.fails_with and not result.failure:
        return replace(result, failure=blaming(result.fails_with, "The smoke test failed."))
    return result


def _anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_anonymous, value))
    return anonymous(value) if isinstance(value, str) else value


def has_an_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def findings_before_the_test(
    snapshot: Snapshot, now: Current, driver: Driver, program: Program | None, why_no_gpu: Reason | None
) -> list[Finding]:
    """`why_no_gpu` is what a run would say."""
    machine = None if now.provider.plugin else _machine(snapshot, now, driver)  # a plugin needs no CUDA
    if machine and why_no_gpu and why_no_gpu.code == machine.code.replace("no_driver", "no_gpu"):
        machine = replace(machine, fix=why_no_gpu.fix or "")  # it names the fallback that would fit
    if machine and machine.code == "no_driver" and machine.severity == "error":
        message = f"{machine.message} Without one, the GPU build runs only on the CPU."
        fix = "If it has none, run `imprint-setup --profile cpu`; or, for an image, run doctor on a node with a GPU."
        machine = replace(machine, message=message, fix=sentences(machine.fix, fix))
    findings = [machine] if machine else []
    if not snapshot.environment.exists:
        message = f"There is no environment at {snapshot.environment.root}."
        fix = "Name one with --venv or --python, or run `imprint-setup`."
        return [*findings, Finding("no_environment", "error" if snapshot.options.venv else "warning", message, fix)]

    findings += _installed(snapshot, now, program)
    has_cpu_build = now.build and now.provider.is_cpu and not vendor_build(snapshot.contents)
    if has_cpu_build and not machine and not has_an_error(findings):
        why = why_no_gpu or Reason("gpu_unused", "", "Run `imprint-setup --profile auto`.")
        message = sentences("The GPU and its driver suit the GPU build, but it is not here.", why.message)
        findings.append(Finding("gpu_unused", "warning", message, why.fix or ""))
    return findings


def _machine(snapshot: Snapshot, now: Current, driver: Driver) -> Finding | None:
    """With the CPU build, an unusable GPU is a missed chance. With the GPU build in use, it is a fault."""
    needs_gpu = now.is_gpu_build and snapshot.settings.profile != "cpu"
    severity: Severity = "error" if needs_gpu else "warning"
    fault, gate = driver_fault(driver), gpu_build(snapshot, now).gate(driver)
    if not gate:
        unfound = driver.trouble in (None, "no_nvml") and causes.libcuda_off_the_path(snapshot.python)
        if unfound:
            return unfound.as_finding(severity)
        if in_container() and _is_cut_off(driver):
            message = "This container was started without access to the GPU's compute functions, or has lost it."
            fix = "Start it with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility, or request nvidia.com/gpu."
            return Finding("container_without_gpu", severity, message, fix)
    if fault is None:
        return gate.as_finding(severity) if gate else None
    message, fix = fault.message, fault.fix or ""
    if driver.state == "absent":
        return Finding("no_driver", severity if needs_gpu or seems_to_have_a_gpu() else "info", message, fix)
    if driver.trouble == "hidden":
        return Finding("gpu_hidden", severity, message, fix)
    if driver.trouble == "no_mig_instance":
        return Finding("no_mig_instance", severity, message, fix)
    if driver.trouble == "mismatch":
        return Finding("driver_mismatch", "error", message, fix)
    return fault.as_finding("error")


def _is_cut_off(driver: Driver) -> bool:
    if driver.state == "answering":
        return driver.cuda is None
    return driver.trouble in (None, "error", "no_devices", "not_loaded") and seems_to_have_a_gpu()


def _installed(snapshot: Snapshot, now: Current, program: Program | None) -> list[Finding]:
    if snapshot.has_unfinished_swap:  # whatever else looks wrong follows from it
        message = "A change to this environment is under way, or was cut short."
        return [Finding("swap_unfinished", "error", message, "Run `imprint-setup update`: it undoes it first.")]

    findings = []
    explained: list[Distribution] = []  # the packages whose damage a clash accounts for
    inventory = snapshot.contents.inventory
    clash = _clash_of_builds(snapshot.contents)
    if clash:
        if now.overlay and clash.severity == "error":
            clash = replace(clash, severity="warning", message=f"{clash.message} Programs get a whole copy for now.")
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

    interference = find_interference(snapshot, program, expects_gpu=not now.provider.is_cpu)
    is_damage_told = findings or now.missing_libraries
    if interference and not (interference.reason.code == "files_damaged" and is_damage_told):
        findings.append(interference.reason.as_finding("error"))
    if os.name == "nt" or "cudnn" in now.library_names:  # which needs zlib. The driver has a finding of its own.
        names = [name for name in causes.SYSTEM_LIBRARIES_HERE if name not in causes.DRIVER_LIBRARIES]
        missing = causes.unloadable(snapshot.python, names)
        if missing:
            findings.append(causes.missing_libraries(missing).as_finding("error"))
    if now.is_gpu_build and not has_an_error(findings):
        findings += _nvidia_libraries(snapshot, now)
    if now.library_names and snapshot.is_hook_missing and all(each.code != "no_autoload" for each in findings):
        message = "A program that does not call onnxruntime.preload_dlls() will run on CPU, or on the system's CUDA."
        findings.append(Finding("no_autoload", "warning", message, "Run `imprint-setup --autoload`."))
    return findings


def _clash_of_builds(contents: Contents) -> Finding | None:
    """What two builds that write one folder have done to it."""
    inventory, theirs = contents.inventory, vendor_build(contents)
    if theirs:
        return vendor_fault(contents, theirs)
    builds = {build.name: build for build in inventory.builds}
    if not inventory.is_importable and (builds or os.path.isdir(inventory.folder)):
        message = "The onnxruntime package is hollow: uninstalling one build took the files that both shared."
        return Finding("hollow_package", "error", message, _REPAIR)
    if set(builds) == set(RUNTIMES) and builds[GPU_RUNTIME] in contents.damaged:
        message = "The CPU build was installed over the GPU build, which silently removes CUDA."
        return Finding("cpu_build_shadows_gpu", "error", message, _REPAIR)
    if len(inventory.builds) > 1:
        names = " and ".join(map(str, inventory.builds))
        return Finding("builds_clash", "error", f"{names} share one folder, so removing either breaks both.", _REPAIR)
    return None


def _clash_of_libraries(snapshot: Snapshot, now: Current, one: Distribution, other: Distribution) -> Finding:
    contents = snapshot.contents
    fix = _SET_UP
    if not (one.ours or other.ours):
        whole, overwritten = sorted([one, other], key=lambda package: package in contents.damaged)
        fix = how_to_reinstall(contents, whole, removing=[overwritten])
    severity: Severity = "error" if now.is_gpu_build and not contents.active_overlay else "warning"
    return Finding("nvidia_wheels_clash", severity, f"{one} and {other} have overwritten each other's files.", fix)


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


def _nvidia_libraries(snapshot: Snapshot, now: Current) -> Iterator[Finding]:
    """Why the GPU build may not get the wheels' libraries. Where the system has CUDA, it may work all the same."""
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
    foreign = foreign_copies(snapshot.decision.libraries)
    if foreign:
        message = f"The library path has {', '.join(foreign[:3])}, which wins if it is loaded before onnxruntime."
        yield Finding("system_library_masks_wheel", "warning", message, HOW_TO_CLEAR)


def notes_on(snapshot: Snapshot, now: Current, driver: Driver, test: SmokeResult) -> list[Finding]:
    """What affects only some models or programs. A known defect that the smoke test has seen too is named once."""
    warnings, findings = list(test.warnings), []
    capabilities = [gpu.capability for gpu in driver.gpus if gpu.capability]
    for package in _packages_on_the_gpu(snapshot, now, driver):
        for finding in advisories.findings_for({package.name: package.version}, capabilities, _accepted(snapshot)):
            findings.append(_if_pinned_by_another(finding, package, snapshot))
        if advisories.wrong_results_in(package.name, package.version, causes.defective_operators(test.checks)):
            warnings = [warning for warning in warnings if warning.code != "average_pool_defect"]
    findings += [reason.as_finding("warning") for reason in [*warnings, *damaged_records(snapshot)]]
    if snapshot.tuned_here.wanted() != list(snapshot.settings.shared.taken):
        message = f"Programs' copy of {SHARED_FILE} is missing, damaged or out of date."
        findings.append(Finding("tuning_lapsed", "warning", message, _SET_UP))
    for lapsed in warnings_on_lapsed(snapshot.models):
        findings.append(Finding("tuning_lapsed", "warning", lapsed, TUNE_AGAIN))
    has_telemetry = now.build and (1, 29) <= release(now.build.version)[:2] <= (1, 32)
    if has_telemetry and snapshot.python.platform.startswith("linux") and not is_on("ORT_DISABLE_TELEMETRY"):
        message = f"{now.build} has telemetry on. With that, a child of os.fork() hangs when it exits."
        findings.append(Finding("telemetry_hang", "info", message, "If a program forks, set ORT_DISABLE_TELEMETRY=1."))
    return findings


def _accepted(snapshot: Snapshot) -> list[str]:
    """The names of the defects that the locks of the providers on offer accept."""
    active, accepted = snapshot.active.document, []
    locks = [snapshot.locks.get(active.backend or "") or snapshot.locks.get(MAIN.lock)]
    locks += [snapshot.locks.get(plugin.backend) for plugin in active.providers[1:]]
    for lock in filter(None, locks):
        accepted += lock.noted("accept")
    return accepted


def _packages_on_the_gpu(snapshot: Snapshot, now: Current, driver: Driver) -> list[Distribution]:
    """None of CUDA's for a GPU that is too old, since their own limits would only repeat that."""
    packages, gate = [], gpu_build(snapshot, now).gate(driver)
    if now.provider.plugin:
        packages = [now.package_of(now.provider)]
    elif now.is_gpu_build and driver.state == "answering" and not (gate and gate.code == "gpu_too_old"):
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
