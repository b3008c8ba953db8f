"""`tuned.json`: the settings that `tune` and `check --save` have found, and which of them still apply."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._plumbing import reads
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.storage import StoredFile
from ..documents.stored import SavedModel, SavedModels, TunedModel, TunedModels
from ..environment.inventory import Inventory
from ..providers import PLUGINS
from ..user_python.imprint_runtime.decision import Decision
from ..user_python.imprint_runtime.names import CPU, CUDA
from ..user_python.imprint_runtime.records import TUNED_FILE, as_list
from ..user_python.imprint_runtime.tuned import identity, store
from ..user_python.imprint_runtime.tuned.store import is_checked_for, plugins_of, why_lapsed
from .rewritten import add_copy, tidy_copies

TUNE_AGAIN = "Tune its program again, or run `imprint-setup tune --forget`."
MODELS_FILE = store.MODELS_FILE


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
    names = {model.provider for model in models if model.sha256}
    return {provider.lock for provider in PLUGINS if provider.name in names}


def as_settings(models: Sequence[TunedModel], decision: Decision, data_dir: Path) -> list[ModelSetting]:
    digests, settings = identity.Digests(str(data_dir), may_write=False), []
    for model in models:
        lapsed = why_lapsed(model.entry, decision) or _why_replaced(model, digests)
        lapsed = lapsed or why_no_copy(model, data_dir, digests)
        state: dict[str, Any] = {"applies": lapsed is None, "source": "tune", "lapsed": lapsed}
        settings.append(ModelSetting(model=model.model, **model.setting._asdict(), holds_for=model.holds_for, **state))
    return settings


def warnings_on_lapsed(settings: Sequence[ModelSetting]) -> list[str]:
    """None for a model that has been tuned since, as on this machine's GPU. Threads make up for no provider."""
    tuned = {(each.model, not each.holds_for) for each in settings if each.applies and each.source == "tune"}
    warnings = []
    for setting in settings:
        if setting.lapsed and (setting.model, not setting.holds_for) not in tuned:
            warnings.append(f"The tuned setting of {setting.model} has lapsed: {setting.lapsed}.")
    return list(dict.fromkeys(warnings))


def why_no_copy(model: TunedModel, data_dir: Path, digests: identity.Digests) -> str | None:
    if model.copy_sha256:
        with reads.about("records"):
            reads.note(store.copy_path(str(data_dir), model.copy_sha256))
    return None if store.has_its_copy(model.entry, str(data_dir), digests) else store.NO_COPY


def _why_replaced(model: TunedModel, digests: identity.Digests) -> str | None:
    """A file that is gone may have been moved, and programs know it anywhere."""
    with suppress(ValueError):  # it is no path
        if not os.path.isabs(model.model):
            return None
        source = identity.Source(model.model)
        with reads.about("records"):
            reads.note(model.model, *map(source.data_file, model.data_files))
        if os.path.isfile(model.model) and not identity.matching([model.entry], source, digests):
            return "its file now holds another model"
    return None


def as_checked_settings(models: Sequence[SavedModel], decision: Decision, inventory: Inventory) -> list[ModelSetting]:
    """Those of `check --save`. Its plugin can go while the verdict stays, and can be one that the user installed."""
    on_offer = [CPU, CUDA, decision.provider, *plugins_of(decision)]
    on_offer += [plugin.name for plugin in PLUGINS if inventory.get(plugin.distribution)]
    settings = []
    for saved in models:
        reads.note(saved.model)
        applies = saved.provider in on_offer and is_checked_for(saved.model_dump(), saved.model, decision)
        settings.append(ModelSetting(model=saved.model, **saved.setting._asdict(), applies=applies))
    return settings
