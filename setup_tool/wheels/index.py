"""Lists the wheels that the sources offer."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Self

import httpx2
import msgspec
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from unearth import Link, collector

from ..errors import SetupError
from ..lockfile.lock import same_version
from ..packages import canonical
from ..parallel import Stop
from .network import NetworkError, open_client, persist
from .sources import Source, Sources

_JSON = "application/vnd.pypi.simple.v1+json"
_same_version = lru_cache(maxsize=1024)(same_version)


class Offer(msgspec.Struct, frozen=True):
    link: Link
    version: Version
    tags: frozenset[Tag]

    @property
    def sha256(self) -> str | None:
        """As the source claims it. Only the bytes are ever trusted."""
        return next((value.lower() for value in (self.link.hash_option or {}).get("sha256", ())), None)


class Index:
    def __init__(self, sources: Sources, stop: Stop | None = None) -> None:
        self.sources = sources
        self.stop = stop or Stop()
        self.client = open_client(sources)
        self.failures: dict[Source, str] = {}  # a source that is down is not asked again
        self._pages: dict[str, list[Link]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def by_source(self, name: str, version: str | None = None) -> Iterator[list[Offer]]:
        """Each source's wheels in turn. A source is asked only when the caller gets that far."""
        for source in self.sources.places:
            try:
                links = [] if source in self.failures else self._links(source, name)
            except NetworkError as error:
                self.failures[source] = str(error)
            else:
                yield [offer for link in links if (offer := _offer(link, name, version))]

    def everything(self, name: str, version: str | None = None) -> list[Offer]:
        """All sources' wheels, or an error: a partial list would mislead."""
        offers = [offer for found in self.by_source(name, version) for offer in found]
        self.raise_if_unreachable()
        return offers

    def raise_if_unreachable(self) -> None:
        for source, cause in list(self.failures.items()):
            raise SetupError(
                "index_unreachable",
                f"Could not read {source.url}: {cause}.",
                "Check the credentials in pip's configuration or in .netrc."
                if cause.startswith(("HTTP 401", "HTTP 403"))
                else "Check the network and pip's index, proxy and certificate settings (`pip config debug`), "
                "or use --offline --wheelhouse DIR.",
            )

    def size(self, offer: Offer) -> int | None:
        if offer.link.is_file:
            return offer.link.file_path.stat().st_size
        try:
            response = self.client.head(offer.link.url_without_fragment, timeout=5)
            return (int(response.headers["Content-Length"]) or None) if response.is_success else None
        except (httpx2.HTTPError, httpx2.InvalidURL, KeyError, ValueError):
            return None

    def _links(self, source: Source, name: str) -> list[Link]:
        location = Link(f"{source.url.rstrip('/')}/{name}/" if source.is_index else source.url)
        if location.url not in self._pages:
            self._pages[location.url] = self._read(location)
        return self._pages[location.url]

    def _read(self, location: Link) -> list[Link]:
        if location.is_file:
            path = location.file_path
            expand = path.is_dir() and not (path / "index.html").is_file()
            return list(collector.collect_links_from_location(self.client, location, expand))  # type: ignore[arg-type]
        if not collector.is_secure_origin(self.client, location):  # type: ignore[arg-type]
            raise NetworkError("it is plain HTTP, and its host is not among pip's trusted hosts")
        if location.is_wheel:
            return [location]
        # Not the library's collector: it reports a refused password or a 503 as "no such package".
        return persist(lambda timeout: self._page(location, timeout), self.sources, self.stop)

    def _page(self, location: Link, timeout: float) -> list[Link]:
        accept = {"Accept": f"{_JSON}, text/html; q=0.1"}
        response = self.client.get(location.url, headers=accept, timeout=timeout)
        if response.status_code == 404:
            return []
        kind = response.raise_for_status().headers.get("Content-Type", "")
        page = collector.IndexPage(Link(str(response.url)), response.content, response.encoding, kind)
        parse = collector.parse_json_response if kind.startswith(_JSON) else collector.parse_html_page
        try:
            return list(parse(page))
        except (ValueError, TypeError, AttributeError):
            raise NetworkError("its answer is not a package index page") from None


def _offer(link: Link, name: str, version: str | None) -> Offer | None:
    filename = link.filename
    parts = filename.split("-")
    if len(parts) < 5 or canonical(parts[0]) != name or (version and not _same_version(parts[1], version)):
        return None
    try:
        _, parsed, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    return Offer(link, parsed, tags)
