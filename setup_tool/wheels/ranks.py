"""Decides which sources serve a name to a lock, so that a stranger's package never takes a private one's place."""

import os
from collections.abc import Collection
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename
from packaging.version import Version

from ..packages import canonical
from .index import Index, Offer, offers_in, unreachable
from .metadata import read_hash
from .network import NetworkError
from .pages import Link
from .source import Role, Source, local_path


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
    if any(versions.contains(offer.version, prereleases=True) for offer in served(index, name)):
        return False
    return any(versions.contains(version, prereleases=True) for version in _source_releases(_links(index, name), name))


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
    if source.is_index:  # even an empty page claims the name
        return page.links
    if offers_in(page.links, name) or _source_releases(page.links, name):
        return page.links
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
