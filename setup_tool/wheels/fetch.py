"""Turns pins into wheels whose hashes the lock lists: from the cache, a folder or the network."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._plumbing.threads import run_all
from .._plumbing.words import amount, count, listed
from ..errors import SetupError, file_errors
from ..lockfile import Pin
from ..messages import Event, Progress
from .cache import Cache, best_first, sha256_of
from .index import Index, Offer
from .network import NetworkError
from .sources import Sources
from .unpack import Unpacked, unpack

_WORKERS = 16
LARGEST_WHEEL = 8 << 30  # where nothing announces a size


class Wanted(NamedTuple):
    """A pin whose wheel has been found. A size is None if its source does not tell."""

    pin: Pin
    size: int | None
    to_download: int | None


class Fetcher(Index):
    def __init__(self, sources: Sources, cache: Cache, tags: Sequence[str], target: str, progress: Progress) -> None:
        """`tags` are the ones that the target accepts, best first; `target` names it in messages."""
        super().__init__(sources)
        self._cache, self._tags, self._target, self._progress = cache, tags, target, progress
        self._received: Counter[Path] = Counter()

    @property
    def downloaded(self) -> int:
        return self._received.total()

    def find(self, pins: Sequence[Pin]) -> list[Wanted]:
        """Each pin's wheel, largest first; or one error that names all that are missing."""
        found = run_all(self._find, pins, _WORKERS, self.stop)
        missing = [pin for pin, wanted in zip(pins, found, strict=True) if not wanted]
        if missing:
            raise self._not_found(missing)
        return sorted(filter(None, found), key=lambda wanted: -(wanted.size or 0))

    @staticmethod
    def to_download(wanted: Iterable[Wanted]) -> int | None:
        sizes = [each.to_download for each in wanted]
        return None if None in sizes else sum(filter(None, sizes))

    def unpack(
        self, wanted: Sequence[Wanted], scratch: Callable[[Pin], Path], use: Callable[[Pin, Unpacked, str], None]
    ) -> None:
        """Unpacks each wheel into `files` in its `scratch` folder, and calls `use` with it and its file name."""

        def unpack_and_use(pin: Pin, path: Path, sha256: str) -> None:
            use(pin, unpack(path, sha256, scratch(pin) / "files", self.stop), path.name)

        self.wheels(wanted, unpack_and_use)

    def wheels(self, wanted: Sequence[Wanted], then: Callable[[Pin, Path, str], None] = lambda *_: None) -> list[Path]:
        """The verified wheels, downloaded on threads where needed. `then` gets each with its hash as it arrives."""
        remote, total = [each for each in wanted if each.to_download != 0], self.to_download(wanted)
        title = f"Downloading {count(len(remote), 'wheel')}"
        if total:
            title += f" ({amount(total)})"

        def tick(at_least: int = 0) -> None:
            if remote:
                done = max(at_least, self.downloaded)  # which passes the total if a download had to start again
                self._progress(Event("download", title, min(done, total or done), total))

        tick()
        results = run_all(lambda each: self._fetch(each.pin, then), wanted, _WORKERS, self.stop, tick)
        tick(total or 0)  # another run may have fetched some
        return results

    def _find(self, pin: Pin) -> Wanted | None:
        place = next(self._places(pin), None)
        if place is None:
            return None
        if isinstance(place, Path):
            with file_errors():
                return Wanted(pin, place.stat().st_size, 0)
        size, at_hand = self.size(place), 0
        with suppress(OSError):
            at_hand = self._cache.partial(pin, place).stat().st_size
        return Wanted(pin, size, size and max(0, size - at_hand))

    def _places(self, pin: Pin) -> Iterator[Path | Offer]:
        """Where the pin's wheel may be, in the order to try: the cache, then each source."""
        yield from self._cache.wheels(pin, self._tags)
        for source in self.sources.in_order_for(pin.name):
            for offer in best_first(self.offers(source, pin.name, pin.version), pin, self._tags):
                if offer.link.sha256 in (None, *pin.hashes):
                    yield offer.path or offer

    def _fetch(self, pin: Pin, then: Callable[[Pin, Path, str], None]) -> Path:
        """The first wheel that the lock accepts; or the last place's error."""
        problem = None
        for place in self._places(pin):
            try:
                path, sha256 = self._download(pin, place) if isinstance(place, Offer) else self._check(pin, place)
            except SetupError as error:
                if error.code not in ("hash_mismatch", "download_failed"):
                    raise
                problem = error
            else:
                then(pin, path, sha256)
                return path
        raise problem or self._not_found([pin])

    def _check(self, pin: Pin, path: Path) -> tuple[Path, str]:
        """Verifies a local wheel. One in the cache that has the wrong hash is deleted."""
        sha256 = "nothing"
        with file_errors(path):
            if path.is_file():
                sha256 = sha256_of(path, self.stop).hexdigest()
        if sha256 not in pin.hashes:
            if path in self._cache.wheels(pin, self._tags):
                with suppress(OSError):
                    path.unlink()
            raise _mismatch(pin, str(path), sha256)
        return path, sha256

    def _download(self, pin: Pin, offer: Offer) -> tuple[Path, str]:
        """Downloads a wheel, verifies it, and keeps it in the cache."""
        partial = self._cache.partial(pin, offer)
        with file_errors(self._cache.folder), self._cache.exclusive(partial):
            self.stop.check()
            for path in self._cache.wheels(pin, self._tags):  # another run may have fetched it while we waited
                with suppress(SetupError):
                    return self._check(pin, path)
            is_resumed = partial.is_file() and partial.stat().st_size > 0
            try:
                sha256 = self._complete(offer, partial)
                if is_resumed and sha256 not in pin.hashes:  # the old part may be what is wrong
                    partial.unlink()
                    sha256 = self._complete(offer, partial)
            except NetworkError as error:
                fix = "Check the network and run again; the download goes on from where it stopped."
                raise SetupError("download_failed", f"Could not download {offer.name}: {error}.", fix) from None
            if sha256 not in pin.hashes:
                partial.unlink()
                raise _mismatch(pin, offer.name, sha256)
            return self._cache.keep(partial, sha256, offer.name), sha256

    def _complete(self, offer: Offer, partial: Path) -> str:
        """Downloads what `partial` lacks, and returns its SHA-256. Raises NetworkError."""
        partial.touch()
        digest, size = sha256_of(partial, self.stop), self.size(offer)

        def start_again() -> None:
            nonlocal digest
            partial.write_bytes(b"")
            digest = hashlib.sha256()

        def attempt(timeout: float) -> None:
            start = partial.stat().st_size
            try:
                with self.network.open(offer.url, timeout, {"Range": f"bytes={start}-"} if start else {}) as response:
                    if response.status_code != 206:  # it ignores ranges
                        start = 0
                        start_again()
                    elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                        raise NetworkError("the server sent a range that was not asked for", temporary=True, status=416)
                    is_bounded = "Content-Length" in response.headers and "Content-Encoding" not in response.headers
                    most = size if size and not is_bounded else LARGEST_WHEEL
                    with partial.open("ab") as file:
                        for block in self.network.blocks(response, timeout, most - start):
                            self._received[partial] += file.write(block)
                            digest.update(block)
            except NetworkError as error:
                if not (start and error.status in (400, 416, 501)):  # it refuses that range, or any
                    raise
                start_again()
                attempt(timeout)

        if partial.stat().st_size != size:
            self.network.persist(attempt, lambda: partial.stat().st_size)
        return digest.hexdigest()

    def _not_found(self, missing: list[Pin]) -> SetupError:
        """The error names every missing pin, and takes its cause from the first."""
        pin = missing[0]
        offers = self.everything(pin.name, pin.version, pin.hashes)
        suitable = best_first(offers, pin, self._tags)
        if suitable:  # so it was passed over for its hash
            return _mismatch(pin, suitable[0].name, str(suitable[0].link.sha256)[:64])
        if self.sources.offline:
            fix = "Add what is missing to the wheelhouse (`imprint-setup bundle` makes a whole one)."
        elif offers:
            platforms = listed(sorted({tag.platform for offer in offers for tag in offer.tags}))
            platforms = re.sub(r"manylinux_(\d+)_(\d+)_", r"glibc \1.\2 on ", platforms)
            fix = f"It has wheels for other platforms or Pythons only ({platforms}). Use one, or pin another release."
        else:
            fix = "Check --index-url and `pip config debug`, or refresh the lock with `imprint-setup lock`."
        looked = ", ".join(dict.fromkeys(["the cache", *map(str, self.sources.places)]))
        return SetupError("wheel_missing", f"Found no wheel of {listed(missing)} for {self._target} in {looked}.", fix)


def _mismatch(pin: Pin, file: str, sha256: str) -> SetupError:
    message = f"The hash of {file} (sha256 {sha256}) is not one that the lock lists for {pin} ({pin.origin})."
    fix = "It is damaged or was replaced. Fetch it from a source you trust; refresh the lock only if you expected that."
    return SetupError("hash_mismatch", message, fix)
