"""Reads what the processes of one run have recorded, and adds it up for each model."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing.words import amount
from ..target.imprint_runtime import copies, identity, tallies

Tally = dict[str, Any]  # as `imprint_runtime/tallies.py` writes it


@dataclass(frozen=True)
class KeptCall:
    file: str
    seconds: float
    is_first: bool  # of its session
    is_new: bool  # its shapes, in its process


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What was recorded of one model."""

    name: str  # its path, or words for one in memory
    identity: dict[str, Any]
    calls: int
    seconds_for_any_call: float  # the mean, with first calls counted like later ones
    left_alone: str | None  # why
    untuned_calls: int  # in sessions that had no tuned setting

    # A program can make a model's sessions with several providers or options. The rest describes the costliest way.
    bound: str | None  # that ended the copying
    home: str  # of the environment that it ran in
    provider: str
    options: dict[str, str]
    processes: int
    counts: Counter[str]
    seconds: dict[str, float]
    latest_new_share: float  # of the latest calls, those with new shapes
    kept: Sequence[KeptCall]
    model_file: str | None  # the original or a copy, if there still is one
    options_file: str | None
    working_folder: str

    @property
    def calls_in_this_way(self) -> int:
        """Those of `calls` that were made in the costliest way."""
        return _calls(self.counts)

    @property
    def total_seconds(self) -> float:
        return _total_seconds(self.seconds)

    @property
    def shapes_keep_changing(self) -> bool:
        """One new shape, such as that of a last, smaller batch, is not enough."""
        return self.latest_new_share > 0.25 and self.counts["new_shapes"] > self.processes

    @property
    def seconds_for_a_later_call(self) -> float:
        return _seconds_for_a_later_call(self.counts, self.seconds)


def read_recordings(folder: Path) -> list[Recording]:
    """The model that took longest comes first."""
    by_model: dict[str, dict[str, list[Tally]]] = {}
    for path in sorted(folder.glob(f"*{tallies.SUFFIX}")):
        with suppress(ValueError):  # the disk was full
            tally = json.loads(path.read_bytes())
            by_model.setdefault(tally["model"], {}).setdefault(tally["use"], []).append(tally)
    ledger = copies.read_ledger(str(folder))
    recordings = [_recording(list(uses.values()), ledger, folder) for uses in by_model.values()]
    return sorted(recordings, key=lambda recording: -recording.total_seconds)


def _recording(uses: list[list[Tally]], ledger: list[dict[str, Any]], folder: Path) -> Recording:
    every_tally = [tally for use in uses for tally in use]
    main = max(uses, key=_weight)
    first = main[0]
    entries = [entry for entry in ledger if entry["use"] == first["use"]]
    kept_use = next((entry for entry in entries if entry["kind"] == "use"), None)
    kept = []
    for entry in entries:
        if entry["kind"] == "call":
            kept.append(KeptCall(str(folder / entry["file"]), entry["seconds"], entry["is_first"], entry["is_new"]))
    latest = _sum(main, "latest")
    paths = [tally["path"] for tally in every_tally if tally["path"]]
    return Recording(
        name=str(Path(paths[0])) if paths else f"a model in memory ({amount(first['identity']['size'])})",
        identity=first["identity"],
        calls=_calls_in(every_tally),
        seconds_for_any_call=_seconds_for_any_call(uses),
        untuned_calls=_calls_in([tally for tally in every_tally if not tally["is_tuned"]]),
        left_alone=_first(every_tally, "left_alone"),
        bound=_first(main, "bound"),
        home=first["home"],
        provider=first["provider"],
        options=first["options"],
        processes=len(main),
        counts=_sum(main, "counts"),
        seconds=dict(_sum(main, "seconds")),
        latest_new_share=latest["new_shapes"] / max(1, latest["calls"]),
        kept=kept,
        model_file=_model_file(main, kept_use, folder),
        options_file=str(folder / kept_use["options"]) if kept_use else None,
        working_folder=first["folder"],
    )


def _model_file(use: list[Tally], kept_use: dict[str, Any] | None, folder: Path) -> str | None:
    for tally in use:
        if tally["path"] and identity.matching([tally["identity"]], tally["path"]):
            return str(tally["path"])
    if kept_use and kept_use["copy"]:
        return str(folder / kept_use["copy"])
    return None


def _weight(use: list[Tally]) -> tuple[bool, float]:
    return _calls_in(use) > 0, _total_seconds(_sum(use, "seconds"))


def _calls_in(some: list[Tally]) -> int:
    return _calls(_sum(some, "counts"))


def _calls(counts: Counter[str]) -> int:
    return counts["first_calls"] + counts["later_calls"]


def _seconds_for_a_later_call(counts: Counter[str], seconds: Mapping[str, float]) -> float:
    kind = "later_calls" if counts["later_calls"] else "first_calls"
    return seconds[kind] / max(1, counts[kind])


def _seconds_for_any_call(uses: list[list[Tally]]) -> float:
    seconds = calls = 0.0
    for use in uses:
        counts = _sum(use, "counts")
        seconds += _seconds_for_a_later_call(counts, _sum(use, "seconds")) * _calls(counts)
        calls += _calls(counts)
    return seconds / max(1, calls)


def _total_seconds(seconds: Any) -> float:
    return float(seconds["sessions"] + seconds["first_calls"] + seconds["later_calls"])


def _sum(some: list[Tally], field: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for tally in some:
        total.update(tally[field])
    return total


def _first(some: list[Tally], field: str) -> str | None:
    return next((tally[field] for tally in some if tally[field]), None)
