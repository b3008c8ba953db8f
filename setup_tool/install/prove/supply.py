"""Where each pin's files can come from: a copy that is on this machine already, or else its wheel."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..._plumbing import reads
from ..._plumbing.files import write_atomically
from ...environment.integrity import checked_lines
from ...errors import SetupError
from ...lockfile import Lock, Pin
from ...messages import Progress, Reason, silent
from ...options import Host
from ...packages import WHEEL_HASH_FILE, is_part_of_runtime
from ...state.survey import Snapshot
from ...wheels.cache import Cache
from ...wheels.unpack import Unpacked
from ...wheels.unpacked_cache import UnpackedCache
from ..choose.candidate import Candidate

if TYPE_CHECKING:
    from ...wheels.fetch import Fetcher
    from ...wheels.sources import Sources


class Supply:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.cache = snapshot, Cache(snapshot.options.cache_dir)
        self.unpacked_cache = UnpackedCache(self.cache.folder)

    @cached_property
    def _tags(self) -> list[str]:
        return self._snapshot.machine.python.tags()

    def sources(self, lock: Lock) -> "Sources":
        from ...wheels.sources import configured_sources  # it imports the HTTP libraries, as the fetcher does

        root = str(self._snapshot.environment.root)
        return configured_sources(self._snapshot.options, root, lock.options, application=lock.application)

    def fetcher(self, sources: "Sources", progress: Progress = silent) -> "Fetcher":
        from ...wheels.fetch import Fetcher  # the HTTP libraries take a sixth of a second to import

        return Fetcher(sources, self.cache, self._tags, str(self._snapshot.machine.python), progress)

    def size_to_download(self, pins: Sequence[Pin], lock: Lock) -> int | None:
        """For a dry run, so it waits for no source. None if one does not tell; an error if none has a wheel."""
        lacking = self.lacking(pins)
        if not lacking:
            return 0
        with self.fetcher(replace(self.sources(lock), retries=0, timeout=5)) as fetcher:
            return fetcher.to_download(fetcher.find(lacking))

    def lacking(self, pins: Sequence[Pin]) -> list[Pin]:
        """Those whose files are not on this machine yet."""
        return [pin for pin in pins if not (self._in_cache(pin) or self._installed_copy(pin))]

    def at_hand(self, pin: Pin, *, by_hash: bool) -> Unpacked | None:
        """The pin's files, if they are on this machine and whole."""
        sha256 = self._in_cache(pin)
        return (sha256 and self.unpacked_cache.get(sha256, by_hash=by_hash)) or self._installed_copy(pin)

    def _in_cache(self, pin: Pin) -> str | None:
        return self.unpacked_cache.find(pin, self._tags) if is_part_of_runtime(pin.name) else None

    def _installed_copy(self, pin: Pin) -> Unpacked | None:
        """Our own whole copy, so that a move between placements or a repair from the spare downloads nothing."""
        if not is_part_of_runtime(pin.name):
            return None
        contents = self._snapshot.contents
        for package in (*contents.in_overlays, *contents.inventory.inside(pin.name)):
            sha256 = package.wheel_hash
            if sha256 and sha256 in pin.hashes and package.ours and package not in contents.damaged:
                files = {}
                for line in checked_lines(package):  # without the files that we added, and the scripts that we made
                    if line.is_in_site and not line.name.endswith(("/INSTALLER", f"/{WHEEL_HASH_FILE}")):
                        files[line.name] = line.hash, line.size or 0
                return Unpacked(sha256, Path(package.site), files, "overlays" if package.in_overlay else "site")
        return None


def require_consent(host: Host, size: int) -> None:
    """Raises `download_declined` unless the user agrees to a download of this many bytes."""
    if not host.refusal.is_file():  # which another start of the application may have written meanwhile
        if host.consent(size):
            return
        with suppress(SetupError):  # then the question comes again
            write_atomically(host.refusal, b"The GPU download was declined. Delete this file to be asked again.\n")
    raise _declined(host).as_error()


def without_declined(snapshot: Snapshot, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Skips the GPU runtimes that need a download, if that was declined before. This opens no connection."""
    host = snapshot.options.host
    with reads.recording(snapshot.reads):
        if host is None or not reads.is_file(host.refusal):
            return list(candidates)
    supply = Supply(snapshot)
    allowed = []
    for candidate in candidates:
        if candidate.role != "cpu" and not candidate.skipped and supply.lacking(candidate.plan.to_unpack):
            candidate = replace(candidate, skipped=_declined(host))
        allowed.append(candidate)
    return allowed


def _declined(host: Host) -> Reason:
    fix = f"To be asked again, delete {host.refusal} and start the application again."
    return Reason("download_declined", "The download for the GPU was declined.", fix)
