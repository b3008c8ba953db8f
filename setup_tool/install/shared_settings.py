"""Gives programs the entries of the project's `imprint-tuned.json`, and makes the rewritten copies that those name.

That takes no GPU, so an image's build does it, for every kind of machine that its runtime was tuned on.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from .._plumbing import reads, signals
from .._plumbing.children import ask
from .._plumbing.files import make_folder, writable, write_atomically
from .._plumbing.words import sentences
from ..documents.stored import TunedModel, TunedModels
from ..errors import SetupError, file_errors
from ..messages import Event, Progress, Reason
from ..packages import RUNTIMES
from ..state.current_runtime import current
from ..state.survey import Snapshot
from ..state.tuned import add_copy, read_tuned, tidy_copies
from ..user_python.imprint_runtime import records
from ..user_python.imprint_runtime.tuned import identity, store
from ..version import __version__
from .graph_tools import fetch_graph_tools

_LOCK = ".lock"
_DIFFERS = f"differs-in-{__version__}"  # a file in place of a copy, so that it is not made again at each run
_SECONDS = 900


def take_shared(snapshot: Snapshot, progress: Progress) -> tuple[bool, list[str]]:
    """Returns whether there was anything to do, and warnings."""
    shared, here = snapshot.settings.shared, snapshot.tuned_here
    with reads.recording(snapshot.reads):
        wanted = here.wanted()
        lacking, warnings = _lacking_copies(snapshot, wanted)
    if wanted == list(shared.taken) and not lacking:
        return False, warnings
    folder = shared.folder if writable(shared.folder) else Path(here.shared_folders[0])  # the data folder's
    try:
        with file_errors(folder):
            if not wanted and folder.parent == snapshot.environment.home:
                remove_shared(folder)
                return True, warnings
            make_folder(folder)
            with FileLock(folder / _LOCK):
                read_tuned(folder).write(TunedModels(models=wanted, source=shared.source))
                try:
                    warnings += _make_copies(snapshot, _lacking_copies(snapshot, wanted)[0], folder, progress)
                finally:
                    tidy_copies(folder, wanted)
    except SetupError as error:
        warnings.append(f"Programs do not get all that {records.SHARED_FILE} has. {error}")
    return True, warnings


def _lacking_copies(snapshot: Snapshot, wanted: list[TunedModel]) -> tuple[list[TunedModel], list[str]]:
    """One entry for each copy that can be made now, and warnings."""
    here, gpu = snapshot.tuned_here, store.proven_gpu(snapshot.decision)
    packages = store.packages_in_force(snapshot.decision)
    lacking, warnings = {}, []
    for model in wanted:
        is_its_runtime = all(packages.get(name) == model.packages[name] for name in model.packages.keys() & RUNTIMES)
        if not (model.rewrites and is_its_runtime and gpu in (None, model.gpu)):
            continue
        if not os.path.isabs(model.model) or here.why_replaced(model) or here.copy_of(model, here.shared_folders):
            continue
        if any(_mark_of(model, folder).exists() for folder in here.shared_folders):
            warnings.append(_differs(model))
        elif reads.is_file(model.model):
            lacking[model.copy_sha256] = model
    return list(lacking.values()), warnings


def _make_copies(snapshot: Snapshot, models: list[TunedModel], folder: Path, progress: Progress) -> list[str]:
    """A copy counts only if it has the very bytes that were measured."""
    warnings, packages, python = [], None, snapshot.environment.python
    make_folder(folder / store.COPIES_FOLDER)
    with tempfile.TemporaryDirectory(dir=folder / store.COPIES_FOLDER) as scratch:
        for model in models:
            sha256 = str(model.copy_sha256)
            own = snapshot.tuned_here.copy_of(model, [str(snapshot.settings.data_dir)])
            if own:
                add_copy(folder, own, sha256)
                continue
            signals.interruptible_again()
            packages = packages or fetch_graph_tools(snapshot, Path(scratch), progress)
            if isinstance(packages, Reason):
                return [sentences(f"No model was rewritten, since {packages.message}.", packages.fix)]
            progress(Event("step", f"Rewriting {os.path.basename(model.model)}"))
            job = {"packages": packages, "job": "rewrite", "model": model.model, "folder": f"{scratch}/{sha256}"}
            rules = {"names": model.rewrites, "guards": model.guards, "view": current(snapshot).view.as_request(python)}
            request = {**job, **rules}
            child = ask(python.executable, "graphs.child.answer", request, _SECONDS, flags=["-S"], is_long_lived=True)
            reply = child.wait().reply() or {"error": "it crashed"}
            if "error" in reply:
                warnings.append(f"{model.model} could not be rewritten ({reply['error'][:200]}).")
            elif reply.get("sha256") == sha256:
                add_copy(folder, reply["file"], sha256)
            else:
                write_atomically(_mark_of(model, str(folder)), b"")
                warnings.append(_differs(model))
    return warnings


def _mark_of(model: TunedModel, folder: str) -> Path:
    return Path(store.copy_path(folder, str(model.copy_sha256))).with_name(_DIFFERS)


def _differs(model: TunedModel) -> str:
    return (
        f"Rewriting {model.model} gives another model here than where it was tuned, as it can with another release of "
        "imprint-setup or on another operating system. So that setting is not used. Tune its program here."
    )


def remove_shared(folder: Path) -> None:
    tidy_copies(folder, [])
    for name in (records.TUNED_FILE, identity.DIGESTS_FILE, _LOCK):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
