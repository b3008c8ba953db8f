"""What is installed in an environment, and what those packages require of each other."""

import csv
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from .. import packages
from .._plumbing import reads
from .._plumbing.redaction import printable
from ..host.hardware import cuda_of_runtime
from ..packages import CUDA_LIBRARIES, GPU_RUNTIME, INSTALLER, RUNTIMES, WHEEL_HASH_FILE, canonical, versions_of
from ..providers import PLUGIN_DISTRIBUTIONS
from ..user_python.imprint_runtime.folders import cuda_major_of, is_binary, stated_version, text_of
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
    """Only its RECORD is read later, on first use: few packages' are needed, and they are long."""

    def __init__(
        self, environment: Environment, site: str, entry: str, inside: bool, conda_packages: Collection[str] = ()
    ) -> None:
        name, _, version = entry.rpartition(".")[0].partition("-")
        self.name, self.version = canonical(name), version.partition("-")[0]
        self.site, self.info = site, site + os.sep + entry
        self.inside = inside  # otherwise it is a base environment's: we may shadow it, but never change it
        self.in_overlay = site.startswith(f"{environment.home}{os.sep}")
        self.installer = self.read("INSTALLER").strip().lower()
        self.ours = inside and self.installer == INSTALLER
        self.owner = self._find_owner(environment, conda_packages)  # who else manages it, if we must never replace it
        self.wheel_hash: str | None = None
        if self.ours or self.in_overlay:
            self.wheel_hash = self.read(WHEEL_HASH_FILE) or None  # release 0.1.0 wrote none
        self.cuda_major: int | None = None  # that a GPU build needs; one version can be built for several
        if self.name == GPU_RUNTIME:
            self.cuda_major = cuda_major_of(os.path.join(site, "onnxruntime")) or cuda_of_runtime(self.version)

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def read(self, name: str) -> str:
        """A file of its metadata. Empty if that is missing or unreadable."""
        path = os.path.join(self.info, name)
        return text_of(path) if os.path.isfile(path) else ""

    @cached_property
    def record(self) -> list[RecordLine] | None:
        """None if it is missing or unreadable. (importlib.metadata would hide the files that are missing.)"""
        folder = self.site
        rows: Iterable[list[str]] = csv.reader(self.read("RECORD").splitlines())
        if self.info.endswith(".egg-info"):
            folder, rows = self.info, [[name, "", ""] for name in self.read("installed-files.txt").splitlines()]
        lines = []
        try:
            for name, hash_, size in filter(None, rows):
                if name and "\0" not in name:
                    path = os.path.normpath(os.path.join(folder, name))
                    lines.append(RecordLine(name, path, hash_, int(size) if size else None))
        except (ValueError, csv.Error):
            return None
        return lines or None

    @property
    def installed_by(self) -> str:
        return self.owner or self.installer.partition(" ")[0][:20] or "another installer"

    def _find_owner(self, environment: Environment, conda_packages: Collection[str]) -> str | None:
        if self.ours or not self.inside:
            return None
        if self.installer == "conda" or f"{self.name}-{self.version}" in conda_packages:
            return "conda"
        is_unclaimed = not (environment.python.is_venv or self.installer or self.record)
        if is_unclaimed or self.installer in _SYSTEM_INSTALLERS:
            return "the operating system"
        return None


class Inventory:
    def __init__(self, environment: Environment) -> None:
        self.all = _read_packages(environment)
        self.found: dict[str, Distribution] = {}  # by name, the copy that an import would find
        for package in self.all:
            self.found.setdefault(package.name, package)
        self.removable = [package for package in self.all if package.ours and package.record]
        self.builds = list(filter(_is_a_build, self.all))
        self.nvidia = list(filter(_is_a_cuda_library, self.found.values()))  # of any CUDA major

        self.folder = os.path.join(environment.python.scheme["platlib"], "onnxruntime")
        main_file = os.path.join(self.folder, "__init__.py")
        # Uninstalling one of two builds leaves a hollow folder.
        self.is_importable = environment.exists and reads.is_file(main_file)
        # That folder can be a link, as to the user's own build.
        self.link_target = os.path.realpath(self.folder) if os.path.islink(self.folder) else None
        self.unlisted_version: str | None = None  # of that folder, if no package has installed it
        if self.is_importable and not self.builds:
            self.unlisted_version = printable(stated_version(main_file) or "unknown")
            reads.note(os.path.join(self.folder, "capi"))  # no RECORD lists its files

    def get(self, name: str) -> Distribution | None:
        return self.found.get(name)

    def inside(self, name: str) -> list[Distribution]:
        """More than one is what an interrupted installer leaves."""
        return [each for each in self.all if each.name == name and each.inside]

    @property
    def gpu_build(self) -> Distribution | None:
        """The GPU build, if it is the only build."""
        if len(self.builds) == 1 and self.builds[0].name == GPU_RUNTIME:
            return self.builds[0]
        return None

    def libraries_for(self, cuda_major: int | None) -> list[Distribution]:
        if cuda_major is None:
            return self.nvidia
        suffixes: list[int | None] = [cuda_major]
        if cuda_major >= 13:  # most names lost their suffix then
            suffixes.append(None)
        return [each for each in self.nvidia if packages.cuda_suffix(each.name) in suffixes]

    def versions(self) -> dict[str, str]:
        """The packages that a smoke test's outcome depends on."""
        found = [*self.builds, *self.nvidia, self.get("numpy"), *map(self.get, PLUGIN_DISTRIBUTIONS)]
        return versions_of(filter(None, found))


def _read_packages(environment: Environment) -> list[Distribution]:
    """Only each folder of packages is noted as read: an installer that changes a package renames something there."""
    if not environment.exists:
        return []
    own_sites = environment.python.own_sites
    # conda's records are named NAME-VERSION-BUILD.json.
    conda_packages = {name.rpartition("-")[0] for name in _names_in(environment.root / "conda-meta")}
    found = []
    for site in environment.python.own_sites_first:
        for entry in _names_in(site):
            if entry.endswith((".dist-info", ".egg-info")) and entry[0] not in "~.":
                found.append(Distribution(environment, site, entry, site in own_sites, conda_packages))
    owned = {package.name for package in found if package.owner}  # conda writes over ours, and leaves its dist-info
    return [package for package in found if not (package.ours and package.name in owned)]


def _names_in(folder: str | Path) -> list[str]:
    reads.note(folder)
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_a_build(package: Distribution) -> bool:
    """Whether it has installed the environment's `onnxruntime` folder."""
    if not (package.inside and package.name.startswith(("onnxruntime", "ort-"))):
        return False
    main_file = os.path.join("onnxruntime", "__init__.py")
    return package.name in RUNTIMES or any(line.path.endswith(main_file) for line in package.record or ())


def _is_a_cuda_library(package: Distribution) -> bool:
    """One that ONNX Runtime could load. NVIDIA also reserves names with packages that have no library in them."""
    if packages.nvidia_library(package.name) not in CUDA_LIBRARIES:
        return False
    return not package.record or any(is_binary(line.name) for line in package.record)


class Demand(NamedTuple):
    by: Distribution  # for a requirement behind an extra, the package that asked for the extra
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.by} requires {self.requirement.name}{self.requirement.specifier}"

    def accepts(self, version: str) -> bool:
        return accepts(self.requirement, version)

    def asks_for_newer_than(self, version: str) -> bool:
        for specifier in self.requirement.specifier:
            if specifier.operator in (">=", ">") and not specifier.contains(version, prereleases=True):
                return True
        return False


def accepts(requirement: Requirement, version: str) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def requirements(metadata: str, markers: Mapping[str, str]) -> list[Requirement]:
    """What a package requires here, with no extra."""
    declared = (_parsed(line) for line, _ in _lines_and_names(metadata))
    return [requirement for requirement in declared if requirement and _applies(requirement, markers, extra="")]


class Neighbours:
    """Reads every package's metadata, and parses only what a question needs: there may be thousands."""

    def __init__(self, inventory: Inventory, markers: Mapping[str, str]) -> None:
        self._markers = markers
        self._lines: dict[str, list[tuple[Distribution, str]]] = {}  # by the name that each requires
        for package in inventory.found.values():
            for line, name in _lines_and_names(package.read("METADATA") or package.read("PKG-INFO")):
                self._lines.setdefault(canonical(name), []).append((package, line))

    def demands(self, name: str, ignoring: Collection[str] = ()) -> list[Demand]:
        """What other packages require of this one. `ignoring` names packages whose requirements do not count."""
        found = []
        for declared in self._requirers_of(name):
            for package in self._in_force_for(declared, set()):
                if package.name != name and package.name not in ignoring:
                    found.append(Demand(package, declared.requirement))
        return found

    def unneeded(self, candidates: list[Distribution], ignoring: Collection[str] = ()) -> list[Distribution]:
        """The candidates that nothing requires, but for each other."""
        while True:
            leaving = {*ignoring, *versions_of(candidates)}
            free = [each for each in candidates if not self.demands(each.name, leaving)]
            if free == candidates:
                return free
            candidates = free  # one that stays may require another

    def _requirers_of(self, name: str) -> Iterator[Demand]:
        """Every requirement that names this package, whatever its marker."""
        for package, line in self._lines.get(name, ()):
            if requirement := _parsed(line):
                yield Demand(package, requirement)

    def _in_force_for(self, declared: Demand, seen: set[Demand]) -> list[Distribution]:
        """The package that declares it; or, behind an extra, those that ask for that. PyTorch pins in that way."""
        if _applies(declared.requirement, self._markers, extra=""):
            return [declared.by]
        askers = []
        for request in self._requirers_of(declared.by.name):
            for extra in request.requirement.extras:
                if request not in seen and _applies(declared.requirement, self._markers, extra):
                    seen.add(request)
                    askers += self._in_force_for(request, seen)
        return list(dict.fromkeys(askers))


def _lines_and_names(metadata: str) -> list[tuple[str, str]]:
    headers = metadata.replace("\r\n", "\n").partition("\n\n")[0].replace("\n ", " ")  # a header can be folded
    return re.findall(r"^Requires-Dist:\s*(([\w.-]+).*)", headers, re.MULTILINE | re.IGNORECASE)


def _parsed(line: str) -> Requirement | None:
    with suppress(ValueError):  # pip ignores metadata that it cannot parse, too
        return Requirement(line.strip())
    return None


def _applies(requirement: Requirement, markers: Mapping[str, str], extra: str) -> bool:
    if ("extra" in str(requirement.marker)) != bool(extra):
        return False
    try:
        return requirement.marker is None or requirement.marker.evaluate({**markers, "extra": extra})
    except (ValueError, KeyError):
        return False
