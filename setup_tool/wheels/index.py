"""Lists the wheels that the sources offer."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self
from urllib.parse import quote, urldefrag, urljoin, urlsplit

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from .._plumbing.threads import Stop
from ..errors import SetupError
from ..lockfile.lock import same_version
from ..packages import canonical
from .network import Network, NetworkError
from .pages import JSON, Link, PageError, read_page
from .sources import Source, Sources, local_path

_LARGEST_PAGE = 100 << 20
_NO_PAGE = "its answer is not a package index page (does the network want you to sign in?)"
_same_version = lru_cache(maxsize=1024)(same_version)


@dataclass(frozen=True)
class Offer:
    link: Link
    url: str
    version: Version
    tags: frozenset[Tag]

    @property
    def path(self) -> Path | None:
        return local_path(self.url) if self.url.startswith("file:") else None


class Index:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.stop = Stop()
        self.network = Network(sources, self.stop)
        self._down: dict[Source, NetworkError] = {}  # not asked again
        self._refused: dict[str, tuple[Source, NetworkError]] = {}  # by package: some say 403 for what they lack
        self._pages: dict[str, list[Link]] = {}
        self._reading: dict[str, threading.Lock] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.network.close()

    def by_source(self, name: str, version: str | None = None) -> Iterator[list[Offer]]:
        """Each source's wheels in turn. A source is asked only when the caller gets that far."""
        for source in self.sources.places:
            offers = [_offer(link, name, version) for link in self._links(source, name)]
            yield [offer for offer in offers if offer and (offer.path or not self.sources.offline)]

    def everything(self, name: str, version: str | None = None) -> list[Offer]:
        """All sources' wheels, or an error: a partial list would mislead."""
        offers = [offer for found in self.by_source(name, version) for offer in found]
        for source, error in list(self._down.items()):
            raise _unreachable(source, error)
        if not offers and name in self._refused:
            raise _unreachable(*self._refused[name])
        if not offers and self.sources.malformed:
            raise SetupError(  # not quoted: a malformed address can hide a password anywhere
                "pip_config_invalid",
                "An index or find-links address is neither a valid http, https or file URL, nor a folder.",
                "Check --index-url and `pip config debug`. Special characters in a password need %-encoding.",
            )
        return offers

    def has_only_source(self, name: str, versions: SpecifierSet) -> bool:
        """Whether these releases are published, but none as a wheel."""
        if any(versions.contains(offer.version, prereleases=True) for offer in self.everything(name)):
            return False
        for link in (link for source in self.sources.places for link in self._links(source, name)):
            with suppress(ValueError):
                if versions.contains(parse_sdist_filename(link.filename)[1], prereleases=True):
                    return True
        return False

    def size(self, offer: Offer) -> int | None:
        if offer.link.size:
            return offer.link.size
        headers = {"Accept-Encoding": "identity"}
        with suppress(NetworkError, KeyError, ValueError), self.network.open(offer.url, 5, headers, "HEAD") as response:
            size = int(response.headers["Content-Length"])
            return size if 0 < size < 1 << 40 else None
        return None

    def _links(self, source: Source, name: str) -> list[Link]:
        url = f"{source.url.rstrip('/')}/{name}/" if source.is_index else source.url
        with self._reading.setdefault(url, threading.Lock()):
            if url not in self._pages and source not in self._down:
                try:
                    self._pages[url] = _local_links(url) if source.is_local else self._remote_links(url)
                except NetworkError as error:
                    if error.temporary or error.status == 401 or not (error.status or str(error) == _NO_PAGE):
                        self._down[source] = error
                    elif error.status not in (404, 410):
                        self._refused[name] = source, error
                    self._pages[url] = []
            return self._pages.get(url, [])

    def _remote_links(self, url: str) -> list[Link]:
        if not self.network.may_list_from(url):
            raise NetworkError("it is plain HTTP, and its host is not among pip's trusted hosts")
        if urlsplit(url).path.endswith(".whl"):
            return [Link(url, url)]

        def fetch(timeout: float) -> tuple[bytes, str, str]:
            with self.network.open(url, timeout, {"Accept": f"{JSON}, text/html; q=0.1"}) as response:
                content = b"".join(self.network.blocks(response, timeout, _LARGEST_PAGE))
                return content, response.headers.get("Content-Type", ""), response.url

        content, kind, final_url = self.network.persist(fetch)
        try:
            links = read_page(content, kind, final_url)
        except PageError:
            raise NetworkError(_NO_PAGE) from None
        has_files = any(link.filename.endswith((".whl", ".gz", ".zip")) for link in links)
        if not has_files and re.search(rb"<form|<script|http-equiv|log ?in|sign ?in", content, re.IGNORECASE):
            raise NetworkError(_NO_PAGE)
        return links


def _local_links(url: str) -> list[Link]:
    path = local_path(url)
    links = []
    with suppress(OSError, ValueError, PageError):
        if path.suffix == ".whl":
            return [Link(url, url)]
        page = path / "index.html" if path.is_dir() else path
        if path.is_dir():
            folder = f"{path.as_uri()}/"
            links = [Link(folder, f"./{quote(os.fsencode(entry))}") for entry in sorted(os.listdir(path))]
        if page.is_file():
            links += read_page(page.read_bytes(), "text/html", page.as_uri())
    return links


def _offer(link: Link, name: str, version: str | None) -> Offer | None:
    filename = link.filename
    parts = filename.split("-")
    if len(parts) < 5 or canonical(parts[0]) != name or (version and not _same_version(parts[1], version)):
        return None
    try:
        url = urldefrag(urljoin(link.base, link.href)).url
        _, parsed, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    schemes = ("http:", "https:", "file:") if link.base.startswith("file:") else ("http:", "https:")
    if not (url.startswith(schemes) and re.fullmatch(r"[\w.+!-]{1,250}", filename, re.ASCII)):
        return None
    return Offer(link, url, parsed, tags)


def _unreachable(source: Source, error: NetworkError) -> SetupError:
    fix = "Check the network and pip's index, proxy and certificate settings (`pip config debug`), "
    fix += "or use --offline --wheelhouse DIR."
    if error.status in (401, 403):
        fix = "Check the credentials in pip's configuration or in .netrc."
    return SetupError("index_unreachable", f"Could not read the index at {source}: {error}.", fix)
