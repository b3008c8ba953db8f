"""Records which files and folders a survey looks at, present or missing, so that a change to one can be noticed.

A reader calls `note` where it reads. Outside `recording` that does nothing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

# `records` are what every run writes, so a change to them is no news to `watch`.
Topic = Literal["locks", "profile", "environment", "records"]
Reads = dict[str, Topic]  # by path

_reads: ContextVar[Reads | None] = ContextVar("reads", default=None)
_topic: ContextVar[Topic] = ContextVar("topic", default="records")


@contextmanager
def recording(reads: Reads) -> Iterator[None]:
    token = _reads.set(reads)
    try:
        yield
    finally:
        _reads.reset(token)


@contextmanager
def about(topic: Topic) -> Iterator[None]:
    token = _topic.set(topic)
    try:
        yield
    finally:
        _topic.reset(token)


def note(*paths: str | os.PathLike[str]) -> None:
    """A folder stands for the names in it."""
    reads = _reads.get()
    if reads is not None:
        for path in paths:
            reads.setdefault(os.fspath(path), _topic.get())


def is_file(path: str | os.PathLike[str]) -> bool:
    note(path)
    return os.path.isfile(path)
