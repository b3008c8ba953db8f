"""Runs jobs on a few threads while the calling thread stays free for progress and Ctrl-C."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class CancelledError(Exception):
    """Raised inside a job once another has failed or the caller was interrupted."""


class Stop(threading.Event):
    def check(self) -> None:
        if self.is_set():
            raise CancelledError


def run_all(
    job: Callable[[T], R],
    items: Sequence[T],
    workers: int,
    stop: Stop | None = None,
    tick: Callable[[], None] = lambda: None,
) -> list[R]:
    """Each item's result, in order; or the first error, after setting `stop`.

    Not a ThreadPoolExecutor: that joins its threads at exit, so one stalled socket would hold up Ctrl-C.
    """
    stop = stop or Stop()
    waiting = enumerate(items)  # which the threads share
    results: dict[int, R] = {}
    errors: list[Exception] = []

    def work(done: threading.Event) -> None:
        try:
            for number, item in waiting:
                stop.check()
                results[number] = job(item)
        except Exception as error:
            errors.append(error)
            stop.set()
        finally:
            done.set()

    # Events, because a signal in Thread.join() makes Python 3.11 take that thread for ended while it still writes.
    started: list[threading.Event] = []
    try:
        for _ in range(min(workers, len(items))):
            started.append(threading.Event())
            threading.Thread(target=work, args=[started[-1]], daemon=True).start()
        for done in started:
            while not (errors or done.wait(0.1)):
                tick()
        if errors:
            raise errors[0]
    except BaseException:
        stop.set()
        deadline = time.monotonic() + 1
        for done in started:
            done.wait(max(0, deadline - time.monotonic()))
        raise
    return [results[number] for number in range(len(items))]
