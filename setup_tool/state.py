"""`gpu_state.json`: the verdict in force, which the Imprint application shares, and our history of verdicts."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from .storage import JsonFile

T = TypeVar("T")

FILE = "gpu_state.json"
_HISTORY = 32
_TIMEOUTS_ALLOWED = 3


class Key(msgspec.Struct, frozen=True):
    """What a verdict is about. A value that could not be read is None, and equals None."""

    gpu: str | None = None
    driver: str | None = None
    cuda: str | None = None
    python: str | None = None
    runtime: str | None = None

    def differences(self, other: "Key") -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name) != getattr(other, name)]


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True):
    key: Key
    result: Literal["ok", "broken"]
    reason: str = ""
    fix: str | None = None
    time: str | None = None
    checks: dict[str, str] = {}
    packages: dict[str, str] = {}  # versions of the runtime, NVIDIA's libraries and numpy
    libraries: dict[str, str] = {}  # where each was loaded from
    warnings: list[str] = []
    blamed: str | None = None  # a system library; the verdict lapses once it loads
    uuid: str | None = None  # which of several GPUs
    kept_instead_of: str | None = None  # the digest of the lock that this runtime was preferred to


class _Timeouts(msgspec.Struct, frozen=True):
    key: Key
    count: int
    time: datetime


class State:
    """Changes stay in memory, and `onto` applies them to the file as it is by then."""

    def __init__(self, folder: Path) -> None:
        file = JsonFile.read(folder / FILE)
        if not isinstance(file.content.get("verdicts") or [], list):
            file = JsonFile(file.path, {}, "`verdicts` is not a list")
        self.file = file
        self.history = [v for entry in file.content.get("verdicts") or [] if (v := _parse(entry, Verdict))]
        self.in_force = self._mirrored()
        self._timeouts = _parse(file.content.get("timeouts"), _Timeouts)
        self._added: list[Verdict] = []
        self._changes: dict[str, Any] = {}

    @property
    def unsaved(self) -> bool:
        return bool(self._added or self._changes)

    def verdict_for(self, key: Key) -> Verdict | None:
        known = [*filter(None, [self.in_force]), *self.history]
        return next((verdict for verdict in reversed(known) if verdict.key == key), None)

    def verdict_on(self, packages: dict[str, str], machine: Key) -> Verdict | None:
        """The latest verdict on these installed packages on this machine, whichever lock brought them."""
        for verdict in reversed(self.history):
            if verdict.packages == packages and verdict.key.differences(machine) in ([], ["runtime"]):
                return verdict
        return None

    def record(self, verdict: Verdict) -> None:
        self.history.append(verdict)
        self._added.append(verdict)
        if self._timeouts and self._timeouts.key == verdict.key:
            self._changes["timeouts"] = None
        self.enforce(verdict)

    def enforce(self, verdict: Verdict) -> None:
        if (
            not self.in_force
            or (self.in_force.key, self.in_force.result) != (verdict.key, verdict.result)
            or self._added
        ):
            self.in_force = verdict
            self._changes |= {"ort_gpu": verdict.result, "ort_gpu_reason": verdict.reason, "ort_gpu_env": verdict.key}

    def note_timeout(self, key: Key) -> None:
        before = self._timeouts.count if self._timeouts and self._timeouts.key == key else 0
        self._timeouts = self._changes["timeouts"] = _Timeouts(key, before + 1, datetime.now(UTC))

    def paused_until(self, key: Key) -> datetime | None:
        """After three timeouts, wait an hour, and twice as long after each further one, up to a day."""
        timeouts = self._timeouts
        if not timeouts or timeouts.key != key or timeouts.count < _TIMEOUTS_ALLOWED:
            return None
        pause = timedelta(hours=min(24, 2 ** min(5, timeouts.count - _TIMEOUTS_ALLOWED)))
        elapsed = datetime.now(UTC) - timeouts.time.replace(tzinfo=timeouts.time.tzinfo or UTC)
        return timeouts.time + pause if timedelta(0) <= elapsed < pause else None

    def onto(self, current: JsonFile) -> dict[str, Any]:
        """Our changes, with the history that other runs and other versions have written meanwhile."""
        added = {verdict.key: verdict for verdict in self._added}
        others = [
            e for e in current.content.get("verdicts") or [] if not (v := _parse(e, Verdict)) or v.key not in added
        ]
        changes: dict[str, Any] = msgspec.to_builtins(
            {**self._changes, "verdicts": [*others, *added.values()][-_HISTORY:]}
        )
        return changes

    def _mirrored(self) -> Verdict | None:
        """The top-level keys, which the application may have written, with our details if we have them."""
        content = self.file.content
        result, reason = str(content.get("ort_gpu")).strip().lower(), str(content.get("ort_gpu_reason") or "")
        top = _parse(
            {"key": _parse(content.get("ort_gpu_env"), Key) or Key(), "result": result, "reason": reason}, Verdict
        )
        ours = (
            verdict
            for verdict in reversed(self.history)
            if top and (verdict.key, verdict.result) == (top.key, top.result)
        )
        return next(ours, top)


def _parse(value: object, kind: type[T]) -> T | None:
    with suppress(msgspec.ValidationError, ValueError):
        return msgspec.convert(value, kind)
    return None
