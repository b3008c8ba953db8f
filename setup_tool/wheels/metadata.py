"""Reads a wheel's METADATA and hash without installing it, and mostly without downloading it."""

import hashlib
import io
import zipfile
from collections.abc import Callable
from typing import IO, TypeVar

import httpx2
from installer.sources import WheelFile

from ..errors import SetupError
from .cache import sha256_of
from .index import Index, Offer
from .network import NetworkError, persist

T = TypeVar("T")


def read_metadata(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if sidecar := offer.link.dist_info_link:
            response = index.client.get(sidecar.url, timeout=timeout)
            if response.is_success:
                return response.text
        remote = None if offer.link.is_file else _Remote(index, offer.link.url_without_fragment, timeout)
        file: IO[bytes] = io.BufferedReader(remote, 1 << 18) if remote else offer.link.file_path.open("rb")
        with file, zipfile.ZipFile(file) as archive:
            archive.filename = offer.link.filename
            return WheelFile(archive).read_dist_info("METADATA")

    return _from_source(index, offer, fetch)


def read_hash(index: Index, offer: Offer) -> str:
    def fetch(timeout: float) -> str:
        if offer.link.is_file:
            return sha256_of(offer.link.file_path, index.stop).hexdigest()
        digest = hashlib.sha256()
        with index.client.stream("GET", offer.link.url_without_fragment, timeout=timeout) as response:
            for block in response.raise_for_status().iter_bytes():
                digest.update(block)
        return digest.hexdigest()

    return offer.sha256 or _from_source(index, offer, fetch)


def _from_source(index: Index, offer: Offer, fetch: Callable[[float], T]) -> T:
    try:
        return persist(fetch, index.sources, index.stop)
    except (NetworkError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise SetupError(
            "download_failed", f"Could not read {offer.link.filename}: {error}.", "Check the index, and run again."
        ) from None


class _Remote(io.RawIOBase):
    """A file behind HTTP range requests. A zip's directory is at its end, so that part is fetched first."""

    def __init__(self, index: Index, url: str, timeout: float) -> None:
        self._index, self._url, self._timeout = index, url, timeout
        response = self._get(f"-{1 << 18}")  # a server that ignores ranges sends it all
        self._tail = response.content
        self._size = int(response.headers.get("Content-Range", f"/{len(self._tail)}").rpartition("/")[2])
        self._position = 0

    def _get(self, span: str) -> httpx2.Response:
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        return self._index.client.get(self._url, headers=headers, timeout=self._timeout).raise_for_status()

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
        data = self._tail[into_tail:][: len(buffer)] if into_tail >= 0 else self._get(f"{start}-{end - 1}").content
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
