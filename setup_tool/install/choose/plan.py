"""A plan, and what the planners for both placements share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._plumbing.words import count, quoted
from ...environment.advice import how_to_reinstall
from ...environment.contents import Contents
from ...environment.inventory import Distribution
from ...environment.overlays import Overlay
from ...lockfile import Lock, Pin, digest
from ...messages import Note, Reason
from ...packages import CUDA_LIBRARIES, left_out, nvidia_library


@dataclass(frozen=True)
class Hold:
    """A package that stays, although the lock pins another."""

    package: Distribution
    instead_of: Pin
    why: str
    is_expected: bool = False  # a guest leaves its host's packages alone, and need not say so


@dataclass(frozen=True)
class Plan:
    """What has to change for programs to get one runtime, and what they then have."""

    lock: Lock  # whose sources are asked
    build: str
    version: str
    digest: str  # for the verdict's key
    packages: dict[str, str]  # the versions that a smoke test's outcome depends on
    cuda_major: int | None = None  # that the build is for
    libraries: tuple[str, ...] = ()  # NVIDIA's, which the guard will require
    differs: bool = False  # it brings another runtime, and does not only repair the one that programs get

    install: Sequence[Pin] = ()  # into site-packages
    remove: Sequence[Distribution] = ()  # from there, with the old copies of what is installed
    new_overlay: Sequence[Pin] = ()
    overlay: Overlay | None = None  # or one that is there already

    held: Mapping[str, Hold] = field(default_factory=dict)
    repairs: Mapping[str, str] = field(default_factory=dict)  # the fault, by package
    conflict: Reason | None = None
    notes: Sequence[Note] = ()  # what the user should hear if the plan is carried out

    @property
    def has_overlay(self) -> bool:
        return bool(self.new_overlay or self.overlay)

    @property
    def to_unpack(self) -> list[Pin]:
        return [*self.install, *self.new_overlay]

    @property
    def changes_packages(self) -> bool:
        return bool(self.to_unpack or self.remove)

    def describe(self, pins: Sequence[Pin]) -> str:
        """Some packages, for a line of progress: the runtime by name, and the number of the others."""
        if len(pins) == 1:
            return str(pins[0])
        if self.lock.runtime in pins:
            return f"{self.lock.runtime} and {count(len(pins) - 1, 'other package')}"
        return count(len(pins), "package")

    def with_unlisted_libraries(self, contents: Contents) -> "Plan":
        """Libraries outside any wheel, as in conda's `lib`, decide a test too. They are known by their size."""
        unlisted = {}
        for name, library in contents.libraries(self.cuda_major, self.remove).items():
            if contents.package_at(library.source) is None:
                size = sum(contents.library_sizes.get(path, 0) for path in library.files)
                unlisted[f"{name} (no wheel)"] = f"{size} bytes"
        if not unlisted:
            return self
        return replace(self, packages=self.packages | unlisted, digest=digest([], {"wheels": self.digest, **unlisted}))


def fingerprint(packages: Mapping[str, str], python: str) -> str:
    """Identifies a runtime that is installed, whoever installed it."""
    return digest([], {**packages, "python": python})


def wanted_pins(lock: Lock, without: tuple[str, ...]) -> list[Pin]:
    return [pin for pin in lock.pins if not left_out(pin.name, without)]


def libraries_among(names: Iterable[str]) -> tuple[str, ...]:
    present = set(map(nvidia_library, names))
    return tuple(library for library in CUDA_LIBRARIES if library in present)


def conflict(message: str, ways: str = "Upgrade or remove that package") -> Reason:
    return Reason("conflict", f"{message}.", f"{ways}, or give ONNX Runtime an environment of its own with --venv.")


def damaged_conflict(contents: Contents, package: Distribution, fault: str, why: str) -> Reason:
    message = f"{package} is damaged ({fault}), and must stay at that version because {why}."
    return Reason("conflict", message, how_to_reinstall(contents, package))


def advice_on_pin(lock: Lock, project_file: Path | None) -> str:
    """For a requirement of the project that rules out the lock's version of the runtime."""
    file = lock.application or project_file
    if file is None:
        unknown = "`imprint-setup lock --from FILE`, then `imprint-setup --locks locks`"
        return f"For that version's GPU build, run {unknown}. FILE has your requirements, with that package."
    locks = quoted(lock.path.parent if lock.application else file.with_name("locks"))
    steps = f"`imprint-setup lock --from {quoted(file)} --locks {locks}`, then `imprint-setup --locks {locks}`"
    return f"For that version's GPU build, run {steps}."
