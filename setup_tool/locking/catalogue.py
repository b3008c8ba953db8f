"""The releases that a lock may choose from, and their dependencies under each target's markers."""

import re
from collections.abc import Collection
from functools import cache

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, tables
from ..lockfile import Pin
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical
from ..project.tools import PIPENV
from ..wheels.index import Index, Offer
from .entries import Entry, for_build
from .releases import has_only_source_code, read_hash, read_metadata, served, with_these_hashes
from .requirements import Requirements
from .targets import Target, targets_of

# The Requires-Dist lines of each wheel that was read, by its address. One run's locks share it.
MetadataCache = dict[str, list[str]]
# Stands for a dependency on an address, which no release of an index meets.
FROM_AN_ADDRESS = SpecifierSet("<0.dev0")


class Catalogue:
    def __init__(self, index: Index, metadata: MetadataCache | None = None) -> None:
        self.index = index
        self.releases, self.wheel = cache(self._releases), cache(self._wheel)
        self._metadata = {} if metadata is None else metadata
        self._platforms_wheel: dict[tuple[str, Version, str], Offer] = {}

    def _releases(self, name: str) -> dict[Version, list[Offer]]:
        """Newest first, without yanked wheels."""
        return dict(sorted(self._listed(name).items(), reverse=True))

    def _wheel(self, name: str, version: Version, target: Target) -> Offer | None:
        return target.best(self.releases(name).get(version, []))

    def lacking(self, name: str, version: Version, targets: Collection[Target]) -> list[Target]:
        return [target for target in targets if not self.wheel(name, version, target)]

    def newest(self, name: str, allowed: SpecifierSet, targets: Collection[Target]) -> Version | None:
        """The newest allowed release that has a wheel for each of the targets."""
        complete = (version for version in self.releases(name) if not self.lacking(name, version, targets))
        return next(iter(allowed.filter(complete)), None)

    def pin(self, name: str, version: Version) -> Pin:
        offers = self.releases(name)[version]
        hashes = frozenset(read_hash(self.index, offer) for offer in offers)
        return Pin(name, str(offers[0].version), hashes, origin="the index")

    def requires(self, name: str, version: Version, target: Target) -> dict[str, list[Requirement]]:
        """A release's requirements on a target, without markers, by the extra that adds them; "" is for no extra."""
        offer = self.wheel(name, version, target)
        if offer is None:
            return {}
        # One wheel is read for each platform, since a release's wheels can differ in what they require.
        offer = self._platforms_wheel.setdefault((name, version, target.platform), offer)
        by_extra: dict[str, list[Requirement]] = {}
        for line in self._declared(name, offer):
            for extra, requirement in _evaluated(line, target):
                by_extra.setdefault(extra, []).append(requirement)
        return by_extra

    def _listed(self, name: str) -> dict[Version, list[Offer]]:
        found: dict[Version, list[Offer]] = {}
        for offer in served(self.index, name):
            offers = found.setdefault(offer.version, [])
            if not offer.link.is_yanked:
                offers.append(offer)
        return found

    def _declared(self, name: str, offer: Offer) -> list[str]:
        if offer.url not in self._metadata:
            fields, _ = parse_email(read_metadata(self.index, offer))
            self._metadata[offer.url] = fields.get("requires_dist", [])
        return self._metadata[offer.url]


class ApplicationCatalogue(Catalogue):
    """Each release of the GPU build requires its CUDA's libraries, and each build has the other's version numbers.

    A patch release is often published for one build only. There is no onnxruntime-gpu 1.22.1, so that number stands
    for the nearest release of the series, 1.22.0, and every requirement that 1.22.1 meets is met.
    """

    def __init__(self, index: Index, metadata: MetadataCache | None, wanted: Requirements) -> None:
        super().__init__(index, metadata)
        self._pins: dict[str, dict[Version | None, Entry]] = {}  # whose hashes say which index they come from
        self._resolved: set[str] = set()  # the packages whose dependencies the project's tool has worked out
        # Pipenv locks only for the platform that it runs on.
        is_for_every_platform = wanted.export and wanted.export.tool is not PIPENV
        for entry in wanted.entries:
            if entry.is_kept or (entry.hashes and entry.version):
                self._pins.setdefault(entry.name, {})[entry.version] = entry
            is_exported = is_for_every_platform and entry.is_kept and not entry.is_constraint
            if is_exported and any(map(entry.holds_on, targets_of(CPU_RUNTIME))):
                self._resolved.add(entry.name)

    def _listed(self, name: str) -> dict[Version, list[Offer]]:
        own = self._published(name)
        if name not in RUNTIMES:
            return own
        [other] = set(RUNTIMES) - {name}
        usable = sorted(version for version, offers in own.items() if offers and not version.is_prerelease)
        for version in self._published(other).keys() - own.keys():
            for release in usable:  # the last earlier one, so that a cap still holds; or else the first later one
                is_nearer = release < version or version not in own
                if is_nearer and release.release[:2] == version.release[:2] and not version.is_prerelease:
                    own[version] = own[release]
        return own

    def _published(self, name: str) -> dict[Version, list[Offer]]:
        if name not in self._pins:
            return super()._listed(name)
        found: dict[Version, list[Offer]] = {}
        for version, entry in self._pins[name].items():
            offers = with_these_hashes(self.index, name, version, entry.hashes)
            if not offers and not version:
                message = f"The runtime needs {name}, which {entry.line.path.name} has from a folder or an address."
                fix = "Put its wheel into a folder, as `pip wheel` does, and add --wheelhouse."
                raise SetupError("resolution_failed", message, fix)
            if not offers and not has_only_source_code(self.index, name, entry.requirement.specifier):
                fix = "Name the index that they came from: with --index-url, or in pip's or uv's configuration."
                raise SetupError("resolution_failed", f"No index has the wheels that were locked for {entry}.", fix)
            for offer in offers:
                found.setdefault(offer.version, []).append(offer)
        return found

    def _declared(self, name: str, offer: Offer) -> list[str]:
        declared = super()._declared(name, offer)
        if name == GPU_RUNTIME:
            return _with_cuda_libraries(declared, str(offer.version))
        if name == CPU_RUNTIME or name not in self._resolved:
            return declared
        lines = []  # without their ranges, and without the packages that the tool has overridden or left out
        for line in declared:
            needed = canonical(re.split(r"[^\w.-]", line.strip())[0])
            if needed in RUNTIMES:
                lines.append(line)
            elif needed in self._resolved:
                lines.append(needed + "".join(line.partition(";")[1:]))
        return lines


def _with_cuda_libraries(declared: list[str], version: str) -> list[str]:
    """The Requires-Dist lines of a release of the GPU build, completed with all that its CUDA provider loads."""
    cuda = tables().cuda.get(cuda_of_runtime(version) or 0)
    if cuda is None:
        return declared
    for releases in tables().without_cuda_extra:
        if SpecifierSet(releases).contains(version, prereleases=True):
            declared = [line for line in declared if not line.startswith("nvidia-")] + cuda.cuda_extra
    return declared + cuda.libraries


@cache
def _evaluated(line: str, target: Target) -> list[tuple[str, Requirement]]:
    """A Requires-Dist line as it holds on a target: once for each extra that adds it, or once with ""."""
    try:
        declared = Requirement(line.strip())
        marker, requirement = declared.marker, for_build(declared, target.build)
        if requirement.url:  # an index may have a stranger's package of that name
            requirement.url, requirement.specifier = None, FROM_AN_ADDRESS
        if marker is None or marker.evaluate(target.markers | {"extra": ""}):
            return [("", requirement)]
        words = set(re.findall(r'"([^"]+)"', str(marker)))
        return [(canonical(word), requirement) for word in words if marker.evaluate(target.markers | {"extra": word})]
    except (ValueError, KeyError):  # pip ignores metadata that it cannot parse, too
        return []
