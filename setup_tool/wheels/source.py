"""One place that wheels come from, and the part that it plays among the others."""

import os
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .._plumbing.redaction import printable, safe_address


class Role(Enum):
    WHEELHOUSE = auto()  # adds its wheels to those of any index
    LINKS = auto()  # likewise, except for a package that names its index
    RANKED = auto()  # uv's: the first that has a name serves it
    MERGED = auto()  # the default index and pip's extra ones, which together rank last
    SPARE = auto()  # serves a package that names it, and a locked hash that no other source has


@dataclass(frozen=True)
class Source:
    url: str
    is_index: bool  # otherwise a folder or a page of links
    role: Role
    is_uvs: bool = False
    needs_login: bool = False
    refuses_login: bool = False  # no password may be sent to it
    ignored_statuses: tuple[int, ...] = ()  # they mean what 404 does
    name: str | None = field(default=None, compare=False)  # in uv's configuration

    def __str__(self) -> str:
        if self.is_local and os.path.exists(local_path(self.url)):
            return str(local_path(self.url))
        place = "a folder that does not exist" if self.is_local else safe_address(self.url)
        return f"{place} ({printable(self.name)[:40]})" if self.name else place

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


def as_url(location: str, is_index: bool) -> str | None:
    """None if it is neither an address nor a path."""
    try:
        if is_path(location):
            path = os.path.abspath(os.path.expanduser(location))
            is_likely = os.path.exists(path) or not (is_index or "@" in location)
            return Path(path).as_uri() if is_likely else None
        parts = urlsplit(location)
        if parts.scheme == "file":
            return local_path(location).absolute().as_uri()
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return location
    except (ValueError, OSError):
        pass
    return None


def is_path(location: str) -> bool:
    return "://" not in location and not location.startswith("file:")


def local_path(url: str) -> Path:
    parts = urlsplit(url)
    share = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    return Path(url2pathname(share + parts.path))
