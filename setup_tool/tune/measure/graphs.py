"""Reads a model's graph, and makes changed copies of it, in a child that has the packages of graph.lock.txt.

They are fetched when first needed, and enter neither the user's environment nor the tool's.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ... import shipped
from ..._plumbing import reads
from ..._plumbing.children import ask
from ...errors import SetupError, file_errors
from ...install.prove.stage import Supply
from ...lockfile import GRAPH_LOCK, Lock, Pin, lock_path, read_lock
from ...messages import Progress
from ...providers import Provider
from ...state.survey import Snapshot
from ...wheels.cache import claimed
from ...wheels.unpack import Unpacked
from ..record import disk_full


@dataclass(frozen=True)
class Graph:
    """The reply of `user_python/graphs/child.py`."""

    operators: Sequence[str]
    partial_operators: Sequence[str]  # that could make NaN or infinity of finite values
    is_random: bool
    is_seeded: bool  # by an attribute
    unguarded: Sequence[str]  # the operators whose indices cannot be watched
    ranges: Mapping[str, list[int]] = field(default_factory=dict)
    lookups: Sequence[Mapping[str, Any]] = ()
    divisors: Sequence[str] = ()
    with_fixed_numbers: str | None = None  # a copy, if it draws random ones

    def guards_on(self, provider: Provider) -> dict[str, Any]:
        """As an entry of `tuned.json` has them."""
        guards = {"ranges": self.ranges, "lookups": self.lookups, "divisors": self.divisors}
        if provider.is_cpu or not (provider.needs_ordinary_inputs or any(guards.values())):
            return {}
        return {**guards, "ordinary": provider.needs_ordinary_inputs}


class GraphError(Exception):
    """Why a model's graph cannot be read, and what to do about it."""

    def __init__(self, why: str, fix: str | None = None) -> None:
        self.why, self.fix = why, fix
        super().__init__(why, fix)


def graph_lock(locks: Path) -> Lock:
    """An application's own locks have none."""
    return read_lock(locks if reads.is_file(lock_path(locks, GRAPH_LOCK)) else shipped.LOCKS, GRAPH_LOCK)


def pins_to_fetch(lock: Lock) -> list[Pin]:
    """Every lock pins a runtime. This one's is there so that the others suit it."""
    return [pin for pin in lock.pins if pin != lock.runtime]


class Graphs:
    def __init__(self, snapshot: Snapshot, scratch: Path, progress: Progress) -> None:
        self._snapshot, self._scratch, self._progress = snapshot, scratch, progress

    def read(self, model: str, folder: Path, seconds: float) -> Graph:
        """`folder` is for a copy."""
        return Graph(**self._ask("facts", model, folder, seconds))

    def nudged(self, model: str, folder: Path, seconds: float) -> str:
        """A copy with each weight moved by one unit in its last place."""
        return str(self._ask("nudge", model, folder, seconds)["copy"])

    def _ask(self, job: str, model: str, folder: Path, seconds: float) -> dict[str, Any]:
        packages = self._packages
        if isinstance(packages, SetupError):
            raise GraphError(f"the package onnx could not be fetched ({packages.message.rstrip('.')})", packages.fix)
        request = {"parent": os.getpid(), "packages": packages, "job": job, "model": model, "folder": str(folder)}
        python, variables = self._snapshot.environment.python.executable, {"OPENBLAS_NUM_THREADS": "1"}
        finished = ask(python, "graphs.child.answer", request, seconds, flags=["-S"], env=variables).wait()
        if finished.code is None:
            raise GraphError("--timeout ran out while its graph was read", "Allow more time with --timeout.")
        reply: dict[str, Any] = finished.reply() or {"error": "it crashed"}
        if reply.get("is_disk_full"):
            raise disk_full(f"The disk of {folder} filled up with a copy of the model.")
        if "error" in reply:
            raise GraphError(f"onnx cannot read its graph ({reply['error'][:200]})", "It must be an .onnx model.")
        return reply

    @cached_property
    def _packages(self) -> list[str] | SetupError:
        """A folder for each."""
        try:
            return self._unpack()
        except SetupError as error:
            if error.code in ("interrupted", "disk_full", "hash_mismatch"):
                raise
            return error

    def _unpack(self) -> list[str]:
        snapshot, folders = self._snapshot, []
        lock, supply = graph_lock(snapshot.settings.locks).select(snapshot.machine.python.markers), Supply(snapshot)

        def use(pin: Pin, wheel: Unpacked, filename: str) -> None:
            folders.append(str(wheel.folder))

        fetcher = supply.fetcher(supply.sources(lock), self._progress)
        with file_errors(self._scratch), claimed(supply.cache.folder), fetcher:
            fetcher.unpack(fetcher.find(pins_to_fetch(lock)), lambda pin: self._scratch / f"package-{pin.name}", use)
        return folders
