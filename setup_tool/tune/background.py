"""Tunes what programs have recorded unasked, once the machine is quiet. It installs and downloads nothing."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from .._plumbing import signals
from ..documents.stored import TunedModel
from ..environment import overlays
from ..environment.locate import locate_to_look
from ..host.driver import Probe, gpu_load
from ..messages import Event
from ..options import Options
from ..state.survey import Snapshot, survey
from ..user_python.imprint_runtime.record import copies
from ..user_python.imprint_runtime.record.unasked import DUE, OPEN, is_being_recorded
from ..user_python.imprint_runtime.tuned.identity import Digests
from ..user_python.imprint_runtime.tuned.store import MOST_TRIES, why_lapsed
from . import save
from .measure.replay import Gpus
from .record import Recording, read_recordings
from .tuner import Tuner

_TIMEOUT = 900
_BUSY = 30  # percent, of all cores or of a GPU
_LONGEST_WAIT = 3600  # seconds, for a quiet machine. The recording then goes, and a later start makes another
_LONGEST_BREAK = 20  # between two measurements, after which the earlier ones no longer count
_LONGEST_GAP = 3  # that the clock may jump
_LEAST_CALLS, _SECONDS_FOR_MORE, _SECONDS_FOR_A_FULL_SAMPLE = 3, 60, 5  # of a program that goes on running
# With these, a model is worth a second try: the next run may be longer, or the GPU less full.
_UNDECIDED = (*save.UNDECIDED, "too_few_calls", "never_run", "not_recorded", "replay_failed")


class _Disturbed(BaseException):
    """The machine has slept or become busy, so its times mean nothing."""


def tune_when_quiet(folder: str, python: str, wheelhouse: str, cache: str, data_dir: str) -> None:
    options = Options(python=Path(python), data_dir=Path(data_dir), cache_dir=Path(cache), offline=True)
    if wheelhouse:
        options = replace(options, wheelhouse=Path(wheelhouse))
    token, deadline = Path(folder, OPEN), time.monotonic() + _LONGEST_WAIT
    is_long_running = False
    while token.exists() and time.monotonic() < deadline:
        if not _has_enough(folder):
            deadline = time.monotonic() + _LONGEST_WAIT
            time.sleep(1)
        elif _is_quiet(seconds=1) and _has_enough(folder):
            if token.stat().st_size:
                is_long_running = is_being_recorded(folder)
                os.truncate(token, 0)
                time.sleep(is_long_running)  # for a call that is being copied
            with suppress(_Disturbed):
                _tune(Path(folder), options, is_long_running)
                return


def _has_enough(folder: str) -> bool:
    """Whether its programs have ended; or `watch` does not wait for that, and no more calls are being kept."""
    if not (is_being_recorded(folder) and os.path.getsize(os.path.join(folder, OPEN))):
        return True
    calls = [line for line in copies.read_ledger(folder)[0] if line.get("is_varied")]
    if len(calls) < _LEAST_CALLS or not os.path.exists(os.path.join(folder, DUE)):
        return False
    seconds = _SECONDS_FOR_MORE if len(calls) < copies.FIRST_CALLS / 2 else _SECONDS_FOR_A_FULL_SAMPLE
    return time.time() - os.path.getmtime(os.path.join(folder, copies.LEDGER)) > seconds


def _is_quiet(seconds: float) -> bool:
    return psutil.cpu_percent(seconds) < _BUSY and gpu_load() < _BUSY


def _tune(folder: Path, options: Options, is_long_running: bool) -> None:
    with Probe() as probe:
        snapshot = survey(options, locate_to_look(options), probe)
    recordings = read_recordings(folder, Digests(str(snapshot.settings.data_dir)))
    earlier = snapshot.settings.tuned.document.models
    recordings = [each for each in recordings if each.calls or each.left_alone]
    recordings = [each for each in recordings if _tries(earlier, each, snapshot) < MOST_TRIES]
    if not recordings or snapshot.settings.tune != "auto":
        return
    with (
        overlays.held(snapshot.decision.overlay),
        _Watchman(folder) as watchman,
        _as_a_try(snapshot, recordings) as codes,
    ):
        tuner = Tuner(Gpus(snapshot), _TIMEOUT, watchman.before_a_step)
        findings = tuner.find(recordings, folder, is_long_running)
        watchman.before_a_step()
        tuner.require_the_same_runtime()
        tuner.save(findings, _UNDECIDED)
        codes[:] = [finding.reason.code for finding in findings]


def _counts(model: TunedModel, recording: Recording, snapshot: Snapshot) -> bool:
    is_its_own = save.is_the_model(model, recording) and model.conditions == recording.conditions
    return bool(model.tries and is_its_own and not why_lapsed(model.entry, snapshot.decision))


def _tries(models: Sequence[TunedModel], recording: Recording, snapshot: Snapshot) -> int:
    return max((model.tries for model in models if _counts(model, recording, snapshot)), default=0)


@contextmanager
def _as_a_try(snapshot: Snapshot, recordings: Sequence[Recording]) -> Iterator[list[str]]:
    """Counts it first, since a model may take the whole machine down. The block says how it has ended for each.

    A try that succeeds counts too. Otherwise a session that cannot take its setting would be tuned at every start.
    """
    earlier = snapshot.settings.tuned.document.models

    def count(more: int, codes: Sequence[str]) -> None:
        with save.changing(snapshot, []) as store:
            for recording, code in zip(recordings, codes, strict=True):
                store.models[:] = [model for model in store.models if not _counts(model, recording, snapshot)]
                tries = _tries(earlier, recording, snapshot) + more
                for provider in sorted({recording.provider, *recording.providers}) if tries else ():
                    note = save.as_is(recording, provider, code, snapshot.decision)
                    store.models.append(note.model_copy(update={"tries": tries}))
            store.models[:] = save.within_bounds(store.models)
        signals.interruptible_again()

    codes = ["interrupted"] * len(recordings)
    count(1, codes)
    try:
        yield codes
    except (_Disturbed, signals.Interrupted):  # as when its user logs out
        count(0, codes)
        raise
    count(1, codes)


class _Watchman:
    def __init__(self, folder: Path) -> None:
        self._folder, self._has_ended = folder, threading.Event()
        self._has_slept, self._latest = False, time.time()

    def __enter__(self) -> "_Watchman":
        threading.Thread(target=self._watch_the_clock, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    def _watch_the_clock(self) -> None:
        while not self._has_ended.wait(0.2):
            self._has_slept |= abs(time.time() - self._latest) > _LONGEST_GAP
            self._latest = time.time()

    def before_a_step(self, event: Event | None = None) -> None:
        """Steps that run side by side would wait for each other."""
        if threading.current_thread() is not threading.main_thread() or (event and event.kind != "step"):
            return
        deadline = time.monotonic() + _LONGEST_BREAK
        while not _is_quiet(seconds=0.25):
            if time.monotonic() > deadline:
                raise _Disturbed
        if self._has_slept or not (self._folder / OPEN).exists():  # `tune --no-auto` deletes it
            raise _Disturbed
