"""A lock, and the digest that ties a verdict to it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.markers import Marker

from ..errors import SetupError
from ..packages import cuda_suffix, nvidia_library
from ..providers import MAIN, ON_CPU, PROVIDERS
from ..versions import major, same_version

# Each lock's name, and the build of ONNX Runtime that it pins. A folder of locks always has the first two.
BUILD_OF_LOCK = {provider.lock: provider.build for provider in PROVIDERS.values()}
GRAPH_LOCK = "graph"  # no way to run: it has the packages with which `check` and `tune` read a model's graph
BUILD_OF_LOCK[GRAPH_LOCK] = ON_CPU.build
REQUIRED_LOCKS = (ON_CPU.lock, MAIN.lock)
REMAKE = "Make the lock again with `imprint-setup lock`, or with `pip-compile --generate-hashes`."


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: frozenset[str]
    marker: str | None = None
    origin: str = ""  # the file and line, for messages

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def applies(self, markers: Mapping[str, str]) -> bool:
        if self.marker is None:
            return True
        try:
            return Marker(self.marker).evaluate({**markers, "extra": ""})
        except (ValueError, KeyError) as error:
            raise SetupError(
                "lock_invalid",
                f"{self.origin}: the marker of {self.name} cannot be evaluated ({error}).",
                "Correct the marker, or make the lock again with `imprint-setup lock`.",
            ) from error

    def require_hash(self) -> None:
        if not self.hashes:
            raise SetupError(
                "lock_invalid", f"{self.origin}: `{self.name}=={self.version}` has no sha256 hash.", REMAKE
            )


@dataclass(frozen=True)
class Lock:
    path: Path
    name: str
    pins: tuple[Pin, ...]
    options: tuple[tuple[str, str], ...] = ()  # where its author found the wheels
    notes: tuple[tuple[str, str], ...] = ()  # what `imprint-setup lock` wrote in its head
    skipped: tuple[str, ...] = ()  # a warning for each line that was left out
    set_aside: tuple[Pin, ...] = ()  # their markers hold on no platform and Python that we know

    @property
    def build(self) -> str:
        return BUILD_OF_LOCK[self.name]

    @property
    def application(self) -> Path | None:
        """The file that `lock --from` was given."""
        source = dict(self.notes).get("from")
        return Path(os.path.normpath(self.path.parent / source)) if source else None

    def noted(self, kind: str) -> list[str]:
        """The words of its `# kind: ...` lines."""
        return [word for name, words in self.notes if name == kind for word in words.replace(",", " ").split()]

    @property
    def runtime(self) -> Pin | None:
        return self.pin(self.build)

    def pin(self, name: str) -> Pin | None:
        return next((pin for pin in self.pins if pin.name == name), None)

    @property
    def cuda_major(self) -> int | None:
        """From the CUDA runtime's pin, and from nowhere else."""
        for pin in self.pins:
            if nvidia_library(pin.name) == "cuda-runtime":
                return cuda_suffix(pin.name) or major(pin.version)
        return None

    def select(self, markers: Mapping[str, str]) -> "Lock":
        """The lock as one interpreter sees it: one pin for each package whose marker holds."""
        chosen: dict[str, Pin] = {}
        for pin in (*self.pins, *self.set_aside):
            if not pin.applies(markers):
                continue
            pin.require_hash()
            other = chosen.get(pin.name, pin)
            if not same_version(other.version, pin.version):
                raise SetupError(
                    "lock_invalid",
                    f"{pin.origin}: {pin.name} is pinned twice, to {other.version} and {pin.version}.",
                    "Remove one of the two pins.",
                )
            chosen[pin.name] = replace(other, hashes=other.hashes | pin.hashes)
        return replace(self, pins=tuple(chosen.values()), set_aside=())


def digest(pins: Iterable[Pin], installed: Mapping[str, str]) -> str:
    """Identifies a runtime: the pins that apply, and the versions that stay as `installed` instead."""
    lines = [f"{pin.name} {_shortest(pin.version)} {','.join(sorted(pin.hashes))}" for pin in pins]
    lines += [f"{name} {version} installed" for name, version in installed.items()]
    return "sha256:" + hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def _shortest(version: str) -> str:
    while version.endswith(".0"):
        version = version[:-2]
    return version
