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


class Credentials(AuthBase):
    def __init__(self, addresses: Sequence[str], anonymous: Sequence[str] = ()) -> None:
        """Nothing under one of the `anonymous` addresses gets a password."""
        self._anonymous = tuple(without_credentials(each).rstrip("/") + "/" for each in anonymous)
        self._addresses = addresses
        self._from_keyring: dict[str, tuple[str, str] | None] = {}
        self._asking = threading.Lock()

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        url = str(request.url)
        request.url = without_credentials(url)
        found = self.find(url)
        if found:
            request.headers["Authorization"] = _basic_authorization(found)
        return request

    def ask_keyring(self, url: str) -> bool:
        """Looks up the host's login after a refusal, once. Says whether the keyring has one to try."""
        host = _host(url)
        with self._asking:
            if host not in self._from_keyring:
                source = self._source_of(url)
                user = unquote(urlsplit(source).username or urlsplit(url).username or "")
                index = without_credentials(source).rstrip("/") + "/"
                self._from_keyring[host] = _keyring(index, user) or _keyring(host, user)
        return self._from_keyring[host] is not None

    def find(self, url: str) -> tuple[str, str] | None:
        """The user and password for this address, if there are any."""
        if without_credentials(url).startswith(self._anonymous):
            return None
        from_keyring = self._from_keyring.get(_host(url))
        if from_keyring:
            return from_keyring
        token = None  # a user without a password, which counts only if .netrc has nothing
        for parts in (urlsplit(url), urlsplit(self._source_of(url))):
            if parts.username is None:
                continue
            if parts.password is not None:
                return unquote(parts.username), unquote(parts.password)
            if token is None:
                token = (unquote(parts.username), "")
        return get_netrc_auth(url) or token

    def _source_of(self, url: str) -> str:
        """The nearest configured address that this one lies under; else the first on its host that names a user."""
        same_host = [address for address in self._addresses if _host(address) == _host(url)]
        above = [address for address in same_host if _lies_under(url, address)]
        if above:
            return max(above, key=lambda address: len(urlsplit(address).path))
        for address in same_host:
            if urlsplit(address).username:
                return address
        return url


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))


def _basic_authorization(login: tuple[str, str]) -> str:
    pair = ":".join(login)
    encoding = "latin-1" if max(pair) <= "\xff" else "utf-8"
    return "Basic " + base64.b64encode(pair.encode(encoding, "replace")).decode()


def _lies_under(url: str, address: str) -> bool:
    return urlsplit(url).path.startswith(urlsplit(address).path.rstrip("/") + "/")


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
