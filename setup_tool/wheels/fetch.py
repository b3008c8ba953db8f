"""Turns pins into wheels whose hashes the lock lists: from the cache, a folder or the network."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from packaging.tags import Tag

from .._plumbing.threads import run_all
from .._plumbing.words import amount, count, listed
from ..errors import SetupError, file_errors
from ..lockfile.lock import Pin
from ..messages import Event, Progress
from .cache import Cache, sha256_of, tags_of
from .download import Download
from .index import Index, Offer
from .inflate import EarlyInflation
from .network import NetworkError
from .sources import Sources
from .unpack import Unpacked, unpack

T = TypeVar("T")

_WORKERS = 16


@dataclass
class Wanted:
    """A pin, and the first of the places where its wheel may be."""

    pin: Pin
    first: Path | Offer | None
    others: Iterator[Path | Offer]
    size: int | None = None
    to_download: int | None = 0
    downloads: list[Download] = field(default_factory=list)


class Fetcher:
    def __init__(self, sources: Sources, cache: Cache, tags: Sequence[str], target: str, progress: Progress) -> None:
        """`tags` are the ones that the target accepts, best first; `target` names it in messages."""
        self._index, self._cache, self._target, self._progress = Index(sources), cache, target, progress
        self._ranks = {tag: rank for rank, tag in reversed(list(enumerate(tags)))}
        self.downloaded = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._index.network.close()

    def find(self, pins: Sequence[Pin]) -> list[Wanted]:
        """Where each pin's wheel is, largest first; or one error that names all that are missing."""
        wanted = run_all(self._find, pins, _WORKERS, self._index.stop)
        if missing := [each.pin for each in wanted if each.first is None]:
            raise self._not_found(missing)
        return sorted(wanted, key=lambda each: -(each.size or 0))

    def wheels(self, wanted: Sequence[Wanted]) -> list[Path]:
        return self._for_each(wanted, lambda each: self._verified(each, EarlyInflation(None, self._index.stop))[0])

    def unpack(
        self, wanted: Sequence[Wanted], scratch: Callable[[Pin], Path], use: Callable[[Pin, Unpacked, str], None]
    ) -> None:
        """Unpacks each wheel into `files` in its `scratch` folder, and calls `use` with it and its file name."""

        def fetch_and_unpack(each: Wanted) -> None:
            folder = scratch(each.pin)
            folder.mkdir()
            early = EarlyInflation(folder, self._index.stop)
            try:
                path, sha256 = self._verified(each, early)
                use(each.pin, unpack(path, sha256, folder / "files", early, self._index.stop), path.name)
            finally:
                early.abandon()

        self._for_each(wanted, fetch_and_unpack)

    def _for_each(self, wanted: Sequence[Wanted], job: Callable[[Wanted], T]) -> list[T]:
        remote = [each for each in wanted if isinstance(each.first, Offer)]
        sizes = [each.size for each in remote]
        total = None if None in sizes else sum(filter(None, sizes))
        title = f"Downloading {count(len(remote), 'wheel')}" + (f" ({amount(total)})" if total else "")

        def tick() -> None:
            if remote:
                done = sum(download.position for each in remote for download in each.downloads[-1:])
                self._progress(Event("download", title, done, total))

        try:
            tick()
            results = run_all(job, wanted, _WORKERS, self._index.stop, tick)
            tick()
            return results
        finally:
            self.downloaded += sum(download.received for each in wanted for download in each.downloads)

    def _find(self, pin: Pin) -> Wanted:
        places = self._places(pin)
        wanted = Wanted(pin, next(places, None), places)
        if isinstance(wanted.first, Path):
            with file_errors():
                wanted.size = wanted.first.stat().st_size
        elif wanted.first:
            wanted.size = wanted.to_download = self._index.size(wanted.first)
            with suppress(OSError):
                have = self._partial(pin, wanted.first).stat().st_size
                wanted.to_download = wanted.size and max(0, wanted.size - have)
        return wanted

    def _places(self, pin: Pin) -> Iterator[Path | Offer]:
        yield from self._cached(pin)
        for offers in self._index.by_source(pin.name, pin.version):
            locked = [offer for offer in offers if offer.link.sha256 in (None, *pin.hashes)]
            for offer in self._best_first((offer.tags, offer) for offer in locked):
                yield offer.path or offer

    def _cached(self, pin: Pin) -> list[Path]:
        return self._best_first((tags_of(path.name, pin), path) for path in self._cache.wheels(pin.hashes))

    def _best_first(self, tagged: Iterable[tuple[frozenset[Tag], T]]) -> list[T]:
        """Those that suit the target."""
        ranked = []
        for tags, item in tagged:
            ranks = [self._ranks[str(tag)] for tag in tags if str(tag) in self._ranks]
            if ranks:
                ranked.append((min(ranks), item))
        return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]

    def _verified(self, wanted: Wanted, early: EarlyInflation) -> tuple[Path, str]:
        place, problem = wanted.first, None
        while place:
            try:
                if isinstance(place, Offer):
                    return self._download(wanted, place, early)
                return self._check(wanted.pin, place, early)
            except SetupError as error:
                if error.code not in ("hash_mismatch", "download_failed"):
                    raise
                problem = error
            place = next(wanted.others, None)
        assert problem
        raise problem

    def _check(self, pin: Pin, path: Path, early: EarlyInflation) -> tuple[Path, str]:
        sha256 = "nothing"
        with file_errors(path):
            if path.is_file():
                early.begin(path, path.stat().st_size)
                sha256 = sha256_of(path, self._index.stop).hexdigest()
        if sha256 not in pin.hashes:
            early.abandon()
            if path.is_relative_to(self._cache.folder) and path.parent.name in pin.hashes:
                with suppress(OSError):
                    path.unlink()
            raise _mismatch(pin, str(path), sha256)
        early.finish()
        return path, sha256

    def _download(self, wanted: Wanted, offer: Offer, early: EarlyInflation) -> tuple[Path, str]:
        pin, name, partial = wanted.pin, offer.link.filename, self._partial(wanted.pin, offer)
        size = wanted.size if offer is wanted.first else self._index.size(offer)
        download = Download(self._index, offer.url, size, partial, early)
        wanted.downloads.append(download)
        with file_errors(self._cache.folder), self._cache.exclusive(partial, self._index.stop):
            for path in self._cached(pin):  # another run may have fetched it while we waited
                with suppress(SetupError):
                    download.position = size or 0
                    return self._check(pin, path, early)
            try:
                sha256 = download.run(pin.hashes)
            except NetworkError as error:
                raise SetupError(
                    "download_failed",
                    f"Could not download {name}: {error}.",
                    "Check the network and run again; the download goes on from where it stopped.",
                ) from None
            if sha256 not in pin.hashes:
                early.abandon()
                partial.unlink()
                raise _mismatch(pin, name, sha256)
            early.finish()
            return self._cache.keep(partial, sha256, name), sha256

    def _partial(self, pin: Pin, offer: Offer) -> Path:
        return self._cache.partial(f"{offer.link.filename} {offer.link.sha256 or sorted(pin.hashes)}")

    def _not_found(self, missing: list[Pin]) -> SetupError:
        pin = missing[0]
        offers = self._index.everything(pin.name, pin.version, pin.hashes)
        if suitable := self._best_first((offer.tags, offer) for offer in offers):
            return _mismatch(pin, suitable[0].link.filename, str(suitable[0].link.sha256)[:64])
        looked = ", ".join(dict.fromkeys(["the cache", *map(str, self._index.sources.places)]))
        if self._index.sources.offline:
            fix = "Add what is missing to the wheelhouse (`imprint-setup bundle` makes a whole one)."
        elif glibc := _oldest_glibc(offers, self._ranks):
            fix = f"{pin} needs glibc {glibc} or later. Use a newer system or container image, or pin an older release."
        elif offers:
            fix = "That release has wheels for other platforms or Pythons only: `imprint-setup audit` shows which."
        else:
            fix = "Check --index-url and `pip config debug`, or refresh the lock with `imprint-setup lock`."
        return SetupError("wheel_missing", f"Found no wheel of {listed(missing)} for {self._target} in {looked}.", fix)


def _oldest_glibc(offers: Iterable[Offer], accepted: Iterable[str]) -> str | None:
    """Of the wheels that would suit the target if its glibc were newer."""
    usable, needs = set(accepted), []
    for tag in (tag for offer in offers for tag in offer.tags if tag.platform.startswith("manylinux_2_")):
        minor, _, machine = tag.platform.removeprefix("manylinux_2_").partition("_")
        if minor.isdecimal() and f"{tag.interpreter}-{tag.abi}-linux_{machine}" in usable:
            needs.append(int(minor))
    return f"2.{min(needs)}" if needs else None


def _mismatch(pin: Pin, file: str, sha256: str) -> SetupError:
    return SetupError(
        "hash_mismatch",
        f"The hash of {file} (sha256 {sha256}) is not one that the lock lists for {pin} ({pin.origin}).",
        "The file is damaged or was replaced. Fetch it from a source you trust; "
        "refresh the lock only if you expected the change.",
    )
