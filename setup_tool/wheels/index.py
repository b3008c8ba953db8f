"""Lists the wheels that the sources offer."""

import os
import re
import stat
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self
from urllib.parse import quote, urldefrag, urljoin, urlsplit

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .._plumbing.threads import Stop
from ..errors import SetupError
from ..packages import canonical
from ..versions import same_version
from .network import Network, NetworkError
from .pages import JSON, Link, PageError, read_page
from .source import Role, Source, local_path
from .sources import Sources

_LARGEST_PAGE = 100 << 20
_NO_PAGE = "its answer is not a package index page (does the network want you to sign in?)"
_same_version = lru_cache(maxsize=1024)(same_version)


@dataclass(frozen=True)
class Offer:
    link: Link
    url: str
    version: Version
    tags: frozenset[Tag]
    rank: int = 0  # of its index, among those that serve the name

    @property
    def path(self) -> Path | None:
        return local_path(self.url) if self.url.startswith("file:") else None


@dataclass(frozen=True)
class Page:
    """What one source says about one name."""

    links: list[Link]
    error: NetworkError | None = None


class Index:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.stop = Stop()
        self.network = Network(sources, self.stop)
        self._down: dict[Source, NetworkError] = {}  # not asked again
        self._pages: dict[str, Page] = {}
        self._reading: dict[str, threading.Lock] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.network.close()

    def by_source(self, name: str, version: str | None = None) -> Iterator[list[Offer]]:
        """Each source's wheels in turn. A source is asked only when the caller gets that far."""
        for source in self.sources.in_order_for(name):
            yield self._offers(source, name, version)

    def everything(self, name: str, version: str, hashes: Collection[str]) -> list[Offer]:
        """A pin's wheels, from any source; or an error, where a partial list would mislead."""
        offers: list[Offer] = []
        asked = []
        found = False
        for source in self.sources.in_order_for(name):
            if found and source.role is Role.SPARE and source not in self.sources.named_by(name):
                continue
            asked.append(source)
            offers += self._offers(source, name, version)
            claimed = {offer.link.sha256 for offer in offers}
            found = any(not hashes or sha256 is None or sha256 in hashes for sha256 in claimed)
            if hashes and claimed.issuperset(hashes):
                break
        if found:  # then it does not matter that an index for other packages is down
            asked = [source for source in asked if source.role not in (Role.RANKED, Role.SPARE)]
        self.raise_unless_answered(asked, name, found=bool(offers))
        return offers

    def raise_unless_answered(self, asked: list[Source], name: str, *, found: bool) -> None:
        """A refusal counts only if nothing was `found`, since some indexes say 403 for what they lack."""
        failures = []
        for source in asked:
            error = self.page(source, name).error
            if error and error.status not in (404, 410, *source.ignored_statuses):
                failures.append((source, error))
        for source, error in failures:
            if source in self._down:
                raise unreachable(source, error)
        if found:
            return
        if failures:
            raise unreachable(*failures[0])
        if self.sources.malformed:
            raise SetupError(  # not quoted: a malformed address can hide a password anywhere
                "pip_config_invalid",
                "An index or find-links address is neither a valid http, https or file URL, nor a folder.",
                "Check --index-url and `pip config debug`. Special characters in a password need %-encoding.",
            )

    def reachable(self, offers: list[Offer]) -> list[Offer]:
        return [offer for offer in offers if offer.path or not self.sources.offline]

    def size(self, offer: Offer) -> int | None:
        if offer.link.size:
            return offer.link.size
        headers = {"Accept-Encoding": "identity"}
        with suppress(NetworkError, KeyError, ValueError), self.network.open(offer.url, 5, headers, "HEAD") as response:
            size = int(response.headers["Content-Length"])
            return size if 0 < size < 1 << 40 else None
        return None

    def page(self, source: Source, name: str) -> Page:
        url = f"{source.url.rstrip('/')}/{name}/" if source.is_index else source.url
        with self._reading.setdefault(url, threading.Lock()):
            if url in self._pages:
                page = self._pages[url]
            elif source in self._down:
                return Page([], self._down[source])
            else:
                try:
                    page = Page(_local_links(url) if source.is_local else self._remote_links(source, url))
                except NetworkError as error:
                    page = Page([], error)
                self._pages[url] = page
            if page.error and _is_down(source, page.error):
                self._down[source] = page.error
            return page

    def _offers(self, source: Source, name: str, version: str | None) -> list[Offer]:
        return self.reachable(offers_in(self.page(source, name).links, name, version))

    def _remote_links(self, source: Source, url: str) -> list[Link]:
        if not (source.is_uvs or self.network.may_list_from(url)):  # uv has no rule against plain HTTP
            raise NetworkError("it is plain HTTP, and its host is not among pip's trusted hosts")
        if source.needs_login and not self.network.can_log_in(url):
            raise NetworkError('it has `authenticate = "always"`, and no password was found', status=401)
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


def _is_down(source: Source, error: NetworkError) -> bool:
    """Whether it would fail for any other name too."""
    if source.is_local or error.status in source.ignored_statuses:
        return False
    return error.temporary or error.status == 401 or not (error.status or str(error) == _NO_PAGE)


def _local_links(url: str) -> list[Link]:
    path = local_path(url)
    if path.suffix == ".whl":
        return [Link(url, url)]
    try:
        links, page = [], path
        if stat.S_ISDIR(path.stat().st_mode):
            folder, page = f"{path.as_uri()}/", path / "index.html"
            links = [Link(folder, f"./{quote(os.fsencode(entry))}") for entry in sorted(os.listdir(path))]
        if page.is_file():
            links += read_page(page.read_bytes(), "text/html", page.as_uri())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise NetworkError("there is nothing at its path", status=404) from None
    except OSError as error:
        raise NetworkError(str(error.strerror)) from None
    except PageError:
        raise NetworkError("its page is not valid HTML") from None
    return links


def offers_in(links: list[Link], name: str, version: str | None = None) -> list[Offer]:
    offers = [_offer(link, name, version) for link in links]
    return [offer for offer in offers if offer]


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


def unreachable(source: Source, error: NetworkError) -> SetupError:
    if source.is_uvs and error.status in (401, 403):
        fix = "Check UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD, or .netrc. "
        fix += f"If the index answers so for what it lacks, give it `ignore-error-codes = [{error.status}]`."
    elif source.is_uvs:
        fix = "Check the network, and that index in uv's configuration or variables."
    elif error.status in (401, 403):
        fix = "Check the credentials in pip's configuration or in .netrc."
    else:
        fix = "Check the network and pip's index, proxy and certificate settings (`pip config debug`), "
        fix += "or use --offline --wheelhouse DIR."
    return SetupError("index_unreachable", f"Could not read the index at {source}: {error}.", fix)
