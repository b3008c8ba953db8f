"""`tuned.json`: the setting for each model that `tune` has made faster."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.storage import StoredFile
from ..documents.stored import TunedModel, TunedModels
from ..providers import PLUGINS
from ..target.imprint_runtime.decision import Decision
from ..target.imprint_runtime.records import TUNED_FILE
from ..target.imprint_runtime.tuned import why_lapsed


def read_tuned(folder: Path) -> StoredFile[TunedModels]:
    """An entry that is not valid does not hide the others."""
    file = storage.read(folder / TUNED_FILE, TunedModels)
    entries = file.content.get("models", [])
    if not isinstance(entries, list):
        return replace(file, flaw="`models` that is not a list")
    models = []
    for number, entry in enumerate(entries, 1):
        model = _as_programs_read(entry)
        if model is None:
            file = replace(file, flaw=f"an entry that is not valid (number {number})")
        else:
            models.append(model)
    return replace(file, document=TunedModels(models=models))


def _as_programs_read(entry: object) -> TunedModel | None:
    """Programs convert no value, so an entry that needs a conversion, such as a size in quotes, is not valid."""
    try:
        model = TunedModel.model_validate(entry)
    except ValidationError:
        return None
    return model if model.model_dump() == entry else None


def plugins_in_use(models: Sequence[TunedModel]) -> set[str]:
    """As --beside names them."""
    names = {model.provider for model in models}
    return {provider.lock for provider in PLUGINS if provider.name in names}


def as_settings(models: Sequence[TunedModel], decision: Decision) -> list[ModelSetting]:
    settings = []
    for model in models:
        lapsed = why_lapsed(model.model_dump(), decision)
        settings.append(ModelSetting(model.model, model.provider, model.options, lapsed is None, "tune", lapsed))
    return settings


def warnings_on_lapsed(models: Sequence[TunedModel], decision: Decision) -> list[str]:
    warnings = []
    for setting in as_settings(models, decision):
        if setting.lapsed:
            warnings.append(
                f"The tuned setting of {setting.model} has lapsed: {setting.lapsed}. "
                "Tune its program again, or run `imprint-setup tune --forget`."
            )
    return warnings
