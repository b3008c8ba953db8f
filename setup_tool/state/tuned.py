"""`tuned.json`, with what `tune` and `check --save` have found; and the rewritten copies that go with its entries."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing import reads
from .._plumbing.files import link_or_copy, make_folder
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.storage import StoredFile
from ..documents.stored import SavedModel, SavedModels, TunedModel, TunedModels
from ..environment.inventory import Inventory
from ..errors import file_errors
from ..providers import PLUGINS
from ..user_python.imprint_runtime.decision import Decision
from ..user_python.imprint_runtime.names import CPU, CUDA
from ..user_python.imprint_runtime.records import TUNED_FILE, as_list
from ..user_python.imprint_runtime.tuned import store
from ..user_python.imprint_runtime.tuned.identity import Digests, Source, matching

MODELS_FILE = store.MODELS_FILE
_PRIVATE, _PUBLIC = 0o700, 0o755  # of a copy's folder
_NOT_EXECUTABLE = 0o666


def read_tuned(folder: Path) -> StoredFile[TunedModels]:
    """Its document has the entries that programs read. One that is not valid does not hide the others."""
    file = storage.read(folder / TUNED_FILE, TunedModels)
    storage.read(folder / MODELS_FILE, SavedModels)  # which refuses one of a newer release
    for key, is_valid in (("models", store.is_valid), ("checked", store.is_valid_for_check)):
        found = file.content.get(key, [])
        if not isinstance(found, list):
            file = replace(file, flaw=f"`{key}` that is not a list")
            continue
        for number, entry in enumerate(found, 1):
            if not is_valid(entry):
                file = replace(file, flaw=f"an entry that is not valid (number {number} of `{key}`)")
    document = TunedModels(
        models=[TunedModel.model_construct(**entry) for entry in store.entries_in(str(folder))],
        checked=[SavedModel.model_construct(**entry) for entry in store.checked_in(str(folder))],
    )
    return replace(file, document=document)


def awaits_migration(file: StoredFile[TunedModels]) -> bool:
    """Whether some of its document's entries lie only in `models.json`. That file is never changed or deleted."""
    return len(file.document.checked) > len(as_list(file.content.get("checked")))


def gather(folder: Path, earlier_folder: Path | None) -> list[str]:
    """Writes all of the folder's entries to its `tuned.json`. A list that is empty is taken from the earlier folder.

    Returns warnings.
    """
    file = read_tuned(folder)
    own, earlier = file.document, read_tuned(earlier_folder or folder).document
    gathered = TunedModels(models=own.models or earlier.models, checked=own.checked or earlier.checked)
    if gathered == own and not awaits_migration(file):
        return []
    for model in gathered.models:
        if earlier_folder and model.copy_sha256 and not own.models:
            copy = store.copy_path(str(earlier_folder), model.copy_sha256)
            if os.access(copy, os.R_OK):
                add_copy(folder, copy, model.copy_sha256)
    warnings = file.write(gathered)
    tidy_copies(folder, gathered.models)
    return warnings


def plugins_in_use(models: Sequence[TunedModel]) -> set[str]:
    """As --beside names them."""
    names = {model.provider for model in models if model.sha256 and not model.as_is}
    return {provider.lock for provider in PLUGINS if provider.name in names}


def as_checked_settings(models: Sequence[SavedModel], decision: Decision, inventory: Inventory) -> list[ModelSetting]:
    """Those of `check --save`. Its plugin can go while the verdict stays, and can be one that the user installed."""
    on_offer = [CPU, CUDA, decision.provider, *(plugin.name for plugin in decision.plugins)]
    on_offer += [plugin.name for plugin in PLUGINS if inventory.get(plugin.distribution)]
    settings = []
    for saved in models:
        reads.note(saved.model)
        applies = saved.provider in on_offer and store.is_checked_for(saved.model_dump(), saved.model, decision)
        settings.append(ModelSetting(model=saved.model, **saved.setting._asdict(), applies=applies))
    return settings


def add_copy(folder: Path, file: str, sha256: str) -> str:
    """Returns its new path. Only this user can read it, until `tidy_copies` has seen its entry."""
    place = Path(store.copy_path(str(folder), sha256)).parent
    with file_errors(place):
        make_folder(place.parent)
        draft = Path(tempfile.mkdtemp(dir=place.parent))
        try:
            link_or_copy(file, draft / store.COPY_FILE)
            shutil.rmtree(place, ignore_errors=True)  # an earlier one, which may be damaged
            draft.rename(place)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return str(place / store.COPY_FILE)


def tidy_copies(folder: Path, models: Sequence[TunedModel]) -> None:
    """Deletes those that no entry names. Everyone may read one of the others only if everyone may read its model."""
    for place in copies_in(folder):
        entries = [model for model in models if model.copy_sha256 == place.name]
        if not entries:
            shutil.rmtree(place, ignore_errors=True)
            continue
        mode = _PUBLIC if all(_is_public(model, folder) for model in entries) else _PRIVATE
        with suppress(OSError):  # it is missing, or another user's
            place.chmod(mode)
            file = place / store.COPY_FILE
            if stat.S_IMODE(file.stat().st_mode) != mode & _NOT_EXECUTABLE:  # a change costs a digest
                file.chmod(mode & _NOT_EXECUTABLE)
    with suppress(OSError):
        (folder / store.COPIES_FOLDER).rmdir()


def copies_in(folder: Path) -> list[Path]:
    """Their folders, and the drafts of a run that was killed."""
    return sorted((folder / store.COPIES_FOLDER).glob("*"))


def _is_public(model: TunedModel, folder: Path) -> bool:
    if sys.platform == "win32":  # where modes tell nothing
        return False
    files = [model.model, *(os.path.join(os.path.dirname(model.model), name) for name in model.data_files)]
    try:
        for file in map(Path, map(os.path.realpath, files)):
            are_open = [parent.stat().st_mode & stat.S_IXOTH for parent in file.parents]
            if not (file.stat().st_mode & stat.S_IROTH and all(are_open)):
                return False
    except (OSError, ValueError):
        return False
    return bool(matching([model.entry], Source(model.model), Digests(str(folder))))  # or the file is another model now
