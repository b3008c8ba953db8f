"""The known defects of the packages that programs run on, for `doctor`."""

from dataclasses import replace

from ..engine.current import Current
from ..engine.survey import Snapshot
from ..environment.interpreter import Interpreter
from ..environment.inventory import Distribution
from ..host import advisories
from ..host.driver import Driver
from ..messages import Finding
from ..providers import MAIN
from ..smoke.report import defective_operators
from ..smoke.run import SmokeResult
from ..target.imprint_runtime.records import is_on
from ..versions import release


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
