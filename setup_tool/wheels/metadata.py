"""Reads a wheel's METADATA and hash without installing it, and mostly without downloading it."""

import hashlib
import io
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, TypeVar

from installer.sources import WheelFile

from ..errors import SetupError
from .cache import sha256_of
from .download import LARGEST_WHEEL
from .index import Index, Offer
from .network import NetworkError

T = TypeVar("T")

_BUFFER = 1 << 18


def read_metadata(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if offer.path:
            return _metadata_in(offer.path.open("rb"), offer)
        if offer.link.has_metadata:
            with suppress(NetworkError):
                return b"".join(_body(index, f"{offer.url}.metadata", timeout)).decode(errors="replace")
        if size := index.size(offer):
            with suppress(NetworkError):  # not every server gives ranges
                return _metadata_in(io.BufferedReader(_Remote(index, offer.url, size, timeout), _BUFFER), offer)
        with tempfile.TemporaryFile() as whole:
            whole.writelines(_body(index, offer.url, timeout))
            return _metadata_in(whole, offer)

    return _from_source(index, offer, fetch)


def read_hash(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if offer.path:
            return sha256_of(offer.path, index.stop).hexdigest()
        digest = hashlib.sha256()
        for block in _body(index, offer.url, timeout):
            digest.update(block)
        return digest.hexdigest()

    return offer.link.sha256 or _from_source(index, offer, fetch)


def _metadata_in(file: IO[bytes], offer: Offer) -> str:
    with file, zipfile.ZipFile(file) as archive:
        archive.filename = offer.link.filename
        return WheelFile(archive).read_dist_info("METADATA")


def _body(index: Index, url: str, timeout: float) -> Iterator[bytes]:
    with index.network.open(url, timeout, {"Accept-Encoding": "identity"}) as response:
        yield from index.network.blocks(response, timeout, LARGEST_WHEEL)


def _from_source(index: Index, offer: Offer, fetch: Callable[[float], T]) -> T:
    try:
        return index.network.persist(fetch)
    except (NetworkError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise SetupError(
            "download_failed", f"Could not read {offer.link.filename}: {error}.", "Check the index, and run again."
        ) from None


class _Remote(io.RawIOBase):
    """A file behind HTTP range requests."""

    def __init__(self, index: Index, url: str, size: int, timeout: float) -> None:
        self._network, self._url, self._size, self._timeout = index.network, url, size, timeout
        self._position = 0
        self._tail = self._get(max(0, size - _BUFFER), size)  # a zip's directory is at its end

    def _get(self, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._network.open(self._url, self._timeout, headers) as response:
            if response.status_code != 206:
                raise NetworkError("the server gives no ranges")
            return b"".join(self._network.blocks(response, self._timeout, end - start))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        start, end = self._position, min(self._size, self._position + len(buffer))
        into_tail = start - (self._size - len(self._tail))
        data = self._tail[into_tail:][: len(buffer)] if into_tail >= 0 else self._get(start, end)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
