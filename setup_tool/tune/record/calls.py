"""Gets a model's calls into a private folder: from a run of the user's program, or by making them up.

The folder holds the user's data, so it lasts only as long as its `tune` or `check`.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from ..._plumbing.files import files_under, make_folder, size_of
from ..._plumbing.system import uninterrupted
from ...environment import launch
from ...errors import SetupError, file_errors
from ...smoke.causes import essence
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.names import CPU
from ...user_python.imprint_runtime.records import RECORDING_VARIABLE
from ...user_python.imprint_runtime.tuned.identity import Digests
from .recordings import KeptCall, MadeUp, Recording, read_recordings

FOLDER = "recordings-v1"  # in the cache
_NAMES = "[0-9a-f]" * 16  # of recordings. Beside each lies a lock, which is held while its `tune` lives
_NEARLY_FULL = 1_000_000  # bytes
_UNKNOWN_OPERATOR = re.compile(r"(\S+)\(-?\d+\) is not a registered function/op")
TUNE_INSTEAD = "`imprint-setup tune -- COMMAND` measures it on your program's own inputs."


def record(snapshot: Snapshot, folder: Path, *, stdout_to_stderr: bool) -> tuple[launch.Ended, list[Recording]]:
    """Runs the command once. The hook in each of its processes writes to the folder (`imprint_runtime/record/`)."""
    data_dir = snapshot.settings.data_dir
    activation = launch.Activation.of(snapshot.environment, data_dir)
    variables = activation.variables() | {RECORDING_VARIABLE: str(folder)}
    variables.pop("IMPRINT_TUNED", None)
    command = activation.resolved(snapshot.options.command, variables)
    ended = launch.run(command, variables, stdout_to_stderr=stdout_to_stderr)
    if shutil.disk_usage(folder).free < _NEARLY_FULL:
        raise disk_full(f"The disk of {folder.parents[1]} is full, so the command could not be recorded.")
    return ended, read_recordings(folder, Digests(str(data_dir)))


def made_up_recording(model: Path, report: Mapping[str, Any]) -> Recording:
    """`report` is the reply of `user_python/measure/made_up.py`."""
    if "samples" not in report:
        cause = essence(report.get("error", "")) or "ONNX Runtime crashed"
        raise unusable(model, cause, is_loaded=report.get("is_loaded", False), timed_out=report["timed_out"])
    first, *others = [KeptCall(**call) for call in report["samples"]]
    made_up = MadeUp(report["inputs"], report["resized"], report["varies_in_use"], report["has_open_sizes"])
    path = str(model.absolute())
    return Recording(name=path, model_file=path, provider=CPU, timed=[first], others=others, made_up=made_up)


def unusable(model: Path, cause: str, *, is_loaded: bool, timed_out: bool) -> SetupError:
    """The error for a model that does not run on the CPU with made-up calls."""
    if timed_out:
        message = f"{model} did not finish its first runs on the CPU within --timeout."
        return SetupError("inputs_invalid", message, "Allow more time, or give smaller sizes with --shape.")
    if unknown := _UNKNOWN_OPERATOR.search(cause):
        message = f"{model} uses the operator {unknown[1]}, which is not part of this ONNX Runtime."
        fix = "It needs a library of custom operators, such as onnxruntime-extensions, and `check` loads none."
        return SetupError("model_invalid", message, fix)
    if not is_loaded:
        fix = "Check that it is a whole ONNX file, with any external data beside it."
        return SetupError("model_invalid", f"{model} cannot be loaded: {cause}.", fix)
    fix = "Give sizes with --shape NAME=1x3x224x224 or --shape DIMENSION=32, or real data with --inputs FILE.npz."
    return SetupError("inputs_invalid", f"{cause}.", f"{fix} {TUNE_INSTEAD}")


def disk_full(message: str) -> SetupError:
    return SetupError("disk_full", message, "Free some space, or name another folder with --cache-dir.")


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
