"""Lists the wheels that the sources offer."""

import json
import os
import re
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote, unquote, urldefrag, urljoin, urlsplit

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .._plumbing.threads import Stop
from ..errors import SetupError
from ..packages import canonical
from ..versions import same_version
from .network import Network, NetworkError
from .sources import Role, Source, Sources, invalid_setting, local_path

JSON = "application/vnd.pypi.simple.v1+json"
_FOR_A_PAGE = {"Accept": f"{JSON}, text/html; q=0.1", "Accept-Encoding": "gzip, deflate"}
_LARGEST_PAGE = 100 << 20
_LARGEST_SIZE = 1 << 40  # that a source is believed
_NO_PAGE = "its answer is not a package index page (does the network want you to sign in?)"
_SIGN_IN = re.compile(rb"<form|<script|http-equiv|log ?in|sign ?in", re.IGNORECASE)
_WHEEL_NAME = re.compile(r"(?=.{,250}$)([\w.]+)-([\w.+!]+)-[\w.+!-]+\.whl", re.ASCII)  # it will name a file of ours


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


@dataclass(frozen=True)
class Offer:
    """A link to a wheel that may be followed."""

    link: Link
    url: str
    version: Version
    tags: frozenset[Tag]

    @property
    def name(self) -> str:
        return self.link.filename

    @property
    def path(self) -> Path | None:
        return local_path(self.url) if self.url.startswith("file:") else None


class Page(NamedTuple):
    """What one source says about one name."""

    links: list[Link]
    error: NetworkError | None = None


class Index:
    """All the sources as one. Each page is read once, and a source that is down is not asked again."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.stop = Stop()
        self.network = Network(sources, self.stop)
        self._down: dict[Source, Page] = {}
        self._pages: dict[str, Page] = {}
        self._sizes: dict[str, int | None] = {}
        self._reading: dict[str, threading.Lock] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.network.session.close()

    def offers(self, source: Source, name: str, version: str | None = None) -> list[Offer]:
        """The source's wheels of this package or release. With --offline, only the local ones."""
        offers = offers_in(self.page(source, name).links, name, version)
        return [offer for offer in offers if offer.path or not self.sources.offline]

    def everything(self, name: str, version: str, hashes: Collection[str]) -> list[Offer]:
        """A pin's wheels, from any source; or an error, where a partial list would mislead."""
        offers: list[Offer] = []
        asked = []
        found = False  # a wheel that the pin may accept
        for source in self.sources.in_order_for(name):
            if found and source.role is Role.SPARE and source not in self.sources.named_by(name):
                continue
            asked.append(source)
            offers += self.offers(source, name, version)
            claimed = {offer.link.sha256 for offer in offers}
            found = bool(claimed & {None, *hashes} if hashes else claimed)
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
        for source in sorted(asked, key=lambda source: source not in self._down):
            error = self.page(source, name).error
            counts = source in self._down or not found
            if error and counts and error.status not in (404, 410, *source.ignored_statuses):
                raise unreachable(source, error)
        if self.sources.malformed and not found:
            message = "An index or find-links address is neither a valid http, https or file URL, nor a folder."
            raise invalid_setting(f"{message} Special characters in a password need %-encoding.")

    def size(self, offer: Offer) -> int | None:
        """As its page or its server announces it."""
        if offer.url not in self._sizes and not offer.link.size:
            self._sizes[offer.url] = None
            with suppress(NetworkError, KeyError, ValueError), self.network.open(offer.url, 5, {}, "HEAD") as head:
                self._sizes[offer.url] = _plausible(int(head.headers["Content-Length"]))
        return offer.link.size or self._sizes[offer.url]

    def page(self, source: Source, name: str) -> Page:
        url = f"{source.url.rstrip('/')}/{name}/" if source.is_index else source.url
        with self._reading.setdefault(url, threading.Lock()):
            if url not in self._pages:
                self._pages[url] = self._down.get(source) or self._read(source, url)
            return self._pages[url]

    def _read(self, source: Source, url: str) -> Page:
        try:
            if not (source.is_local or source.is_uvs or self.network.may_list_from(url)):  # uv has no such rule
                raise NetworkError("it is plain HTTP, and its host is not among pip's trusted hosts")
            if urlsplit(url).path.endswith(".whl"):
                return Page([Link(url, url)])
            return Page(_local_links(url) if source.is_local else self._remote_links(source, url))
        except NetworkError as error:
            is_for_any_name = error.temporary or error.status in (0, 401)
            if is_for_any_name and not source.is_local and error.status not in source.ignored_statuses:
                self._down[source] = Page([], error)
            return Page([], error)

    def _remote_links(self, source: Source, url: str) -> list[Link]:
        network, credentials = self.network, self.network.credentials
        if source.authenticate == "always" and not (credentials.find(url) or credentials.ask_keyring(url)):
            raise NetworkError('it has `authenticate = "always"`, and no password was found', status=401)

        def fetch(timeout: float) -> list[Link]:
            with network.open(url, timeout, _FOR_A_PAGE) as response:
                content = b"".join(network.blocks(response, timeout, _LARGEST_PAGE))
            links = read_page(content, response.headers.get("Content-Type", ""), response.url)
            if not any(link.filename.endswith((".whl", ".gz", ".zip")) for link in links) and _SIGN_IN.search(content):
                raise NetworkError(_NO_PAGE, status=200)
            return links

        return network.persist(fetch)


def _local_links(url: str) -> list[Link]:
    """Those of a page; or the files in a folder, and the links of its index.html."""
    path = local_path(url)
    try:
        if path.is_file():
            return read_page(path.read_bytes(), "text/html", url)
        folder = f"{path.as_uri()}/"
        links = [Link(folder, f"./{quote(os.fsencode(entry))}") for entry in sorted(os.listdir(path))]
        if (path / "index.html").is_file():
            links += _local_links(f"{folder}index.html")
        return links
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise NetworkError("there is nothing at its path", status=404) from None
    except OSError as error:
        raise NetworkError(str(error.strerror)) from None


def read_page(content: bytes, kind: str, url: str) -> list[Link]:
    try:
        if kind.lower().startswith(JSON):
            return [_link(file, url) for file in json.loads(content)["files"] if isinstance(file, dict)]
        page = _HtmlPage(url)
        page.feed(content.decode(errors="replace"))
        return page.links
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, AssertionError):
        raise NetworkError(_NO_PAGE, status=200) from None


class _HtmlPage(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.base = url
        self.links: list[Link] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href = dict(attrs).get("href")
        if href and tag == "base":
            self.base = href
        elif href and tag == "a":  # its `data-` attributes have the names of a JSON page's keys
            file: dict[str, Any] = {name.removeprefix("data-"): value for name, value in attrs}
            file |= {"url": href, "hashes": dict(parse_qsl(href.partition("#")[2])), "yanked": "yanked" in file}
            self.links.append(_link(file, self.base))


def _link(file: dict[str, Any], base: str) -> Link:
    hashes = file.get("hashes")
    sha256 = hashes.get("sha256") if isinstance(hashes, dict) else None
    return Link(
        base=base,
        href=str(file.get("url")),
        sha256=str(sha256 or "").lower() or None,
        size=_plausible(file.get("size")),
        requires_python=str(file.get("requires-python") or ""),
        is_yanked=bool(file.get("yanked")),
        has_metadata=bool(file.get("core-metadata") or file.get("dist-info-metadata")),
    )


def _plausible(size: object) -> int | None:
    return size if isinstance(size, int) and 0 < size < _LARGEST_SIZE else None


def offers_in(links: list[Link], name: str, version: str | None = None) -> list[Offer]:
    """The wheels of this package among the links; with a `version`, only those of that release."""
    offers = []
    for link in links:
        parts = _WHEEL_NAME.fullmatch(link.filename)
        if not parts or canonical(parts[1]) != name or (version and not same_version(parts[2], version)):
            continue
        with suppress(ValueError):
            url = urldefrag(urljoin(link.base, link.href)).url
            _, release, _, tags = parse_wheel_filename(link.filename)
            # Only a local page may link to a local file.
            if url.startswith(("http:", "https:")) or (url.startswith("file:") and link.base.startswith("file:")):
                offers.append(Offer(link, url, release, tags))
    return offers


def unreachable(source: Source, error: NetworkError) -> SetupError:
    settings = "uv's configuration" if source.is_uvs else "`pip config debug`"
    fix = f"Check the network, and the index, proxy and certificates in {settings}; or use --offline --wheelhouse DIR."
    if error.status in (401, 403):
        fix = f"Check its login in {settings} or in .netrc."
        if source.is_uvs:
            fix += " It can be in UV_INDEX_<NAME>_USERNAME and _PASSWORD. `ignore-error-codes` passes over a refusal."
    return SetupError("index_unreachable", f"Could not read the index at {source}: {error}.", fix)
