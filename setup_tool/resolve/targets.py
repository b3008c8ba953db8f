"""The platforms and Pythons that a lock is for, as wheel tags and marker values."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..host.hardware import markers_of, tables
from ..versions import release
from ..wheels.index import Offer

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Target(NamedTuple):
    platform: str
    python: str
    build: str  # ONNX Runtime's, which sets the oldest glibc or macOS that wheels must support

    def __str__(self) -> str:
        return f"Python {self.python} on {self.platform}"

    @property
    def markers(self) -> dict[str, str]:
        return markers_of(self.platform, self.python)

    @property
    def tags(self) -> dict[str, int]:
        """With their ranks, best first."""
        return _tags(self)

    def best(self, offers: Iterable[Offer]) -> Offer | None:
        ranks = self.tags
        ranked = [(ranks[str(tag)], offer) for offer in offers for tag in offer.tags if str(tag) in ranks]
        usable = (offer for _, offer in sorted(ranked, key=lambda pair: pair[0]) if self._allowed(offer))
        return next(usable, None)

    def _allowed(self, offer: Offer) -> bool:
        try:  # the series counts, so a wheel that wants 3.11.4 or excludes 3.14.1 still covers it
            return SpecifierSet(offer.link.requires_python or "").contains(f"{self.python}.99")
        except InvalidSpecifier:
            return True


def targets_of(build: str, *, required: bool = True) -> list[Target]:
    return [
        Target(name, python, build)
        for name, platform in tables().platforms.items()
        if build in platform.builds and (platform.required or not required)
        for python in tables().pythons
    ]


def narrowed(build: str, narrowing: Collection[str], *, required: bool = True) -> list[Target]:
    """`narrowing` names platforms and Python versions. Where it names none of a kind, all are meant."""
    pythons = [word for word in narrowing if word[0].isdecimal()]
    platforms = [word for word in narrowing if word not in pythons]
    targets = targets_of(build, required=required and not platforms)
    return [t for t in targets if t.platform in (platforms or [t.platform]) and t.python in (pythons or [t.python])]


def any_needs(targets: Iterable[Target], requirement: Requirement) -> bool:
    """With any extra. pip would follow a marker that holds only here, to an index that need not have the package."""
    marker = requirement.marker
    if marker is None:
        return True
    extras = ["", *re.findall(r'"([^"]*)"', str(marker))]
    try:
        return any(marker.evaluate(target.markers | {"extra": extra}) for target in targets for extra in extras)
    except (ValueError, KeyError):  # pip says what is wrong with it
        return True


def by_platform(targets: Iterable[Target]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for target in sorted(targets, key=lambda target: (target.platform, release(target.python))):
        grouped.setdefault(target.platform, []).append(target.python)
    return grouped


def describe(targets: Iterable[Target]) -> str:
    return ", ".join(
        platform if pythons == tables().pythons else f"{platform} (Python {', '.join(pythons)})"
        for platform, pythons in by_platform(targets).items()
    )


def marker_for(needed: Collection[Target], everywhere: Collection[Target]) -> str | None:
    """A marker that holds for `needed` and for no other target. It names no more than it has to."""
    groups, platforms = by_platform(needed), tables().platforms
    every_python = sorted({target.python for target in everywhere}, key=release)
    if len(groups) == len(by_platform(everywhere)) and len(set(map(tuple, groups.values()))) == 1:
        return _python_marker(next(iter(groups.values())), every_python)
    clauses = []
    for name, pythons in groups.items():
        system, machine = (platforms[name].markers[key] for key in ("sys_platform", "platform_machine"))
        siblings = [t.platform for t in everywhere if platforms[t.platform].markers["sys_platform"] == system]
        whole_system = all(groups.get(sibling) == pythons for sibling in siblings)
        parts = [f'sys_platform == "{system}"', None if whole_system else f'platform_machine == "{machine}"']
        clauses.append(" and ".join(filter(None, [*parts, _python_marker(pythons, every_python)])))
    return " or ".join(dict.fromkeys(clauses))


def _python_marker(pythons: list[str], known: list[str]) -> str | None:
    if pythons == known:
        return None
    if pythons == known[: len(pythons)]:
        return f'python_version < "{known[len(pythons)]}"'
    if pythons == known[-len(pythons) :]:
        return f'python_version >= "{pythons[0]}"'
    return "(" + " or ".join(f'python_version == "{python}"' for python in pythons) + ")"


@cache
def _tags(target: Target) -> dict[str, int]:
    system, _, machine = target.platform.partition("_")
    oldest = release(tables().platforms[target.platform].builds[target.build])
    if system == "linux":
        names = [n for minor in range(oldest[1], 4, -1) for n in (f"manylinux_2_{minor}", _OLD_NAMES.get(minor))]
        platforms = [f"{name}_{machine}" for name in (*names, "linux") if name]
    elif system == "macos":
        platforms = list(tags.mac_platforms((oldest[0], oldest[1]), machine))
    else:
        platforms = [target.platform]
    version, interpreter = release(target.python), "cp" + target.python.replace(".", "")
    found = [
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return {str(tag): rank for rank, tag in enumerate(found)}
