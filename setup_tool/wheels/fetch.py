"""Turns pins into wheels whose hashes the lock lists: from the cache, a folder or the network."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from packaging.tags import Tag

from .._plumbing.threads import run_all
from .._plumbing.words import amount, count, listed
from ..errors import SetupError, file_errors
from ..lockfile import Pin
from ..messages import Event, Progress
from .cache import Cache, sha256_of, tags_of
from .download import Download
from .index import Index, Offer
from .network import NetworkError
from .sources import Sources
from .unpack import EarlyInflation, Unpacked, unpack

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

    @property
    def position(self) -> int:
        """How many bytes of the wheel its latest download has, or an earlier run has left."""
        if self.downloads:
            return self.downloads[-1].position
        return (self.size or 0) - (self.to_download or 0)


class Fetcher:
    def __init__(self, sources: Sources, cache: Cache, tags: Sequence[str], target: str, progress: Progress) -> None:
        """`tags` are the ones that the target accepts, best first; `target` names it in messages."""
        self._index = Index(sources)
        self._cache = cache
        self._target = target
        self._progress = progress
        self._ranks: dict[str, int] = {}
        for rank, tag in enumerate(tags):
            self._ranks.setdefault(tag, rank)
        self.downloaded = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._index.network.close()

    def find(self, pins: Sequence[Pin]) -> list[Wanted]:
        """Where each pin's wheel is, largest first; or one error that names all that are missing."""
        wanted = run_all(self._find, pins, _WORKERS, self._index.stop)
        missing = [each.pin for each in wanted if each.first is None]
        if missing:
            raise self._not_found(missing)
        return sorted(wanted, key=lambda each: -(each.size or 0))

    def wheels(self, wanted: Sequence[Wanted]) -> list[Path]:
        """The paths of the verified wheels, downloaded where needed."""

        def fetch(each: Wanted) -> Path:
            path, _ = self._verified(each, EarlyInflation(None, self._index.stop))
            return path

        return self._for_each(wanted, fetch)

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
                unpacked = unpack(path, sha256, folder / "files", early, self._index.stop)
                use(each.pin, unpacked, path.name)
            finally:
                early.abandon()

        self._for_each(wanted, fetch_and_unpack)

    def _for_each(self, wanted: Sequence[Wanted], job: Callable[[Wanted], T]) -> list[T]:
        """Runs the jobs on threads, and reports the progress of their downloads."""
        remote = [each for each in wanted if isinstance(each.first, Offer)]
        total = _total_size(remote)
        title = f"Downloading {count(len(remote), 'wheel')}"
        if total:
            title += f" ({amount(total)})"

        def tick() -> None:
            if remote:
                done = sum(each.position for each in remote)
                self._progress(Event("download", title, done, total))

        try:
            tick()
            results = run_all(job, wanted, _WORKERS, self._index.stop, tick)
            tick()
            return results
        finally:
            for each in wanted:
                for download in each.downloads:
                    self.downloaded += download.received

    def _find(self, pin: Pin) -> Wanted:
        places = self._places(pin)
        wanted = Wanted(pin, next(places, None), places)
        if isinstance(wanted.first, Path):
            with file_errors():
                wanted.size = wanted.first.stat().st_size
        elif wanted.first:
            wanted.size = self._index.size(wanted.first)
            wanted.to_download = wanted.size
            with suppress(OSError):
                partial_size = self._partial(pin, wanted.first).stat().st_size
                if wanted.size:
                    wanted.to_download = max(0, wanted.size - partial_size)
        return wanted

    def _places(self, pin: Pin) -> Iterator[Path | Offer]:
        """Where the pin's wheel may be, in the order to try: the cache, then each source."""
        yield from self._cached(pin)
        for offers in self._index.by_source(pin.name, pin.version):
            may_be_locked = [offer for offer in offers if offer.link.sha256 in (None, *pin.hashes)]
            for offer in self._suitable(may_be_locked):
                yield offer.path or offer

    def _cached(self, pin: Pin) -> list[Path]:
        return self._best_first(self._cache.wheels(pin.hashes), lambda path: tags_of(path.name, pin))

    def _suitable(self, offers: Iterable[Offer]) -> list[Offer]:
        return self._best_first(offers, lambda offer: offer.tags)

    def _best_first(self, wheels: Iterable[T], tags_of_wheel: Callable[[T], frozenset[Tag]]) -> list[T]:
        """The wheels that suit the target, ordered by their best tags."""
        ranked = []
        for wheel in wheels:
            ranks = [self._ranks[str(tag)] for tag in tags_of_wheel(wheel) if str(tag) in self._ranks]
            if ranks:
                ranked.append((min(ranks), wheel))
        ranked.sort(key=lambda pair: pair[0])
        return [wheel for _, wheel in ranked]

    def _verified(self, wanted: Wanted, early: EarlyInflation) -> tuple[Path, str]:
        """The path and hash of the first wheel that the lock accepts; or the last place's error."""
        place = wanted.first
        problem = None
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
        """Verifies a local wheel. One in the cache that has the wrong hash is deleted."""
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
        """Downloads a wheel, verifies it, and keeps it in the cache."""
        pin = wanted.pin
        name = offer.link.filename
        partial = self._partial(pin, offer)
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
        """The error names every missing pin, and takes its cause from the first."""
        pin = missing[0]
        offers = self._index.everything(pin.name, pin.version, pin.hashes)
        suitable = self._suitable(offers)
        if suitable:  # so it was passed over for its hash
            link = suitable[0].link
            return _mismatch(pin, link.filename, str(link.sha256)[:64])
        looked = ", ".join(dict.fromkeys(["the cache", *map(str, self._index.sources.places)]))
        message = f"Found no wheel of {listed(missing)} for {self._target} in {looked}."
        return SetupError("wheel_missing", message, self._fix_for_missing(pin, offers))

    def _fix_for_missing(self, pin: Pin, offers: list[Offer]) -> str:
        if self._index.sources.offline:
            return "Add what is missing to the wheelhouse (`imprint-setup bundle` makes a whole one)."
        glibc = _oldest_glibc(offers, self._ranks)
        if glibc:
            return (
                f"{pin} needs glibc {glibc} or later. Use a newer system or container image, or pin an older release."
            )
        if offers:
            return "That release has wheels for other platforms or Pythons only: `imprint-setup audit` shows which."
        return "Check --index-url and `pip config debug`, or refresh the lock with `imprint-setup lock`."


def _total_size(wanted: Iterable[Wanted]) -> int | None:
    """The sum of their sizes, or None if one is unknown."""
    total = 0
    for each in wanted:
        if each.size is None:
            return None
        total += each.size
    return total


def _oldest_glibc(offers: Iterable[Offer], accepted_tags: Container[str]) -> str | None:
    """The oldest glibc needed by one of the wheels that would suit the target if its glibc were newer."""
    minors = []
    for offer in offers:
        for tag in offer.tags:
            if not tag.platform.startswith("manylinux_2_"):
                continue
            minor, _, machine = tag.platform.removeprefix("manylinux_2_").partition("_")
            if minor.isdecimal() and f"{tag.interpreter}-{tag.abi}-linux_{machine}" in accepted_tags:
                minors.append(int(minor))
    if not minors:
        return None
    return f"2.{min(minors)}"


def _mismatch(pin: Pin, file: str, sha256: str) -> SetupError:
    return SetupError(
        "hash_mismatch",
        f"The hash of {file} (sha256 {sha256}) is not one that the lock lists for {pin} ({pin.origin}).",
        "The file is damaged or was replaced. Fetch it from a source you trust; "
        "refresh the lock only if you expected the change.",
    )
