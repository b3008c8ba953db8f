"""The places that wheels come from, the part that each plays among the others, and their addresses."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit
from urllib.request import url2pathname

from .._plumbing.redaction import printable, safe_address
from ..errors import SetupError
from ..messages import Finding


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


@dataclass(frozen=True)
class Sources:
    places: tuple[Source, ...]  # in the order to ask them
    named: Mapping[str, Sequence[Source]] = field(default_factory=dict)  # by the packages in `[tool.uv.sources]`
    only_uv_can_rank: bool = False  # as under an `index-strategy`
    offline: bool = False
    pip: Mapping[str, str] = field(default_factory=dict)  # its settings, which name the proxy and the certificates
    trusted_hosts: tuple[str, ...] = ()
    timeout: float = 15.0
    retries: int = 5
    is_impatient: bool = False  # an application's start is waiting, and may have no network
    malformed: bool = False  # an address was left out, as pip would leave it
    problems: tuple[SetupError, ...] = ()  # with uv's configuration. They stop only `lock`
    passed_over: tuple[Finding, ...] = ()  # for `lock` to warn of

    def having(self, *roles: Role) -> list[Source]:
        return [source for source in self.places if source.role in roles]

    def named_by(self, name: str) -> list[Source]:
        """The indexes that this package names, under any marker."""
        named = [source.url for source in self.named.get(name, ())]
        return [source for source in self.places if source.url in named]

    def in_order_for(self, name: str) -> list[Source]:
        """Every source. The indexes that the package names come before the other indexes."""
        folders = takewhile(lambda source: source.role in (Role.WHEELHOUSE, Role.LINKS), self.places)
        return list(dict.fromkeys([*folders, *self.named_by(name), *self.places]))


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


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))


def is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def invalid_setting(message: str) -> SetupError:
    return SetupError("pip_config_invalid", message, "Correct it. `pip config debug` shows where pip's settings are.")
