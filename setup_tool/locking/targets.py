"""The platforms and Pythons that a lock is for, as wheel tags and marker values."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from packaging import tags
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
    def machine(self) -> tuple[str, str]:
        return self.platform, self.python

    @property
    def markers(self) -> dict[str, str]:
        return markers_of(self.platform, self.python)

    @property
    def tags(self) -> dict[str, int]:
        """The wheel tags that it accepts, with their ranks, best first."""
        return _tags(self)

    def best(self, offers: Iterable[Offer]) -> Offer | None:
        """The wheel with the best tag, among those that support this target."""
        ranks = self.tags
        ranked = []
        for offer in offers:
            for tag in offer.tags:
                if str(tag) in ranks:
                    ranked.append((ranks[str(tag)], offer))
        for _, offer in sorted(ranked, key=lambda pair: pair[0]):
            if self._meets_requires_python(offer):
                return offer
        return None

    def _meets_requires_python(self, offer: Offer) -> bool:
        try:  # the series counts, so a wheel that wants 3.11.4 or excludes 3.14.1 still covers it
            return SpecifierSet(offer.link.requires_python or "").contains(f"{self.python}.99")
        except InvalidSpecifier:
            return True


def targets_of(build: str, *, required: bool = True) -> list[Target]:
    """Every Python on every platform that has this build; with `required`, on the required platforms only."""
    targets = []
    for name, platform in tables().platforms.items():
        if build not in platform.builds:
            continue
        if required and not platform.required:
            continue
        for python in tables().pythons:
            targets.append(Target(name, python, build))
    return targets


def narrowed(build: str, narrowing: Collection[str], *, required: bool = True) -> list[Target]:
    """The targets on the platforms and Pythons that `narrowing` names. Where it names none of a kind, all are meant."""
    platforms, pythons = platforms_and_pythons(narrowing)
    targets = []
    for target in targets_of(build, required=required and not platforms):
        if platforms and target.platform not in platforms:
            continue
        if pythons and target.python not in pythons:
            continue
        targets.append(target)
    return targets


def platforms_and_pythons(narrowing: Iterable[str]) -> tuple[list[str], list[str]]:
    """Tells the two apart: a Python version starts with a digit."""
    platforms = []
    pythons = []
    for word in narrowing:
        if word[0].isdecimal():
            pythons.append(word)
        else:
            platforms.append(word)
    return platforms, pythons


def by_platform(targets: Iterable[Target]) -> dict[str, list[str]]:
    """Each platform's Python versions, oldest first."""
    grouped: dict[str, list[str]] = {}
    for target in sorted(targets, key=lambda target: (target.platform, release(target.python))):
        grouped.setdefault(target.platform, []).append(target.python)
    return grouped


def describe(targets: Collection[Target], among: Collection[Target] = ()) -> str:
    """The platforms, each with its Python versions unless it has them all.

    Told `among` which targets these are, it names only the Pythons or only the platforms where that says the same.
    """
    series = {target.python for target in targets}
    spans_platforms = len(by_platform(among)) > 1 and len(targets) < len(among)
    if spans_platforms and set(targets) == {target for target in among if target.python in series}:
        return f"Python {', '.join(sorted(series, key=release))}"
    parts = []
    for platform, pythons in by_platform(targets).items():
        is_whole_platform = len(by_platform(among)) > 1 and pythons == by_platform(among).get(platform)
        if pythons == tables().pythons or (is_whole_platform and len(targets) < len(among)):
            parts.append(platform)
        else:
            parts.append(f"{platform} (Python {', '.join(pythons)})")
    return ", ".join(parts)


def marker_for(needed: Collection[Target], everywhere: Collection[Target]) -> str | None:
    """A marker that holds for `needed` and for no other target. It names no more than it has to."""
    if set(needed) == set(everywhere):
        return None
    pythons_on = by_platform(needed)
    every_python = sorted({target.python for target in everywhere}, key=release)
    is_on_every_platform = len(pythons_on) == len(by_platform(everywhere))
    python_lists = {tuple(pythons) for pythons in pythons_on.values()}
    if is_on_every_platform and len(python_lists) == 1:
        return _python_marker(list(python_lists.pop()), every_python)

    clauses = []
    for platform, pythons in pythons_on.items():
        markers = tables().platforms[platform].markers
        system = markers["sys_platform"]
        machine = markers["platform_machine"]
        conditions = [f'sys_platform == "{system}"']
        if any(pythons_on.get(sibling) != pythons for sibling in _platforms_of(system, everywhere)):
            conditions.append(f'platform_machine == "{machine}"')
        python_marker = _python_marker(pythons, every_python)
        if python_marker:
            conditions.append(python_marker)
        clauses.append(" and ".join(conditions))
    return " or ".join(dict.fromkeys(clauses))


def _platforms_of(system: str, targets: Iterable[Target]) -> list[str]:
    """The platforms of those targets whose `sys_platform` is `system`."""
    platforms = tables().platforms
    return [target.platform for target in targets if platforms[target.platform].markers["sys_platform"] == system]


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
    platforms = _platform_tags(target)
    version = release(target.python)
    interpreter = "cp" + target.python.replace(".", "")
    found = [
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return {str(tag): rank for rank, tag in enumerate(found)}


def _platform_tags(target: Target) -> list[str]:
    """The platform tags that the oldest system supported by the target's build accepts, best first."""
    system, _, machine = target.platform.partition("_")
    oldest = release(tables().platforms[target.platform].builds[target.build])
    if system == "linux":
        return _linux_tags(oldest[1], machine)
    if system == "macos":
        return list(tags.mac_platforms((oldest[0], oldest[1]), machine))
    return [target.platform]


def _linux_tags(glibc_minor: int, machine: str) -> list[str]:
    platforms = []
    for minor in range(glibc_minor, 4, -1):
        platforms.append(f"manylinux_2_{minor}_{machine}")
        if minor in _OLD_NAMES:
            platforms.append(f"{_OLD_NAMES[minor]}_{machine}")
    platforms.append(f"linux_{machine}")
    return platforms
