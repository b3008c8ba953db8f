"""`models.json`: the best setting for each model that `check --save` has measured."""

from contextlib import suppress
from pathlib import Path

from ..documents.runs import ModelSetting
from ..documents.stored import ActiveRuntime, Key, SavedModel
from ..target.imprint_runtime.records import model_identity
from .verdicts import Verdicts

MODELS_FILE = "models.json"


def key_in_force(active: ActiveRuntime, verdicts: Verdicts) -> Key | None:
    """The one that `imprint_runtime.providers()` goes by."""
    if active.backend == "webgpu":
        return next((each.key for each in reversed(verdicts.history) if each.key.runtime == active.digest), None)
    return verdicts.in_force.key if verdicts.in_force and active.backend != "cpu" else None


def describe(saved: SavedModel, key: Key | None) -> ModelSetting:
    is_unchanged = False
    with suppress(OSError, ValueError):
        is_unchanged = model_identity(Path(saved.model)) == saved.model_dump(include={"model", "size", "modified"})
    return ModelSetting(saved.model, saved.provider, saved.options, is_unchanged and saved.key == key)
