"""Decides which sources serve a name, where no hash says yet which wheel is the right one."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename
from packaging.version import Version

from ..packages import canonical
from .index import Index, Offer, offers_in, unreachable
from .network import NetworkError
from .pages import Link
from .source import Role, Source, local_path


def served(index: Index, name: str, markers: Mapping[str, str]) -> list[Offer]:
    """The wheels that a lock may choose from. A release comes whole from the first index that has it."""
    folder_links, ranks = _links(index, name, markers)
    offers = offers_in(folder_links, name)
    in_earlier_ranks: set[Version] = set()
    for rank, links in enumerate(ranks):
        in_this_rank = set()
        for offer in offers_in(links, name):
            if offer.version not in in_earlier_ranks:
                in_this_rank.add(offer.version)
                offers.append(replace(offer, rank=rank))
        in_earlier_ranks |= in_this_rank
    return index.reachable(offers)


def has_only_source_code(index: Index, name: str, versions: SpecifierSet, markers: Mapping[str, str]) -> bool:
    """Whether these releases are published, but none as a wheel."""
    for offer in served(index, name, markers):
        if versions.contains(offer.version, prereleases=True):
            return False
    folder_links, ranks = _links(index, name, markers)
    for links in (folder_links, *ranks):
        for version in _source_releases(links, name):
            if versions.contains(version, prereleases=True):
                return True
    return False


def only_index_for(index: Index, name: str, markers: Mapping[str, str]) -> Source | None:
    """The index that keeps the others from serving this name, if one does."""
    route = index.sources.route(name, markers)
    if route:
        return route.source
    if index.sources.strategy == "first-index":
        for source in index.sources.having(Role.RANKED):
            if _listing(index, source, name) is not None:
                return source
    return None


def _links(index: Index, name: str, markers: Mapping[str, str]) -> tuple[list[Link], list[list[Link]]]:
    """The links of the folders, and those of each rank that serves the name."""
    sources = index.sources
    route = sources.route(name, markers)
    if route and route.refusal:
        raise route.refusal
    folders = sources.having(Role.WHEELHOUSE) if route else sources.having(Role.WHEELHOUSE, Role.LINKS)

    merged: list[Source] = []
    ranks: list[list[Link]] = []
    only = only_index_for(index, name, markers)
    if only is None:
        merged = sources.having(Role.MERGED)
        ranks = _listings(index, sources.having(Role.RANKED), name)
        ranks.append(_together(index, merged, name))
    elif only in sources.places:  # --offline or --no-index may have left it out
        ranks = _listings(index, [only], name)

    folder_links = _together(index, folders, name)
    found = any(offers_in(links, name) for links in (folder_links, *ranks))
    index.raise_unless_answered(folders + merged, name, found=found)
    return folder_links, ranks


def _together(index: Index, sources: list[Source], name: str) -> list[Link]:
    """The links of all these sources, as one list."""
    links = []
    for source in sources:
        links += index.page(source, name).links
    return links


def _listings(index: Index, sources: list[Source], name: str) -> list[list[Link]]:
    """One list of links for each of these sources that has the name."""
    listings = []
    for source in sources:
        links = _listing(index, source, name)
        if links is not None:
            listings.append(links)
    return listings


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
