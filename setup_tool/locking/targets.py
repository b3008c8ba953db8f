"""The platforms and Pythons that a lock is for, as wheel tags and marker values."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple, TypeVar

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..host.hardware import markers_of, tables
from ..versions import release
from ..wheels.index import Offer

T = TypeVar("T")
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc's minor version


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
    def tags(self) -> list[tags.Tag]:
        """The wheel tags that the oldest system supported by its build accepts, best first."""
        system, _, machine = self.platform.partition("_")
        oldest = release(tables().platforms[self.platform].builds[self.build])
        platforms = [self.platform]
        if system == "macos":
            platforms = list(tags.mac_platforms((oldest[0], oldest[1]), machine))
        if system == "linux":
            for minor in range(5, oldest[1] + 1):  # each newer glibc goes in front
                if minor in _OLD_NAMES:
                    platforms.insert(0, f"{_OLD_NAMES[minor]}_{machine}")
                platforms.insert(0, f"manylinux_2_{minor}_{machine}")
        version, abi = release(self.python), "cp" + self.python.replace(".", "")
        return [*tags.cpython_tags(version, [abi], platforms), *tags.compatible_tags(version, abi, platforms)]

    def best(self, offers: Iterable[Offer]) -> Offer | None:
        """The wheel with the best tag, among those that support this target."""
        for offer in _selector(self)((offer, offer.tags) for offer in offers):
            try:  # the series counts, so a wheel that wants 3.11.4 or excludes 3.14.1 still covers it
                if f"{self.python}.99" in SpecifierSet(offer.link.requires_python):
                    return offer
            except InvalidSpecifier:
                return offer
        return None


@cache
def _selector(target: Target) -> Callable[[Iterable[tuple[Offer, frozenset[tags.Tag]]]], Iterator[Offer]]:
    return tags.create_compatible_tags_selector(target.tags)


def targets_of(build: str, narrowing: Collection[str] = (), *, required: bool = True) -> list[Target]:
    """The targets that have this build, on the platforms and Pythons that `narrowing` names.

    Where it names no Python, all are meant. Where it names no platform, the `required` ones are, or else all.
    """
    named, pythons = platforms_and_pythons(narrowing)
    targets = []
    for name, platform in tables().platforms.items():
        is_usual = platform.required or not required
        if build in platform.builds and (name in named or (is_usual and not named)):
            for python in tables().pythons:
                if python in pythons or not pythons:
                    targets.append(Target(name, python, build))
    return targets


def platforms_and_pythons(narrowing: Collection[str]) -> tuple[list[str], list[str]]:
    """Tells the two apart: a Python version starts with a digit."""
    pythons = [word for word in narrowing if word[0].isdecimal()]
    return without(narrowing, pythons), pythons


def without(items: Iterable[T], others: Collection[T]) -> list[T]:
    return [item for item in items if item not in others]


def by_platform(targets: Iterable[Target]) -> dict[str, list[str]]:
    """Each platform's Python versions, oldest first."""
    grouped: dict[str, list[str]] = {}
    for target in sorted(targets, key=lambda target: (target.platform, release(target.python))):
        grouped.setdefault(target.platform, []).append(target.python)
    return grouped


def describe(targets: Iterable[Target]) -> str:
    """Such as `win_amd64 and Python 3.14 on linux_aarch64, linux_x86_64`."""
    platforms_of: dict[str, list[str]] = {}
    for platform, pythons in by_platform(targets).items():
        which = "" if pythons == tables().pythons else f"Python {', '.join(pythons)} on "
        platforms_of.setdefault(which, []).append(platform)
    return " and ".join(which + ", ".join(platforms) for which, platforms in sorted(platforms_of.items()))


def marker_for(needed: Collection[Target], everywhere: Collection[Target]) -> str | None:
    """A marker that holds for `needed` and for no other target. It names no more than it has to."""
    if set(needed) == set(everywhere):
        return None
    pythons_on, platforms = by_platform(needed), by_platform(everywhere)
    every_python = sorted({target.python for target in everywhere}, key=release)
    first = next(iter(pythons_on.values()))
    if pythons_on == dict.fromkeys(platforms, first):
        return _python_marker(first, every_python)

    clauses = []
    for platform, pythons in pythons_on.items():
        markers = tables().platforms[platform].markers
        clause = f'sys_platform == "{markers["sys_platform"]}"'
        system = platform.partition("_")[0]
        if any(other.startswith(system) and pythons_on.get(other) != pythons for other in platforms):
            clause += f' and platform_machine == "{markers["platform_machine"]}"'
        if pythons != every_python:
            clause += f" and {_python_marker(pythons, every_python)}"
        clauses.append(clause)
    return " or ".join(dict.fromkeys(clauses))


def _python_marker(pythons: list[str], known: list[str]) -> str:
    if pythons == known[-len(pythons) :]:
        return f'python_version >= "{pythons[0]}"'
    if pythons == known[: len(pythons)]:
        return f'python_version < "{known[len(pythons)]}"'
    return "(" + " or ".join(f'python_version == "{python}"' for python in pythons) + ")"
