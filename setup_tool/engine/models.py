"""`models.json`: the best setting for each model that `check --save` has measured."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from ..documents.runs import ModelSetting
from ..documents.stored import Key, SavedModel
from ..target.imprint_runtime.decision import Decision
from ..target.imprint_runtime.records import as_dict, as_text, model_identity

MODELS_FILE = "models.json"


def key_in_force(decision: Decision) -> Key | None:
    """The one that `imprint_runtime.providers()` goes by."""
    stored = as_dict(decision.verdict.get("key"))
    if not stored:
        return None
    return Key(**{part.name: as_text(stored.get(part.name)) or None for part in fields(Key)})


def describe(saved: SavedModel, key: Key | None) -> ModelSetting:
    is_unchanged = False
    with suppress(OSError, ValueError):
        is_unchanged = model_identity(Path(saved.model)) == saved.model_dump(include={"model", "size", "modified"})
    return ModelSetting(saved.model, saved.provider, saved.options, is_unchanged and saved.key == key)
