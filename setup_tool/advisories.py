"""The known defects in `data/advisories.toml`, for `audit` and `doctor`."""

import tomllib
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from packaging.specifiers import SpecifierSet

from . import shipped
from .host.hardware import architecture, has_capability, numbers
from .messages import Finding, Severity
from .packages import nvidia_library

Kind = Literal["wrong_results", "hang", "speed", "memory", "unsupported", "withdrawn"]


class Advisory(msgspec.Struct, frozen=True):
    package: str
    versions: str
    kind: Kind
    summary: str
    capabilities: list[str] = []  # empty means every GPU
    fixed: str | None = None

    @property
    def gpus(self) -> str:
        groups: dict[str | None, list[str]] = {}
        for capability in self.capabilities:
            groups.setdefault(architecture(capability), []).append(capability)
        return ", ".join(f"{name} ({', '.join(each)})" for name, each in groups.items()) or "every GPU"


class _File(msgspec.Struct, frozen=True):
    reviewed: dict[str, str]
    advisory: list[Advisory]


def findings_for(versions: Mapping[str, str], capabilities: Sequence[str] | None = None) -> list[Finding]:
    """For these packages; on GPUs of these compute capabilities, or with None, on any."""
    text = (shipped.DATA / "advisories.toml").read_text(encoding="utf-8")
    data = msgspec.convert(tomllib.loads(text), _File)
    findings = []
    for name, version in versions.items():
        package = nvidia_library(name) or name
        release = ".".join(map(str, numbers(version.partition("+")[0]))) or "0"
        for advisory in data.advisory:
            affected = (
                capabilities is None
                or not advisory.capabilities
                or any(has_capability(each, advisory.capabilities) for each in capabilities)
            )
            if advisory.package == package and affected and SpecifierSet(advisory.versions).contains(release):
                findings.append(_finding(advisory, f"{name} {version}", here=capabilities is not None))
        reviewed = data.reviewed.get(package)
        if reviewed and numbers(version)[: len(numbers(reviewed))] > numbers(reviewed):
            findings.append(
                Finding(
                    "not_reviewed",
                    "info",
                    f"{name} {version} is newer than the last release that was reviewed ({reviewed}).",
                    "Silence is no clean bill: try your own models with `imprint-setup check`.",
                )
            )
    return findings


def _finding(advisory: Advisory, package: str, *, here: bool) -> Finding:
    severity: Severity = "error" if advisory.kind == "wrong_results" else "warning"
    if advisory.kind == "unsupported":  # a limit of the lock, and a fault only on such a GPU
        severity = "error" if here else "info"
    return Finding(
        f"defect_{advisory.kind}",
        severity,
        f"{package}, {advisory.kind.replace('_', ' ')}: {advisory.summary}. Affects {advisory.gpus}.",
        f"Fixed in {advisory.fixed}: use that or later."
        if advisory.fixed
        else f"No release is known to fix it. If it affects you, avoid {advisory.package}{advisory.versions}.",
    )
