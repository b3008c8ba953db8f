"""Downloads one file, going on from whatever an earlier try or run left of it."""

import hashlib
from collections import Counter
from pathlib import Path

from .cache import sha256_of
from .index import Index, Offer
from .network import NetworkError

LARGEST_WHEEL = 8 << 30  # where nothing announces a size


def download(index: Index, offer: Offer, partial: Path, accepted: frozenset[str], received: Counter[Path]) -> str:
    """Completes `partial`, and returns its SHA-256. Counts its new bytes in `received`. Raises NetworkError."""
    partial.touch()
    digest = sha256_of(partial, index.stop)

    def attempt(timeout: float) -> None:
        nonlocal digest
        start, headers = partial.stat().st_size, {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        try:
            with index.network.open(offer.url, timeout, headers) as response:
                if response.status_code != 206:  # it ignores ranges
                    start, digest = partial.write_bytes(b""), hashlib.sha256()
                elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise NetworkError("the server sent a range that was not asked for", temporary=True, status=416)
                is_bounded = "Content-Length" in response.headers and "Content-Encoding" not in response.headers
                most = size if size and not is_bounded else LARGEST_WHEEL
                with partial.open("ab") as file:
                    for block in index.network.blocks(response, timeout, most - start):
                        received[partial] += file.write(block)
                        digest.update(block)
        except NetworkError as error:
            if not (start and error.status in (400, 416, 501)):  # it refuses that range, or any
                raise
            partial.write_bytes(b"")
            digest = hashlib.sha256()
            attempt(timeout)

    size, old_part = index.size(offer), partial.stat().st_size
    if old_part != size:
        index.network.persist(attempt, lambda: partial.stat().st_size)
    sha256 = digest.hexdigest()
    if old_part and sha256 not in accepted:  # the old part may be what is wrong
        partial.unlink()
        return download(index, offer, partial, accepted, received)
    return sha256
