"""The HTTP client, set up as pip's would be, and the policy for trying again."""

import logging
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import httpx2
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers.sync import PyPIClient

from ..errors import SetupError
from ..parallel import Stop
from .sources import Sources

T = TypeVar("T")

logging.getLogger("unearth").addHandler(logging.NullHandler())  # or its warnings would be printed


class NetworkError(Exception):
    """A request failed for good. The text says how, and holds no address."""


def open_client(sources: Sources) -> PyPIClient:
    proxy = sources.proxy and (sources.proxy if "://" in sources.proxy else f"http://{sources.proxy}")
    try:
        secure = any(not place.is_local for place in sources.places)
        client = PyPIClient(
            trusted_hosts=sources.trusted_hosts,
            verify=_tls(sources) if secure else False,
            proxy=proxy,
            # The library's own transport for trusted hosts would go round the proxy.
            mounts={
                f"all://{host}": httpx2.HTTPTransport(verify=False, proxy=proxy)
                for host in (sources.trusted_hosts if proxy else ())
            },
            timeout=sources.timeout or None,
            follow_redirects=True,
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        what = "certificate" if isinstance(error, OSError) else "proxy"
        raise SetupError(
            "pip_config_invalid",
            f"The configured {what} cannot be used ({type(error).__name__}).",
            "Check `pip config debug` and the HTTPS_PROXY and REQUESTS_CA_BUNDLE variables.",
        ) from error
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=[place.url for place in sources.places])
    return client


def _tls(sources: Sources) -> ssl.SSLContext:
    if sources.cert:
        cert = os.path.expanduser(sources.cert)
        folder = os.path.isdir(cert)
        context = ssl.create_default_context(cafile=None if folder else cert, capath=cert if folder else None)
    else:
        context = httpx2.create_ssl_context()
    if sources.client_cert:
        context.load_cert_chain(os.path.expanduser(sources.client_cert))
    return context


class _BulkSocket(ssl.SSLSocket):
    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        """Waits for one TLS record, and adds those that have already arrived, up to a megabyte."""
        records, timeout = [super().recv(buflen, flags)], self.gettimeout()
        self.setblocking(False)
        with suppress(OSError):  # no more for now; after a real fault, the next call fails
            while records[-1] and len(records) < 64:
                records.append(self.read(1 << 14))
        self.settimeout(timeout)
        return b"".join(records)


def read_in_bulk(response: httpx2.Response) -> None:
    """Python reads TLS 16 KB at a time, and a trip through the HTTP stack for each doubles a download's CPU time."""
    stream = response.extensions.get("network_stream")
    if stream and type(socket := stream.get_extra_info("socket")) is ssl.SSLSocket:
        socket.__class__ = _BulkSocket  # the context's `sslsocket_class` would miss the system's trust store


def persist(attempt: Callable[[float], T], sources: Sources, stop: Stop, progress: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt(timeout)` until it works. A try that got further than any before it is not counted.

    The timeout starts short, so that a stall is noticed, and grows to pip's, so that a slow mirror is not.
    """
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt(min(sources.timeout or 15, 15 * 2**failures))
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            cause = f"HTTP {status} {error.response.reason_phrase}"
            passing = status >= 500 or status in (408, 429)
        except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
            cause = str(error) or type(error).__name__
            passing = "CERTIFICATE" not in cause and not isinstance(error, httpx2.InvalidURL)
        failures, furthest = (0, progress()) if progress() > furthest else (failures + 1, furthest)
        if not passing or failures > sources.retries:
            raise NetworkError(cause)
        stop.sleep(0.1 * 2**failures)
