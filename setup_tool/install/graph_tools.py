"""The packages of graph.lock.txt, with which a child reads or rewrites a model.

They are fetched when first needed, and enter neither the user's environment nor the tool's.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import SetupError, file_errors
from ..lockfile import Pin
from ..messages import Progress, Reason
from ..state.survey import Snapshot
from ..wheels.cache import claimed
from ..wheels.unpack import Unpacked
from .prove.stage import Supply, require_consent


def fetch_graph_tools(snapshot: Snapshot, scratch: Path, progress: Progress) -> list[str] | Reason:
    """A folder for each package, or why there are none."""
    folders = []

    def use(pin: Pin, wheel: Unpacked, filename: str) -> None:
        folders.append(str(wheel.folder))

    try:
        supply = Supply(snapshot)
        lock = supply.graph_lock()
        fetcher = supply.fetcher(lock, progress)
        with file_errors(scratch), claimed(supply.cache.folder), fetcher:
            top = Path(tempfile.mkdtemp(dir=scratch))
            fetcher.unpack(fetcher.find(lock.pins_but_runtime), lambda pin: top / pin.name, use)
    except SetupError as error:
        if error.code in ("interrupted", "disk_full", "hash_mismatch"):
            raise
        return Reason(error.code, f"the package onnx could not be fetched ({error.message.rstrip('.')})", error.fix)
    return folders


def has_graph_tools(snapshot: Snapshot) -> bool:
    with suppress(SetupError):
        return Supply(snapshot).size_of_graph_tools() == 0
    return False


def fetch_for_the_tuner(snapshot: Snapshot, progress: Progress, *, is_agreed: bool) -> list[str]:
    """Puts them into the cache, since the tuner in the background downloads nothing. Returns warnings."""
    host, supply = snapshot.options.host, Supply(snapshot)
    if host:  # to decline these is not to decline the GPU
        host = replace(host, refusal=host.refusal.with_suffix(".tune.txt"))
        if host.refusal.is_file() and not is_agreed:
            return []
    try:
        lock = supply.graph_lock()
        size = supply.size_of_graph_tools()
        if size != 0:
            if host and not is_agreed:
                require_consent(host, size or 0)
            with file_errors(), claimed(supply.cache.folder), supply.fetcher(lock, progress) as fetcher:
                fetcher.wheels(fetcher.find(lock.pins_but_runtime))
    except SetupError as error:
        return [f"No model is moved to the GPU in the background until a run has fetched onnx. {error}"]
    return []
