"""Tunes what programs have recorded unasked, once they have ended and the machine is quiet.

It measures and chooses as `tune` does. It prints, installs and downloads nothing, leaves `imprint-tuned.json` alone,
and takes back no setting for being slow. If the machine sleeps or stays busy, it starts again. A model is tried twice
at most, for one runtime and GPU; a kill counts, and so does a run too short to pay for the GPU's start.
A server that `watch` has hurried is measured while it runs, as with --long-running.
"""

import _thread
import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import psutil

from .._plumbing import signals
from ..environment import overlays
from ..environment.locate import locate_to_look
from ..host.driver import gpu_load
from ..install.graph_tools import has_graph_tools
from ..messages import Event
from ..options import Options
from ..state.survey import Snapshot, survey
from ..user_python.imprint_runtime.record import copies
from ..user_python.imprint_runtime.record.unasked import DUE, OPEN, is_being_recorded
from ..user_python.imprint_runtime.tuned.identity import Digests
from ..user_python.imprint_runtime.tuned.outcomes import MOST_TRIES, count_tries, note_tries
from ..user_python.imprint_runtime.tuned.store import OF_ONE_RUN, proven_gpu
from . import save
from .choose.choice import Finding
from .record import read_recordings
from .tuner import Tuner

_TIMEOUT = 900
_BUSY = 30  # percent, of all cores or of a GPU. Below that, the machine is quiet
_LONGEST_WAIT = 3600  # seconds, for a quiet machine. The recording then goes, and a later start makes another
_LONGEST_BREAK = 20  # seconds of being busy between two measurements, after which the earlier ones no longer count
_LONGEST_GAP = 3  # seconds that the clock may jump. More is taken for a sleep
_LEAST_CALLS, _SECONDS_FOR_MORE = 3, 60  # a server has made enough calls once this many are copied, and then none
_SECONDS_FOR_A_FULL_SAMPLE = 5  # or this long after it was hurried, if it has made all the first 48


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
                if is_long_running:
                    time.sleep(1)  # for a call that is being copied
            with suppress(_Disturbed):
                _tune(Path(folder), options, is_long_running)
                return


def _has_enough(folder: str) -> bool:
    """Whether its programs have ended; or `watch` does not wait for that, and enough calls are kept or no more come."""
    if not (is_being_recorded(folder) and os.path.getsize(os.path.join(folder, OPEN))):
        return True
    calls = [line for line in copies.read_ledger(folder)[0] if line.get("is_varied")]
    if len(calls) < _LEAST_CALLS or not os.path.exists(os.path.join(folder, DUE)):
        return False
    if len(calls) >= copies.FIRST_CALLS:  # under steady traffic, the sample would never stop changing
        return time.time() - os.path.getmtime(os.path.join(folder, DUE)) > _SECONDS_FOR_A_FULL_SAMPLE
    return time.time() - os.path.getmtime(os.path.join(folder, copies.LEDGER)) > _SECONDS_FOR_MORE


def _is_quiet(seconds: float) -> bool:
    return psutil.cpu_percent(seconds) < _BUSY and gpu_load() < _BUSY


def _tune(folder: Path, options: Options, is_long_running: bool) -> None:
    snapshot = survey(options, locate_to_look(options))
    data_dir, decision = str(snapshot.settings.data_dir), snapshot.decision
    recordings, counts = [], []
    for recording in read_recordings(folder, Digests(data_dir)):
        count = count_tries(data_dir, recording.identity, decision)
        # A file that was only loaded costs next to nothing to record again, and may be run some day.
        if count < MOST_TRIES and (recording.calls or recording.left_alone or not os.path.isabs(recording.name)):
            recordings.append(recording)
            counts.append(count)
    if not recordings or snapshot.settings.tune != "auto":
        return

    def note_all(more: int, codes: Iterable[str] = repeat("unfinished")) -> None:
        for recording, count, code in zip(recordings, counts, codes, strict=False):
            note_tries(data_dir, recording.identity, decision, count + more, code)

    if proven_gpu(decision) and not has_graph_tools(snapshot):  # as after `clean`. The next run fetches them
        note_all(0, repeat("wheel_missing"))
        return
    note_all(1)  # first, since a model may take the whole machine down
    try:
        with overlays.held(decision.overlay), closing(_Watchman(folder)) as watchman:
            tuner = Tuner(snapshot, _TIMEOUT, watchman.before_a_step)
            findings = tuner.find(recordings, folder, is_long_running)
            watchman.before_a_step()
        tuner.require_the_same_runtime()
        tuner.save([finding for finding in findings if _is_to_be_saved(finding, snapshot)])
    except (_Disturbed, signals.Interrupted):  # as when its user logs out
        note_all(0)
        raise
    note_all(1, [finding.reason.code for finding in findings])


def _is_to_be_saved(finding: Finding, snapshot: Snapshot) -> bool:
    """The next run may be longer. And a setting that these sessions never had is another program's, or a later one."""
    if save.live_entries(finding.recording, snapshot):
        return bool(finding.winner and not finding.thread_runs)
    return finding.reason.code not in OF_ONE_RUN


class _Watchman:
    def __init__(self, folder: Path) -> None:
        self._folder, self._has_ended = folder, threading.Event()
        self._has_slept, self._latest = False, time.time()
        threading.Thread(target=self._watch_the_clock, daemon=True).start()

    def close(self) -> None:
        self._has_ended.set()

    def _watch_the_clock(self) -> None:
        while not self._has_ended.wait(0.2):
            self._has_slept |= abs(time.time() - self._latest) > _LONGEST_GAP
            self._latest = time.time()
            if not (self._folder / OPEN).exists():  # as after `tune --no-auto`
                _thread.interrupt_main(signal.SIGTERM)
                return

    def before_a_step(self, event: Event | None = None) -> None:
        """Steps that run side by side would wait for each other."""
        if threading.current_thread() is not threading.main_thread() or (event and event.kind != "step"):
            return
        deadline = time.monotonic() + _LONGEST_BREAK
        while not _is_quiet(seconds=0.25):
            if time.monotonic() > deadline:
                raise _Disturbed
        if self._has_slept:
            raise _Disturbed
