"""The known defects in `data/advisories.toml`, for `audit`, `doctor`, `check` and `tune`."""

import tomllib
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from packaging.specifiers import SpecifierSet

from .. import shipped
from ..messages import Finding, Severity
from ..packages import GPU_RUNTIME, nvidia_library
from ..versions import major, release
from .hardware import architecture, cuda_of_runtime, has_capability, tables

Kind = Literal["wrong_results", "hang", "speed", "memory", "unsupported", "withdrawn"]


@dataclass(frozen=True)
class Advisory:
    name: str
    package: str
    versions: str
    kind: Kind
    summary: str
    capabilities: list[str] = field(default_factory=list)  # empty means every GPU
    operators: list[str] = field(default_factory=list)
    fixed: str | None = None

    @property
    def gpus(self) -> str:
        groups: dict[str | None, list[str]] = {}
        for capability in self.capabilities:
            groups.setdefault(architecture(capability), []).append(capability)
        return ", ".join(f"{name} ({', '.join(each)})" for name, each in groups.items()) or "every GPU"

    def affects(self, capabilities: Sequence[str] | None) -> bool:
        if capabilities is None or not self.capabilities:
            return True
        return any(has_capability(each, self.capabilities) for each in capabilities)


@cache
def _read() -> tuple[list[Advisory], dict[str, str]]:
    data = tomllib.loads((shipped.DATA / "advisories.toml").read_text(encoding="utf-8"))
    return [Advisory(**row) for row in data["advisory"]], data["reviewed"]


def names() -> list[str]:
    return [advisory.name for advisory in _read()[0]]


def advisory_named(name: str) -> Advisory:
    return next(advisory for advisory in _read()[0] if advisory.name == name)


def advisories_for(name: str, version: str, capabilities: Sequence[str] | None = None) -> list[Advisory]:
    """On GPUs of these compute capabilities, or with None, on any."""
    package = nvidia_library(name) or name
    final = ".".join(map(str, release(version)))
    its_own = [each for each in _read()[0] if each.package == package and each.affects(capabilities)]
    return [each for each in its_own if SpecifierSet(each.versions).contains(final)]


def wrong_results_in(name: str, version: str, operators: Set[str]) -> str | None:
    """Words for a defect of this release that gives wrong results in one of these operators."""
    for advisory in advisories_for(name, version):
        if advisory.kind == "wrong_results" and not operators.isdisjoint(advisory.operators):
            return f"This model uses {', '.join(advisory.operators)}. In {name} {version}, {advisory.summary}."
    return None


def findings_for(
    versions: Mapping[str, str],
    capabilities: Sequence[str] | None = None,
    accepted: Collection[str] = (),
    told: Set[str] = frozenset(),
) -> list[Finding]:
    """A defect whose name is `accepted` is a warning at most. One of the operators that are `told` is left out."""
    findings = []
    for name, version in versions.items():
        for advisory in advisories_for(name, version, capabilities):
            if told.isdisjoint(advisory.operators):
                findings.append(_finding(advisory, name, version, capabilities, accepted))
        reviewed = _read()[1].get(nvidia_library(name) or name)
        if reviewed and release(version)[: len(release(reviewed))] > release(reviewed):
            message = f"{name} {version} is newer than the last release whose defects were looked up ({reviewed})."
            findings.append(Finding("not_reviewed", "info", message, "Try your models with `imprint-setup check`."))
    return findings


def how_to_avoid(advisory: Advisory, name: str, version: str, capabilities: Sequence[str] | None = None) -> str:
    """Names the release that fixes the defect, and says so if that is not for this CUDA or these GPUs."""
    fixed = advisory.fixed
    if fixed is None:
        return f"No release is known to fix it. If it affects you, avoid {advisory.package}{advisory.versions}."

    has, needs = _cuda_of(advisory.package, version), _cuda_of(advisory.package, fixed)
    if has and needs and has != needs:
        return (
            f"No release for CUDA {has} is known to fix it. If it affects you, "
            f"move to CUDA {needs} (driver {tables().cuda[needs].driver}), with {advisory.package} {fixed} or later."
        )
    if advisory.package == "cudnn" and major(version) != major(fixed):
        return f"Fixed in {fixed}. If it affects you, move to an {GPU_RUNTIME} that is built for cuDNN {major(fixed)}."
    for limit in advisories_for(name, fixed, capabilities or []):
        if limit.kind == "unsupported":
            return f"No release for this GPU fixes it. If it affects you, avoid {advisory.package}{advisory.versions}."
    return f"Fixed in {fixed}: use that or later."


def _cuda_of(package: str, version: str) -> int | None:
    """The CUDA major that a release is for. None where each release is built for several, as cuDNN's are."""
    if package == GPU_RUNTIME:
        return cuda_of_runtime(version)
    if package == "cublas":
        return major(version)
    return None


def _finding(
    advisory: Advisory, name: str, version: str, capabilities: Sequence[str] | None, accepted: Collection[str]
) -> Finding:
    here = capabilities is not None
    severity: Severity = "warning"
    fix = how_to_avoid(advisory, name, version, capabilities)
    if advisory.kind == "unsupported":  # a limit of the lock, and a fault only on such a GPU
        severity = "error" if here else "info"
    elif advisory.name in accepted:
        fix = "It is accepted in the requirements. `imprint-setup check MODEL` tells whether a model is affected."
    elif advisory.kind == "wrong_results":
        severity = "error"
        fix += "" if here else f" To live with it, add the line `# accept: {advisory.name}` to the requirements."
    message = f"{name} {version}, {advisory.kind.replace('_', ' ')}: {advisory.summary}. Affects {advisory.gpus}."
    return Finding(f"defect_{advisory.kind}", severity, message, fix)
