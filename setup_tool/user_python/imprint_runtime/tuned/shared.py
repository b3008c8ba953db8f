"""Which entries of a project's `imprint-tuned.json` are for this machine. Programs and `status` both go by this."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import records
from ..decision import Decision
from ..interruptions import ignoring
from . import identity, store

BEFORE_THE_BACKEND = " with "


def machine_of(decision: Decision) -> str:
    """Its kind: the model of its proven GPU with the build for that, or else the model of its processor."""
    gpu = store.proven_gpu(decision)
    return f"{gpu}{BEFORE_THE_BACKEND}{decision.verdict.get('backend') or 'cuda'}" if gpu else _processor()


def _processor() -> str:
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "CPU")
    with ignoring(OSError), open("/proc/cpuinfo", errors="replace") as lines:  # to read all is slow with many cores
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return f"{os.uname().sysname} {os.uname().machine}"


def of_every_machine() -> list[dict[str, Any]]:
    folder = records.shared_folder(records.HOME, records.data_folder(records.HOME))
    return store.entries_in(folder) if folder and not records.is_under_tune() else []


def entries_for_programs(decision: Decision) -> list[dict[str, Any]]:
    folder = records.folder_of_settings()
    own = store.entries_in(folder) if folder else []
    return [*own, *in_force(of_every_machine(), own, decision)]


def in_force(shared: list[dict[str, Any]], own: list[dict[str, Any]], decision: Decision) -> list[dict[str, Any]]:
    """Those of the project's entries that are for this kind of machine, and for what it has not tuned itself."""
    machine = machine_of(decision) if shared else None
    of_this_kind = [entry for entry in shared if entry.get("machine") == machine]
    return [entry for entry in of_this_kind if not any(replaces(other, entry, decision) for other in own)]


def replaces(own: dict[str, Any], shared: dict[str, Any], decision: Decision) -> bool:
    if any(own.get(key) != shared[key] for key in (*identity.KEYS, "conditions")):
        return False
    if own.get("holds_for") and shared.get("holds_for") not in (None, own["holds_for"]):
        return False
    return own.get("as_is") not in store.OF_ONE_RUN and not store.why_lapsed(own, decision)
