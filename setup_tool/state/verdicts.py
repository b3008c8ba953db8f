"""What `gpu_state.json` knows: the verdict in force, which the Imprint application shares, and our history."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ..documents import storage
from ..documents.storage import StoredFile
from ..documents.stored import GpuState, Key, Timeouts, Verdict
from ..messages import now

FILE = "gpu_state.json"
_HISTORY = 32
_TIMEOUTS_ALLOWED = 3


@dataclass
class News:
    """What one run has to add."""

    verdicts: list[Verdict] = field(default_factory=list)
    in_force: Verdict | None = None  # for the three `ort_gpu` keys
    timed_out: Key | None = None
    fails_with: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdicts:
    file: StoredFile[GpuState]
    history: Sequence[Verdict] = ()  # oldest first
    in_force: Verdict | None = None

    @property
    def blamed(self) -> frozenset[str]:
        """The system libraries that did not load in a test."""
        return frozenset(verdict.blamed for verdict in self.history if verdict.blamed)

    def for_key(self, key: Key) -> Verdict | None:
        ours = next((verdict for verdict in reversed(self.history) if verdict.key == key), None)
        theirs = self.in_force
        if theirs is None or theirs.key != key:
            return ours
        if ours and (ours.result, theirs.result) == ("ok", "broken"):
            return None  # the application has seen it fail since we proved it
        return ours or theirs

    def for_packages(self, packages: Mapping[str, str], machine: Key) -> Verdict | None:
        """The latest verdict on these installed packages on this machine, whichever lock brought them."""
        for verdict in reversed(self.history):
            if verdict.packages == packages and verdict.key.differences(machine) in ([], ["runtime"]):
                return verdict
        return None

    def paused_until(self, key: Key, time: datetime) -> datetime | None:
        """After three timeouts, wait an hour, and twice as long after each further one, up to a day."""
        timeouts = self.file.document.timeouts
        if not timeouts or timeouts.key != key or timeouts.count < _TIMEOUTS_ALLOWED:
            return None
        pause = timedelta(hours=min(24, 2 ** min(5, timeouts.count - _TIMEOUTS_ALLOWED)))
        with suppress(ValueError, OverflowError):
            last = datetime.fromisoformat(timeouts.time)
            last = last.replace(tzinfo=last.tzinfo or UTC)
            if last <= time < last + pause:
                return last + pause
        return None

    def changes(self, news: News) -> dict[str, Any]:
        """The fields to write. Entries of other runs and other releases stay as they are."""
        changes: dict[str, Any] = {}
        in_force = news.in_force
        if in_force and (news.verdicts or not _says_the_same(self.in_force, in_force)):
            changes |= {"ort_gpu": in_force.result, "ort_gpu_reason": in_force.reason, "ort_gpu_env": in_force.key}
        timeouts = self.file.document.timeouts  # those of one key are counted, until it gets a verdict
        if news.timed_out:
            count = 1
            if timeouts and timeouts.key == news.timed_out:
                count += timeouts.count
            changes["timeouts"] = Timeouts(key=news.timed_out, count=count, time=now())
        elif timeouts and any(verdict.key == timeouts.key for verdict in news.verdicts):
            changes["timeouts"] = None
        if news.verdicts:
            changes["verdicts"] = self._history_with(news.verdicts)
        if news.fails_with:
            merged = self.file.document.fails_with | news.fails_with
            entries = [(digest, files) for digest, files in merged.items() if files]
            changes["fails_with"] = dict(entries[-_HISTORY:])
        return changes

    def _history_with(self, new: Sequence[Verdict]) -> list[Any]:
        """One entry for each key, the newest last."""
        latest = {verdict.key: verdict for verdict in new}
        entries = []
        for entry in self.file.content.get("verdicts") or []:
            stored = _parse(entry)
            if stored is None or stored.key not in latest:
                entries.append(entry)
        for verdict in latest.values():
            entries.append(verdict.model_dump(exclude_defaults=True))
        return entries[-_HISTORY:]


def read_verdicts(folder: Path) -> Verdicts:
    file = storage.read(folder / FILE, GpuState)
    entries = file.content.get("verdicts") or []
    if not isinstance(entries, list):
        return Verdicts(StoredFile(file.path, GpuState(), {}, "`verdicts` is not a list"))
    history = list(filter(None, map(_parse, entries)))
    return Verdicts(file, history, _in_force(file.document, history))


def _in_force(state: GpuState, history: Sequence[Verdict]) -> Verdict | None:
    """The top-level keys, which the application may have written, with our details if we have them."""
    result = str(state.ort_gpu).strip().lower()
    top = _parse({"key": state.ort_gpu_env or Key(), "result": result, "reason": state.ort_gpu_reason or ""})
    return next((verdict for verdict in reversed(history) if _says_the_same(top, verdict)), top)


def _says_the_same(one: Verdict | None, other: Verdict) -> bool:
    return one is not None and (one.key, one.result) == (other.key, other.result)


def _parse(entry: object) -> Verdict | None:
    with suppress(ValueError):
        return Verdict.model_validate(entry)
    return None
