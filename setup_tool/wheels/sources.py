"""Where wheels come from: pip's configuration, as the command line and the lock amend it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .._plumbing.redaction import safe_address
from ..errors import SetupError
from ..options import Options
from .pip_config import pip_settings
from .uv_config import uv_indexes

_MOST_RETRIES, _LONGEST_TIMEOUT = 1000, 86400


@dataclass(frozen=True)
class Source:
    url: str
    is_index: bool  # otherwise a folder or a page of links

    def __str__(self) -> str:
        if self.is_local and os.path.exists(local_path(self.url)):
            return str(local_path(self.url))
        return "a folder that does not exist" if self.is_local else safe_address(self.url)

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


@dataclass(frozen=True)
class Sources:
    places: tuple[Source, ...]  # in the order to ask them
    offline: bool = False
    trusted_hosts: tuple[str, ...] = ()
    proxy: str | None = None
    proxy_variables: bool = True
    cert: str | None = None
    client_cert: str | None = None
    timeout: float = 15.0
    retries: int = 5
    malformed: bool = False  # an address was left out, as pip would leave it


def configured_sources(
    options: Options,
    prefix: str = sys.prefix,
    file_options: Sequence[tuple[str, str]] = (),
    *,
    for_locking: bool = False,
) -> Sources:
    """`file_options` are those of a lock or a requirements file.

    To install, the file's sources come last: the hashes decide what is installed. `for_locking`, the sources decide
    what is pinned. So the file's index replaces pip's, and the folders that only this machine's pip knows are left out.
    """
    pip = pip_settings(prefix)

    def from_file(name: str) -> list[str]:
        return [value for option, value in file_options if option == name]

    index, extras = pip.get("index-url"), pip.get("extra-index-url", "").split()
    if index is None and not options.index_url:
        index, uv_extras = uv_indexes()
        extras += uv_extras
    links = pip.get("find-links", "").split()
    if for_locking:
        links, extras = [], [url for url in extras if url.startswith(("http:", "https:"))]
        if from_file("index-url"):
            index, extras = from_file("index-url")[-1], []
    indexes = [options.index_url or index or _default_index(), *extras]
    if _is_on(pip, "no-index") and not options.index_url:
        indexes = []
    if not for_locking:
        indexes += from_file("index-url")
    indexes += from_file("extra-index-url")
    if from_file("no-index") and not options.index_url:
        indexes = []

    wheelhouse = [str(_existing(options.wheelhouse))] if options.wheelhouse else []
    found = [_source(url, False) for url in wheelhouse + links]
    found += [_source(url, True) for url in indexes]
    found += [_source(url, False) for url in from_file("find-links")]
    places = [source for source in found if source and (source.is_local or not options.offline)]
    return Sources(
        places=tuple(dict.fromkeys(places)),
        offline=options.offline,
        trusted_hosts=(*pip.get("trusted-host", "").split(), *from_file("trusted-host")),
        proxy=pip.get("proxy"),
        proxy_variables=not (pip.get("proxy") or _is_on(pip, "no-proxy-env")),
        cert=pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"),
        client_cert=pip.get("client-cert"),
        timeout=_number(pip, "timeout", 15, _LONGEST_TIMEOUT) or 15,
        retries=int(_number(pip, "retries", 5, _MOST_RETRIES)),
        malformed=None in found,
    )


def local_path(url: str) -> Path:
    parts = urlsplit(url)
    share = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    return Path(url2pathname(share + parts.path))


def _default_index() -> str:
    from pip._internal.models.index import PyPI  # pip has no public way to ask for it

    return str(PyPI.simple_url)


def _existing(wheelhouse: Path) -> Path:
    if not wheelhouse.is_dir():
        raise SetupError(
            "wheelhouse_missing",
            f"There is no folder {wheelhouse}.",
            "Point --wheelhouse at a folder of wheels, such as one that `imprint-setup bundle` made.",
        )
    return wheelhouse


def _source(location: str, is_index: bool) -> Source | None:
    """None if it is neither an address nor a path."""
    try:
        if "://" not in location and not location.startswith("file:"):
            path = os.path.abspath(os.path.expanduser(location))
            is_path = os.path.exists(path) or not (is_index or "@" in location)
            return Source(Path(path).as_uri(), is_index) if is_path else None
        parts = urlsplit(location)
        if parts.scheme == "file":
            return Source(local_path(location).absolute().as_uri(), is_index)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Source(location, is_index)
    except (ValueError, OSError):
        pass
    return None


def _is_on(pip: dict[str, str], name: str) -> bool:
    return pip.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def _number(pip: dict[str, str], name: str, default: float, most: float) -> float:
    try:
        return min(most, max(0.0, float(pip.get(name, default))))
    except ValueError:
        raise SetupError(
            "pip_config_invalid", f"pip's `{name}` is not a number.", "Find it with `pip config debug`."
        ) from None
