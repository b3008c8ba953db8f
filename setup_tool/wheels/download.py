"""Downloads one file, hashing as it goes and resuming from whatever an earlier try or run left."""

import hashlib
from pathlib import Path

from .cache import sha256_of
from .index import Index, Offer
from .network import NetworkError
from .unpack import EarlyInflation

LARGEST_WHEEL = 8 << 30  # where nothing announces a size


class Download:
    def __init__(self, index: Index, offer: Offer, partial: Path, early: EarlyInflation) -> None:
        self._index, self._url, self._size, self._partial = index, offer.url, index.size(offer), partial
        self._early = early
        self._digest = hashlib.sha256()
        self.position = 0
        self.received = 0  # over the network, in this run

    def run(self, accepted: frozenset[str]) -> str:
        """The SHA-256 of the whole file, which is then at `partial`. Raises NetworkError."""
        self._partial.touch()
        self.position = self._partial.stat().st_size
        self._early.begin(self._partial, self.position)
        self._digest = sha256_of(self._partial, self._index.stop)
        resumed = self.position > 0
        if self._digest.hexdigest() not in accepted:
            self._index.network.persist(self._attempt, lambda: self.position)
        if resumed and self._digest.hexdigest() not in accepted:  # the old part may be what is wrong
            self._restart()
            self._index.network.persist(self._attempt, lambda: self.position)
        return self._digest.hexdigest()

    def _restart(self) -> None:
        self._early.begin(self._partial, 0)
        self._digest, self.position = hashlib.sha256(), 0
        self._partial.write_bytes(b"")

    def _attempt(self, timeout: float) -> None:
        try:
            self._continue(timeout)
        except NetworkError as error:
            if not (self.position and error.status in (400, 416, 501)):  # it refuses that range, or any
                raise
            self._restart()
            self._continue(timeout)

    def _continue(self, timeout: float) -> None:
        headers = {"Accept-Encoding": "identity"}
        if self.position:
            headers["Range"] = f"bytes={self.position}-"
        network = self._index.network
        with network.open(self._url, timeout, headers) as response:
            if response.status_code != 206:  # it ignores ranges
                self._restart()
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {self.position}-"):
                self._restart()
                raise NetworkError("the server sent a range that was not asked for", temporary=True)
            is_bounded = "Content-Length" in response.headers and "Content-Encoding" not in response.headers
            most = self._size if self._size and not is_bounded else LARGEST_WHEEL
            with self._partial.open("ab") as file:
                for block in network.blocks(response, timeout, most - self.position):
                    file.write(block)
                    file.flush()
                    self.position += len(block)
                    self.received += len(block)
                    self._early.advance(self.position)
                    self._digest.update(block)
