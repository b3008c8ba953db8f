"""Reads the links on an index's page, in JSON or HTML. A page is outside text: any part of it can be malformed."""

import json
from dataclasses import dataclass
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote

JSON = "application/vnd.pypi.simple.v1+json"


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
