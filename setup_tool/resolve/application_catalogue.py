"""The catalogue for an application, which may pin any release of either build of ONNX Runtime."""

import re
from collections.abc import Iterator

from packaging.version import Version

from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical
from ..project.tools import PIPENV
from ..wheels.index import Index, Offer
from ..wheels.ranks import has_only_source_code, with_these_hashes
from .closure import Catalogue, MetadataCache
from .entries import Entry
from .explain import failure
from .requirements import Requirements
from .runtime import with_cuda_libraries
from .targets import targets_of


class ApplicationCatalogue(Catalogue):
    """Each release of the GPU build requires its CUDA's libraries, and each build has the other's version numbers.

    A patch release is often published for one build only. There is no onnxruntime-gpu 1.22.1, so that number stands
    for the nearest release of the series, 1.22.0, and every requirement that 1.22.1 meets is met.
    """

    def __init__(self, index: Index, metadata: MetadataCache | None, wanted: Requirements) -> None:
        super().__init__(index, metadata)
        self._wanted = wanted
        roots = [entry for entry in wanted.entries if entry.is_kept and not entry.is_constraint]
        self._exported = {entry.name for entry in roots if any(map(entry.holds_on, targets_of(CPU_RUNTIME)))}

    def _listed(self, name: str) -> dict[Version, list[Offer]]:
        own = self._allowed(name)
        if name not in RUNTIMES:
            return own
        other = CPU_RUNTIME if name == GPU_RUNTIME else GPU_RUNTIME
        usable = [version for version, offers in own.items() if offers and not version.is_prerelease]
        for version in self._allowed(other):
            nearest = _nearest_in_series(version, usable)
            if nearest and version not in own and not version.is_prerelease:
                own[version] = own[nearest]
        return own

    def _allowed(self, name: str) -> dict[Version, list[Offer]]:
        """Where the application's file has a package's hashes, they say which index it comes from."""
        found: dict[Version, list[Offer]] = {}
        pins = {entry.version: entry for entry in self._wanted.entries if entry.name == name and entry.has_a_source}
        for entry in pins.values():
            for offer in self._wheels_of(entry):
                found.setdefault(offer.version, []).append(offer)
        return found if pins else super()._listed(name)

    def _wheels_of(self, entry: Entry) -> list[Offer]:
        offers = with_these_hashes(self.index, entry.name, entry.version, entry.hashes)
        if not offers and not entry.version:
            message = f"The runtime needs {entry.name}, which {entry.line.path.name} has from a folder or an address."
            raise failure(message, "Put its wheel into a folder, as `pip wheel` does, and add --wheelhouse.")
        if not offers and not has_only_source_code(self.index, entry.name, entry.requirement.specifier):
            fix = "Name the index that they came from: with --index-url, or in pip's or uv's configuration."
            raise failure(f"No index has the wheels that were locked for {entry}.", fix)
        return offers

    def _declared(self, name: str, offer: Offer) -> list[str]:
        declared = super()._declared(name, offer)
        if name == GPU_RUNTIME:
            return with_cuda_libraries(declared, str(offer.version))
        export = self._wanted.export
        if export and export.tool is not PIPENV and name in self._exported and name != CPU_RUNTIME:
            return list(self._as_the_tool_has_them(declared))  # Pipenv locks only for the platform that it runs on
        return declared

    def _as_the_tool_has_them(self, declared: list[str]) -> Iterator[str]:
        """The requirements without their ranges, and without the packages that the tool has overridden or left out."""
        for line in declared:
            name = canonical(re.split(r"[^\w.-]", line.strip())[0])
            if name in RUNTIMES:
                yield line
            elif name in self._exported:
                yield name + "".join(line.partition(";")[1:])


def _nearest_in_series(version: Version, releases: list[Version]) -> Version | None:
    """The last earlier patch release, so that a cap still holds; or else the first later one."""
    series = [release for release in releases if release.release[:2] == version.release[:2]]
    earlier = [release for release in series if release < version]
    if earlier:
        return max(earlier)
    return min(series, default=None)
