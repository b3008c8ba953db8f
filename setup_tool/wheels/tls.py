"""Whom we trust: the system's authorities, certifi's and pip's `cert`, all at once, as pip does."""

import os
import ssl
import sys
import threading
import warnings
from typing import Any

import certifi
from requests import PreparedRequest
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InsecureRequestWarning

from ..errors import SetupError
from .sources import Sources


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
