"""Lists the wheels that the sources offer."""

import json
import os
import re
import stat
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .._plumbing.threads import Stop
from ..errors import SetupError
from ..packages import canonical
from ..versions import same_version
from .network import Network, NetworkError
from .source import Role, Source, local_path
from .sources import Sources

JSON = "application/vnd.pypi.simple.v1+json"
_LARGEST_PAGE = 100 << 20
_LARGEST_WHEEL = 1 << 40
_NO_PAGE = "its answer is not a package index page (does the network want you to sign in?)"
_same_version = lru_cache(maxsize=1024)(same_version)


class PageError(Exception):
    """This is no index page."""


@dataclass(frozen=True)
class Link:
    base: str
    href: str
    sha256: str | None = None  # as the source claims it; only the bytes are ever trusted
    size: int | None = None
    requires_python: str = ""
    is_yanked: bool = False
    has_metadata: bool = False

    @property
    def filename(self) -> str:
        return unquote(self.href.partition("#")[0].partition("?")[0].rpartition("/")[2])


def read_page(content: bytes, kind: str, url: str) -> list[Link]:
    try:
        if kind.lower().startswith(JSON):
            files = json.loads(content)["files"]
            return [_from_json(file, url) for file in files if isinstance(file, dict) and _text(file, "url")]
        parser = _Anchors(url)
        parser.feed(content.decode(errors="replace"))
        return [_from_html(anchor, parser.base) for anchor in parser.anchors if anchor.get("href")]
    except (ValueError, TypeError, KeyError, RecursionError, AssertionError):
        raise PageError from None


def _from_json(file: dict[str, Any], url: str) -> Link:
    hashes, size = file.get("hashes"), file.get("size")
    sha256 = _text(hashes, "sha256") if isinstance(hashes, dict) else ""
    return Link(
        base=url,
        href=file["url"],
        sha256=sha256.lower() or None,
        size=size if isinstance(size, int) and 0 < size < 1 << 40 else None,
        requires_python=_text(file, "requires-python"),
        is_yanked=bool(file.get("yanked")),
        has_metadata=bool(file.get("core-metadata") or file.get("dist-info-metadata")),
    )


def _from_html(anchor: dict[str, str | None], base: str) -> Link:
    href = _text(anchor, "href")
    algorithm, _, value = href.partition("#")[2].partition("&")[0].partition("=")
    return Link(
        base=base,
        href=href,
        sha256=value.lower() if algorithm == "sha256" and value else None,
        requires_python=_text(anchor, "data-requires-python"),
        is_yanked="data-yanked" in anchor,
        has_metadata=bool(anchor.get("data-core-metadata") or anchor.get("data-dist-info-metadata")),
    )


def _text(values: dict[str, Any], name: str) -> str:
    value = values.get(name)
    return value if isinstance(value, str) else ""


class _Anchors(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.base = url
        self.anchors: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.anchors.append(dict(attrs))
        elif tag == "base":
            self.base = dict(attrs).get("href") or self.base


@dataclass(frozen=True)
class Offer:
    link: Link
    url: str
    version: Version
    tags: frozenset[Tag]

    @property
    def path(self) -> Path | None:
        if self.url.startswith("file:"):
            return local_path(self.url)
        return None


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
            found = _may_include_locked_wheel(claimed, hashes)
            if hashes and claimed.issuperset(hashes):
                break
        if found:  # then it does not matter that an index for other packages is down
            asked = [source for source in asked if source.role not in (Role.RANKED, Role.SPARE)]
        self.raise_unless_answered(asked, name, found=bool(offers))
        return offers

    def raise_unless_answered(self, asked: list[Source], name: str, *, found: bool) -> None:
        """Raises an error if a source is down; or if nothing was `found`, and one refused or an address is malformed.

        A refusal counts only then, since some indexes say 403 for what they lack.
        """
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
        """All of them; or with --offline, the local ones."""
        return [offer for offer in offers if offer.path or not self.sources.offline]

    def size(self, offer: Offer) -> int | None:
        if offer.link.size:
            return offer.link.size
        headers = {"Accept-Encoding": "identity"}
        with suppress(NetworkError, KeyError, ValueError), self.network.open(offer.url, 5, headers, "HEAD") as response:
            size = int(response.headers["Content-Length"])
            if 0 < size < _LARGEST_WHEEL:
                return size
        return None

    def page(self, source: Source, name: str) -> Page:
        """The source's page for a name. Each is read once, and a source that is down is not asked again."""
        url = source.url
        if source.is_index:
            url = f"{url.rstrip('/')}/{name}/"
        with self._reading.setdefault(url, threading.Lock()):
            if url not in self._pages:
                if source in self._down:
                    return Page([], self._down[source])
                self._pages[url] = self._read_page(source, url)
            page = self._pages[url]
            if page.error and _is_down(source, page.error):
                self._down[source] = page.error
            return page

    def _read_page(self, source: Source, url: str) -> Page:
        try:
            if source.is_local:
                return Page(_local_links(url))
            return Page(self._remote_links(source, url))
        except NetworkError as error:
            return Page([], error)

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
        if _looks_like_sign_in_page(content, links):
            raise NetworkError(_NO_PAGE)
        return links


def _may_include_locked_wheel(claimed: set[str | None], locked: Collection[str]) -> bool:
    """Whether wheels with these hashes may include one that the pin accepts. None is a hash that was not given."""
    if not claimed:
        return False
    if not locked or None in claimed:
        return True
    return not claimed.isdisjoint(locked)


def _looks_like_sign_in_page(content: bytes, links: list[Link]) -> bool:
    if any(link.filename.endswith((".whl", ".gz", ".zip")) for link in links):
        return False
    return re.search(rb"<form|<script|http-equiv|log ?in|sign ?in", content, re.IGNORECASE) is not None


def _is_down(source: Source, error: NetworkError) -> bool:
    """Whether the source would fail for any other name too."""
    if source.is_local or error.status in source.ignored_statuses:
        return False
    if error.temporary or error.status == 401:
        return True
    return not error.status and str(error) != _NO_PAGE


def _local_links(url: str) -> list[Link]:
    path = local_path(url)
    if path.suffix == ".whl":
        return [Link(url, url)]
    try:
        links = []
        page = path
        if stat.S_ISDIR(path.stat().st_mode):
            folder = f"{path.as_uri()}/"
            page = path / "index.html"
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
    """The wheels of this package among the links; with a `version`, only those of that release."""
    offers = []
    for link in links:
        offer = _offer(link, name, version)
        if offer:
            offers.append(offer)
    return offers


def _offer(link: Link, name: str, version: str | None) -> Offer | None:
    filename = link.filename
    parts = filename.split("-")
    if len(parts) < 5 or canonical(parts[0]) != name:
        return None
    if version and not _same_version(parts[1], version):
        return None
    try:
        url = urldefrag(urljoin(link.base, link.href)).url
        _, parsed_version, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    if not _may_link_to(link.base, url):
        return None
    if not re.fullmatch(r"[\w.+!-]{1,250}", filename, re.ASCII):
        return None
    return Offer(link, url, parsed_version, tags)


def _may_link_to(page_url: str, url: str) -> bool:
    """Only a local page may link to a local file."""
    if url.startswith("file:"):
        return page_url.startswith("file:")
    return url.startswith(("http:", "https:"))


def unreachable(source: Source, error: NetworkError) -> SetupError:
    if source.is_uvs and error.status in (401, 403):
        fix = "Check UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD, or .netrc. "
        fix += f"If the index answers so for what it lacks, give it `ignore-error-codes = [{error.status}]`."
    elif source.is_uvs:
        fix = "Check the network, and that index in uv's configuration; or use --offline --wheelhouse DIR."
    elif error.status in (401, 403):
        fix = "Check the credentials in pip's configuration or in .netrc."
    else:
        fix = "Check the network and pip's index, proxy and certificate settings (`pip config debug`), "
        fix += "or use --offline --wheelhouse DIR."
    return SetupError("index_unreachable", f"Could not read the index at {source}: {error}.", fix)
