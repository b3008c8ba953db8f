"""A plan, and the facts about an environment that every planner works from."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..lockfile.lock import Lock, Pin, digest
from ..messages import Reason
from ..packages import CUDA_LIBRARIES, left_out, nvidia_library
from ..target.imprint_runtime.cuda import Library, by_name, find
from .holds import Hold
from .inventory import Distribution, Inventory
from .locate import Environment
from .neighbours import Neighbours
from .overlays import Overlay
from .project import reinstall_command


@dataclass(frozen=True)
class Contents:
    """What an environment holds, and the state of it."""

    environment: Environment
    inventory: Inventory
    neighbours: Neighbours
    damaged: Mapping[Distribution, str]
    overlays: Sequence[Overlay] = ()
    active_overlay: Overlay | None = None
    manager: str | None = None
    gpu_build: Distribution | None = None  # in site-packages, if programs get its files whole
    special_builds: Sequence[str] = ()  # any but the plain CPU build, in every folder that programs see

    def is_intact(self, packages: Iterable[Distribution]) -> bool:
        return not any(package in self.damaged for package in packages)

    def reinstall(self, package: Distribution) -> str:
        return f"Run `{reinstall_command(package, self.environment, self.manager)}`."

    def cuda_major(self, build: Distribution) -> int | None:
        return self.inventory.cuda_major(build)

    def libraries(self, cuda: int | None, leaving: Sequence[Distribution] = ()) -> dict[str, Library]:
        """The environment's own NVIDIA libraries that a build for this CUDA major would load, by name."""
        cuda = cuda or 0
        sites = self.environment.python.sites_of_programs if self.environment.exists else []
        return by_name(find(sites, cuda, [package.info for package in leaving]), cuda)

    def package_of(self, library: Library) -> Distribution | None:
        """None for one that conda put in the environment's `lib`."""
        torch = self.inventory.get("torch")
        if torch and library.source == os.path.join(torch.site, "torch", "lib"):
            return torch
        return self.package_at(library.source)

    def package_at(self, info: str | None) -> Distribution | None:
        in_overlays = [package for overlay in self.overlays for package in overlay.packages]
        return next((package for package in (*self.inventory.all, *in_overlays) if package.info == info), None)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What has to change for programs to get one runtime, and what they then have."""

    lock: Lock  # whose sources are asked
    build: str
    version: str
    digest: str  # for the verdict's key
    packages: dict[str, str]  # the versions that a smoke test's outcome depends on
    cuda_major: int | None = None  # that the build is for
    libraries: tuple[str, ...] = ()  # NVIDIA's, which the guard will require
    differs: bool = False  # it brings another runtime, as opposed to mending the one that programs get

    install: Sequence[Pin] = ()  # into site-packages
    remove: Sequence[Distribution] = ()  # from there, with the old copies of what is installed
    new_overlay: Sequence[Pin] = ()
    overlay: Overlay | None = None  # or one that is there already

    held: Mapping[str, Hold] = field(default_factory=dict)
    repairs: Mapping[str, str] = field(default_factory=dict)  # the fault, by package
    conflict: Reason | None = None
    notes: Sequence[str] = ()  # what the user should hear if the plan is carried out

    @property
    def has_overlay(self) -> bool:
        return bool(self.new_overlay or self.overlay)

    @property
    def has_work(self) -> bool:
        return bool(self.install or self.remove or self.new_overlay)


def with_unlisted_libraries(plan: Plan, contents: Contents, cuda: int | None) -> Plan:
    """Libraries outside any wheel, as in conda's `lib`, decide a test too. They are known by their size."""
    plan = replace(plan, cuda_major=cuda)
    unlisted = {}
    for name, library in (contents.libraries(cuda, plan.remove) if cuda else {}).items():
        if contents.package_at(library.source) is None:
            size = sum(map(os.path.getsize, filter(os.path.isfile, library.files)))
            unlisted[f"{name} (no wheel)"] = f"{size} bytes"
    if not unlisted:
        return plan
    return replace(plan, packages=plan.packages | unlisted, digest=digest([], {"wheels": plan.digest, **unlisted}))


def wanted_pins(lock: Lock, without: tuple[str, ...]) -> list[Pin]:
    return [pin for pin in lock.pins if not left_out(pin.name, without)]


def libraries_among(names: Iterable[str]) -> tuple[str, ...]:
    present = {nvidia_library(name) for name in names}
    return tuple(library for library in CUDA_LIBRARIES if library in present)


def conflict(message: str, ways: str = "Upgrade or remove that package") -> Reason:
    return Reason("conflict", f"{message}.", f"{ways}, or give ONNX Runtime an environment of its own with --venv.")


def damaged_conflict(contents: Contents, package: Distribution, fault: str, why: str) -> Reason:
    message = f"{package} is damaged ({fault}), and must stay at that version because {why}."
    return Reason("conflict", message, contents.reinstall(package))
