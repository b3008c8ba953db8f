"""Step 1: runs the user's program, and reads the calls that it has left in a private folder.

The folder holds the user's data, so it lasts only as long as its `tune` or `check`.
"""

import json
import os
import random
import shutil
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from .._plumbing.files import files_under, make_folder, size_of
from .._plumbing.system import uninterrupted
from .._plumbing.words import amount
from ..environment import launch
from ..errors import SetupError, file_errors
from ..state.survey import Snapshot
from ..user_python.imprint_runtime.names import CUDA
from ..user_python.imprint_runtime.record import copies, tallies
from ..user_python.imprint_runtime.record.tallies import Sample
from ..user_python.imprint_runtime.record.unasked import FOLDER
from ..user_python.imprint_runtime.records import RECORDING_VARIABLE
from ..user_python.imprint_runtime.tuned import identity
from ..user_python.imprint_runtime.tuned.session_options import DATA_IS_ELSEWHERE, nothing
from ..user_python.imprint_runtime.tuned.setting import Setting
from ..user_python.imprint_runtime.tuned.store import is_inside

Tally = dict[str, Any]  # as `imprint_runtime/record/tallies.py` writes it

_HABITUAL = 2  # a process that has replaced a session this often is taken to go on doing so
_MOST_COMPARED = 128  # beside the largest and the smallest
_MOST_SECONDS = 6.0  # that the replayed calls took. The program's own setting replays them too, however slow it is
_LEAST_TIMED = 3
_NAMES = "[0-9a-f]" * 16  # of recordings. Beside each lies a lock, which is held while its `tune` lives
_NEARLY_FULL = 1_000_000  # bytes
FREE_SOME_SPACE = "Free some space, or name another folder with --cache-dir."


@dataclass(frozen=True)
class KeptCall:
    file: str  # in the recording's folder
    seconds: float = 0
    is_new: bool = True  # its shapes, in its process
    is_varied: bool = True
    sizes: Mapping[str, int] = field(default_factory=dict)
    process: int = 0
    started: float = 0

    @property
    def shapes(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if not name.endswith(" values")}


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What was recorded of one model, with one set of the options that can change an answer."""

    name: str  # its path, or words for one in memory
    identity: dict[str, Any] = field(default_factory=dict)
    conditions: dict[str, str] = field(default_factory=dict)
    is_made_up: bool = False  # by `check`: no program has run it
    resized: Sequence[str] = ()  # the files of further made-up calls, each with new shapes. They are only timed
    calls: int = 0
    seconds_for_any_call: float = 0  # the mean, with first calls counted like later ones
    untuned_calls: int = 0  # in sessions that had no tuned setting
    left_alone: str | None = None  # why
    has_begun: bool = True  # a call, which may not have ended
    has_forked: bool = False  # a process that had loaded it, or the parent of one that did
    is_ever_off_cuda: bool = False  # in any of its sessions, called or not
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
    tallies: Sequence[Tally] = ()  # of each
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    latest_new_share: float = 0  # of the latest calls, those with new shapes
    timed: Sequence[KeptCall]  # its first calls
    model_file: str | None = None  # the original or a copy, if there still is one
    is_on_disk: bool = False  # the program loads it from a file, and leaves that in place

    @property
    def short_name(self) -> str:
        return os.path.basename(self.name)

    @property
    def size(self) -> int:
        """With its external data."""
        files = [self.identity, *self.identity.get("data_files", {}).values()]
        return sum(file.get("size", 0) for file in files)

    @property
    def own(self) -> Setting:
        """As the program has it."""
        return Setting(self.provider, self.options)

    @property
    def kept(self) -> list[KeptCall]:
        return [*self.timed, *self.others]

    def to_compare(self) -> tuple[list[int], list[int]]:
        """Places in `kept`: of the calls that have to be compared, and of others in the order in which to take them.

        The first are the largest and the smallest; or all that the user gave to `check`.
        """
        sample, kept = Sample(), self.kept
        if self.is_made_up:
            return list(range(len(kept))), []
        for number, call in enumerate(kept):
            sample.give(sample.extremes_of(dict(call.sizes), call.is_varied), number)
        extremes = sample.holders
        rest = [number for number in range(len(kept)) if number not in extremes]
        random.Random(0).shuffle(rest)  # so that those for which there is time come from the whole run
        rest.sort(key=lambda number: not kept[number].is_varied)
        in_any_case = {*extremes, *range(self.most_to_time)}
        seconds_left = _MOST_SECONDS - sum(kept[number].seconds for number in in_any_case)
        sample_of_rest = []
        for number in rest[:_MOST_COMPARED]:
            if number not in in_any_case:
                seconds_left -= kept[number].seconds
            if number in in_any_case or seconds_left >= 0:
                sample_of_rest.append(number)
        return extremes, sample_of_rest

    @property
    def most_to_time(self) -> int:
        """Of `timed`."""
        fitting = bisect(list(accumulate(call.seconds for call in self.timed)), _MOST_SECONDS / 2)
        return min(len(self.timed), max(_LEAST_TIMED, fitting))

    @property
    def would_lose_cuda_in_children(self) -> bool:
        """If a setting started CUDA for it, which the program does not."""
        return self.has_forked and (self.provider != CUDA or self.is_ever_off_cuda)

    @property
    def holds_for(self) -> dict[str, int]:
        """What a setting of threads would. The last worker to start has seen them all."""
        return {name: max(tally.get(name, 0) for tally in self.tallies) for name in ("cores", "workers", "own_threads")}

    @property
    def replaces_sessions(self) -> bool:
        return self.counts["replacements"] >= _HABITUAL * self.processes

    @property
    def calls_in_this_way(self) -> int:
        """Those of `calls` that were made in the costliest way."""
        return self.counts["first_calls"] + self.counts["later_calls"]

    @property
    def total_seconds(self) -> float:
        return self.seconds["sessions"] + self.seconds["first_calls"] + self.seconds["later_calls"]

    @property
    def shapes_keep_changing(self) -> bool:
        """One new shape, such as that of a last, smaller batch, is not enough."""
        return self.latest_new_share > 0.25 and self.counts["new_shapes"] > self.processes

    @property
    def shapes_alternate(self) -> bool:
        """Whether a call often has other shapes than the one before it, new or not."""
        changes = sum(earlier.shapes != later.shapes for earlier, later in pairwise(self.timed))
        return self.shapes_keep_changing or changes > max(1, len(self.timed) / 10)

    @property
    def seconds_for_a_later_call(self) -> float:
        kind = "later_calls" if self.counts["later_calls"] else "first_calls"
        return self.seconds[kind] / max(1, self.counts[kind])


def record(snapshot: Snapshot, folder: Path, *, stdout_to_stderr: bool) -> tuple[launch.Ended, list[Recording]]:
    """Runs the command once. The hook in each of its processes writes to the folder (`imprint_runtime/record/`)."""
    data_dir = snapshot.settings.data_dir
    activation = snapshot.environment.activation(data_dir)
    variables = activation.variables() | {RECORDING_VARIABLE: str(folder)}
    variables.pop("IMPRINT_TUNED", None)
    command = activation.resolved(snapshot.options.command, variables)
    ended = launch.run(command, variables, stdout_to_stderr=stdout_to_stderr)
    if shutil.disk_usage(folder).free < _NEARLY_FULL:
        message = f"The disk of {folder.parents[1]} is full, so the command could not be recorded."
        raise SetupError("disk_full", message, FREE_SOME_SPACE)
    return ended, read_recordings(folder, identity.Digests(str(data_dir)))


def read_recordings(folder: Path, digests: identity.Digests) -> list[Recording]:
    """The model that took longest comes first."""
    by_model: dict[str, dict[str, list[Tally]]] = {}
    for path in sorted(folder.glob(f"*{tallies.SUFFIX}")):
        with suppress(ValueError):  # the disk was full
            tally = json.loads(path.read_bytes())
            if "path" in tally["identity"]:
                tally.update(_once_hashed(tally, digests))
            key = json.dumps([tally["identity"], tally["conditions"]], sort_keys=True)
            by_model.setdefault(key, {}).setdefault(tally["use"], []).append(tally)
    ledger = copies.read_ledger(str(folder))[0]
    recordings = [_of_model(list(uses.values()), ledger, digests) for uses in by_model.values()]
    return sorted(recordings, key=lambda recording: -recording.total_seconds)


def _once_hashed(tally: Tally, digests: identity.Digests) -> Tally:
    """A program that records unasked does not hash its files. One that has gone since is known only by its size."""
    unhashed = dict(tally["identity"])
    try:
        hashed = identity.identity_of(identity.Source(unhashed.pop("path")), digests)
    except OSError:
        return {"identity": unhashed}
    if not all(map(is_inside, hashed["data_files"])):
        return {"identity": {**hashed, "data_files": {}}, "left_alone": DATA_IS_ELSEWHERE}
    return {"identity": hashed}


def _of_model(uses: list[list[Tally]], ledger: list[dict[str, Any]], digests: identity.Digests) -> Recording:
    """The recording of the providers and threads that took the most time, with the totals and flags of them all."""
    ways = [_of_one_way(use, ledger) for use in uses]
    main = max(ways, key=lambda way: (way.calls_in_this_way > 0, way.total_seconds))
    others, calls, seconds = list(main.others), 0, 0.0
    for way in ways:
        calls += way.calls_in_this_way
        seconds += way.calls_in_this_way * way.seconds_for_a_later_call
        if way is not main:
            others += way.kept
    flags: dict[str, Any] = {}  # each with the first value that any process has set
    paths: list[str] = []
    fork_signs = set()
    for tally in chain(*uses):
        for name in (*tallies.FLAGS, "is_seeded"):
            flags[name] = flags.get(name) or tally[name]
        paths += filter(None, [tally["path"]])
        fork_signs.update(tally["fork_signs"])
    names = {use[0]["model"] for use in uses}  # there are several where programs have not hashed it
    files = paths + [line["copy"] for line in ledger if line.get("model") in names]
    unchanged = (file for file in files if identity.matching([main.identity], identity.Source(file), digests))
    model_file = next(unchanged, None)
    return replace(
        main,
        name=str(Path(paths[0])) if paths else main.name,
        model_file=model_file,
        is_on_disk=model_file in paths[:1],
        calls=calls,
        seconds_for_any_call=seconds / max(1, calls),
        untuned_calls=sum(way.counts["untuned_calls"] for way in ways),
        providers={way.provider for way in ways if way.calls_in_this_way},
        is_ever_off_cuda=any(way.provider != CUDA for way in ways),
        fork_signs=sorted(fork_signs),
        others=others,
        **flags,
    )


def _of_one_way(its_tallies: list[Tally], ledger: list[dict[str, Any]]) -> Recording:
    """Adds up the processes that made a model's sessions with the same providers and threads."""
    first, latest = its_tallies[0], _sum(its_tallies, "latest")
    lines = [line for line in ledger if line.get("use") == first["use"]]
    dropped = {line.get("dropped") for line in lines}
    timed, others = [], []
    for line in lines:
        if "file" in line and line["file"] not in dropped:
            call = KeptCall(**{each.name: line[each.name] for each in fields(KeptCall) if each.name in line})
            if line["is_timed"]:
                timed.append(call)
            else:
                others.append(call)
    return Recording(
        name=f"a model in memory ({amount(first['identity']['size'])})",
        **{name: first[name] for name in ("identity", "conditions", "home", "provider", "options", "session_options")},
        processes=len(its_tallies),
        tallies=its_tallies,
        counts=_sum(its_tallies, "counts"),
        seconds=dict(_sum(its_tallies, "seconds")),
        latest_new_share=latest["new_shapes"] / max(1, latest["calls"]),
        timed=timed,
        others=others,
    )


def _sum(some: list[Tally], name: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for tally in some:
        total.update(tally[name])
    return total


@contextmanager
def recording_folder(cache: Path) -> Iterator[Path]:
    folder = (cache / FOLDER / os.urandom(8).hex()).absolute()
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        with file_errors(folder):
            make_folder(folder.parent)
            lock.acquire()
            folder.mkdir(mode=0o700)
        yield folder
    finally:
        uninterrupted(lambda: _delete(folder, lock))


def delete_abandoned(cache: Path, *, dry_run: bool = False) -> int:
    """Deletes the recordings that a kill has left. Returns their bytes."""
    freed = 0
    # Either can be left without the other: on Windows a lock's file goes when it is released.
    found = [*(cache / FOLDER).glob(_NAMES), *(cache / FOLDER).glob(f"{_NAMES}.lock")]
    for folder in {path.with_suffix("") for path in found}:
        with suppress(OSError), FileLock(folder.with_suffix(".lock"), timeout=0) as lock:  # its Timeout is an OSError
            freed += size_of(files_under(folder))
            if not dry_run:
                _delete(folder, lock)
    return freed


def _delete(folder: Path, lock: BaseFileLock) -> None:
    for _ in range(3):  # a worker that has outlived the command may still be writing
        shutil.rmtree(folder, ignore_errors=True)
    lock.release(force=True)
    with suppress(OSError):
        if not folder.exists():
            os.unlink(lock.lock_file)
