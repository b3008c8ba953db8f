"""Downloads one file, hashing as it goes and resuming from whatever an earlier try or run left."""

import hashlib
from pathlib import Path

import httpx2

from .cache import sha256_of
from .index import Index
from .network import persist, read_in_bulk


class Download:
    def __init__(self, index: Index, url: str, partial: Path) -> None:
        self._index, self._url, self._partial = index, url, partial
        self._digest = hashlib.sha256()
        self.position = 0
        self.received = 0  # over the network, in this run

    def run(self, accepted: frozenset[str]) -> str:
        """The SHA-256 of the whole file, which is then at `partial`. Raises NetworkError."""
        if self._partial.exists():
            self._digest = sha256_of(self._partial, self._index.stop)
            self.position = self._partial.stat().st_size
        resumed = self.position > 0
        if self._digest.hexdigest() not in accepted:
            self._fetch()
        if resumed and self._digest.hexdigest() not in accepted:  # the old part may be what is wrong
            self._restart()
            self._fetch()
        return self._digest.hexdigest()

    def _fetch(self) -> None:
        persist(self._attempt, self._index.sources, self._index.stop, lambda: self.position)

    def _restart(self) -> None:
        self._digest, self.position = hashlib.sha256(), 0
        self._partial.unlink(missing_ok=True)

    def _attempt(self, timeout: float) -> None:
        headers = {"Accept-Encoding": "identity"}
        if self.position:
            headers["Range"] = f"bytes={self.position}-"
        with self._index.client.stream("GET", self._url, headers=headers, timeout=timeout) as response:
            continues = response.headers.get("Content-Range", "").startswith(f"bytes {self.position}-")
            if response.status_code in (206, 416) and not continues:
                self._restart()
                raise httpx2.RemoteProtocolError("the server sent a range that was not asked for")
            if response.raise_for_status().status_code != 206:  # it ignores ranges
                self._restart()
            read_in_bulk(response)
            with self._partial.open("ab", buffering=1 << 18) as file:
                for block in response.iter_bytes():
                    self._index.stop.check()
                    file.write(block)
                    self._digest.update(block)
                    self.position += len(block)
                    self.received += len(block)
