"""A plan, and the facts about an environment that every planner works from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..host.hardware import numbers
from ..lockfile.lock import Lock, Pin
from ..messages import Reason
from ..packages import CUDA_LIBRARIES, cuda_of_library, left_out, nvidia_library
from ..target.imprint_runtime.cuda import SHARED_BY_MAJORS, cudnn_major_for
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

    def is_intact(self, packages: Iterable[Distribution]) -> bool:
        return not any(package in self.damaged for package in packages)

    def reinstall(self, package: Distribution) -> str:
        return f"Run `{reinstall_command(package, self.environment, self.manager)}`."

    def library_for(self, name: str, cuda: int, leaving: Sequence[Distribution] = ()) -> Distribution | None:
        """The environment's own copy of an NVIDIA library, if a build for this CUDA major would load it."""
        if name == "cudnn" and (torch := self.inventory.torch_with_cudnn(cudnn_major_for(cuda))):
            return torch
        fitting = [each for each in self.inventory.nvidia if each not in leaving and serves(each, name, cuda)]
        fitting.sort(key=lambda each: (not each.inside, each in self.damaged, cuda_of_library(each.name)))
        return fitting[0] if fitting else None


def serves(package: Distribution, library: str, cuda: int) -> bool:
    if nvidia_library(package.name) != library:
        return False
    if library == "cudnn" and numbers(package.version)[:1] != (cudnn_major_for(cuda),):
        return False
    built_for = cuda_of_library(package.name)
    return built_for == cuda or (built_for < cuda and library in SHARED_BY_MAJORS)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What has to change for programs to get one runtime, and what they then have."""

    lock: Lock  # whose sources are asked
    build: str
    version: str
    digest: str  # for the verdict's key
    packages: dict[str, str]  # the versions that a smoke test's outcome depends on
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
