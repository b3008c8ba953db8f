"""HTTP as pip does it, on the libraries that pip uses, and the policy for trying again."""

import email.utils
import http
import ipaddress
import os
import ssl
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import certifi
import requests
import urllib3
from requests import PreparedRequest
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InsecureRequestWarning

from .._plumbing.threads import Stop
from ..errors import SetupError
from ..version import __version__
from .credentials import Credentials
from .sources import Sources

T = TypeVar("T")

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 12, 1 << 20
_SLOWEST = 500  # bytes a second
_LONGEST_RETRY_AFTER = 300
_IMPATIENT_TIMEOUT = 5


class NetworkError(Exception):
    """A request failed. The text says how, and holds no address."""

    def __init__(self, cause: str, *, temporary: bool = False, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.temporary, self.status, self.retry_after = temporary, status, retry_after


class Network:
    def __init__(self, sources: Sources, stop: Stop) -> None:
        self._sources, self._stop = sources, stop
        self._credentials = Credentials(
            [place.url for place in sources.places], [source.url for source in sources.places if source.refuses_login]
        )
        self._quiet_until: dict[str | None, float] = {}  # by host, after a Retry-After
        self._has_had_an_answer = False
        self._session = session = requests.Session()
        session.headers["User-Agent"] = f"imprint-setup/{__version__}"
        session.auth, session.trust_env = self._credentials, sources.proxy_variables
        if sources.proxy:
            session.proxies = {"http": sources.proxy, "https": sources.proxy}
        verifying, trusting = Adapter(sources, verify=True), Adapter(sources, verify=False)
        session.mount("http://", verifying)
        session.mount("https://", verifying)
        for host in sources.trusted_hosts:
            session.mount(f"https://{host}/", trusting)
            session.mount(f"https://{host}:", trusting)

    def close(self) -> None:
        self._session.close()

    def may_list_from(self, url: str) -> bool:
        """Plain HTTP is for this machine and for trusted hosts."""
        parts = urlsplit(url)
        with suppress(ValueError):
            if ipaddress.ip_address(parts.hostname or "").is_loopback:
                return True
        trusted = {"localhost", *(host.lower() for host in self._sources.trusted_hosts)}
        return parts.scheme == "https" or bool(trusted & {parts.hostname, f"{parts.hostname}:{parts.port}"})

    def can_log_in(self, url: str) -> bool:
        return self._credentials.find(url) is not None or self._credentials.ask_keyring(url)

    @contextmanager
    def open(
        self, url: str, timeout: float, headers: dict[str, str], method: str = "GET"
    ) -> Iterator[requests.Response]:
        """A successful response, whose body is not read yet. Anything else is a NetworkError."""
        if self._sources.offline:
            raise NetworkError("--offline was given")
        try:
            response = self._send(method, url, timeout, headers)
            if response.status_code == 401 and self._credentials.ask_keyring(url):
                response.close()
                response = self._send(method, url, timeout, headers)
        except (OSError, urllib3.exceptions.HTTPError, ValueError) as error:
            raise _from_exception(error) from None
        with response:
            if response.status_code >= 300:
                refusal = _from_status(response)
                self._quiet_until[urlsplit(url).hostname] = time.monotonic() + refusal.retry_after
                raise refusal
            self._has_had_an_answer = True
            yield response

    def blocks(self, response: requests.Response, timeout: float, most: int) -> Iterator[bytes]:
        """The body, of at most `most` bytes. Blocks grow on a fast link, where each costs a trip through Python."""
        received, size, done, dripping = 0, _SMALLEST_BLOCK, threading.Event(), threading.Event()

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
        except (OSError, urllib3.exceptions.HTTPError) as error:
            if not dripping.is_set():
                raise _from_exception(error) from None
        finally:
            done.set()
        if dripping.is_set():
            raise NetworkError("the server sends too slowly", temporary=True)

    def persist(self, attempt: Callable[[float], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt(timeout)` until it works. A try that got well beyond any before it is not counted.

        The timeout starts short, so that a stall is noticed, and grows to pip's, so that a slow mirror is not.
        Until a server has answered, an impatient caller gets one short try.
        """
        if self._sources.is_impatient and not self._has_had_an_answer:
            try:
                return attempt(min(self._sources.timeout, _IMPATIENT_TIMEOUT))
            except NetworkError as error:
                if not (error.temporary and self._has_had_an_answer):
                    raise
        failures, furthest = 0, progress()
        while True:
            is_last = failures >= self._sources.retries
            try:
                return attempt(self._sources.timeout if is_last else min(self._sources.timeout, 15 * 2**failures))
            except NetworkError as error:
                failures += 1
                if progress() > furthest + 16 * _SMALLEST_BLOCK:
                    failures, furthest = 0, progress()
                if not error.temporary or failures > self._sources.retries:
                    raise
            self._stop.sleep(min(30, 0.125 * 2**failures))

    def _send(self, method: str, url: str, timeout: float, headers: dict[str, str]) -> requests.Response:
        self._stop.sleep(max(0, self._quiet_until.get(urlsplit(url).hostname, 0) - time.monotonic()))
        return self._session.request(method, url, headers=headers, timeout=timeout, stream=True)


def _from_status(response: requests.Response) -> NetworkError:
    status, cause = response.status_code, f"HTTP {response.status_code}"
    with suppress(ValueError):  # not the server's own phrase, which could say anything
        cause += f" {http.HTTPStatus(status).phrase}"
    temporary = status >= 500 or status in (408, 429) or (status == 413 and "Retry-After" in response.headers)
    pause = min(_LONGEST_RETRY_AFTER, _seconds(response.headers.get("Retry-After", ""))) if temporary else 0
    return NetworkError(cause, temporary=temporary, status=status, retry_after=pause)


def _seconds(retry_after: str) -> float:
    with suppress(ValueError, OverflowError):
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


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


class Adapter(HTTPAdapter):
    """One TLS context for all connections. It is made on first use, since loading the authorities is slow."""

    def __init__(self, sources: Sources, *, verify: bool) -> None:
        super().__init__(pool_maxsize=32)
        self._sources, self._verify = sources, verify
        self._context: ssl.SSLContext | None = None
        self._making = threading.Lock()

    def build_connection_pool_key_attributes(
        self, request: PreparedRequest, verify: Any, cert: Any = None
    ) -> tuple[Any, Any]:
        host, settings = super().build_connection_pool_key_attributes(request, self._verify)
        if host["scheme"] == "https":
            settings["ssl_context"] = self._tls()
        return host, settings

    def proxy_manager_for(self, proxy: str, **settings: Any) -> Any:
        if proxy.lower().startswith("https:"):
            settings["proxy_ssl_context"] = self._tls()
        return super().proxy_manager_for(proxy, **settings)  # type: ignore[no-untyped-call, unused-ignore]

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The context has it all. The base class would load the authorities again for each connection."""

    def _tls(self) -> ssl.SSLContext:
        with self._making:
            if self._context is None:
                try:
                    self._context = _new_context(self._sources, self._verify)
                except (OSError, ValueError) as error:
                    raise SetupError(
                        "pip_config_invalid",
                        f"The configured certificate cannot be used ({type(error).__name__}).",
                        "Check `pip config debug` and the REQUESTS_CA_BUNDLE variable.",
                    ) from error
            return self._context


def _new_context(sources: Sources, verify: bool) -> ssl.SSLContext:
    # Not create_default_context(): from Python 3.13 it refuses company authorities that pip accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        warnings.simplefilter("ignore", InsecureRequestWarning)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        places = [certifi.where(), os.path.expanduser(sources.cert or "")]
        system = ssl.get_default_verify_paths()
        if sys.platform == "linux" and (system.cafile or system.capath):
            places += [system.cafile, system.capath]  # truststore would read them for each connection
        else:
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for place in dict.fromkeys(os.path.realpath(place) for place in places if place):
            is_folder = os.path.isdir(place)
            context.load_verify_locations(None if is_folder else place, place if is_folder else None)
    if sources.client_cert:
        context.load_cert_chain(os.path.expanduser(sources.client_cert))
    return context
