"""`models.json`: the best setting for each model that `check --save` has measured."""

from dataclasses import fields
from pathlib import Path

from .._plumbing import reads
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.stored import Key, SavedModel, SavedModels
from ..environment.inventory import Inventory
from ..providers import provider_named
from ..target.imprint_runtime.decision import Decision
from ..target.imprint_runtime.records import as_dict, as_text, model_identity

MODELS_FILE = "models.json"


def read_model_settings(data_dir: Path, decision: Decision, inventory: Inventory) -> list[ModelSetting]:
    key = key_in_force(decision)
    settings = []
    for saved in storage.read(data_dir / MODELS_FILE, SavedModels).document.models:
        applies = _is_unchanged(saved) and saved.key == key and _can_be_named(saved.provider, decision, inventory)
        settings.append(ModelSetting(saved.model, saved.provider, saved.options, applies))
    return settings


def key_in_force(decision: Decision) -> Key | None:
    """The key of the verdict that `imprint_runtime.providers()` goes by."""
    stored = as_dict(decision.verdict.get("key"))
    if not stored:
        return None
    return Key(**{part.name: as_text(stored.get(part.name)) or None for part in fields(Key)})


def _can_be_named(name: str, decision: Decision, inventory: Inventory) -> bool:
    """Whether programs still have this provider. Only a plugin can go while the verdict stays."""
    provider = provider_named(name)
    if provider is None:
        return False
    if provider.plugin is None or inventory.get(provider.distribution):
        return True
    return name == decision.provider or any(plugin.name == name for plugin in decision.beside)


def _is_unchanged(saved: SavedModel) -> bool:
    reads.note(saved.model)
    try:
        return model_identity(Path(saved.model)) == saved.model_dump(include={"model", "size", "modified"})
    except (OSError, ValueError):
        return False
