"""Which sources serve a name to a lock, and what their wheels say of themselves.

The order of the sources decides, so that a stranger's package never takes a private one's place.
"""

import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import IO

from installer.sources import WheelFile
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename
from packaging.version import Version

from ..errors import SetupError
from ..packages import canonical
from ..wheels.cache import sha256_of
from ..wheels.fetch import LARGEST_WHEEL
from ..wheels.index import Index, Link, Offer, offers_in, unreachable
from ..wheels.network import NetworkError
from ..wheels.source import Role, Source, local_path

_BLOCK = 1 << 18


def served(index: Index, name: str) -> list[Offer]:
    """The wheels that a lock may choose from."""
    return index.reachable(offers_in(_links(index, name), name))


def with_these_hashes(index: Index, name: str, version: Version | None, hashes: Collection[str]) -> list[Offer]:
    """A release's wheels in the wheelhouse, and at the first source that has one of these hashes.

    With no hashes, that is the first source that lists none either. With no version, only the wheelhouse is asked.
    """
    found: list[Offer] = []
    sources = index.sources.in_order_for(name)
    for source, offers in zip(sources, index.by_source(name, str(version or "")), strict=True):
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
    links = _links(index, name)
    with_wheels = [offer.version for offer in index.reachable(offers_in(links, name))]
    published = set(versions.filter([*with_wheels, *_source_releases(links, name)], prereleases=True))
    return bool(published) and published.isdisjoint(with_wheels)


def only_indexes_for(index: Index, name: str) -> list[Source] | None:
    """Those that keep the others from serving this name: the ones that it names, or the first of uv's that has it."""
    if name in index.sources.named:
        return index.sources.named_by(name)
    for source in index.sources.having(Role.RANKED):
        if _listing(index, source, name) is not None:
            return [source]
    return None


def _links(index: Index, name: str) -> list[Link]:
    sources, only = index.sources, only_indexes_for(index, name)
    asked = sources.having(Role.WHEELHOUSE)
    if name not in sources.named:
        asked += sources.having(Role.LINKS)
    if only is None:
        asked += sources.having(Role.MERGED)
    links = [link for source in asked for link in index.page(source, name).links]
    for source in only or ():
        links += _listing(index, source, name) or []
    index.raise_unless_answered(asked, name, found=bool(offers_in(links, name)))
    return links


def _listing(index: Index, source: Source, name: str) -> list[Link] | None:
    """The source's links for the name, or None if it certainly lacks the name.

    Any doubt is an error: otherwise the next index could serve a stranger's package.
    """
    if source.is_local and not os.path.exists(local_path(source.url)):
        raise unreachable(source, NetworkError("there is nothing at its path"))
    page = index.page(source, name)
    if page.error:
        if page.error.status in source.ignored_statuses or (page.error.status == 404 and source.is_index):
            return None
        raise unreachable(source, page.error)
    if source.is_index or offers_in(page.links, name) or _source_releases(page.links, name):
        return page.links  # even an index's empty page claims the name
    return None


def _source_releases(links: list[Link], name: str) -> list[Version]:
    """The versions that have a source distribution among the links."""
    versions = []
    for link in links:
        with suppress(ValueError):
            project, version = parse_sdist_filename(link.filename)
            if canonical(project) == name:
                versions.append(version)
    return versions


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
    with index.network.open(url, timeout, {"Accept-Encoding": "identity"}) as response:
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
            headers = {"Range": f"bytes={self._start}-{end - 1}", "Accept-Encoding": "identity"}
            with self._network.open(self._url, self._timeout, headers) as response:
                if response.status_code != 206:
                    raise NetworkError("the server gives no ranges")
                self._block = b"".join(self._network.blocks(response, self._timeout, end - self._start))
        return self._block[start - self._start : self._position - self._start]
