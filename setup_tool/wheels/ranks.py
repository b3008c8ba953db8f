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
    beside, ranks = _links(index, name, markers)
    offers = offers_in(beside, name)
    taken: set[Version] = set()
    for rank, links in enumerate(ranks):
        new = [offer for offer in offers_in(links, name) if offer.version not in taken]
        taken.update(offer.version for offer in new)
        offers += [replace(offer, rank=rank) for offer in new]
    return index.reachable(offers)


def has_only_source_code(index: Index, name: str, versions: SpecifierSet, markers: Mapping[str, str]) -> bool:
    """Whether these releases are published, but none as a wheel."""
    if any(versions.contains(offer.version, prereleases=True) for offer in served(index, name, markers)):
        return False
    beside, ranks = _links(index, name, markers)
    for links in (beside, *ranks):
        if any(versions.contains(version, prereleases=True) for version in _source_releases(links, name)):
            return True
    return False


def only_index_for(index: Index, name: str, markers: Mapping[str, str]) -> Source | None:
    """The index that keeps the others from serving this name, if one does."""
    if route := index.sources.route(name, markers):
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
    if only := only_index_for(index, name, markers):
        may_ask = only in sources.places  # not with --offline or --no-index
        listings = [_listing(index, only, name)] if may_ask else []
    else:
        listings = [_listing(index, source, name) for source in sources.having(Role.RANKED)]
        merged = sources.having(Role.MERGED)
        listings.append(_together(index, merged, name))
    beside = _together(index, folders, name)
    ranks = [links for links in listings if links is not None]
    found = any(offers_in(links, name) for links in (beside, *ranks))
    index.raise_unless_answered(folders + merged, name, found=found)
    return beside, ranks


def _together(index: Index, sources: list[Source], name: str) -> list[Link]:
    return [link for source in sources for link in index.page(source, name).links]


def _listing(index: Index, source: Source, name: str) -> list[Link] | None:
    """None only if the index certainly lacks the name. Otherwise the next could serve a stranger's package."""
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
    versions = []
    for link in links:
        with suppress(ValueError):
            project, version = parse_sdist_filename(link.filename)
            if canonical(project) == name:
                versions.append(version)
    return versions
