"""Reads `tuned.json`, the one store of settings. Programs and `status` both go by this, and so agree."""

from __future__ import annotations

import os
from typing import Any

from .. import records
from .setting import Setting

MODELS_FILE = "models.json"
_SCHEMA = 1
_LARGEST_FILE = 1 << 20
_LOOKUP = {"indices": str, "table": str, "axis": int, "kind": str}
_GUARDS = {"ranges": {str: (int, int)}, "lookups": [_LOOKUP], "divisors": [str], "ordinary": bool}
_ANY_ENTRY = {"model": str, "size": int, "provider": str, "options": {str: str}, "time": str}
_CURRENT_ENTRY = {
    "sha256": str,
    "data_files": {str: {"size": int, "sha256": str}},
    "conditions": {str: str},
    "moves": bool,
    "corrects": bool,
    "is_random": bool,
    "fork_signs": [str],
}


def entries_in(folder: str) -> list[dict[str, Any]]:
    """Those of `tune`, which sessions get."""
    return list(filter(is_valid, _listed(folder, records.TUNED_FILE, "models")))


def checked_in(folder: str) -> list[dict[str, Any]]:
    """Those of `check --save`, one for each path. A folder that no run has written to since 0.3.0 has them apart."""
    by_path = {}
    for entry in [*_listed(folder, MODELS_FILE, "models"), *_listed(folder, records.TUNED_FILE, "checked")]:
        if is_valid_for_check(entry):
            by_path[entry["model"]] = entry
    return list(by_path.values())


def _listed(folder: str, name: str, key: str) -> list[Any]:
    path = os.path.join(folder, name)
    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
        return []
    content = records.read(folder, name)
    if content.get("schema", _SCHEMA) not in (_SCHEMA, str(_SCHEMA)):
        return []
    return records.as_list(content.get(key))


def _has_a_setting(entry: Any) -> bool:
    if not _has_form(entry, _ANY_ENTRY):
        return False
    return all(type(entry.get(name, default)) is type(default) for name, default in Setting._field_defaults.items())


def is_valid(entry: Any) -> bool:
    """No value is converted. An entry of release 0.3.0 is valid, and has lapsed."""
    if not _has_a_setting(entry) or not _has_form(entry, {"packages": {str: str}}):
        return False
    if not isinstance(entry.get("gpu", 0), (str, type(None))):
        return False
    if "sha256" not in entry:
        return _has_form(entry, {"checksum": str})
    if not _has_form(entry, _CURRENT_ENTRY) or not all(map(is_inside, entry["data_files"])):
        return False
    return entry.get("guards") == {} or _has_form(entry.get("guards"), _GUARDS)


def is_valid_for_check(entry: Any) -> bool:
    return _has_a_setting(entry) and _has_form(entry, {"modified": int})


def is_inside(name: str) -> bool:
    """Whether a file of external data lies in the model's folder, as ONNX demands."""
    return not (os.path.isabs(name) or os.path.splitdrive(name)[0] or ".." in name.replace("\\", "/").split("/"))


def _has_form(value: Any, form: Any) -> bool:
    """A form is a type, `[form]` for a list, a tuple of forms, `{str: form}` for a mapping, or the forms of fields."""
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, list):
        return type(value) is list and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        return type(value) is list and len(value) == len(form) and all(map(_has_form, value, form))
    if type(value) is not dict:
        return False
    if str in form:
        return all(_has_form(item, form[str]) for item in value.values())
    return all(_has_form(value.get(name), its_form) for name, its_form in form.items())
