"""Reads what the processes of one run have recorded, and adds it up for each model."""

import json
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._plumbing.words import amount
from ...user_python.imprint_runtime.names import CUDA
from ...user_python.imprint_runtime.record import copies, tallies
from ...user_python.imprint_runtime.record.tallies import Sample
from ...user_python.imprint_runtime.tuned import identity
from ...user_python.imprint_runtime.tuned.session_options import nothing
from ...user_python.imprint_runtime.tuned.setting import Setting

Tally = dict[str, Any]  # as `imprint_runtime/tallies.py` writes it

_HABITUAL = 2  # a process that has replaced a session this often is taken to go on doing so
_MOST_COMPARED = 128  # beside the largest and the smallest


@dataclass(frozen=True)
class KeptCall:
    file: str  # in the recording's folder
    seconds: float = 0
    is_new: bool = True  # its shapes, in its process
    is_varied: bool = True
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class MadeUp:
    """What is known of the calls that `check` has made up."""

    inputs: dict[str, list[int]]  # the first one's shapes
    resized: Sequence[str]  # the files of further ones, each with new shapes. They are only timed
    varies_in_use: bool  # a program's shapes would keep changing
    has_open_sizes: bool  # which had to be guessed


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What was recorded of one model, with one set of the options that can change an answer."""

    name: str  # its path, or words for one in memory
    identity: dict[str, Any] = field(default_factory=dict)
    conditions: dict[str, str] = field(default_factory=dict)
    made_up: MadeUp | None = None  # then no program has run it
    calls: int = 0
    seconds_for_any_call: float = 0  # the mean, with first calls counted like later ones
    untuned_calls: int = 0  # in sessions that had no tuned setting
    left_alone: str | None = None  # why
    has_begun: bool = True  # a call, which may not have ended
    has_forked: bool = False  # a process that had loaded it
    is_seeded: bool = False
    providers: Collection[str] = ()  # of every way in which it was run
    fork_signs: Sequence[str] = ()
    bound: str | None = None  # that kept a call from being copied
    lacks_extremes: bool = False
    others: Sequence[KeptCall] = ()  # all that were kept, but for those that are timed

    # A program can make a model's sessions with several providers or threads. The rest describes the costliest way.
    home: str = ""  # of the environment that it ran in
    provider: str
    options: dict[str, str] = field(default_factory=dict)
    session_options: dict[str, Any] = field(default_factory=nothing)
    processes: int = 1
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    latest_new_share: float = 0  # of the latest calls, those with new shapes
    timed: Sequence[KeptCall]  # its first calls
    model_file: str | None = None  # the original or a copy, if there still is one

    @property
    def own(self) -> Setting:
        """As the program has it."""
        return Setting(self.provider, self.options)

    @property
    def kept(self) -> list[KeptCall]:
        return [*self.timed, *self.others]

    def to_compare(self) -> tuple[list[int], list[int]]:
        """Places in `kept`: of the largest and smallest calls, and of the others in the order in which to take them."""
        sample, kept = Sample(), self.kept
        for number, call in enumerate(kept):
            sample.give(sample.extremes_of(dict(call.sizes), call.is_varied), number)
        extremes = sample.holders
        rest = [number for number in range(len(kept)) if number not in extremes]
        random.Random(0).shuffle(rest)  # so that those for which there is time come from the whole run
        rest.sort(key=lambda number: not kept[number].is_varied)
        return extremes, rest[:_MOST_COMPARED]

    @property
    def would_lose_cuda_in_children(self) -> bool:
        """If a setting started CUDA for it, which the program does not."""
        return self.has_forked and self.provider != CUDA

    @property
    def replaces_sessions(self) -> bool:
        return self.counts["replacements"] >= _HABITUAL * self.processes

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


def read_recordings(folder: Path, digests: identity.Digests) -> list[Recording]:
    """The model that took longest comes first."""
    by_model: dict[str, dict[str, list[Tally]]] = {}
    for path in sorted(folder.glob(f"*{tallies.SUFFIX}")):
        with suppress(ValueError):  # the disk was full
            tally = json.loads(path.read_bytes())
            key = json.dumps([tally["model"], tally["conditions"]], sort_keys=True)
            by_model.setdefault(key, {}).setdefault(tally["use"], []).append(tally)
    ledger = copies.read_ledger(str(folder))[0]
    recordings = [_recording(list(uses.values()), ledger, digests) for uses in by_model.values()]
    return sorted(recordings, key=lambda recording: -recording.total_seconds)


def _recording(uses: list[list[Tally]], ledger: list[dict[str, Any]], digests: identity.Digests) -> Recording:
    every_tally = [tally for use in uses for tally in use]
    main = max(uses, key=_weight)
    first, latest = main[0], _sum(main, "latest")
    timed, others = _kept_calls(first["use"], {tally["use"] for tally in every_tally}, ledger)
    paths = [tally["path"] for tally in every_tally if tally["path"]]
    flags: dict[str, Any] = {}  # each with the first value that any process has set
    for tally in every_tally:
        for name in (*tallies.FLAGS, "is_seeded"):
            flags[name] = flags.get(name) or tally[name]
    return Recording(
        name=str(Path(paths[0])) if paths else f"a model in memory ({amount(first['identity']['size'])})",
        identity=first["identity"],
        conditions=first["conditions"],
        calls=_calls_in(every_tally),
        seconds_for_any_call=_seconds_for_any_call(uses),
        untuned_calls=_sum(every_tally, "counts")["untuned_calls"],
        **flags,
        fork_signs=sorted({name for tally in every_tally for name in tally["fork_signs"]}),
        providers={use[0]["provider"] for use in uses if _calls_in(use)},
        others=others,
        home=first["home"],
        provider=first["provider"],
        options=first["options"],
        session_options=first["session_options"],
        processes=len(main),
        counts=_sum(main, "counts"),
        seconds=dict(_sum(main, "seconds")),
        latest_new_share=latest["new_shapes"] / max(1, latest["calls"]),
        timed=timed,
        model_file=_model_file(first, paths, ledger, digests),
    )


def _kept_calls(main_use: str, uses: set[str], ledger: list[dict[str, Any]]) -> tuple[list[KeptCall], list[KeptCall]]:
    """The first calls of the main use, and all others."""
    lines = [line for line in ledger if line.get("use") in uses]
    dropped = {line["dropped"] for line in lines if "dropped" in line}
    timed, others = [], []
    for line in lines:
        if "file" in line and line["file"] not in dropped:
            call = KeptCall(line["file"], line["seconds"], line["is_new"], line["is_varied"], line["sizes"])
            if line["is_timed"] and line["use"] == main_use:
                timed.append(call)
            else:
                others.append(call)
    return timed, others


def _model_file(tally: Tally, paths: list[str], ledger: list[dict[str, Any]], digests: identity.Digests) -> str | None:
    its_copies = [line["copy"] for line in ledger if line.get("model") == tally["model"]]
    for path in (*paths, *its_copies):
        if identity.matching([tally["identity"]], identity.Source(path), digests):
            return str(path)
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


def _sum(some: list[Tally], name: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for tally in some:
        total.update(tally[name])
    return total
