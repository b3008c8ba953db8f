"""Jobs on threads, and Ctrl-C."""

import itertools
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from setup_tool._plumbing import threads

from ..kit.world import PATIENCE, posix_only


@posix_only
def test_ctrl_c_waits_for_the_job_that_is_still_writing(monkeypatch):
    backwards = itertools.count(0, -PATIENCE)  # so the job's time to finish does not run out
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: next(backwards)))
    stop, caller_waits, finished = threads.Stop(), threading.Event(), []

    def job(_):
        caller_waits.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        stop.wait()
        time.sleep(0.05)  # a caller that does not wait gets ahead
        finished.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run_all(job, [1], 1, stop, caller_waits.set)
    finally:
        signal.signal(signal.SIGINT, before)
    assert finished
