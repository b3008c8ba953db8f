"""Finds the user and password for a request where pip would: in its address, an index's, .netrc or the keyring."""

import base64
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from urllib.parse import unquote, urlsplit, urlunsplit

from requests import PreparedRequest
from requests.auth import AuthBase
from requests.utils import get_netrc_auth

from .._plumbing.children import Child
from .source import Source


class Credentials(AuthBase):
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._from_keyring: dict[str, tuple[str, str] | None] = {}  # by host
        self._asking = threading.Lock()

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        login = ":".join(self.find(str(request.url)) or ())
        request.url = without_credentials(str(request.url))
        if login:
            encoded = login.encode("latin-1" if max(login) <= "\xff" else "utf-8", "replace")
            request.headers["Authorization"] = f"Basic {base64.b64encode(encoded).decode()}"
        return request

    def find(self, url: str) -> tuple[str, str] | None:
        """The user and password for this address, if there are any."""
        if any(source.authenticate == "never" and _lies_under(url, source.url) for source in self._sources):
            return None
        if self._from_keyring.get(_host(url)):
            return self._from_keyring[_host(url)]
        token = None  # a user without a password, which counts only if .netrc has nothing
        for parts in (urlsplit(url), urlsplit(self._source_of(url))):
            if parts.password is not None:
                return unquote(parts.username or ""), unquote(parts.password)
            if parts.username and not token:
                token = (unquote(parts.username), "")
        return get_netrc_auth(url) or token

    def ask_keyring(self, url: str) -> bool:
        """Looks up the host's login after a refusal, once. Says whether the keyring has one to try."""
        host, source = _host(url), self._source_of(url)
        user = unquote(urlsplit(source).username or urlsplit(url).username or "")
        with self._asking:
            if host not in self._from_keyring:
                index = without_credentials(source).rstrip("/") + "/"
                self._from_keyring[host] = _keyring(index, user) or _keyring(host, user)
        return self._from_keyring[host] is not None

    def _source_of(self, url: str) -> str:
        """The nearest configured address that this one lies under; else the first on its host that names a user."""
        above = [source.url for source in self._sources if _lies_under(url, source.url)]
        if above:
            return max(above, key=lambda address: len(urlsplit(address).path))
        for source in self._sources:
            if _host(source.url) == _host(url) and urlsplit(source.url).username:
                return source.url
        return url


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))


def _lies_under(url: str, address: str) -> bool:
    return _host(url) == _host(address) and urlsplit(url).path.startswith(urlsplit(address).path.rstrip("/") + "/")


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()


def _keyring(service: str, user: str) -> tuple[str, str] | None:
    with suppress(Exception):  # it is optional, and its back ends fail in ways of their own
        found = import_module("keyring").get_credential(service, user or None)
        if found:
            return found.username, found.password
    program = shutil.which("keyring")
    if program and user:
        with suppress(OSError, ValueError):
            run = Child([program, "get", service, user], timeout=60).wait()
            if run.code == 0:
                return user, run.text.rstrip("\r\n")
    return None
