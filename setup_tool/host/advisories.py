"""The known defects in `data/advisories.toml`, for `audit`, `doctor`, `check` and `tune`."""

import tomllib
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from packaging.specifiers import SpecifierSet

from .. import shipped
from ..messages import Finding, Severity
from ..packages import GPU_RUNTIME, nvidia_library
from ..versions import major, release
from .hardware import architecture, cuda_of_runtime, has_capability

Kind = Literal["wrong_results", "hang", "speed", "memory", "unsupported", "withdrawn"]
_CUDA_OF_A_RELEASE = {GPU_RUNTIME: cuda_of_runtime, "cublas": major}  # each of cuDNN's is built for several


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

    def affects(self, version: str, capabilities: Sequence[str] | None) -> bool:
        if ".".join(map(str, release(version))) not in SpecifierSet(self.versions):
            return False
        if capabilities is None or not self.capabilities:
            return True
        return any(has_capability(each, self.capabilities) for each in capabilities)


@cache
def _data() -> dict[str, Any]:
    return tomllib.loads((shipped.DATA / "advisories.toml").read_text(encoding="utf-8"))


def known() -> dict[str, Advisory]:
    return {row["name"]: Advisory(**row) for row in _data()["advisory"]}


def advisories_for(name: str, version: str, capabilities: Sequence[str] | None = None) -> list[Advisory]:
    """On GPUs of these compute capabilities, or with None, on any."""
    package = nvidia_library(name) or name
    return [each for each in known().values() if each.package == package and each.affects(version, capabilities)]


def wrong_results_in(name: str, version: str, operators: Set[str]) -> str | None:
    """Words for a defect of this release that gives wrong results in one of these operators."""
    for advisory in advisories_for(name, version):
        if advisory.kind == "wrong_results" and not operators.isdisjoint(advisory.operators):
            return f"This model uses {', '.join(advisory.operators)}. In {name} {version}, {advisory.summary}."
    return None


def findings_for(
    versions: Mapping[str, str], capabilities: Sequence[str] | None = None, accepted: Collection[str] = ()
) -> list[Finding]:
    """A defect whose name is `accepted` is a warning at most."""
    findings = []
    for name, version in versions.items():
        for advisory in advisories_for(name, version, capabilities):
            findings.append(_finding(advisory, name, version, capabilities, accepted))
        reviewed = _data()["reviewed"].get(nvidia_library(name) or name)
        if reviewed and release(version)[: len(release(reviewed))] > release(reviewed):
            message = f"{name} {version} is newer than the last release whose defects were looked up ({reviewed})."
            findings.append(Finding("not_reviewed", "info", message, "Try your models with `imprint-setup check`."))
    return findings


def how_to_avoid(advisory: Advisory, name: str, version: str, capabilities: Sequence[str] | None = None) -> str:
    """Names the release that fixes the defect, and says so if that is not for this CUDA or these GPUs."""
    package, fixed = advisory.package, advisory.fixed
    avoid = f"If it affects you, avoid {package}{advisory.versions}."
    if fixed is None:
        return f"No release is known to fix it. {avoid}"
    cuda_of = _CUDA_OF_A_RELEASE.get(package)
    if cuda_of and cuda_of(version) not in (None, cuda_of(fixed)):
        move = f"If it affects you, move to CUDA {cuda_of(fixed)}, with {package} {fixed} or later."
        return f"No release for CUDA {cuda_of(version)} is known to fix it. {move}"
    if package == "cudnn" and major(version) != major(fixed):
        return f"Fixed in {fixed}. If it affects you, move to an {GPU_RUNTIME} that is built for cuDNN {major(fixed)}."
    for limit in advisories_for(name, fixed, capabilities or []):
        if limit.kind == "unsupported":
            return f"No release for this GPU fixes it. {avoid}"
    return f"Fixed in {fixed}: use that or later."


def _finding(
    advisory: Advisory, name: str, version: str, capabilities: Sequence[str] | None, accepted: Collection[str]
) -> Finding:
    here = capabilities is not None
    severity: Severity = "warning"
    fix = how_to_avoid(advisory, name, version, capabilities)
    if advisory.kind == "unsupported":  # a limit of the lock, and a fault only on such a GPU
        severity = "error" if here else "info"
    elif advisory.name in accepted:
        fix = "The lock accepts it. `imprint-setup check MODEL` tells whether a model is affected."
    elif advisory.kind == "wrong_results":
        severity = "error"
        if not here:
            fix += f" To live with it, add the line `# accept: {advisory.name}` to the requirements."
    families: dict[str | None, list[str]] = {}
    for capability in advisory.capabilities:
        families.setdefault(architecture(capability), []).append(capability)
    gpus = ", ".join(f"{family} ({', '.join(each)})" for family, each in families.items()) or "every GPU"
    message = f"{name} {version}, {advisory.kind.replace('_', ' ')}: {advisory.summary}. Affects {gpus}."
    return Finding(f"defect_{advisory.kind}", severity, message, fix)
