"""HTTP as pip does it, on the libraries that pip uses: logins, certificates, and the policy for trying again."""

import base64
import http.client
import ipaddress
import os
import shutil
import ssl
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import certifi
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase
from requests.utils import get_netrc_auth
from urllib3.exceptions import HTTPError, InsecureRequestWarning

from .._plumbing.children import Child
from .._plumbing.threads import Stop
from ..version import __version__
from .sources import Source, Sources, invalid_setting, is_on, without_credentials

T = TypeVar("T")

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 12, 1 << 20
_SLOWEST = 500  # bytes a second


class NetworkError(Exception):
    """A request failed. The text says how, and holds no address. With no answer, `status` is 0."""

    def __init__(self, cause: str, *, temporary: bool = False, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.temporary, self.status, self.retry_after = temporary, status, retry_after


class Network:
    def __init__(self, sources: Sources, stop: Stop) -> None:
        self._sources, self._stop = sources, stop
        self._is_impatient = sources.is_impatient  # until a server has answered, a request gets one short try
        self.credentials = Credentials(sources.places)
        self.session = session = requests.Session()
        session.headers["User-Agent"] = f"imprint-setup/{__version__}"
        session.headers["Accept-Encoding"] = "identity"  # sizes and ranges are those of the file itself
        session.auth = self.credentials
        session.trust_env = not ("proxy" in sources.pip or is_on(sources.pip, "no-proxy-env"))
        if "proxy" in sources.pip:
            session.proxies = dict.fromkeys(("http", "https"), sources.pip["proxy"])
        verifying, trusting = _Adapter(sources.pip, verify=True), _Adapter(sources.pip, verify=False)
        session.mount("http://", verifying)
        session.mount("https://", verifying)
        for host in sources.trusted_hosts:
            session.mount(f"https://{host}/", trusting)
            session.mount(f"https://{host}:", trusting)

    def may_list_from(self, url: str) -> bool:
        """Plain HTTP is for this machine and for trusted hosts."""
        parts = urlsplit(url)
        with suppress(ValueError):
            if ipaddress.ip_address(parts.hostname or "").is_loopback:
                return True
        trusted = {"localhost", *map(str.lower, self._sources.trusted_hosts)}
        return parts.scheme == "https" or bool(trusted & {parts.hostname, f"{parts.hostname}:{parts.port}"})

    @contextmanager
    def open(
        self, url: str, timeout: float, headers: dict[str, str], method: str = "GET"
    ) -> Iterator[requests.Response]:
        """A successful response, whose body is not read yet. Anything else is a NetworkError."""
        self._stop.check()
        if self._sources.offline:
            raise NetworkError("--offline was given")
        send = partial(self.session.request, method, url, headers=headers, timeout=timeout, stream=True)
        try:
            response = send()
            if response.status_code == 401 and self.credentials.ask_keyring(url):
                response.close()
                response = send()
        except (OSError, HTTPError, ValueError) as error:
            raise _from_exception(error) from None
        with response:
            if response.status_code >= 300:
                raise from_status(response.status_code, response.headers.get("Retry-After", ""))
            self._is_impatient = False
            yield response

    def blocks(self, response: requests.Response, timeout: float, most: int) -> Iterator[bytes]:
        """The body, of at most `most` bytes.

        Blocks grow on a fast link, where each costs a trip through Python. A thread ends the read of one that drips.
        """
        received, size = 0, _SMALLEST_BLOCK
        done, dripping = threading.Event(), threading.Event()

        def watch() -> None:
            before = 0
            while not done.wait(2 * timeout):
                if received - before < 2 * timeout * _SLOWEST:
                    dripping.set()
                    with suppress(ValueError, RuntimeError, OSError):
                        response.raw.shutdown()
                before = received

        threading.Thread(target=watch, daemon=True).start()
        try:
            start = time.monotonic()
            while block := response.raw.read(size, decode_content="Content-Encoding" in response.headers):
                self._stop.check()
                received += len(block)
                if received > most:
                    raise NetworkError("the server sent more than was announced")
                was_quick = time.monotonic() - start < 0.1
                size = min(_LARGEST_BLOCK, size * 4) if was_quick else max(_SMALLEST_BLOCK, size // 2)
                yield block
                start = time.monotonic()
        except (OSError, HTTPError) as error:
            if not dripping.is_set():
                raise _from_exception(error) from None
        finally:
            done.set()
        if dripping.is_set():
            raise NetworkError("the server sends too slowly", temporary=True)

    def persist(self, attempt: Callable[[float], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Calls `attempt(timeout)` until it works. A try that got well beyond any before it is not counted.

        The timeout starts short, so that a stall is noticed, and grows to pip's, so that a slow mirror is not.
        """
        failures, furthest = 0, progress()
        while True:
            timeout = self._sources.timeout
            if self._is_impatient:
                timeout = min(timeout, 5)
            elif failures < self._sources.retries:
                timeout = min(timeout, 15 * 2**failures)
            try:
                return attempt(timeout)
            except NetworkError as error:
                failures += 1
                if progress() > furthest + 65536:
                    failures, furthest = 0, progress()
                if not error.temporary or failures > self._sources.retries or self._is_impatient:
                    raise
                self._stop.wait(max(error.retry_after, min(30, 0.125 * 2**failures)))


def from_status(status: int, retry_after: str) -> NetworkError:
    phrase = http.client.responses.get(status, "")  # not the server's own, which could say anything
    temporary = status >= 500 or status in (408, 429) or (status == 413 and bool(retry_after))
    pause = 0.0
    with suppress(HTTPError, ValueError, OverflowError):
        pause = min(300, urllib3.Retry().parse_retry_after(retry_after))
    return NetworkError(f"HTTP {status} {phrase}".strip(), temporary=temporary, status=status, retry_after=pause)


def _from_exception(error: BaseException) -> NetworkError:
    """The error in our own words or the system's. The libraries' messages quote addresses."""
    causes = [error]
    while len(causes) < 20 and (inner := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(inner)
    through = " (through the proxy)" if isinstance(error, requests.exceptions.ProxyError) else ""
    for cause in reversed(causes):
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = getattr(cause, "verify_message", "") or "it is not trusted"
            return NetworkError(f"its certificate was refused{through}: {why}")
        if isinstance(cause, TimeoutError):
            return NetworkError(f"it timed out{through}", temporary=True)
        if isinstance(cause, OSError) and isinstance(cause.errno, int) and cause.strerror:
            return NetworkError(f"{cause.strerror}{through}", temporary=True)
    if isinstance(error, ValueError | requests.TooManyRedirects):
        return NetworkError("its address, a redirect or the proxy's address is not valid")
    return NetworkError(f"the connection broke off{through}", temporary=True)


class _Adapter(HTTPAdapter):
    """One TLS context for all connections. It is made on first use, since loading the authorities is slow."""

    def __init__(self, pip: Mapping[str, str], *, verify: bool) -> None:
        super().__init__(pool_maxsize=32)
        self._pip, self._verify = pip, verify

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> tuple[Any, Any]:
        host, settings = super().build_connection_pool_key_attributes(request, self._verify)
        if host["scheme"] == "https":
            settings["ssl_context"] = self._tls
        return host, settings

    def proxy_manager_for(self, proxy: str, **settings: Any) -> Any:
        if proxy.lower().startswith("https:"):
            settings["proxy_ssl_context"] = self._tls
        return super().proxy_manager_for(proxy, **settings)  # type: ignore[no-untyped-call, unused-ignore]

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The context has it all. The base class would load the authorities again for each connection."""

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        try:
            if self._verify:
                named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE", "")
                context = _verifying_context(os.path.expanduser(self._pip.get("cert", named)))
            else:
                warnings.simplefilter("ignore", InsecureRequestWarning)
                context = urllib3.util.create_urllib3_context(cert_reqs=ssl.CERT_NONE)
            if "client-cert" in self._pip:
                context.load_cert_chain(os.path.expanduser(self._pip["client-cert"]))
        except (OSError, ValueError) as error:
            cause = type(error).__name__
            raise invalid_setting(f"A certificate of pip's or in REQUESTS_CA_BUNDLE is unusable ({cause}).") from error
        return context


def _verifying_context(authority: str) -> ssl.SSLContext:
    """It trusts certifi's authorities, the system's, and the one in this file or folder."""
    # Not create_default_context(): from Python 3.13 it refuses company authorities that pip accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    system = ssl.get_default_verify_paths()
    if sys.platform == "linux" and (system.cafile or system.capath):
        context.set_default_verify_paths()  # truststore would read them for each connection
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())
    if os.path.isdir(authority):
        context.load_verify_locations(capath=authority)
    elif authority:
        context.load_verify_locations(authority)
    return context


class Credentials(AuthBase):
    """Finds the user and password for a request where pip would: in its address, an index's, .netrc or the keyring."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._from_keyring: dict[str, tuple[str, str] | None] = {}  # by host
        self._asking = threading.Lock()

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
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
