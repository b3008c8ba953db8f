"""What is installed in an environment, read from its dist-info folders."""

import csv
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ..host.hardware import cuda_of_runtime
from ..packages import (
    CPU_RUNTIME,
    CUDA_LIBRARIES,
    GPU_RUNTIME,
    INSTALLER,
    WHEEL_HASH_FILE,
    canonical,
    cuda_suffix,
    nvidia_library,
)
from ..providers import PLUGIN_DISTRIBUTIONS
from ..target.imprint_runtime.folders import cuda_major_of, is_binary
from .locate import Environment

_SYSTEM_INSTALLERS = ("debian", "dpkg", "rpm", "apk", "pacman", "portage", "nix", "brew", "spack")


class RecordLine(NamedTuple):
    name: str  # as RECORD has it
    path: str  # absolute
    hash: str
    size: int | None

    @property
    def is_in_site(self) -> bool:
        """A script is not. RECORD gives its path from site-packages, or in full, as on Windows."""
        return not (os.path.normpath(self.name).startswith("..") or os.path.isabs(self.name))


class Distribution:
    def __init__(self, environment: Environment, site: str, entry: str, inside: bool) -> None:
        name, _, version = entry.rpartition(".")[0].partition("-")
        self.name, self.version = canonical(name), version.partition("-")[0]
        self.site, self.info = site, site + os.sep + entry
        self.inside = inside  # otherwise it is a base environment's: we may shadow it, but never change it
        self.in_overlay = site.startswith(f"{environment.home}{os.sep}")
        self._environment = environment

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def read(self, name: str) -> str | None:
        path = os.path.join(self.info, name)
        try:
            if not os.path.isfile(path):
                return None
            with open(path, "rb") as file:
                return file.read().decode(errors="replace")
        except OSError:
            return None

    @cached_property
    def record(self) -> list[RecordLine] | None:
        """None if it is missing or unreadable. (importlib.metadata would hide the files that are missing.)"""
        folder, rows = self.site, csv.reader((self.read("RECORD") or "").splitlines())
        lines = []
        try:
            listed = [row for row in rows if row]
            if self.info.endswith(".egg-info"):
                folder = self.info
                listed = [[name, "", ""] for name in (self.read("installed-files.txt") or "").splitlines()]
            for name, hash_, size in listed:
                if name and "\0" not in name:
                    path = os.path.normpath(os.path.join(folder, name))
                    lines.append(RecordLine(name, path, hash_, int(size) if size else None))
        except (ValueError, csv.Error):
            return None
        return lines or None

    @property
    def is_placeholder(self) -> bool:
        """NVIDIA reserves names with packages that have no library in them."""
        return bool(self.record) and not any(is_binary(line.name) for line in self.record or ())

    @cached_property
    def installer(self) -> str:
        return (self.read("INSTALLER") or "").strip().lower()

    @property
    def installed_by(self) -> str:
        return self.owner or self.installer.partition(" ")[0][:20] or "another installer"

    @property
    def ours(self) -> bool:
        return self.inside and self.installer == INSTALLER

    @property
    def wheel_hash(self) -> str | None:
        return self.read(WHEEL_HASH_FILE)

    @cached_property
    def owner(self) -> str | None:
        """Who else manages it, if we must never replace it."""
        if not self.inside or self.ours:
            return None
        conda_meta = self._environment.root / "conda-meta"
        if self.installer == "conda" or any(conda_meta.glob(f"{self.name}-{self.version}-*.json")):
            return "conda"
        unclaimed = not (self._environment.python.is_venv or self.installer or self.record)
        return "the operating system" if unclaimed or self.installer in _SYSTEM_INSTALLERS else None


class Inventory:
    def __init__(self, environment: Environment) -> None:
        own = environment.python.own_sites if environment.exists else []
        self._exists = environment.exists
        self.folder = os.path.join(environment.python.scheme["platlib"], "onnxruntime")
        self.all: list[Distribution] = []
        self._by_name: dict[str, list[Distribution]] = {}
        for site in environment.python.own_sites_first if own else []:
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in sorted(os.listdir(site)):
                    if entry.endswith((".dist-info", ".egg-info")) and entry[0] not in "~.":
                        package = Distribution(environment, site, entry, site in own)
                        self.all.append(package)
                        self._by_name.setdefault(package.name, []).append(package)

    def get(self, name: str) -> Distribution | None:
        """The one that an import would find."""
        return next(iter(self._by_name.get(name, ())), None)

    def inside(self, name: str) -> list[Distribution]:
        """More than one is what an interrupted installer leaves."""
        return [each for each in self._by_name.get(name, ()) if each.inside]

    @cached_property
    def builds(self) -> list[Distribution]:
        """Everything that has installed the `onnxruntime` folder."""
        marker = os.path.join("onnxruntime", "__init__.py")
        return [
            each
            for each in self.all
            if each.inside and each.name.startswith(("onnxruntime", "ort-"))
            if each.name in (CPU_RUNTIME, GPU_RUNTIME) or any(f.path.endswith(marker) for f in each.record or ())
        ]

    @property
    def gpu_build(self) -> Distribution | None:
        """The GPU build, if it is the only build."""
        return self.builds[0] if [each.name for each in self.builds] == [GPU_RUNTIME] else None

    @property
    def is_importable(self) -> bool:
        """False for the hollow folder that uninstalling one of two builds leaves."""
        return self._exists and os.path.isfile(os.path.join(self.folder, "__init__.py"))

    @cached_property
    def unlisted_version(self) -> str | None:
        """Of an `onnxruntime` folder that no package has installed, such as a link to the user's own build."""
        if self.builds or not self.is_importable:
            return None
        with suppress(OSError), open(os.path.join(self.folder, "__init__.py"), errors="replace") as file:
            if match := re.search(r"__version__ = ['\"]([\w.+]+)", file.read()):
                return match[1]
        return "unknown"

    @cached_property
    def nvidia(self) -> list[Distribution]:
        """The NVIDIA libraries that ONNX Runtime could load, for whichever CUDA major."""
        names = [name for name in self._by_name if name.startswith("nvidia-")]
        found = [self._by_name[name][0] for name in names if nvidia_library(name) in CUDA_LIBRARIES]
        return [package for package in found if not package.is_placeholder]

    def libraries_for(self, cuda_major: int | None) -> list[Distribution]:
        suffixes = [cuda_major, None] if (cuda_major or 0) >= 13 else [cuda_major]  # most names lost it at 13
        return [each for each in self.nvidia if cuda_major is None or cuda_suffix(each.name) in suffixes]

    def cuda_major(self, build: Distribution) -> int | None:
        """The CUDA major that an installed GPU build needs. One version can be built for several."""
        return cuda_major_of(os.path.join(build.site, "onnxruntime")) or cuda_of_runtime(build.version)

    def versions(self) -> dict[str, str]:
        """The packages that a smoke test's outcome depends on."""
        found = [*self.builds, *self.nvidia, self.get("numpy"), *map(self.get, PLUGIN_DISTRIBUTIONS)]
        return {each.name: each.version for each in found if each}
