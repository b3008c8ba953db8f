"""The releases that a lock may choose from, and their dependencies under each target's markers.

The order of the sources decides, so that a stranger's package never takes a private one's place. A package with hashes
comes only from an index that has one of them. Any other comes from the index that it names, or else from the first of
uv's that has its name, or else from the default index and pip's extra ones, among which the highest version wins.
"""

import hashlib
import io
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from typing import IO

from installer.sources import WheelFile
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename
from packaging.version import Version

from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, tables
from ..lockfile import Pin
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical
from ..project.tools import PIPENV
from ..wheels.cache import sha256_of
from ..wheels.fetch import LARGEST_WHEEL
from ..wheels.index import Index, Offer, offers_in, unreachable
from ..wheels.network import NetworkError
from ..wheels.sources import Role, Source, local_path
from .entries import Entry, for_build
from .requirements import Requirements
from .targets import Target, targets_of

# The Requires-Dist lines of each wheel that was read, by its address. One run's locks share it.
MetadataCache = dict[str, list[str]]
# Stands for a dependency on an address, which no release of an index meets.
FROM_AN_ADDRESS = SpecifierSet("<0.dev0")
_BLOCK = 1 << 18


class Catalogue:
    def __init__(self, index: Index, metadata: MetadataCache | None = None, wanted: Requirements | None = None) -> None:
        self.index, self.is_an_applications = index, bool(wanted and wanted.application)
        self.releases, self.wheel = cache(self._releases), cache(self._wheel)
        self._metadata = {} if metadata is None else metadata
        self._platforms_wheel: dict[tuple[str, Version, str], Offer] = {}
        self._pins: dict[str, dict[Version | None, Entry]] = {}  # whose hashes say which index they come from
        self._resolved: set[str] = set()  # the packages whose dependencies the project's tool has worked out
        if not (wanted and wanted.application):
            return
        # Pipenv locks only for the platform that it runs on.
        is_for_every_platform = wanted.export and wanted.export.tool is not PIPENV
        for entry in wanted.entries:
            if entry.is_kept or (entry.hashes and entry.version):
                self._pins.setdefault(entry.name, {})[entry.version] = entry
            is_exported = is_for_every_platform and entry.is_kept and not entry.is_constraint
            if is_exported and any(map(entry.holds_on, targets_of(CPU_RUNTIME))):
                self._resolved.add(entry.name)

    def _releases(self, name: str) -> dict[Version, list[Offer]]:
        """Newest first, without yanked wheels. For an application, each build has the other's version numbers too.

        A patch release is often published for one build only. There is no onnxruntime-gpu 1.22.1, so that number stands
        for the nearest release of the series, 1.22.0, and every requirement that 1.22.1 meets is met.
        """
        own = self._published(name)
        if self.is_an_applications and name in RUNTIMES:
            [other] = set(RUNTIMES) - {name}
            usable = sorted(version for version, offers in own.items() if offers and not version.is_prerelease)
            for version in self._published(other).keys() - own.keys():
                for release in usable:  # the last earlier one, so that a cap still holds; or else the first later one
                    is_nearer = release < version or version not in own
                    if is_nearer and release.release[:2] == version.release[:2] and not version.is_prerelease:
                        own[version] = own[release]
        return dict(sorted(own.items(), reverse=True))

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

    def _published(self, name: str) -> dict[Version, list[Offer]]:
        found: dict[Version, list[Offer]] = {}
        if name not in self._pins:
            for source in _serving(self.index, name):
                for offer in self.index.offers(source, name):
                    offers = found.setdefault(offer.version, [])
                    if not offer.link.is_yanked:
                        offers.append(offer)
            return found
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
        if offer.url not in self._metadata:
            fields, _ = parse_email(read_metadata(self.index, offer))
            self._metadata[offer.url] = fields.get("requires_dist", [])
        declared = self._metadata[offer.url]
        if self.is_an_applications and name == GPU_RUNTIME:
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


def with_these_hashes(index: Index, name: str, version: Version | None, hashes: Collection[str]) -> list[Offer]:
    """A release's wheels in the wheelhouse, and at the first source that has one of these hashes.

    With no hashes, that is the first source that lists none either. With no version, only the wheelhouse is asked.
    """
    found: list[Offer] = []
    sources = index.sources.in_order_for(name)
    for source in sources:
        offers = index.offers(source, name, str(version or ""))
        if source.role is Role.WHEELHOUSE:
            found += offers
        elif version is None:
            return found
        elif any(read_hash(index, offer) in hashes if hashes else not offer.link.sha256 for offer in offers):
            return found + offers
    if not found:
        index.raise_unless_answered(sources, name, found=False)
    return found


def has_only_source_code(index: Index, name: str, versions: SpecifierSet) -> bool:
    """Whether these releases are published, but none as a wheel."""
    sources = _serving(index, name)
    with_wheels = [offer.version for source in sources for offer in index.offers(source, name)]
    as_source = [version for source in sources for version in _source_releases(index, source, name)]
    published = set(versions.filter([*with_wheels, *as_source], prereleases=True))
    return bool(published) and published.isdisjoint(with_wheels)


def only_indexes_for(index: Index, name: str) -> list[Source] | None:
    """Those that keep the others from serving this name: the ones that it names, or the first of uv's that has it."""
    if name in index.sources.named:
        return index.sources.named_by(name)
    for source in index.sources.having(Role.RANKED):
        if _claims(index, source, name):
            return [source]
    return None


def _serving(index: Index, name: str) -> list[Source]:
    """The sources whose releases a lock may choose from."""
    sources, only = index.sources, only_indexes_for(index, name)
    merged = sources.having(Role.WHEELHOUSE)
    if name not in sources.named:
        merged += sources.having(Role.LINKS)
    if only is None:
        merged += sources.having(Role.MERGED)
    serving = merged + [source for source in only or () if _claims(index, source, name)]
    index.raise_unless_answered(merged, name, found=any(index.offers(source, name) for source in serving))
    return serving


def _claims(index: Index, source: Source, name: str) -> bool:
    """Whether the source has the name. Doubt is an error, since the next index could serve a stranger's package."""
    if source.is_local and not os.path.exists(local_path(source.url)):
        raise unreachable(source, NetworkError("there is nothing at its path"))
    page = index.page(source, name)
    if page.error is None:  # even an index's empty page claims the name
        return source.is_index or bool(offers_in(page.links, name)) or any(_source_releases(index, source, name))
    if page.error.status in source.ignored_statuses or (page.error.status == 404 and source.is_index):
        return False
    raise unreachable(source, page.error)


def _source_releases(index: Index, source: Source, name: str) -> Iterator[Version]:
    """The versions that have a source distribution there."""
    for link in index.page(source, name).links:
        with suppress(ValueError):
            project, version = parse_sdist_filename(link.filename)
            if project == name:
                yield version


def read_metadata(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if offer.path:
            return _metadata_in(offer.path.open("rb"), offer)
        if offer.link.has_metadata:
            with suppress(NetworkError):
                return b"".join(_body(index, f"{offer.url}.metadata", timeout)).decode(errors="replace")
        size = index.size(offer)
        if size:
            with suppress(NetworkError):  # not every server gives ranges
                return _metadata_in(_Remote(index, offer.url, size, timeout), offer)
        with tempfile.TemporaryFile() as whole:
            whole.writelines(_body(index, offer.url, timeout))
            return _metadata_in(whole, offer)

    return _from_source(index, offer, fetch)


def read_hash(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if offer.path:
            return sha256_of(offer.path, index.stop).hexdigest()
        digest = hashlib.sha256()
        for block in _body(index, offer.url, timeout):
            digest.update(block)
        return digest.hexdigest()

    return offer.link.sha256 or _from_source(index, offer, fetch)


def _metadata_in(file: IO[bytes] | io.RawIOBase, offer: Offer) -> str:
    with file, zipfile.ZipFile(file) as archive:
        archive.filename = offer.link.filename
        return WheelFile(archive).read_dist_info("METADATA")


def _body(index: Index, url: str, timeout: float) -> Iterator[bytes]:
    with index.network.open(url, timeout, {}) as response:
        yield from index.network.blocks(response, timeout, LARGEST_WHEEL)


def _from_source(index: Index, offer: Offer, fetch: Callable[[float], str]) -> str:
    try:
        return index.network.persist(fetch)
    except (NetworkError, zipfile.BadZipFile, KeyError, ValueError) as error:
        message = f"Could not read {offer.link.filename}: {error}."
        raise SetupError("download_failed", message, "Check the index, and run again.") from None


class _Remote(io.RawIOBase):
    """A file behind HTTP range requests. It keeps the block that it read last."""

    def __init__(self, index: Index, url: str, size: int, timeout: float) -> None:
        self._network, self._url, self._size, self._timeout = index.network, url, size, timeout
        self._position, self._start, self._block = 0, 0, b""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        if start < self._start or self._position > self._start + len(self._block):
            self._start = max(0, min(start, self._size - _BLOCK))  # a zip's directory is at its end
            end = min(self._size, max(self._position, self._start + _BLOCK))
            with self._network.open(self._url, self._timeout, {"Range": f"bytes={self._start}-{end - 1}"}) as response:
                if response.status_code != 206:
                    raise NetworkError("the server gives no ranges")
                self._block = b"".join(self._network.blocks(response, self._timeout, end - self._start))
        return self._block[start - self._start : self._position - self._start]
