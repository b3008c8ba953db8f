"""One place that wheels come from, and the part that it plays among the others."""

import os
from contextlib import suppress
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
    url: str  # empty for a malformed address, which is never shown: it can hide a password anywhere
    is_index: bool  # otherwise a folder or a page of links
    role: Role
    is_uvs: bool = False
    authenticate: str = "auto"  # or uv's `always` or `never`
    ignored_statuses: tuple[int, ...] = ()  # they mean what 404 does
    name: str | None = field(default=None, compare=False)  # in uv's configuration

    def __str__(self) -> str:
        if self.is_local:
            path = local_path(self.url)
            return str(path) if os.path.exists(path) else "a folder that does not exist"
        if self.name:
            return f"{safe_address(self.url)} ({printable(self.name)[:40]})"
        return safe_address(self.url)

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


def as_url(location: str, is_index: bool, folder: str | Path = "") -> str | None:
    """None if it is neither an address nor a path. A relative path starts at `folder`."""
    with suppress(ValueError, OSError):
        if location.startswith("file:"):
            return local_path(location).absolute().as_uri()
        if "://" in location:
            parts = urlsplit(location)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return location
        elif location.strip():
            path = os.path.abspath(os.path.join(folder, os.path.expanduser(location)))
            if os.path.exists(path) or not (is_index or "@" in location):
                return Path(path).as_uri()
    return None


def local_path(url: str) -> Path:
    parts = urlsplit(url)
    share = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    return Path(url2pathname(share + parts.path))
